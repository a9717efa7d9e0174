"""However a request ends, its buffers are freed then, and not at the next garbage collection.

The collector counts objects and not bytes, so a few reference cycles can hold a great deal.
"""

import contextlib
import signal

import pytest

from tests.support.process import one_route, until
from tests.support.steps import CHUNKED, download, early, noise, send_until_blocked
from tests.support.upstream import hang, hang_up, reply, response_bytes
from tests.support.wire import chunk, head, request_bytes

CENSUS = """
import gc, os, pathlib, signal

# The classes that hold a body, or a connection's buffers.
OURS = {"Http1Request", "RequestState", "Result", "Response", "Body", "ReplayBody", "Session"}

def count(*_):
    kinds = {type(each) for each in gc.get_objects()}
    alive = OURS & {kind.__name__ for kind in kinds if "retry_proxy." in str(kind.__module__)}
    draft = pathlib.Path(os.environ["CENSUS"] + ".draft")
    draft.write_text(" ".join(sorted(alive)))
    draft.rename(os.environ["CENSUS"])

gc.disable()
signal.signal(signal.SIGUSR2, count)
"""
BODY = noise(400_000)
GET = request_bytes()
PUT = request_bytes("PUT", body=BODY)
HALF_A_PUT = PUT[:200_000]
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
HANDSHAKE = request_bytes(headers=UPGRADE) + BODY[:1000]
OK, SWITCH = "HTTP/1.1 200 OK", "HTTP/1.1 101 Switching Protocols"


def flood(start, headers=()):
    def step(peer, _):
        peer.send(head(start, headers))
        send_until_blocked(peer, 60_000_000)
        peer.is_closed()

    return step


def wait_for_body(peer, request):
    peer.read_body(request)


# What the client sends, what the upstream does, and whether the client stays for the end.
ENDINGS = {
    "a whole response": (PUT, [reply(body=BODY)], True),
    "a retry": (PUT, [reply(503, BODY), hang_up(), reply()], True),
    "a resumed download": (GET, [download(BODY, {"ETag": '"1"'}, 300_000)], True),
    "a cut download": (GET, [download(BODY, stop_after=300_000)], True),
    "a client that leaves a download": (GET, [flood(OK)], False),
    "a client that stops reading": (GET, [flood(OK)], True),
    "an early response": (HALF_A_PUT, [early(response_bytes(413))], True),
    "a client that leaves an upload": (HALF_A_PUT, [wait_for_body], False),
    "an upload that stalls": (HALF_A_PUT, [wait_for_body], True),
    "a malformed response": (PUT, [hang(head(OK, CHUNKED), 0.05, b"junk\r\n")], True),
    "a client that leaves a tunnel": (HANDSHAKE, [flood(SWITCH, UPGRADE)], False),
    "a tunnel that stalls": (HANDSHAKE, [flood(SWITCH, UPGRADE)], True),
    "a hedge": (GET, [hang(), reply(body=BODY)], True),
    "no route": (request_bytes("PUT", "http://elsewhere/", body=BODY), [], True),
    "a malformed request": (PUT[:20] + b"\0" + PUT[20:], [], True),
}


@pytest.fixture
def watched(proxy, tmp_path):
    """Starts the proxy, whose `alive()` names the holders that exist."""
    report = tmp_path / "alive"

    def start(config):
        def alive():
            report.unlink(missing_ok=True)
            running.process.send_signal(signal.SIGUSR2)
            until(report.exists)
            return report.read_text().split()

        running = proxy(config, prelude=CENSUS, env={"CENSUS": str(report)})
        running.alive = alive
        return running

    return start


def test_the_census_sees_the_holders_of_a_request_under_way(upstream, watched):
    """Or a class that was renamed could leak unseen."""
    running = watched(one_route(upstream(hang(head(OK, CHUNKED), chunk(b"some")))))
    client = running.connect()
    client.send(PUT)
    assert client.read_head().status == 200
    alive = running.alive()
    assert len(alive) >= 5, f"bring OURS up to date: it finds only {alive}"


@pytest.mark.parametrize(("sent", "script", "stays"), ENDINGS.values(), ids=ENDINGS)
def test_nothing_that_holds_a_body_outlives_its_request(upstream, watched, sent, script, stays):
    app = upstream(*script)
    running = watched(one_route(app, {"timeouts": {"idle": "500ms"}, "hedge": {"after": "200ms"}}))
    with running.connect() as client:
        client.send(sent)
        until(lambda: running.metric("requests_total") if stays else app.requests)
    until(lambda: running.metric("requests_total"))
    with contextlib.suppress(AssertionError):
        until(lambda: not running.alive(), timeout=10)  # the connections may still be closing
    assert running.alive() == []
