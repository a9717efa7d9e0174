# load -> proxy -> app, watched by Prometheus and Grafana.
#
#   docker compose up
#   http://localhost:3000   the dashboard
#   http://localhost:7070   the proxy: curl -i localhost:7070/orders
#
#   docker compose --profile fleet up   adds four proxies that share one quota
name: retry-proxy

x-our-image: &our-image
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Fails one request in five. Every two minutes it is gone for longer than the breaker holds.
  app:
    <<: *our-image
    command: >-
      flaky --listen 0.0.0.0:8000 --error-share 20% --delay 20ms
      --outage 15s --outage-after 45s --outage-every 2m
    healthcheck: {disable: true}

  proxy: &proxy
    extends: {file: deploy/compose/sidecar.yaml, service: retry-proxy}
    volumes:
      # The folder, not the file: an editor replaces the file, which a file mount would not show.
      - ./deploy/compose:/etc/retry-proxy:ro
      - state:/var/lib/retry-proxy
    ports: ["127.0.0.1:7070:7070", "127.0.0.1:7071:7071"]
    depends_on: [app]

  load: &load
    <<: *our-image
    entrypoint: [python3, /demo/load.py]
    command: http://proxy:7070 --seconds 86400
    init: true
    volumes: ["./deploy/compose:/demo:ro"]
    healthcheck: {disable: true}
    depends_on:
      proxy: {condition: service_healthy}

  # Stop it, and watch the route `partner`: each proxy keeps to a quarter of the quota.
  valkey:
    profiles: [fleet]
    image: valkey/valkey:9.1.0
    command: [valkey-server, --save, ""]
    user: valkey
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  fleet-proxy:
    <<: *proxy
    profiles: [fleet]
    deploy: {replicas: 4}
    environment:
      RETRY_PROXY_CONFIG: /etc/retry-proxy/fleet.yaml
    ports: []
    depends_on: [app, valkey]

  fleet-load:
    <<: *load
    profiles: [fleet]
    command: http://fleet-proxy:7070 --seconds 86400
    depends_on:
      fleet-proxy: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/retry-proxy.json
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

volumes:
  state: {}  # dedupe's records, if there is no store
