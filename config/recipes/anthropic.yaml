# yaml-language-server: $schema=../schema.json
#
# Anthropic's API.
#
#   anthropic.Anthropic(base_url="http://127.0.0.1:7070")
#
# The proxy repeats a message only after a refusal, and then tells the SDK not to resend it. After a
# first attempt that may have been billed, the SDK decides: by default it sends the message twice
# more. With max_retries=0 it runs at most once, and the call fails instead.

upstreams:
  anthropic:
    urls: "${ANTHROPIC_URL:-https://api.anthropic.com}"
    proxy: auto
    request_headers: {remove: [Cookie]}  # a cookie jar ignores ports, so these are another service's

policies:
  anthropic:
    extends: llm
    retry:
      statuses: [408, 409, 500, 502, 503, 504]
      rules:
        - when: {statuses: [4xx, 5xx], headers: {X-Should-Retry: "false"}}
          action: cancel
        # A spend cap has a rate limit's status and type, but no wait will help.
        - when:
            statuses: [429]
            json: >-
              contains(['enforced_spend_limit_reached', 'contract_spend_limit_reached'],
              error.details.error_code || error.error_code)
          action: cancel
        # These follow a write that took effect, so they are no refusals, even with a Retry-After.
        - when:
            statuses: [503]
            json: >-
              contains(['workspace_created_incomplete', 'registration_pending'],
              error.details.error_code || error.error_code)
          action: cancel
        - when: {statuses: [429, 503], refusal: true}
          safe_to_repeat: true
        - when: {statuses: [529]}
          safe_to_repeat: true
        # A stream that fails before its first output has produced nothing. The SDK does not retry it.
        - when:
            statuses: [200]
            headers: {Content-Type: {regex: ^text/event-stream}}
            json: contains(['overloaded_error', 'rate_limit_error', 'api_error'], error.type)
          safe_to_repeat: true
      preamble: contains(['message_start', 'ping'], type)
      peek: 1MiB  # requests larger than this share one pause, whatever their model
    pause: {json: model}  # each model has its own limit

routes:
  # Counting tokens changes nothing, and has a limit of its own.
  - name: count-tokens
    match: {path: /v1/messages/count_tokens}
    upstream: anthropic
    policy: {extends: anthropic, retry: {methods: [POST]}}

  - name: anthropic
    upstream: anthropic
    policy: anthropic
