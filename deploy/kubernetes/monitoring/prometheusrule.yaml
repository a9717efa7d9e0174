# Written by deploy/prometheus/write-rule. Make changes in alerts.yml, beside it.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: retry-proxy
spec:
  groups:
    - name: retry-proxy
      rules:
        - alert: RetryProxyRequestsFailing
          expr: |
            (
              (
                sum by (job, route) (increase(retry_proxy_final_failures_total{route!="_unmatched"}[5m]))
                  - sum by (job, route) (increase(retry_proxy_fallbacks_total[5m]))
                or sum by (job, route) (increase(retry_proxy_final_failures_total{route!="_unmatched"}[5m]))
              ) >= 3
            ) / sum by (job, route) (increase(retry_proxy_request_duration_seconds_count[5m])) > 0.05
            unless sum by (job, route) (increase(retry_proxy_final_failures_total[1m]))
              / sum by (job, route) (increase(retry_proxy_request_duration_seconds_count[1m])) <= 0.05
            unless sum by (job, route) (increase(retry_proxy_final_failures_total[2m])) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.route }} fail for good."
            runbook: docs/alerts.md#retryproxyrequestsfailing

        - alert: RetryProxyRetriesHideFailures
          expr: |
            sum by (job, route) (rate(retry_proxy_successes_total{via=~"retry|resume|hold"}[5m]))
              / sum by (job, route) (rate(retry_proxy_request_duration_seconds_count[5m])) > 0.1
            unless sum by (job, route) (rate(retry_proxy_successes_total{via=~"retry|resume|hold"}[2m]))
              <= 0.1 * sum by (job, route) (rate(retry_proxy_request_duration_seconds_count[2m]))
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests on {{ $labels.route }} succeed only with help."
            runbook: docs/alerts.md#retryproxyretrieshidefailures

        - alert: RetryProxyBudgetSpent
          expr: |
            sum by (job, route) (rate(retry_proxy_final_failures_total{reason="budget"}[5m])) > 0
            unless sum by (job, route) (rate(retry_proxy_final_failures_total{reason="budget"}[2m])) == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Requests on {{ $labels.route }} go without a retry: the budget is spent."
            runbook: docs/alerts.md#retryproxybudgetspent

        - alert: RetryProxyBreakerNotClosed
          expr: |
            count by (job, route, url) (
              retry_proxy_breaker_state{state="closed"} == 0
              unless on (job, instance, route) increase(retry_proxy_request_duration_seconds_count[2m]) == 0
            )
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the proxies keep {{ $labels.route }} away from {{ $labels.url }}."
            runbook: docs/alerts.md#retryproxybreakernotclosed

        - alert: RetryProxyFallbacksServed
          expr: |
            sum by (job, route) (rate(retry_proxy_fallbacks_total[5m])) > 0
            unless sum by (job, route) (rate(retry_proxy_fallbacks_total[2m])) == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Clients of {{ $labels.route }} keep getting the fallback."
            runbook: docs/alerts.md#retryproxyfallbacksserved

        - alert: RetryProxyReloadFailed
          expr: retry_proxy_config_last_reload_successful == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} refused its new file, and would not start with it."
            runbook: docs/alerts.md#retryproxyreloadfailed

        - alert: RetryProxyStoreDown
          expr: count by (job) (retry_proxy_store_up == 0)
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} of the proxies cannot use the store."
            runbook: docs/alerts.md#retryproxystoredown

        - alert: RetryProxyStoreFailing
          expr: |
            sum by (job) (rate(retry_proxy_store_operations_total{operation!~"heartbeat|listen", result!="ok"}[5m]))
              / sum by (job) (rate(retry_proxy_store_operations_total{operation!~"heartbeat|listen"}[5m])) > 0.05
            unless sum by (job) (rate(retry_proxy_store_operations_total{operation!~"heartbeat|listen", result!="ok"}[2m]))
              <= 0.05 * sum by (job) (rate(retry_proxy_store_operations_total{operation!~"heartbeat|listen"}[2m]))
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the calls to the store fail."
            runbook: docs/alerts.md#retryproxystorefailing

        - alert: RetryProxyStoreEvicting
          expr: max by (job) (increase(retry_proxy_store_evictions_total[5m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "The store is evicting keys, so a keyed request may run twice."
            runbook: docs/alerts.md#retryproxystoreevicting

        - alert: RetryProxyDown
          expr: up{job=~".*retry-proxy"} == 0 or absent(up{job=~".*retry-proxy"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: 'Prometheus cannot scrape {{ or $labels.instance "any proxy" }}.'
            runbook: docs/alerts.md#retryproxydown
