# A service for your own Compose file to extend. See docs/operations.md.
services:
  retry-proxy:
    build: ../..
    environment:
      # Mount the folder that holds it: an editor replaces the file, which a file mount would hide.
      RETRY_PROXY_CONFIG: /etc/retry-proxy/retry-proxy.yaml
    tmpfs: ["/tmp:size=1100m"]  # above limits.replay_disk; it takes memory only as it fills
    stop_grace_period: 30s  # longer than the proxy's shutdown_timeout of 25s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
