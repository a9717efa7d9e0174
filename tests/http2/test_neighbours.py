"""One stream's size, silence or resets cost no other stream."""

import threading
import time

import pytest

from retry_proxy.http.http2.stream import FAST, MOST_IN_USE, WIDE_WINDOW
from tests.http2 import peer
from tests.http2.peer import GRPC, WINDOW, over_http2
from tests.http2.test_connections import hang_up
from tests.http2.test_servers import PINGS_TIME_OUT_SOON
from tests.support.process import until

MAX_HEADER_LIST = 6  # the number of a setting


def answer(app, request):
    """One that was held."""
    connection = app.peers[request.connection - 1]
    connection.send_head(request.number, {":status": "204"}, end=True)


@pytest.mark.parametrize(("settings", "size"), [({MAX_HEADER_LIST: 2000}, 2000), ({}, 9000)])
def test_a_head_for_which_the_upstream_hangs_up_fails_only_its_own_request(
    serve, upstream2, connect, settings, size
):
    app = upstream2(peer.hold, hang_up, settings=settings)
    client = connect(serve(over_http2(app)))
    write = client.begin("POST", end=True)
    until(lambda: app.requests)
    assert client.request("POST", "/", {"a": "x" * size}).status == 502
    answer(app, app.requests[0])
    assert client.finish(write).status == 204


@pytest.mark.parametrize(
    ("metadata", "status", "reset"),
    [
        ([(f"my-{n}", "x" * 10_000) for n in range(10)], "8", None),
        ([("my-text", " padded ")], None, peer.PROTOCOL_ERROR),
    ],
    ids=["100 kB", "blanks"],
)
def test_metadata_that_we_cannot_take_fails_only_its_own_call(
    serve, upstream2, connect, metadata, status, reset
):
    app = upstream2(peer.hold)
    client = connect(serve(over_http2(app)))
    write = client.begin("POST", end=True)
    until(lambda: app.requests)
    call = client.request("POST", "/", [*GRPC.items(), *metadata])
    assert (call.header("grpc-status"), call.reset) == (status, reset)
    answer(app, app.requests[0])
    assert client.finish(write).status == 204


def test_a_status_with_blanks_fails_only_its_own_call(serve, upstream2, connect):
    padded = {"content-type": "application/grpc", "grpc-status": "5", "grpc-message": "gone "}
    app = upstream2(peer.hold, peer.reply(body=b"", headers=padded))
    client = connect(serve(over_http2(app)))
    write = client.begin("POST", end=True)
    until(lambda: app.requests)
    assert client.request("POST", "/", GRPC).header("grpc-status") == "13"
    answer(app, app.requests[0])
    assert client.finish(write).status == 204


@pytest.mark.parametrize("declared", [True, False])
def test_an_upload_that_fills_the_upstreams_window_holds_up_no_other_body(
    serve, upstream2, connect, declared
):
    def step(connection, request):
        if request.target == "/slow":
            connection.full |= {0, request.number}
        elif request.target == "/small":
            peer.reply()(connection, request)

    app = upstream2(step, settings={WINDOW: 1 << 20})
    client = connect(serve(over_http2(app)))
    earlier = client.begin("POST", "/earlier", {"content-length": "10"})
    until(lambda: app.requests)
    slow = client.begin("POST", "/slow", {"content-length": "30000000"} if declared else {})
    client.send_data(slow.number, bytes(65_535))
    until(lambda: len(app.requests) == 2 and len(app.requests[1].body) == 65_535)
    assert client.request("POST", "/small", body=b"order").status == 200
    client.send_data(earlier.number, b"more")
    until(lambda: app.requests[0].body == b"more")


def test_large_uploads_at_once_each_get_a_connection(serve, upstream2, connect):
    app = upstream2(peer.hold)
    client = connect(serve(over_http2(app)))
    for _ in range(10):
        client.begin("POST", "/", {"content-length": "30000000"})
    until(lambda: len(app.requests) == 10)
    assert len({each.connection for each in app.requests}) == app.connections == 10


def test_clients_that_give_up_early_do_not_look_like_an_attack(serve, upstream2, connect):
    """Envoy hangs up after 250 resets of requests that are young and unanswered."""
    app = upstream2(peer.hold)
    client = connect(serve(over_http2(app)))
    write = client.begin("POST", end=True)
    until(lambda: app.requests)  # or a later one may overtake it while it waits for the dial
    others = [client.begin("POST", end=True) for _ in range(399)]
    until(lambda: len(app.requests) == 400)
    began = time.monotonic()
    for each in others:
        client.reset(each.number)
    until(lambda: sum(each.reset is not None for each in app.requests) >= 250)
    assert time.monotonic() - began > 2
    until(lambda: sum(each.reset is not None for each in app.requests) == 399)
    client.begin("POST", end=True)
    until(lambda: app.connections == 2)
    answer(app, app.requests[0])
    assert client.finish(write).status == 204


def test_a_connection_that_goes_silent_after_a_read_is_given_up(proxy, upstream2, cleanup):
    cleanup.callback((over := threading.Event()).set)

    def last_words(connection, request):
        connection.sync()
        over.wait(60)

    app = upstream2(last_words, peer.reply())
    assert proxy(over_http2(app), prelude=PINGS_TIME_OUT_SOON).request().verdict == (200, 2, None)


def test_streams_that_have_gone_quiet_keep_no_other_from_a_wide_window(serve, upstream2, connect):
    widest = []

    def burst(connection, request):
        connection.send_head(request.number, {":status": "200"})
        connection.send_data(request.number, bytes(4 * FAST))
        connection.sync()
        widest.append(connection.window(request.number))

    client = connect(serve(over_http2(upstream2(burst))))

    def download():
        before, stream = len(widest), client.begin(end=True)
        client.wait(lambda: len(stream.body) == 4 * FAST)
        until(lambda: widest[before:])

    for _ in range(MOST_IN_USE):
        download()
    time.sleep(1.1)
    download()
    assert min(widest) > WIDE_WINDOW / 4


def test_the_copy_of_a_repeatable_two_way_stream_goes_once_it_is_answered(
    serve, upstream2, connect
):
    app = upstream2(lambda connection, each: connection.send_head(each.number, {":status": "200"}))
    running = serve(over_http2(app, {"retry": {"methods": "POST"}}))
    client = connect(running)
    stream = client.begin("POST", "/", GRPC)
    client.send_data(stream.number, b"one")
    client.wait(lambda: stream.fields)
    client.send_data(stream.number, b"two")
    until(lambda: app.requests[0].body == b"onetwo")
    assert running.metric("replay_bytes") == 0
