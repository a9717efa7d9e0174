# yaml-language-server: $schema=schema.json
#
# Every key, at its default unless a comment says otherwise. Only `routes` is required.
# The reference is docs/configuration.md. To see what this file does to a request:
#
#   retry-proxy explain config/full.yaml GET /orders/42

# Routes that name the same upstream share its connections and its throttle.
upstreams:
  orders:
    # http://, https:// or unix:PATH. Each may end in a base path.
    urls:
      - http://orders-a:8080
      - url: http://orders-b:8080
        name: big               # follows a # in the url label
        weight: 3               # 1 if absent
        request_headers: {}     # for this entry alone, such as an API key of its own
    addresses: auto             # each address of a name is an endpoint, unless public; or each, or first
    balance: least_requests     # or least_latency, round_robin; or failover, for the first healthy URL
    protocol: auto              # HTTP/2 for gRPC calls only; or http1, or http2
    probe_path: /healthz        # if absent, the breaker probes with clients' requests
    probe_every: off            # or a time, to probe healthy endpoints too
    proxy: off                  # or an HTTP proxy's URL; or auto, to follow HTTPS_PROXY and its like
    pool:
      idle: 30s                 # an unused connection is closed after this
      idle_unsafe: 1s           # a POST takes no connection that was idle for longer
      max_age: 60s              # older connections are not reused, so DNS changes take effect

  partner:
    urls: ["${PARTNER_URL:-https://api.example.com/v1}"]
    request_headers:
      set:                      # secrets come from variables; without :- an unset one is an error
        X-Client: "${POD_NAME:-retry-proxy}"
        # Authorization: "Bearer ${PARTNER_TOKEN}"   # with no default, it is an error if unset
      remove: [Cookie]
    tls:                        # paths are relative to this file
      ca_file: null             # authorities to trust instead of the system's
      cert_file: null           # a client certificate
      key_file: null            # its key, if that is a file of its own
      server_name: null         # the name to verify, if not the URL's
      verify: true
      require_close_notify: true  # or a body that ends with its connection counts as cut
    throttle:                   # off by default; the excess waits, within its deadline
      rate: 600/m
      burst: 10                 # attempts that may start at once after a lull
      concurrency: 20
      shared: false             # true: one limit for all proxies that use the store

policies:
  # Every other policy starts from this one, the built-in ones too.
  default:
    retry:
      max_attempts: 4           # counts the first
      methods: [GET, HEAD, OPTIONS, PUT, DELETE]    # repeatable even after they were sent
      idempotency_key: off      # honor: a key makes a request repeatable; generate: add one too
      idempotency_header: Idempotency-Key
      safe_when: []
      statuses: [408, 429, 502, 503, 504]           # also 5xx or 500-504
      grpc_statuses: [unavailable]                  # for gRPC calls; names or numbers
      errors: [connect, reset, timeout]             # also invalid
      backoff:                  # replaces the inherited backoff; factor is 2 if you leave it out
        kind: exponential       # or constant, or linear
        base: 200ms             # the first wait
        factor: 4
        max: 10s                # the longest wait
        jitter: 50%             # each wait is shortened at random by up to this
      rules: []
      peek: 64KiB               # the most of a body that is read, compressed or not
      max_replay: 64MiB         # a larger body is sent, but only once
      nested: fail_fast         # a caller's own retry gets one attempt; or retry
      veto_headers: [X-Should-Retry]                # `false` in one of these forbids a retry
    caller_headers: [Authorization, X-Api-Key, Api-Key]     # their values tell callers apart
    identity_ignores: []        # further headers and cookies that say nothing about who asks
    timeouts:
      connect: 2s               # DNS, TCP and TLS
      attempt: off              # one attempt, up to the response headers
      total: auto               # all attempts and waits; auto starts none after 60s, but cuts none
      idle: auto                # a gap in a body; auto is 5m, but lets streams and tunnels be quiet
    budget:                     # or off. A retry that fails costs a token.
      ratio: auto               # tokens for each success: 20%, and more while retries help
      floor: 10/s               # tokens that need no successes
      window: 10s
    breaker:                    # or off
      failures: 10              # failed attempts in a row that start the hold
      hold: 5s                  # requests wait this long for the upstream to return
      open_for: 1s              # after that they fail at once, with a probe this often
      statuses: null            # what counts as a failure; if absent, transient ones from 500 up
      failure_ratio: off        # or a share of attempts that trips it too, such as 50%
      slow: off                 # or a time; a share of attempts that take longer trips it too
      slow_ratio: 50%
      window: 10s               # over which those shares are taken
      min_requests: 20
    pause: off
    hedge: off
    dedupe: off

  # From here on, the values are examples.
  once:
    dedupe:                     # run a request with an idempotency key once
      ttl: 24h
      max_size: 1MiB            # of a response that is kept
      key: [X-Tenant]           # each set of these headers' values has keys of its own
      without_store: reject     # or allow, when a key cannot be checked
  quota:
    extends: batch              # yours, or default, interactive, batch, llm or none
    retry:
      rules:                    # the first that matches a fault decides
        - when: {statuses: [429, 503], refusal: true}       # it shows that nothing was done
          safe_to_repeat: true
        - when: {errors: [reset]}
          action: retry_now     # once at once, then with backoff
        - when: {statuses: [503], headers: {X-Maintenance: "*"}}    # "*" is any value
          action: cancel
        - when: {statuses: [429]}
          safe_to_repeat: true  # this response means that nothing was done, so a POST may go again
          max_attempts: 5
          backoff: {delays: [5s, 10s, 30s]}         # a list of waits; the last repeats
        - when: {statuses: [403], headers: {X-RateLimit-Remaining: "0"}}
          wait_header: {name: X-RateLimit-Reset, format: unix}      # or seconds
        - when: {grpc_statuses: [aborted]}
        - when: {statuses: [400], headers: {X-Error-Type: {regex: ^Throttl}}}
        - when: {statuses: [200], body: ["<Code>InternalError</Code>"]}     # contains any of these
        - when: {statuses: [200], json: "errors[?code=='THROTTLED']"}       # JMESPath
          wait_json: {path: "errors[0].wait", format: seconds}              # or unix
      preamble: type=='ping'    # a stream's events before its output; rules read on past them
      safe_when:                # a request whose body matches any of these is repeatable
        - {graphql: query}
        - {json: "method=='search'"}
    pause:                      # one Retry-After paces all requests with the same key
      scope: route              # or url: only the entry that sent it rests
      key: [Authorization]
      json: model               # a value in the request's body narrows the key
      shared: false             # true: it pauses all proxies that use the store

# The first route that matches serves the request. If none does, the client gets 404.
routes:
  - name: order-count           # the label in metrics and logs
    match:                      # all that is listed must hold
      path: /orders/count       # exactly this path
      methods: [GET]
      query: {}                 # as headers below, for the parameters of the query
    upstream: orders            # a name, a URL, or a list of URLs
    policy:                     # a name, or a policy written in place
      extends: interactive
      hedge: {after: p95}       # race a slow attempt with a second; or a time, such as 50ms
    fallback:                   # for when a transient fault lasts
      last_good: {max_age: 10m} # the latest 200 that this caller got
      status: 200               # or else a static response
      headers: {Content-Type: application/json}
      body: '{"count": null}'

  - name: checkout
    match: {path: /checkout}
    upstream: orders
    policy: once

  - name: orders
    match:
      prefix: /orders           # whole segments: not /orders-old
    upstream: orders
    policy: default
    preserve_host: auto         # pass on the client's Host; auto: to loopback and unix only
    forwarded_headers: keep     # or append to, or replace, X-Forwarded-For, -Proto and -Host
    rewrite_urls: true          # Location and Link lead back through the proxy
    rewrite_cookies: auto       # maps the Path and Domain of cookies likewise; or true, false
    expect: answer              # the proxy says 100 Continue; forward leaves it to the upstream
    half_close: auto            # a client that stops sending gets one attempt; or leave, wait
    fallback:                   # another upstream, for requests that are repeatable
      upstream: http://orders-standby:8080
      after: 10s                # do not wait longer than this for the route's upstream
      keep_credentials: false   # true sends Authorization, cookies and keys there too
      withhold: [key]           # further headers and query parameters to keep from it
      pass: [page_token]        # those that it gets, though they look like credentials
      request_json: {standby: true}     # fields to set in a JSON body that goes there

  - name: partner
    match:
      prefix: /partner
      regex: ^/partner/(items|prices)(/|$)
      hosts: [localhost, 127.0.0.1, "*.internal"]
      headers: {X-Job: "*"}
    upstream: partner
    policy: quota
    strip_prefix: true          # /partner/items goes to /v1/items
    request_headers:
      set: {Accept: application/json}
      remove: [X-Job]
    inject:                     # check: allow. Faults to make up, for a rehearsal.
      - {share: 20%, status: 503, headers: {Retry-After: "1"}, match: {headers: {X-Chaos: "*"}}}
      - {share: 5%, delay: 2s, error: reset, match: {headers: {X-Chaos: "*"}}}

  - use: stripe                 # the routes of a recipe, or of a file such as ./billing.yaml
    listen: 7072                # a port that serves only them

# What proxies share. There is none by default, and one needs the fleet extra.
store:
  url: redis://valkey:6379/0    # or rediss://, with tls as for an upstream; or unix:///PATH
  password: null                # or "${STORE_PASSWORD}"
  prefix: retry-proxy           # proxies with the same one are a fleet; dedupe requires it
  timeout: 100ms                # no request waits longer for a reply of the store
  cluster: false

# For the whole process, at their defaults.
limits:
  in_flight: 10000              # requests at once; more get 503
  header_size: 64KiB            # the headers of a request or of a response
  client_idle: 75s              # for a connection to deliver its next request's headers
  min_body_rate: off            # or the least speed of an upload, such as 1KiB/s
  replay_memory: 64MiB          # copies of request bodies in memory
  replay_disk: 1GiB             # and in temporary files
  dedupe_memory: 32MiB          # responses on their way into dedupe's records
  dedupe_disk: 1GiB             # those records, if there is no store
  last_good_memory: 16MiB       # responses that last_good keeps
