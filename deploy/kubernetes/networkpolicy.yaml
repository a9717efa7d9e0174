# With `forwarded_headers: keep`, whoever reaches the proxy can set X-Forwarded-For, so only the
# ingress may. Copy this, and put in your app's label and the namespaces of your ingress and
# Prometheus. It closes the pod's other ports, if the network plugin enforces NetworkPolicies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: web
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: web}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ingress-nginx}
      ports:
        - {port: 7080}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 7071}
