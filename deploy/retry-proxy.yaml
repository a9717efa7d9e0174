# yaml-language-server: $schema=../config/schema.json
#
# A sidecar's policy, for both directions. Copy it, and delete the direction that you do not need.
routes:
  # Calls to the app. Point its Service, or its published port, at 7080.
  - name: inbound
    listen: "*:7080"
    upstream: "${APP_URL:-http://127.0.0.1:8000}"
    preserve_host: true
    # The app believes X-Forwarded-* from its sidecar, so what a client claims is dropped. Write
    # `keep` once only your ingress can reach this port: see kubernetes/networkpolicy.yaml.
    forwarded_headers: replace
    policy:
      retry:
        # The app's response is final. Its 502 may be about a dependency, which a retry would load.
        statuses: []
        errors: [connect]  # not listening yet
        rules:
          # A worker died. This request may have killed it, so it gets only one more.
          - {when: {errors: [reset]}, max_attempts: 2}

  # Calls by the app. It asks port 7070 for /orders/7, and the service `orders` gets /7.
  - name: orders
    match: {prefix: /orders}
    strip_prefix: true
    upstream: http://orders:8080

# The sidecar's memory limit and volumes are sized for these.
limits:
  in_flight: 2000
  replay_memory: 64MiB
  replay_disk: 512MiB
  client_idle: 11m  # longer than an ingress keeps a connection, or a POST could cross the close
