apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: retry-proxy
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {retry-proxy: sidecar}
  podMetricsEndpoints:
    - port: proxy-admin
      path: /metrics
      interval: 15s
      relabelings:
        # Each Deployment is a job, NAMESPACE/NAME-retry-proxy, so that the alerts keep apps apart.
        # A pod's controller is a ReplicaSet, whose name ends in a hash.
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_controller_name]
          regex: (.+);(.+)-[^-]+
          replacement: ${1}/${2}-retry-proxy
          targetLabel: job
