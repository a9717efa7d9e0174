# It changes nothing about the app's containers, or the pod's own settings.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels: {retry-proxy: sidecar}  # how ../monitoring and ../fleet find these pods
    spec:
      initContainers:
        # A native sidecar: it is serving before the app starts, and stops after the app has.
        - name: retry-proxy
          image: retry-proxy
          restartPolicy: Always
          env:
            - {name: RETRY_PROXY_CONFIG, value: /etc/retry-proxy/retry-proxy.yaml}
            # Only this pod can reach a route, unless the route's `listen` says otherwise.
            - {name: RETRY_PROXY_LISTEN, value: "127.0.0.1:7070"}
            # Two for each of limits.in_flight, and room for idle clients.
            - {name: RETRY_PROXY_MAX_CONNECTIONS, value: "5000"}
            # SIGTERM comes when the app has exited, so little is left to wait for.
            - {name: RETRY_PROXY_SHUTDOWN_TIMEOUT, value: 5s}
            # For `retry-proxy control`. Without this Secret, the admin listener is read-only.
            - name: RETRY_PROXY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: retry-proxy-admin, key: token, optional: true}
          ports:
            - {name: proxy-admin, containerPort: 7071}
          lifecycle:
            # This runs as soon as the pod is deleted. Callers that keep a connection then move to
            # other pods, while the app can still call out. With shareProcessNamespace, the proxy
            # is not process 1: patch this command.
            preStop:
              exec: {command: [sh, -c, kill -USR1 1]}
          startupProbe:
            httpGet: {path: /readyz, port: 7071}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: 7071}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: 7071}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            # What the proxy uses while upstreams are healthy.
            requests: {cpu: 100m, memory: 64Mi}
            # Requests pile up in an outage, which is the worst time to be killed. This is the most
            # that they can take, by the formula in docs/operations.md. A limit reserves nothing.
            limits: {memory: 1200Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # No subPath: such a mount never sees a change to the ConfigMap.
            - {name: retry-proxy, mountPath: /etc/retry-proxy, readOnly: true}
            - {name: retry-proxy-replay, mountPath: /tmp}
            - {name: retry-proxy-state, mountPath: /var/lib/retry-proxy}
      volumes:
        - name: retry-proxy
          configMap: {name: retry-proxy}
        - name: retry-proxy-replay
          emptyDir: {sizeLimit: 1Gi}
        # Dedupe's records, if there is no store. They outlive the container, but not the pod.
        - name: retry-proxy-state
          emptyDir: {sizeLimit: 1200Mi}
