"""How `control` and `status` reach a running proxy. They read the same variables as `run`."""

import argparse
import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from retry_proxy.cli import CallFailed
from retry_proxy.config.problems import printable
from retry_proxy.config.settings import Settings, validated

TIMEOUT = 10.0

_WILDCARDS = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_NEEDS_TOKEN = "the token is missing or wrong; set RETRY_PROXY_ADMIN_TOKEN, or --admin-token-file"


def add_address(parser: argparse.ArgumentParser) -> None:
    text = "the proxy's admin listener (default: RETRY_PROXY_ADMIN_LISTEN, or 127.0.0.1:7071)"
    parser.add_argument("--admin-listen", metavar="HOST:PORT", help=text)


def settings_from(options: argparse.Namespace) -> Settings:
    """Raises ConfigError."""
    flags = {name: getattr(options, name, None) for name in ("admin_listen", "admin_token_file")}
    return validated({name: value for name, value in flags.items() if value is not None})


def status(settings: Settings, query: str = "") -> dict[str, Any]:
    """Raises CallFailed."""
    reply = call(settings, "GET", f"/status{query}")
    if any("latest" not in route for route in reply["routes"]):
        raise CallFailed("that proxy is too old for this command; read its /status")
    return reply


def call(
    settings: Settings, method: str, target: str, body: object = None, token: str | None = None
) -> dict[str, Any]:
    """Raises CallFailed. http.client is used since it ignores HTTP_PROXY, which may name us."""
    address = settings.admin_listen
    host = _WILDCARDS.get(address.host, address.host)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    stranger = CallFailed(f"{address} is no admin listener of retry-proxy; check the address")
    try:
        with closing(HTTPConnection(host, address.port, timeout=TIMEOUT)) as connection:
            connection.request(method, target, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            reply = json.load(response)
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise CallFailed(f"cannot reach {address}: {cause}; check the address") from None
    except (HTTPException, ValueError):
        raise stranger from None
    if isinstance(reply, dict) and isinstance(reply.get("error"), str):
        raise CallFailed(_NEEDS_TOKEN if response.status == 401 else printable(reply["error"]))
    if not isinstance(reply, dict) or "routes" not in reply:
        raise stranger
    return reply
