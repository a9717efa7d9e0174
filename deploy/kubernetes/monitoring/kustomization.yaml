# For the Prometheus Operator. Apply it once in a cluster: it covers the sidecars of all namespaces.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - podmonitor.yaml
  - prometheusrule.yaml

# kube-prometheus-stack ignores both without the name of its Helm release:
# labels: [{pairs: {release: NAME}}]
