"""What is risky or has no effect in a route's policy, once its layers are merged."""

from collections.abc import Iterator, Sequence
from math import inf

from retry_proxy.advice.check_sections import Finding
from retry_proxy.config import inherit
from retry_proxy.config.combine import Config
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.config.policy_schema import RetrySection
from retry_proxy.config.problems import KeyPath
from retry_proxy.config.units import spell_duration
from retry_proxy.http.outcome import GrpcStatus
from retry_proxy.retry.policy import Policy
from retry_proxy.retry.rules import Rule

MANY_ATTEMPTS = 6

Risk = tuple[list[KeyPath], str]  # the keys of the policy that share the blame


def in_policies(config: Config, routes: Sequence[RouteConfig]) -> Iterator[Finding]:
    seen = set()
    for route, stack, merged in zip(routes, config.layers, config.policies, strict=True):
        policy, risks = route.policy, list(_methods(route))
        # When a Retry-After rests only its own URL, each of the others is tried with no wait.
        others = len(route.upstream.entries) - 1 if policy.pause and policy.pause.by_url else 0
        if (id(policy), others) not in seen:
            seen.add((id(policy), others))
            risks += [*_settings(policy), *_attempts(policy, merged.retry, others)]
        yield from ((_blame(stack, keys), message) for keys, message in risks)


def _blame(stack: list[inherit.Layer], keys: list[KeyPath]) -> KeyPath:
    """Where the file last sets any of these keys; if it sets none, the route's policy."""
    layers = ((inherit.origin(stack, key), key) for key in keys)
    found = [(layer, key) for layer, key in layers if layer and layer.path]
    layer, key = max(found, key=lambda each: stack.index(each[0]), default=(stack[-1], ()))
    return (*(layer.path or ()), *key)


def _methods(route: RouteConfig) -> Iterator[Risk]:
    match, methods = route.match, route.policy.methods
    by_header = any(not isinstance(wanted, str) for _, wanted in match.headers)
    # With these, the operator has picked the very operations that are safe.
    if not (match.path or match.regex or match.query or by_header):
        for method in sorted({"POST", "PATCH"} & methods & (match.methods or methods)):
            message = (
                f"any {method} may run twice; use idempotency_key or safe_when, or give the "
                "requests that only read a route with match.path or match.regex"
            )
            yield [("retry", "methods")], message


def _settings(policy: Policy) -> Iterator[Risk]:
    times = policy.timeouts
    if times.total <= times.attempt < inf and not times.is_total_soft:
        total = spell_duration(times.total)
        message = f"the attempt timeout is not below total ({total}), so it never acts; lower it"
        yield [("timeouts", "attempt"), ("timeouts", "total")], message
    if policy.hedge and policy.max_attempts == 1:
        message = "a hedge is a second attempt, so none is made; raise max_attempts, or drop hedge"
        yield [("hedge",), ("retry", "max_attempts")], message


def _attempts(policy: Policy, retry: RetrySection, others: int) -> Iterator[Risk]:
    total = policy.timeouts.total
    for index, rule in enumerate((*policy.rules.listed, policy.rules.standard)):
        # The default `grpc_statuses` are no sign that the route has any calls to retry.
        for_calls = rule.grpc_statuses and (
            index < len(retry.rules) or retry.grpc_statuses != (GrpcStatus.UNAVAILABLE,)
        )
        if rule.action == "cancel" or not (rule.statuses or rule.errors or for_calls):
            continue
        attempts, backoff = (_key_of(retry, index, key) for key in ("max_attempts", "backoff"))
        fitting = _attempts_within(rule, total) + (others if rule.statuses else 0)
        if fitting < rule.max_attempts:
            message = (
                f"the waits leave room in total ({spell_duration(total)}) for only {fitting} of "
                f"{rule.max_attempts} attempts; lower max_attempts or backoff, or raise total"
            )
            yield [attempts, ("timeouts", "total"), backoff], message
        if rule.max_attempts >= MANY_ATTEMPTS and not rule.backoff.jitter:
            message = (
                f"{rule.max_attempts} attempts with no jitter bring clients back in waves; "
                "set jitter: 50%"
            )
            yield [(*backoff, "jitter")], message
        if rule.max_attempts >= MANY_ATTEMPTS and policy.budget is None:
            message = (
                f"{rule.max_attempts} attempts with no budget multiply the load of an outage; "
                "set budget: on"
            )
            yield [("budget",), attempts], message


def _key_of(retry: RetrySection, rule: int, key: str) -> KeyPath:
    """A rule's own key if it has one, or else the policy's."""
    is_own = rule < len(retry.rules) and retry.rules[rule].given(key)
    return ("retry", "rules", rule, key) if is_own else ("retry", key)


def _attempts_within(rule: Rule, total: float) -> int:
    """At best: every fault is instant, and jitter shortens every wait all it can."""
    attempts, waits, waited = 1 + (rule.action == "retry_now"), 1, 0.0
    while (
        attempts < rule.max_attempts and (waited := waited + rule.backoff.delay(waits, 1)) < total
    ):
        attempts, waits = attempts + 1, waits + 1
    return attempts
