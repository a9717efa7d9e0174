"""Show what would happen to one request: its route, its settings, and a timeline for each fault.

  retry-proxy explain retry-proxy.yaml GET /orders/42
  retry-proxy explain retry-proxy.yaml POST http://shop/orders -H 'Idempotency-Key: 1'
  retry-proxy explain retry-proxy.yaml POST /graphql --body @query.json --response-body @error.json
  retry-proxy explain retry-proxy.yaml POST /shop.Orders/GetOrder --grpc-status aborted

Nothing is sent. The timelines come from the engine that serves traffic, run in virtual time.
Header values, base paths, queries, bodies and whatever came from a variable are not shown.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from retry_proxy.advice.explain import Explanation
from retry_proxy.advice.timeline import Timeline, spell_wait
from retry_proxy.cli import terminal
from retry_proxy.cli.flags import add_grpc_flags, bad_flag, flag_type, grpc_error
from retry_proxy.config import units
from retry_proxy.config.load import load_file
from retry_proxy.config.problems import printable
from retry_proxy.config.values import LARGEST_PEEK, TOKEN, parse_method
from retry_proxy.http import grpc, heads, paths
from retry_proxy.http.messages import Body, Request, Response
from retry_proxy.net.url import encode_path

_ANSWERS = {
    "upstream": "the upstream's last response",
    "error": "the proxy's own error",
    "fallback_upstream": "the fallback upstream's response",
    "fallback_static": "the static fallback",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, status = parser.add_argument, flag_type(partial(units.integer, least=200, most=599))
    add("file", type=Path, metavar="FILE", help="the YAML file")
    add("method", type=flag_type(parse_method), metavar="METHOD", help="such as GET")
    text = "a path, or a URL to give a Host too, or the port of a route's own listener"
    add("url", type=flag_type(_target), metavar="URL", help=text)
    header: dict[str, Any] = {"action": "append", "default": [], "metavar": "'NAME: VALUE'"}
    header["type"] = flag_type(_header)
    body: dict[str, Any] = {"type": _body, "metavar": "TEXT|@FILE"}
    add("-H", "--header", **header, help="a request header; may be repeated")
    add("-d", "--body", **body, help="the request's body")
    add("--absolute", action="store_true", help="send the whole URL, as with HTTP_PROXY")
    text = "show how the rules judge a sample response; 200 if only its other parts are given"
    add("--response", type=status, metavar="STATUS", help=text)
    add("--response-header", **header, help="its header; may be repeated")
    add("--response-body", **body, help="its body, compressed if a header says so")
    add_grpc_flags(parser, "send the request as a gRPC call", "the sample response's gRPC status")
    add("--json", action="store_true", help="print the result as JSON")


def main(options: argparse.Namespace) -> int:
    if options.absolute and not options.url[0]:
        raise bad_flag("--absolute", "this needs a whole URL, such as http://shop/orders")
    if grpc_error(options) and options.method != "POST":
        raise bad_flag("METHOD", "a gRPC call is a POST; write that")
    if grpc_error(options) and not _request(options).is_grpc:
        raise bad_flag("--header", "a call's Content-Type is application/grpc; leave it out")
    response, answered = None, options.response_header
    if options.grpc_status:
        if options.response not in (None, 200):
            raise bad_flag("--response", "a gRPC status comes only with 200; leave this out")
        answered = [*grpc.trailers_only(options.grpc_status).fields, *answered]
    if options.response or answered or options.response_body is not None:
        body = options.response_body or b""
        response = Response(options.response or 200, answered, body, len(body))
    port = options.url[0].rpartition(":")[2]
    found = Explanation(load_file(options.file), partial(_request, options), response, port)
    if options.json:
        print(json.dumps(_as_json(found), indent=2))
    else:
        print(*_lines(found), sep="\n")
    return 0


def _request(options: argparse.Namespace) -> Request:
    host, target = options.url
    fields = [*options.header, (b"Host", heads.encode(host or "localhost"))]  # the first wins
    if grpc_error(options) and all(name.lower() != b"content-type" for name, _ in fields):
        fields.append(grpc.CONTENT_TYPE)
    request = Request(options.method, target, fields, host if options.absolute else None)
    request.hop_by_hop = heads.named_by(heads.encode(request.header("connection") or ""))
    request.is_grpc = grpc.is_grpc(request.header("content-type"))
    if options.body:
        request.body, request.length = Body(whole=options.body), len(options.body)
    return request


def _as_json(found: Explanation) -> dict[str, object]:
    if not found.timelines:
        return found.facts.fields
    return found.facts.fields | {
        "response": found.response and found.response.fields,
        "settings": found.settings,
        "faults": [asdict(each) for each in found.timelines],
    }


def _lines(found: Explanation) -> Iterator[str]:
    yield from _table(found.facts.title, found.facts.rows)
    if found.response:
        yield from ("", *_table(found.response.title, found.response.rows))
    if not found.timelines:
        return
    rows = [(each["key"], each["source"], each["value"]) for each in found.settings]
    yield from ("", *_table("Settings", rows))
    yield "\nIf every attempt meets the same fault, with each wait at its longest:"
    alike: dict[tuple[str, ...], list[str]] = {}
    for each in found.timelines:
        lines = (f"  {at:>9}   {text}" for at, text in _moments(each))
        alike.setdefault(tuple(lines), []).append(each.fault)
    for shown, faults in alike.items():
        yield from ("", terminal.paint(printable("; ".join(faults)), "bold"), *shown)


def _table(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield terminal.paint(printable(title), "bold")
    cells = [[printable(cell) for cell in row] for row in rows]
    yield from (f"  {line}" for line in terminal.table(cells, left=3))


def _moments(timeline: Timeline) -> Iterator[tuple[str, str]]:
    """A row for each attempt with the waits after it, then the ending."""
    rows: list[tuple[float, list[str]]] = []
    attempts = 0
    for step in timeline.steps:
        took = spell_wait(step.seconds)
        if step.event == "attempt":
            attempts += 1
            kind = "" if step.kind in ("first", "retry") else f" ({step.kind})"
            rows.append((step.at, [f"attempt {attempts}{kind}{f' for {took}' * (took != '0s')}"]))
        else:
            rows = rows or [(step.at, [])]
            rows[-1][1].append(f"{step.kind} {took}")
    yield from ((spell_wait(at), ", then ".join(parts)) for at, parts in rows)
    if timeline.seconds is None:
        return
    ending = f"stops with {timeline.reason}; the client gets {_ANSWERS[timeline.answer]}"
    ending = ending if timeline.reason else "still waiting, and not followed further"
    yield spell_wait(timeline.seconds), ending
    if (worst := timeline.worst_case_seconds) is None:
        yield "", f"at worst, {spell_wait(worst)}"
    elif worst > timeline.seconds:
        yield spell_wait(worst), "at worst"


def _target(text: str) -> tuple[str, str]:
    """The host, if there is one, and the target as a client would send it."""
    host, target = paths.split_absolute(text) or ("", text)
    if not target.startswith("/"):
        raise ValueError("expected a path or a URL, such as /orders or http://shop/orders")
    return host, encode_path(target.partition("#")[0])


def _header(text: str) -> heads.Field:
    name, colon, value = text.partition(":")
    if not (colon and TOKEN.fullmatch(name)):
        raise ValueError("expected 'Name: value', in quotes")
    return name.encode(), heads.encode(value.strip())


def _body(text: str) -> bytes:
    """Of a file, no more is read than it takes to know that it is too large for any rule."""
    if not text.startswith("@"):
        return heads.encode(text)
    try:
        with Path(text[1:]).open("rb") as file:
            return file.read(LARGEST_PEEK + 1)
    except OSError as error:
        message = f"cannot read the file: {error.strerror}; check the path"
        raise argparse.ArgumentTypeError(message) from None
