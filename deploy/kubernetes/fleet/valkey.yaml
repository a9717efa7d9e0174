# One server is enough: while it is away, each proxy keeps to its share.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: retry-proxy-store
spec:
  serviceName: retry-proxy-store
  selector:
    matchLabels: {app.kubernetes.io/name: retry-proxy-store}
  template:
    metadata:
      labels: {app.kubernetes.io/name: retry-proxy-store}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1.0
          # A Secret often ends in a line break. The proxy trims it, and so does sed here.
          command:
            - sh
            - -c
            - |
              password=`printf %s "$STORE_PASSWORD" | sed 's/^[[:space:]]*//; s/[[:space:]]*$//'`
              exec valkey-server --requirepass "$password" "$@"
            - sh
          # Dedupe needs a store that forgets nothing: see docs/fleet.md.
          args: [
            --appendonly, "yes", --appendfsync, always,
            --maxmemory, 256mb, --maxmemory-policy, noeviction,
          ]
          workingDir: /data
          env:
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: retry-proxy-store, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            # Rewriting the log can take as much again as maxmemory.
            limits: {memory: 640Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: retry-proxy-store
spec:
  selector: {app.kubernetes.io/name: retry-proxy-store}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: retry-proxy-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: retry-proxy-store}
  ingress:
    - from:
        - podSelector:
            matchLabels: {retry-proxy: sidecar}
      ports:
        - {port: 6379}
