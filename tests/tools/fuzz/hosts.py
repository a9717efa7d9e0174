"""Host, as `match.hosts` tests it. What passes is that host to a parser of URLs too."""

from urllib.parse import urlsplit

from retry_proxy.http.matching import Match
from tests.tools.fuzz.links import field_value

SEEDS = [b"app.test", b"A.app.test.:80", b"evil.test/.app.test", b"app.test:1@evil.test", b"[::1]"]
SEEDS += [b"evil.test:1.app.test"]
WORDS = [b".app.test", b"app.test", b"evil.test", b":80", b"@", b"\\", b"[", b"]", b"%2f"]

_MATCH = Match(hosts=("app.test", "*.app.test"))


def check(data):
    host = field_value(data).decode(errors="surrogateescape").lower()
    if not _MATCH.has_host(host):
        return
    try:
        name = urlsplit(f"http://{host}").hostname or ""
    except ValueError:  # so it leads nowhere
        return
    assert f".{name}".rstrip(".").endswith(".app.test"), name
