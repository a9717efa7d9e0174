"""An operator's commands, from a call or through the store. An override is a changed setting."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any, NamedTuple, Protocol

from retry_proxy.config.compiled import RouteConfig, Upstream
from retry_proxy.config.section import ValueType, one_of
from retry_proxy.config.values import COUNT_OR_OFF, TIMEOUT_OR_OFF
from retry_proxy.net.timer import Clock, Timer
from retry_proxy.protection.breaker import State
from retry_proxy.protection.throttle import ThrottleSettings
from retry_proxy.retry.route import Route
from retry_proxy.store.store import Store
from retry_proxy.store.topic import Notice, Topic
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.metrics import Metrics, Rows, family
from retry_proxy.telemetry.recorder import Recorder

LONGEST = 7 * 24 * 3600.0  # of an override


class Kind(NamedTuple):
    """The values that one control takes, and the fields of a route that one of them changes."""

    type: ValueType
    takes: str  # in words
    fields: Callable[[RouteConfig, Any], dict[str, Any]]

    def read(self, value: object) -> str | None:
        """The value in its usual spelling; None if it is not one of this control's."""
        with suppress(ValueError):
            if type(value) in (str, int):
                return self.type.show(self.type.parse(str(value)))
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


class Fleet(Protocol):
    """The proxies that share a store with this one."""

    store: Store

    async def lift(self, route: str | None) -> None: ...


class Override(NamedTuple):
    """The value that an operator has given one control."""

    value: str | None  # None exempts one route from an override of all
    until: float
    serial: int  # where a route's own and that of all routes differ, the later one counts


@family("gauge", "control", help="1 while an operator's override is in force, else 0.")
def override_active(_: Recorder, route: Route) -> Rows:
    assert isinstance(route.config, RouteConfig)
    yield from (((control,), control in route.config.overridden) for control in CONTROLS)


class Control:
    """Obeys commands, and keeps each override in force until its end.

    A route of None stands for every route, those that a later reload adds too.
    """

    def __init__(self, clock: Clock, metrics: Metrics, log: Log, apply: Callable[[], None]) -> None:
        """`apply` is to put the routes in force anew, as `overridden` then gives them."""
        self.metrics = metrics
        self._apply = apply
        self.fleet: Fleet | None = None
        self._clock = clock
        self._log = log
        self._set: dict[tuple[str | None, str], Override] = {}  # by route and control
        self._serials = count()
        self._timer = Timer(clock.loop, self._refresh)
        self._sender = secrets.token_hex(8)

    def follow(self, fleet: Fleet | None) -> None:
        self.fleet = fleet
        if fleet is not None:
            Topic(fleet.store, "control").listen(self._hear)

    async def give(self, command: Notice, lasts: float, to_fleet: bool) -> None:
        """Raises StoreError, and has then changed nothing here.

        A command has an `action` (override, end or lift), a `route` and `values`. The store holds
        it in this form, so other releases must be able to read it.
        """
        if to_fleet and (fleet := self.fleet) is not None:
            if command["action"] == "lift":
                await fleet.lift(command["route"])  # or a later proxy would hear of them anew
            await Topic(fleet.store, "control").post(command | {"sender": self._sender}, lasts)
        self._obey(command, self._clock.now() + lasts, "call")
        self._refresh()

    def status(self, route: str) -> dict[str, Any]:
        return {
            control: {"value": each.value, "until": self._clock.date_of(each.until)}
            for control, each in self._of(route).items()
        }

    def overridden(self, routes: Sequence[RouteConfig]) -> tuple[RouteConfig, ...]:
        """The file's routes, with the overrides in force."""
        found = sorted(
            (each.serial, route.name, control, str(each.value))
            for route in routes
            for control, each in self._of(route.name).items()
        )
        return with_overrides(routes, (each[1:] for each in found))

    def _end(self, route: str | None, source: str) -> None:
        for control in CONTROLS:
            keys = [key for key in self._set if key[1] == control and route in (None, key[0])]
            values = [self._set.pop(key).value for key in keys]
            if (of_all := self._set.get((None, control))) is not None:
                self._set[route, control] = Override(None, of_all.until, next(self._serials))
            if any(values) or of_all:
                self._report(route, control, "ended", source)

    def _hear(self, notice: Notice, until: float) -> None:
        if notice["sender"] != self._sender:
            self._obey(notice, min(until, self._clock.now() + LONGEST), "fleet")
            self._timer.set(self._clock.now())  # so a run of notices is put in force once

    def _obey(self, command: Notice, until: float, source: str) -> None:
        action, route, left = command["action"], command["route"], until - self._clock.now()
        if action == "override":  # controls that are not named stay as they are
            for control, given in dict(command["values"]).items():
                # A later release may have controls and values that this one lacks.
                if control in CONTROLS and (value := CONTROLS[control].read(given)):
                    self._set.pop((route, control), None)
                    if left > 0:
                        self._set[route, control] = Override(value, until, next(self._serials))
                        self._report(route, control, value, source, round(left * 1000))
        elif action == "end":
            self._end(route, source)
        elif action == "lift" and left > 0:
            for name, (_, each) in self.metrics.routes.items():
                if route in (None, name):
                    each.admission.live.lift_pauses()
            self._report(route, "pause", "lifted", source)

    def _of(self, route: str) -> dict[str, Override]:
        found = {}
        for control in CONTROLS:
            both = filter(None, (self._set.get((each, control)) for each in (route, None)))
            if (latest := max(both, key=lambda each: each.serial, default=None)) and latest.value:
                found[control] = latest
        return found

    def _refresh(self) -> None:
        """End the overrides that have run out, and put the others in force."""
        now = self._clock.now()
        for (route, control), each in list(self._set.items()):
            if each.until <= now:
                del self._set[route, control]
                if each.value:
                    self._report(route, control, "ended", "expiry")
        self._timer.set(min((each.until for each in self._set.values()), default=inf))
        self._apply()

    def _report(
        self, route: str | None, control: str, value: str, source: str, lasts: int | None = None
    ) -> None:
        fields = {"route": route, "control": control, "value": value, "source": source}
        self._log.event("warning", "control_changed", **fields, duration_ms=lasts)
