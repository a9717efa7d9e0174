"""The routes of the soak, and the files of its proxies."""

from dataclasses import dataclass, field

MAX_ATTEMPTS = 4
ATTEMPT, TOTAL = 3, 6  # seconds
BROKEN = "routes: [{name: read, upstream: nowhere}]"
SECRET = "the-secret-of-the-soak-"  # and its edition


@dataclass(frozen=True)
class Route:
    name: str
    share: int  # of the jobs
    method: str
    upstream: str
    repeatable: bool  # on `graphql`, only a query is
    policy: dict = field(default_factory=dict, repr=False)
    is_grpc: bool = False
    only_http1: bool = False
    in_sqlite: bool = False  # served by the proxies that have no store, and by no other
    listens: bool = False  # on a listener of its own
    has_secret: bool = False

    @property
    def streams(self):
        return "preamble" in self.policy.get("retry", {})

    @property
    def dedupes(self):
        return "dedupe" in self.policy


_ONCE = {"dedupe": {"ttl": "2m", "max_size": "96KiB"}}
_BODIES = {
    "safe_when": [{"graphql": "query"}],
    "rules": [{"when": {"statuses": [200], "json": "errors[?code=='THROTTLED']"}}],
}
_STREAMS = {
    "preamble": "type=='start'",
    "rules": [{"when": {"statuses": [200], "json": "type=='throttled'"}, "safe_to_repeat": True}],
}
_QUOTA = {"pause": {"key": ["Authorization"], "shared": True}}

ROUTES = (
    Route("read", 18, "GET", "pair", True),
    Route("read-http2", 10, "GET", "pair-http2", True),
    Route("put", 4, "PUT", "pair-http2", True),
    Route("write", 8, "POST", "pair", False),
    Route("write-http2", 6, "POST", "pair-http2", False),
    Route("hedge", 4, "GET", "pair", True, {"hedge": {"after": "p95"}}),
    Route("last-good", 6, "GET", "alone", True, {"retry": {"max_attempts": 1}}),
    Route("quota", 3, "GET", "limited", True, _QUOTA),
    Route("graphql", 10, "POST", "pair", False, {"retry": _BODIES}),
    Route("once", 4, "POST", "pair", False, _ONCE),
    Route("tls", 3, "GET", "secure", True),
    Route("fallback", 3, "GET", "alone", True, {"retry": {"max_attempts": 1}}),
    Route("download", 2, "GET", "pair", True),
    Route("upload", 1, "PUT", "pair", True, only_http1=True),
    Route("stall", 1, "PUT", "pair", True, {"timeouts": {"idle": "300ms"}}, only_http1=True),
    Route("head", 2, "HEAD", "pair", True),
    Route("expect", 2, "PUT", "pair", True, only_http1=True),
    Route("http10", 2, "GET", "pair", True, only_http1=True),
    Route("tunnel", 1, "GET", "pair", True, only_http1=True),
    Route("grpc-read", 17, "POST", "pair", True, {"retry": {"methods": ["POST"]}}, is_grpc=True),
    Route("grpc-write", 8, "POST", "pair", False, is_grpc=True),
    Route("grpc-once", 2, "POST", "pair", False, _ONCE, is_grpc=True),
    Route("replicas-read", 6, "GET", "replicas", True),
    Route("replicas-write", 4, "POST", "replicas", False),
    Route("replicas-grpc", 4, "POST", "replicas", False, is_grpc=True),
    Route("stream", 5, "POST", "pair", False, {"retry": _STREAMS}),
    Route("stream-http2", 3, "GET", "pair-http2", True, {"retry": _STREAMS}),
    Route("sqlite", 5, "POST", "pair", False, _ONCE, in_sqlite=True),
    Route("sqlite-grpc", 1, "POST", "replicas", False, _ONCE, is_grpc=True, in_sqlite=True),
    Route("partner", 4, "GET", "partner", True, listens=True, has_secret=True),
    Route("neighbour", 3, "GET", "pair", True, listens=True),
)
NAMED = {route.name: route for route in ROUTES}


def proxy_file(urls, folder, store, ports, edition):
    """Editions differ enough for a reload to replace pools, policies and the table of routes.

    `store` is None for a proxy without one. `ports` has those of the routes that listen.
    """
    odd = edition % 2
    *urls, secure, replicas = urls
    secret = {"set": {"X-Partner-Key": f"${{file:{folder / 'secret'}}}"}}
    upstreams = {
        "secure": {"urls": secure, "tls": {"ca_file": str(folder / "ca.pem")}},
        "replicas": {"urls": replicas},
        "partner": {"urls": urls, "request_headers": secret},
        "pair": {"urls": urls},
        "pair-http2": {"urls": urls, "protocol": "http2"},
        "alone": {"urls": urls[:1]},
        "limited": {
            "urls": urls,
            "throttle": {"rate": f"{500 + odd}/s", "burst": 50, "concurrency": 90, "shared": True},
        },
    }
    pool = {"idle": "1s", "max_age": "5s" if odd else "20s"}
    default = {
        "retry": {"max_attempts": MAX_ATTEMPTS, "backoff": {"base": f"{5 + odd}ms", "factor": 2}},
        "timeouts": {"attempt": f"{ATTEMPT}s", "total": f"{TOTAL}s", "idle": "10s"},
        "breaker": {"hold": "300ms", "open_for": "200ms"},
    }
    routes = {
        each.name: {"upstream": each.upstream, "policy": each.policy}
        for each in ROUTES
        if each.in_sqlite == (store is None)
    }
    if store is None:
        upstreams = {name: upstreams[name] for name in ("pair", "replicas")}
    else:
        routes["last-good"]["fallback"] = {"last_good": {"max_age": "1m"}}
        routes["fallback"]["fallback"] = {"upstream": "secure", "keep_credentials": True}
        # A route that the next reload removes must leave nothing behind.
        routes[f"edition-{edition}"] = routes["quota"]
    places = {name: {"match": {"prefix": f"/{name}"}} for name in routes}
    places |= {name: {"listen": port} for name, port in ports.items()}
    return {
        "store": store,
        "upstreams": {name: keys | {"pool": pool} for name, keys in upstreams.items()},
        "policies": {"default": default},
        "routes": [{"name": name, **places[name], **keys} for name, keys in routes.items()],
        "limits": {"last_good_memory": "2MiB", "dedupe_disk": "4MiB"},
    }
