"""The pages for Prometheus, the orchestrator and the operator."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiohttp import web

from retry_proxy import __version__
from retry_proxy.config.compiled import RouteConfig
from retry_proxy.features.control.api import ControlCalls, Token
from retry_proxy.features.control.overrides import Control
from retry_proxy.http.outcome import Kind
from retry_proxy.protection.endpoint import Endpoint
from retry_proxy.protection.health import Health, Replica
from retry_proxy.retry.route import Route
from retry_proxy.telemetry.metrics import CONTENT_TYPE, Metrics
from retry_proxy.telemetry.recorder import REASON, VIA, Recorder
from retry_proxy.telemetry.timings import HISTORY, STEP, Batch, count, quantiles

LATEST = 10  # seconds

Status = dict[str, Any]


def admin_app(
    metrics: Metrics,
    is_ready: Callable[[], bool],
    control: Control,
    token: Token,
    settings_of: Callable[[str], Status],
) -> web.Application:
    async def index(_: web.Request) -> web.Response:
        return web.Response(text="/metrics\n/healthz\n/readyz\n/status\n")

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        # Upstreams are left out on purpose: an unready pod could not even serve a fallback.
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(status=503, text="shutting down\n")

    async def page(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            if request.method != "HEAD":
                async for piece in metrics.page():
                    await response.write(piece)
        return response

    async def status(request: web.Request) -> web.Response:
        routes = []
        for recorder, route in list(metrics.routes.values()):
            routes.append(route_status(recorder, route, control))
            if "history" in request.query:  # for `check --against`
                since = route.clock.now() - HISTORY
                routes[-1]["requests"] = recorder.requests.since(since)
                routes[-1]["attempts"] = recorder.attempts.since(since)
                routes[-1]["settings"] = settings_of(recorder.route)
            await asyncio.sleep(0)
        store = metrics.store
        report = {
            "version": __version__,
            "ready": is_ready(),
            "last_reload_successful": metrics.last_reload_successful,
            "store": store and {"up": store.up, "members": store.members, "error": store.error},
            "routes": routes,
        }
        # The encoder in C would hold the loop until it was done. This one lets go of the GIL.
        encoder = json.JSONEncoder(default=lambda times: [round(each, 3) for each in times])
        text = await asyncio.to_thread("".join, encoder.iterencode(report))
        return web.Response(text=text + "\n", content_type="application/json")

    app = web.Application()
    handlers = {"": index, "metrics": page, "healthz": healthz, "readyz": readyz, "status": status}
    app.add_routes(web.get(f"/{name}", handler) for name, handler in handlers.items())
    app.add_routes(ControlCalls(control, token).routes())
    return app


def route_status(recorder: Recorder, route: Route, control: Control) -> Status:
    admission, now = route.admission, route.clock.now()
    pause_ends = admission.pauses.ends(now) if admission.pauses else []
    oldest = next(iter(recorder.in_flight.values()), None)
    reasons: Counter[str | None] = Counter()
    for batch in recorder.requests.since(now - HISTORY):
        reasons[batch.key[REASON]] += batch.size
    requests, successes = reasons.total(), reasons.pop(None, 0)
    latest, attempts = (each.since(now - LATEST) for each in (recorder.requests, recorder.attempts))
    # Batches are not split, and a route's first one may be recent.
    began = min((each[-1].began for each in (latest, attempts) if each), default=now)
    is_new = count(latest) == recorder.requests.count_by(VIA).total()
    seconds = max(STEP if is_new else LATEST - STEP, now - began)
    return {
        "name": recorder.route,
        "recent": {
            "seconds": HISTORY,
            "requests": requests,
            "success_rate": _share(successes, requests),
            "reasons": dict(reasons.most_common()),
        },
        "latest": _figures(latest, count(latest, lambda key: key[VIA]), attempts, seconds),
        "in_flight": len(recorder.in_flight),
        "oldest_in_flight_seconds": oldest and round(now - oldest, 3),
        "waiting": dict(recorder.waiting),
        "budget_tokens": admission.budget and round(admission.budget.tokens(now), 1),
        "paused_keys": admission.pauses and len(pause_ends),
        "paused_until": route.clock.date_of(max(pause_ends)) if pause_ends else None,
        "overrides": control.status(recorder.route),
        "injects_faults": isinstance(route.config, RouteConfig) and bool(route.config.inject),
        "urls": [_url_status(endpoint, route, attempts, seconds) for endpoint in route.endpoints],
    }


def _url_status(endpoint: Endpoint, route: Route, attempts: list[Batch], seconds: float) -> Status:
    health = endpoint.health
    own = [batch for batch in attempts if batch.key[0] == health.label]
    has_state = health.settings.breaker is not None or health.forced is not None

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
        "latest": _figures(own, count(own, lambda key: key[2] == "ok"), own, seconds),
    }


def _figures(ended: list[Batch], successes: int, attempts: list[Batch], seconds: float) -> Status:
    """Of a route's requests, or of a URL's attempts."""
    firsts = count(attempts, lambda key: key[1] in (Kind.FIRST, Kind.FALLBACK))
    p50, p99 = quantiles(ended, (0.5, 0.99)) if ended else (None, None)
    return {
        "rate": _share(count(ended), seconds),
        "success_rate": _share(successes, count(ended)),
        "retries": _share(count(attempts) - firsts, firsts),
        "p50": p50,
        "p99": p99,
    }


def _share(part: int, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None
