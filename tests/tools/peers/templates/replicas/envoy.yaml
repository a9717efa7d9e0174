# Envoy at its best in front of replicas that come and go behind one name.
static_resources:
  listeners:
    - name: clients
      address: {socket_address: {address: 127.0.0.1, port_value: {{port}}}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: clients
                http_filters:
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        # retry_on takes no notice of the method.
                        - match:
                            prefix: /
                            headers: [{name: ":method", string_match: {safe_regex: {regex: POST|PATCH}}}]
                          route:
                            cluster: app
                            retry_policy:
                              retry_on: connect-failure,reset-before-request
                              # Enough to find one of 3 live replicas among 30.
                              num_retries: 30
                              per_try_timeout: 1s
                              retry_back_off: &soon {base_interval: 0.005s}
                              host_selection_retry_max_attempts: 5
                              retry_host_predicate: &another_host
                                - name: previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                        - match: {prefix: /}
                          route:
                            cluster: app
                            retry_policy:
                              retry_on: connect-failure,reset,gateway-error
                              num_retries: 30
                              per_try_timeout: 1s
                              retry_back_off: *soon
                              host_selection_retry_max_attempts: 5
                              retry_host_predicate: *another_host

  clusters:
    - name: app
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      dns_refresh_rate: 1s
      typed_dns_resolver_config:
        name: cares
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig
          resolvers: [{socket_address: {address: 127.0.0.1, port_value: {{dns_port}}}}]
          dns_resolver_options: {no_default_search_domain: true}
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: {{host}}, port_value: {{url_port}}}}}
      connect_timeout: 1s
      lb_policy: LEAST_REQUEST
      circuit_breakers: {thresholds: [{max_retries: 10000}]}
      # It uses all hosts only when none is healthy, as when one address hides a sick replica.
      common_lb_config: {healthy_panic_threshold: {value: 1}, update_merge_window: 0s}
      ignore_health_on_host_removal: true
      outlier_detection: {consecutive_5xx: 1, max_ejection_percent: 100}
      # Outlier detection takes no notice of latency. The check's timeout takes out a slow replica.
      health_checks:
        - http_health_check: {path: /}
          interval: 0.25s
          no_traffic_interval: 0.25s
          timeout: 0.2s
          unhealthy_threshold: 1
          healthy_threshold: 1
