"""The calls that steer the proxy: who may make them, and what they may say."""

import hashlib
import hmac
import json
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from retry_proxy.config import units
from retry_proxy.config.problems import suggest
from retry_proxy.features.control.overrides import CONTROLS, LONGEST, Control
from retry_proxy.http.heads import encode
from retry_proxy.store.client import StoreError

USUAL_LENGTH = "15m"
LIFT_LASTS = 10.0  # a proxy that hears of it later has pauses that began after it
LARGEST_BODY = 4096

_EXAMPLE = '{"retries": "off", "for": "10m"}'

Token = Callable[[], str | None]  # None if there is no such setting. Raises ValueError.


class Refusal(web.HTTPException):
    """Why a call is not obeyed. It never quotes the call, which could hold the token."""

    def __init__(self, status: int, message: str) -> None:
        self.status_code, body = status, json.dumps({"error": message})
        challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        super().__init__(headers=challenge, text=body, content_type="application/json")


class ControlCalls:
    """Checks a call to the admin listener, and turns it into a command."""

    def __init__(self, control: Control, token: Token) -> None:
        self._control = control
        self._token = token

    def routes(self) -> list[web.RouteDef]:
        calls = (("PUT", "/control"), ("DELETE", "/control"), ("DELETE", "/pauses"))
        return [
            web.route(method, path + tail, self._handle)
            for method, path in calls
            for tail in ("", "/{route:(?s:.*)}")
        ]

    async def _handle(self, request: web.Request) -> web.Response:
        self._authorize(request)
        to_fleet, route = self._is_for_fleet(request), self._route(request)
        if request.method == "PUT":
            action, (values, lasts) = "override", _override(await _body(request))
        elif request.path.startswith("/pauses"):
            action, values, lasts = "lift", {}, LIFT_LASTS
        else:
            action, values, lasts = "end", {}, 0.0
        command = {"action": action, "route": route, "values": values}
        try:
            await self._control.give(command, lasts, to_fleet)
        except StoreError as error:
            message = f"the store did not confirm the call ({error}); repeat it, or call each proxy"
            raise Refusal(503, message) from None
        names = (name for name in self._control.metrics.routes if route in (None, name))
        routes = [{"name": name, "overrides": self._control.status(name)} for name in names]
        return web.json_response({"routes": routes})

    def _authorize(self, request: web.Request) -> None:
        try:
            token = self._token()
        except ValueError as error:
            raise Refusal(403, f"the proxy has no usable admin_token_file: {error}") from None
        if token is None:
            raise Refusal(403, "this listener is read-only; start the proxy with an admin_token")
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        # Digests, so that the time taken does not tell the token's length either.
        digests = (hashlib.sha256(encode(each)).digest() for each in (given.strip(), token))
        if not hmac.compare_digest(*digests) or scheme.lower() != "bearer":
            raise Refusal(401, "the token is missing or wrong; send Authorization: Bearer TOKEN")

    def _is_for_fleet(self, request: web.Request) -> bool:
        if list(request.query.items()) not in ([], [("fleet", "true")], [("fleet", "false")]):
            raise Refusal(400, "the only parameter is fleet=true")
        to_fleet = request.query.get("fleet") == "true"
        if to_fleet and self._control.fleet is None:
            raise Refusal(409, "there is no store to reach a fleet through; call each proxy")
        return to_fleet

    def _route(self, request: web.Request) -> str | None:
        """An empty name is refused: a script's unset variable must not reach every route."""
        route, names = request.match_info.get("route"), self._control.metrics.routes
        if route is not None and route not in names:
            raise Refusal(404, f"there is no such route; {suggest(route, names)}")
        return route


async def _body(request: web.Request) -> object:
    try:
        return json.loads(await request.clone(client_max_size=LARGEST_BODY).read())
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(413, f"the body is too large; expected JSON such as {_EXAMPLE}") from None
    except (ValueError, RecursionError, web.RequestPayloadError):
        raise Refusal(400, f"the body is not JSON; expected, for example, {_EXAMPLE}") from None


def _override(body: object) -> tuple[dict[str, str], float]:
    if not isinstance(body, dict):
        raise Refusal(400, f"the body is not a JSON object; expected, for example, {_EXAMPLE}")
    length = body.pop("for", USUAL_LENGTH)
    for name, value in body.items():
        if name not in CONTROLS:
            raise Refusal(400, f"a key is unknown; {suggest(name, [*CONTROLS, 'for'])}")
        body[name], takes = CONTROLS[name].read(value), CONTROLS[name].takes
        if body[name] is None:
            raise Refusal(400, f"{name} can be set to {takes}; to end an override, use DELETE")
    if not body:
        raise Refusal(400, f"this overrides nothing; add one of {', '.join(CONTROLS)}")
    with suppress(ValueError):
        if (lasts := units.positive_duration(str(length).strip())) <= LONGEST:
            return body, lasts
    raise Refusal(400, 'for is a time with its unit, above 0 and up to a week, such as "10m"')
