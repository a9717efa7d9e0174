# A store for the sidecars of a namespace. List it after ../sidecar, in one kustomization there.
# First give it a password:
#
#   kubectl create secret generic retry-proxy-store --from-literal=password="$(openssl rand -hex 24)"
#
# Then add this to the policy, and see docs/fleet.md for what can be shared:
#
#   store: {prefix: my-app, url: "redis://retry-proxy-store:6379", password: "${STORE_PASSWORD}"}
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - valkey.yaml

patches:
  - path: password.yaml
    target: {kind: Deployment, labelSelector: retry-proxy=sidecar}
