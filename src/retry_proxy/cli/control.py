"""Steer a running proxy during an incident. Without ROUTE, it is for every route.

  retry-proxy control orders --retries off --for 10m
  retry-proxy control orders --breaker open
  retry-proxy control orders --attempt-timeout off --concurrency 20
  retry-proxy control orders --end
  retry-proxy control --lift-pauses --fleet

The token comes from RETRY_PROXY_ADMIN_TOKEN, or from a file. The exit status is 1 if the proxy
refuses the call or cannot be reached.
"""

import argparse
from urllib.parse import quote

from retry_proxy.cli import admin_client
from retry_proxy.cli.flags import bad_flag
from retry_proxy.cli.status import describe_overrides
from retry_proxy.config.problems import printable
from retry_proxy.features.control.overrides import CONTROLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("route", nargs="?", metavar="ROUTE", help="the route's name")
    add("--retries", choices=["off"], help="stop all retries, hedges and resumes")
    add("--breaker", choices=["open", "closed"], help="force the breakers of the route's own URLs")
    add("--attempt-timeout", metavar="DURATION|off", help="override timeouts.attempt")
    add("--concurrency", metavar="N|off", help="override the upstream's throttle.concurrency")
    add("--for", dest="length", metavar="DURATION", help="how long those last (default: 15m)")
    add("--end", action="store_true", help="end the overrides")
    add("--lift-pauses", action="store_true", help="end the pauses that a Retry-After began")
    add("--fleet", action="store_true", help="reach every proxy that shares this one's store")
    admin_client.add_address(parser)
    text = "a file with the token (default: RETRY_PROXY_ADMIN_TOKEN_FILE)"
    add("--admin-token-file", metavar="FILE", help=text)


def main(options: argparse.Namespace) -> int:
    method, path, body = _call(options)
    if options.route is not None:
        path += f"/{quote(options.route, safe='', errors='surrogateescape')}"
    settings = admin_client.settings_from(options)
    target = f"{path}?fleet=true" if options.fleet else path
    reply = admin_client.call(settings, method, target, body, settings.token())
    for route in reply["routes"]:
        now = describe_overrides(route["overrides"]) or "no overrides"
        print(f"{printable(route['name'])}: {'pauses lifted' if options.lift_pauses else now}")
    return 0


def _call(options: argparse.Namespace) -> tuple[str, str, dict[str, str]]:
    body = {name: value for name in CONTROLS if (value := getattr(options, name)) is not None}
    if bool(body) + options.end + options.lift_pauses != 1:
        raise bad_flag(
            "control", "give overrides such as --retries off, or --end, or --lift-pauses"
        )
    if options.length is not None:
        if not body:
            raise bad_flag("--for", "this is the length of an override; add one")
        body["for"] = options.length
    return "PUT" if body else "DELETE", "/pauses" if options.lift_pauses else "/control", body
