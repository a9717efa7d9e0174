"""The pages for Prometheus, the orchestrator and the operator."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from retry_proxy import __version__
from retry_proxy.downstream.request import ClientLimits, DownstreamRequest
from retry_proxy.features.control.api import METHODS, ControlCalls, Token
from retry_proxy.features.control.overrides import Control
from retry_proxy.http.body import WHOLE, Body
from retry_proxy.http.matching import parameters
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Abort, Kind, Reason
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.health import Health, Replica
from retry_proxy.retry.policy import WireSettings
from retry_proxy.retry.route import Route
from retry_proxy.telemetry.metrics import CONTENT_TYPE, Metrics
from retry_proxy.telemetry.recorder import REASON, VIA, Recorder
from retry_proxy.telemetry.timings import HISTORY, STEP, Batch, count, quantiles

LATEST = 10  # seconds
IDLE = 75.0  # for a client to send a head, or to read on

_PAGES = ("/metrics", "/healthz", "/readyz", "/status")
_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
_JSON = {"Content-Type": "application/json; charset=utf-8"}
_WIRE = WireSettings(False, "wait", rewrite_urls=False, rewrite_cookies=False)

Status = dict[str, Any]


class Admin:
    """Is given every request to the admin listener."""

    client_limits = ClientLimits(header_size=64 * 1024, idle=IDLE, min_body_rate=None)

    def __init__(
        self,
        metrics: Metrics,
        is_ready: Callable[[], bool],
        control: Control,
        token: Token,
        settings_of: Callable[[str], Status],
    ) -> None:
        self._metrics = metrics
        self._is_ready = is_ready
        self._control = control
        self._calls = ControlCalls(control, token)
        self._settings_of = settings_of

    async def handle(self, request: DownstreamRequest) -> None:
        try:
            request.accept(_WIRE)
            response = await self._answer(request)
        except Abort as refusal:
            response = _refusal(refusal)
        try:
            request.respond(response, response.lines, IDLE)
            if response.length is None and request.method != "HEAD":
                async for piece in self._metrics.page():
                    request.write(piece)
                    await request.drain()
            await request.finish(WHOLE)
        except Abort:
            request.abort()

    def reject(self, request: DownstreamRequest, abort: Abort) -> None:
        with contextlib.suppress(Abort):
            request.respond(response := _refusal(abort), response.lines, IDLE)

    async def _answer(self, request: Request) -> Response:
        """Raises Abort. The metrics page has no length: it is written as it is made."""
        path = request.target.partition("?")[0]
        allowed = METHODS.get(path.removeprefix("/").partition("/")[0])
        if allowed is None and path not in ("/", *_PAGES):
            raise Abort(Reason.NO_ROUTE, "there is no such page", 404)
        if request.method not in (allowed or ("GET", "HEAD")):
            return Response.of(405, {"Allow": ", ".join(allowed or ("GET", "HEAD"))})
        if allowed:
            return Response.of(200, _JSON, json.dumps(await self._calls.obey(request)))
        if path == "/metrics":
            return Response(200, [(b"Content-Type", CONTENT_TYPE.encode())], Body(), phrase=b"OK")
        if path == "/status":
            report = await self._status("history" in parameters(request.target))
            # The encoder in C would hold the loop until it was done. This one lets go of the GIL.
            text = await asyncio.to_thread("".join, json.JSONEncoder().iterencode(report))
            return Response.of(200, _JSON, text + "\n")
        # Upstreams are left out on purpose: an unready pod could not even serve a fallback.
        if path == "/readyz" and not self._is_ready():
            return Response.of(503, _TEXT, "shutting down\n")
        words = {"/healthz": "ok", "/readyz": "ready", "/": "\n".join(_PAGES)}
        return Response.of(200, _TEXT, words[path] + "\n")

    async def _status(self, with_history: bool) -> Status:
        routes, store = [], self._metrics.store
        for recorder, route in list(self._metrics.routes.values()):
            routes.append(route_status(recorder, route, self._control))
            if with_history:  # for `check --against`
                routes[-1] |= _history(recorder, route)
                routes[-1]["settings"] = self._settings_of(recorder.route)
            await asyncio.sleep(0)
        return {
            "version": __version__,
            "ready": self._is_ready(),
            "last_reload_successful": self._metrics.last_reload_successful,
            "store": store and {"up": store.up, "members": store.members, "error": store.error},
            "routes": routes,
        }


def _refusal(abort: Abort) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"} if abort.status == 401 else {}
    return Response.of(abort.status or 400, _JSON | challenge, json.dumps({"error": abort.message}))


def route_status(recorder: Recorder, route: Route, control: Control) -> Status:
    admission, now = route.admission, route.clock.now()
    pause_ends = admission.pauses.ends(now) if admission.pauses else []
    minute, oldest = (
        recorder.requests.since(now - HISTORY),
        next(iter(recorder.in_flight.values()), None),
    )
    reasons: Counter[str | None] = Counter()
    for batch in minute:
        reasons[batch.key[REASON]] += batch.size
    requests, successes = reasons.total(), reasons.pop(None, 0)
    latest, attempts = (each.since(now - LATEST) for each in (recorder.requests, recorder.attempts))
    return {
        "name": recorder.route,
        "recent": {
            "seconds": HISTORY,
            "requests": requests,
            "success_rate": _share(successes, requests),
            "reasons": dict(reasons.most_common()),
        },
        "latest": _figures(latest, count(latest, lambda key: key[VIA]), attempts, now),
        "in_flight": len(recorder.in_flight),
        "oldest_in_flight_seconds": oldest and round(now - oldest, 3),
        "waiting": dict(recorder.waiting),
        "budget_tokens": admission.budget and round(admission.budget.tokens(now), 1),
        "paused_keys": admission.pauses and len(pause_ends),
        "paused_until": route.clock.date_of(max(pause_ends)) if pause_ends else None,
        "overrides": control.status(recorder.route),
        "injects_faults": "injected_faults_total" in route.series,
        "urls": [_url_status(endpoint, route, attempts) for endpoint in route.endpoints],
    }


def _url_status(endpoint: Endpoint, route: Route, attempts: list[Batch]) -> Status:
    health = endpoint.health
    own = [batch for batch in attempts if batch.key[0] == health.label]
    has_state = health.breaker is not None or health.forced is not None

    def condition(each: Health | Replica) -> Status:
        return {
            "breaker": each.state if has_state else "off",
            "since": route.clock.date_of(each.since) if has_state else None,
            "error": each.trouble(),
            "in_flight": each.in_flight,
        }

    return {
        "url": health.label,
        "fallback": endpoint not in route.admission.endpoints,
        **condition(health),
        "addresses": [
            {"address": at, **condition(each)} for at, each in health.replicas.items() if at
        ],
        "latest": _figures(own, count(own, lambda key: key[2] == "ok"), own, route.clock.now()),
    }


def _figures(ended: list[Batch], successes: int, attempts: list[Batch], now: float) -> Status:
    """Of a route's requests, or of a URL's attempts."""
    firsts = count(attempts, lambda key: key[1] in (Kind.FIRST, Kind.FALLBACK))
    p50, p99 = quantiles(ended, (0.5, 0.99)) if ended else (None, None)
    seconds = max(LATEST - STEP, now - ended[-1].began if ended else 0)  # batches are not split
    return {
        "rate": _share(count(ended), seconds),
        "success_rate": _share(successes, count(ended)),
        "retries": _share(count(attempts) - firsts, firsts),
        "p50": p50,
        "p99": p99,
    }


def _share(part: int, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _history(recorder: Recorder, route: Route) -> Status:
    since = route.clock.now() - HISTORY
    return {
        name: [
            Batch(round(began - since, 3), key, size, [round(time, 3) for time in times])
            for began, key, size, times in timings.since(since)
        ]
        for name, timings in (("requests", recorder.requests), ("attempts", recorder.attempts))
    }
