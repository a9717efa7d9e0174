"""What each feature costs, on against off, and how work grows with what a peer sends.

All is in instructions, counted as in `counts`. Those of the kernel are left out, so a ratio here
is higher than the same ratio of CPU time.
"""

import contextlib
import gzip
import itertools
import json
import os
import signal
import tempfile
from dataclasses import dataclass, field, replace
from unittest import mock

from tests.support.process import until
from tests.support.upstream import Upstream, response_bytes
from tests.support.wire import Client, chunk, head, request_bytes
from tests.tools.bench import counts
from tests.tools.bench.figures import Goal, Result, require
from tests.tools.bench.rig import SMALL, route
from tests.tools.bench.tracing import Sink
from tests.tools.peers.proxies import BASELINE, OURS, TITLES

USUAL = {"User-Agent": "bench/1.0", "Accept": "*/*", "Authorization": "Bearer " + "0123abcd" * 6}
JSON, CHUNKED = {"Content-Type": "application/json"}, {"Transfer-Encoding": "chunked"}
UNIQUE = b"########"  # in a request, it is replaced by a number that is never repeated
LARGE_HEADS = {"header_size": "256KiB"}
_serials = itertools.count()


def get(target="/items/1", headers=()):
    return request_bytes("GET", target, [*USUAL.items(), *dict(headers).items()])


def post(body=SMALL, headers=JSON, method="POST"):
    return request_bytes(method, "/items", USUAL | headers, body)


@dataclass(frozen=True)
class Load:
    """One exchange, repeated through one file."""

    request: bytes = get()
    response: bytes = response_bytes(200, SMALL)
    keys: dict = field(default_factory=dict)  # of the route
    earlier: tuple = ()  # the matches of the routes before it
    api_keys: int = 0  # each of which makes a URL of its own
    connections: int = 16
    turns: int = 4

    def file(self, url):
        entries = [
            {"url": url, "name": f"key-{n}", "request_headers": {"set": {"X-Api-Key": str(n)}}}
            for n in range(self.api_keys)
        ]
        routes = [route("origin", name=f"r{n}", match=each) for n, each in enumerate(self.earlier)]
        return {
            "upstreams": {"origin": {"urls": entries or [url], "pool": counts.LASTING}},
            "routes": [*routes, route("origin", **self.keys)],
            "limits": LARGE_HEADS,
        }


class Counter:
    """One proxy under callgrind, which is reloaded with the file of each load."""

    def __init__(self, stack, checkout):
        self._upstream = stack.enter_context(Upstream(self._answer))
        state = stack.enter_context(tempfile.TemporaryDirectory())
        self._file, self._counted = Load().file(self._upstream.url), {}
        with mock.patch.dict(os.environ, XDG_STATE_HOME=state):
            self._server = stack.enter_context(counts.under_callgrind(self._file, checkout))

    def count(self, load):
        """The instructions for each exchange."""
        if repr(load) not in self._counted:
            self._use(load)
            with contextlib.ExitStack() as stack:
                clients = [Client(self._server.port) for _ in range(load.connections)]
                for each in clients:
                    stack.enter_context(each).socket.settimeout(300)
                totals = counts.totals(self._server, lambda: self._exchange(clients, load))
            self._counted[repr(load)] = totals["Ir"] / (load.connections * load.turns)
        return self._counted[repr(load)]

    def _use(self, load):
        self._response, server = load.response, self._server
        if (file := load.file(self._upstream.url)) != self._file:
            counts.control(server, "--instr=off")
            self._file, before = file, server.output().count("config_reloaded")
            server.file.write_text(json.dumps(file))
            server.process.send_signal(signal.SIGHUP)
            until(lambda: server.output().count("config_reloaded") > before, 300)
            require('"failure"' not in server.output(), f"a file was refused: {server.output()}")

    def _exchange(self, clients, load):
        for _ in range(load.turns):
            for each in clients:
                each.send(load.request.replace(UNIQUE, b"%08d" % next(_serials)))
            statuses = {each.read_response().status for each in clients}
            require(statuses == {int(load.response.split()[1])}, f"the statuses were {statuses}")

    def _answer(self, peer, request):
        peer.read_body(request)
        self._upstream.requests.clear()
        peer.send(self._response)
        return True


def _compare(rig, pairs, heading, count_pair=None):
    """Each of `pairs` has two loads, and the most that the second may cost against the first."""
    rows, goals = [], []
    for name, checkout in (
        {OURS: None} | ({BASELINE: rig.baseline} if rig.baseline else {})
    ).items():
        with contextlib.ExitStack() as stack:
            counter = None if count_pair else Counter(stack, checkout)
            for what, (*loads, most) in pairs.items():
                one, other = map(counter.count, loads) if counter else count_pair(checkout, *loads)
                figures = f"{one / 1000:,.0f}", f"{other / 1000:,.0f}", f"{other / one:.2f}"
                rows.append([what, TITLES[name], *figures])
                if most and name == OURS:
                    goals.append(Goal(what, other / one, "{:.2f} times", most=most))
    rows.sort(key=lambda row: list(pairs).index(row[0]))
    return Result(["Thousands of instructions", "Proxy", *heading, "Times"], rows, goals)


def _on(load, most=None, **keys):
    return load, replace(load, keys=keys), most


def _retry(**keys):
    return {"policy": {"retry": keys}}


def _items(count):
    items = [{"id": n, "name": f"item {n}", "price": n * 1.25, "tags": ["a"]} for n in range(count)]
    return json.dumps({"data": {"items": items}, "errors": None}).encode()


def _chat(count):
    message = {"role": "user", "content": "Some words, a caf\xe9 and more.\n" * 6}
    return json.dumps({"messages": [message] * count, "model": "small"}).encode()


def _query(count):
    fields = (
        f'f{n}: item(id: "{n}", first: $n) {{ id name owner {{ id }} }}' for n in range(count)
    )
    text = f"query Q{UNIQUE.decode()}($n: Int) {{ {' '.join(fields)} }}"
    return json.dumps({"query": text, "variables": {"n": 1}}).encode()


def _fields(count, name="X-Field-{}", value="some value"):
    return [(name.format(n), value.format(n)) for n in range(count)]


def _chunks(count, data=b"x" * 40, trailers=()):
    return chunk(data) * count + head("0", trailers)


def _chunked(body, headers=()):
    return head("HTTP/1.1 200 OK", CHUNKED | dict(headers)) + body


_THROTTLED = {"statuses": [200], "json": "errors[?extensions.code=='THROTTLED'] || error"}
RULE, GRAPHQL = _retry(rules=[{"when": _THROTTLED}]), _retry(safe_when=[{"graphql": "query"}])
SAFE_WHEN = _retry(safe_when=[{"json": "model=='small'"}])
DEDUPE, KEY = {"policy": {"dedupe": "on"}}, {"Idempotency-Key": UNIQUE.decode()}
LAST_GOOD = {"fallback": {"last_good": {"max_age": "1m"}}}


def bodies(rig):
    """Instructions for the features that read bodies, and for small chunks"""
    pairs = {}
    for size, items, messages in (("1 KB", 16, 4), ("50 KB", 800, 220)):
        answered, asked = (
            Load(response=response_bytes(200, _items(items))),
            Load(post(_chat(messages))),
        )
        pairs[f"A JSON rule, {size}"] = _on(answered, **RULE)
        pairs[f"pause.json, {size}"] = _on(asked, policy={"pause": {"json": "model"}})
        pairs[f"safe_when.json, {size}"] = _on(asked, **SAFE_WHEN)
    pairs["graphql, a new document of 600 B"] = _on(Load(post(_query(11))), 4, **GRAPHQL)
    pairs["graphql, a new document of 6 KB"] = _on(Load(post(_query(105))), **GRAPHQL)
    download = Load(response=_chunked(_chunks(5000)), connections=2, turns=2)
    upload = Load(post(_chunks(5000), CHUNKED, "PUT"), connections=2, turns=2)
    pairs["5,000 chunks of 40 B, up against down"] = download, upload, 3
    return _compare(rig, pairs, ["Off", "On"])


def callers(rig):
    """Instructions for the features that tell callers apart, and for a pool of keys"""
    many, large = dict(_fields(67)), SMALL * 50
    by_url = Load(keys={"policy": {"pause": {"scope": "url"}}}, api_keys=20)
    pairs = {
        "70 headers, against 4": (Load(), Load(get(headers=many)), None),
        "A pool of 20 keys": (Load(), by_url, None),
        "Dedupe, 1 KB": _on(Load(post(SMALL, KEY)), **DEDUPE),
        "Dedupe, 50 KB": _on(Load(post(large, KEY), response_bytes(200, large)), **DEDUPE),
        "Dedupe, 70 headers": _on(Load(post(SMALL, KEY | many)), **DEDUPE),
        "last_good, 1 KB": _on(Load(), **LAST_GOOD),
        "last_good, 50 KB": _on(Load(response=response_bytes(200, large)), **LAST_GOOD),
        "last_good, 70 headers": _on(Load(get(headers=many)), **LAST_GOOD),
    }
    return _compare(rig, pairs, ["Off", "On"])


def regexes(rig):
    """Instructions for the first and the last of 1,000 routes that differ only by regex"""
    *earlier, own = ({"regex": rf"^/v\d+/service-{n}/items/\d+$"} for n in range(1000))
    first = Load(
        get("/v1/service-0/items/1"), keys={"match": own}, earlier=tuple(earlier), turns=16
    )
    last = replace(first, request=get("/v1/service-999/items/1"))
    return _compare(rig, {"1,000 regex routes": (first, last, 1.2)}, ["First", "Last"])


def spans(rig):
    """Instructions for tracing. At 1%, too few spans are made for a batch to be exported"""

    def count(checkout, share):
        with contextlib.ExitStack() as stack:
            sink = stack.enter_context(Sink())
            variables = sink.variables(share) | {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
            with mock.patch.dict(os.environ, variables if share else {}):
                counter = Counter(stack, checkout)
            # With every request sampled, 256 fill one batch of the export.
            return counter.count(Load(connections=64, turns=16 if share == 0.01 else 4))

    pairs = {"Tracing, 1% sampled": (0, 0.01, None), "Tracing, all sampled": (0, 1, None)}
    return _compare(rig, pairs, ["Off", "On"], lambda tree, *both: [count(tree, n) for n in both])


def _answered(headers, body=b"", status=200, **keys):
    return Load(response=response_bytes(status, body, headers), keys=keys)


def _form(count):
    headers = KEY | {"Content-Type": "multipart/form-data; boundary=b"}
    return Load(post(b"--b\r\n\r\nx\r\n" * count, headers), keys=DEDUPE)


def _events(body):
    return Load(response=_chunked(body, {"Content-Type": "text/event-stream"}), keys=RULE)


_STRIPPED = {"match": {"prefix": "/items", "regex": "/items/"}, "strip_prefix": True}
_BY_QUERY = {"match": {"query": {"a0": "*"}}}
# Each is given a usual count, and then ten times that.
GROWING = {
    "Request headers": lambda n: Load(get(headers=_fields(n // 4)), keys=LAST_GOOD),
    "Names in Connection": lambda n: Load(
        get(headers=[*_fields(n // 4), ("Connection", ",".join(dict(_fields(n // 4))))])
    ),
    "Cookies": lambda n: Load(get(headers={"Cookie": "a=1; " * n}), keys=LAST_GOOD),
    "A long header name": lambda n: Load(get(headers={"x-b3-" * n + "key": "1"}), keys=LAST_GOOD),
    "A signature": lambda n: Load(post(b"", KEY | {"X-Signature": ' id="' * n}), keys=DEDUPE),
    "Parameters": lambda n: Load(
        get("/?" + "&".join(f"a{k}=%41" for k in range(n))), keys=_BY_QUERY
    ),
    "Segments": lambda n: Load(
        get("/items" + "".join(f"/%41{k}" for k in range(n))), keys=_STRIPPED
    ),
    "Ranges": lambda n: Load(get(headers={"Range": "bytes=" + "0-1," * n})),
    "Empty lines in chunks": lambda n: Load(post(_chunks(n, b"a\r\n\r\n"), CHUNKED)),
    "Trailers": lambda n: Load(post(_chunks(1, trailers=_fields(n // 35)), CHUNKED)),
    "Parts of a form": _form,
    "A GraphQL document": lambda n: Load(post(_query(n // 4)), keys=GRAPHQL),
    "Upgrade headers": lambda n: _answered(_fields(n, "Upgrade", "p{}"), status=426),
    "Links": lambda n: _answered({"Link": "</a>; rel=next, " * n}, **_STRIPPED),
    "Cookies that are set": lambda n: _answered(
        _fields(n, "Set-Cookie", "a=1; Path=/"), **_STRIPPED
    ),
    "Names in Vary": lambda n: replace(
        _answered({"Vary": ",".join(dict(_fields(n)))}, **LAST_GOOD),
        request=get(headers=_fields(n // 4)),
    ),
    "Comments before an event": lambda n: _events(
        chunk(b": ping\n\n") * n + _chunks(1, b"data: 1")
    ),
    "Compressed JSON": lambda n: _answered(
        {"Content-Encoding": "gzip"}, gzip.compress(_items(n // 4), mtime=0), **RULE
    ),
}


def growth(rig):
    """Instructions for what a peer controls, at one size and at ten times that"""
    pairs = {
        what: (*(replace(load(n), connections=1, turns=4) for n in (350, 3500)), 11)
        for what, load in GROWING.items()
    }
    return _compare(rig, pairs, ["Usual", "Ten times"])


CASES = bodies, callers, regexes, spans, growth
