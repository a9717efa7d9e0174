"""What an operator may override. Each control is a changed setting of a compiled route."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from retry_proxy.config.compiled import RouteConfig, Upstream
from retry_proxy.config.section import ValueType, one_of
from retry_proxy.config.values import COUNT_OR_OFF, TIMEOUT_OR_OFF
from retry_proxy.protection.breaker import State
from retry_proxy.protection.throttle import ThrottleSettings


@dataclass(frozen=True, slots=True)
class Kind:
    """The values that one control takes, and the fields of a route that one of them changes."""

    type: ValueType
    takes: str  # in words
    fields: Callable[[RouteConfig, Any], dict[str, Any]]

    def read(self, value: object) -> str | None:
        """The value in its usual spelling; None if it is not one of this control's."""
        assert self.type.parse
        try:
            return (
                self.type.show(self.type.parse(str(value))) if type(value) in (str, int) else None
            )
        except ValueError:
            return None


def _attempt_timeout(route: RouteConfig, seconds: float | None) -> dict[str, Any]:
    timeouts = replace(route.policy.timeouts, attempt=seconds or inf)
    return {"policy": replace(route.policy, timeouts=timeouts)}


def _concurrency(route: RouteConfig, most: int | None) -> dict[str, Any]:
    throttle = replace(route.upstream.throttle or ThrottleSettings(None, 1, None), concurrency=most)
    return {"upstream": replace(route.upstream, throttle=throttle)}


CONTROLS = {
    "retries": Kind(one_of("off"), '"off"', lambda *_: {"retries_off": True}),
    "breaker": Kind(
        one_of(State.OPEN, State.CLOSED), '"open" or "closed"', lambda _, to: {"forced": to}
    ),
    "attempt_timeout": Kind(TIMEOUT_OR_OFF, 'a time such as "500ms", or "off"', _attempt_timeout),
    "concurrency": Kind(COUNT_OR_OFF, 'a number from 1 to 1000000, or "off"', _concurrency),
}


def with_overrides(
    routes: Iterable[RouteConfig], overrides: Iterable[tuple[str, str, str]]
) -> tuple[RouteConfig, ...]:
    """Each override is a route's name, a control and its value. A later one beats an earlier."""
    by_name = {route.name: route for route in routes}
    throttles = {}  # by upstream: all routes that name one share its throttle
    for name, control, value in overrides:
        route, kind = by_name[name], CONTROLS[control]
        assert kind.type.parse
        fields = kind.fields(route, kind.type.parse(value))
        by_name[name] = replace(route, overridden=(*route.overridden, control), **fields)
        if "upstream" in fields and route.upstream.name:
            throttles[route.upstream.name] = fields["upstream"].throttle

    def shared(upstream: Upstream) -> Upstream:
        return replace(upstream, throttle=throttles.get(upstream.name, upstream.throttle))

    for name, route in by_name.items() if throttles else ():
        if (fallback := route.fallback) and fallback.upstream:
            fallback = replace(fallback, upstream=shared(fallback.upstream))
        by_name[name] = replace(route, upstream=shared(route.upstream), fallback=fallback)
    return tuple(by_name.values())
