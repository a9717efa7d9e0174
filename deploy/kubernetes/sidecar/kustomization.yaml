# Adds the proxy to each Deployment that has the label `retry-proxy: sidecar`. Its policy is
# retry-proxy.yaml in your ConfigMap `retry-proxy`. See docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: sidecar.yaml
    target: {kind: Deployment, labelSelector: retry-proxy=sidecar}
