apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: retry-proxy
          env:
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: retry-proxy-store, key: password}
