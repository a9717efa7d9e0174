"""What a peer may send on one connection, and what happens past that."""

import socket
import time

import pytest
from hyperframe import frame as frames

from retry_proxy.downstream.http2 import RESETS
from retry_proxy.http.http2 import session
from tests.http2 import peer
from tests.http2.peer import (
    CALM,
    CANCEL,
    MAX_STREAMS,
    NO_ERROR,
    REFUSED,
    WINDOW,
    over_http2,
    request_head,
)
from tests.support import upstream as http1
from tests.support.process import one_route, until

SMALL_HEADS = {"limits": {"header_size": "8KiB"}}


def test_the_stream_past_the_limit_is_refused_and_the_others_go_on(serve, upstream2, connect):
    app = upstream2(peer.hold)
    running = serve(over_http2(app))
    client = connect(running)
    streams = [client.begin(end=True) for _ in range(session.MOST_STREAMS + 1)]
    assert client.finish(streams[-1]).reset == REFUSED
    assert client.settings[MAX_STREAMS] == session.MOST_STREAMS
    until(lambda: len(app.requests) == session.MOST_STREAMS)
    app.peers[0].send_head(1, {":status": "204"}, end=True)
    assert client.wait(lambda: [each.status for each in streams if each.whole]) == [204]


def test_streams_count_as_requests_in_flight(serve, upstream2, connect):
    client = connect(serve(over_http2(upstream2(peer.hold)) | {"limits": {"in_flight": 2}}))
    streams = [client.begin(end=True) for _ in range(3)]
    assert client.finish(streams[-1]).verdict == (503, 0, "overloaded")


@pytest.mark.parametrize("headers", [{"a": "x" * 9000}, [("a", "")] * 1001], ids=["size", "count"])
def test_a_head_that_is_too_large_gets_431_on_its_own_stream(serve, upstream, connect, headers):
    app = upstream()
    client = connect(serve(one_route(app) | SMALL_HEADS))
    assert client.request(headers=headers).status == 431
    assert client.request(headers={"a": "x" * 8000}).status == 200
    assert len(app.requests) == 1


def test_a_head_as_large_as_http1_takes_passes_both_ways(serve, upstream2, connect):
    headers = [(f"x-{number:03}", f"{number:060}") for number in range(900)]
    app = upstream2(peer.reply(headers=headers))
    response = connect(serve(over_http2(app))).request(headers=headers)
    assert response.fields[1:-1] == app.requests[0].fields[4:]
    assert len(response.fields) == 902


def test_trailers_that_are_too_large_never_end_the_body(serve, upstream, connect):
    app = upstream()
    client = connect(serve(one_route(app) | SMALL_HEADS))
    assert client.request("POST", "/", (), b"x", {"a": "x" * 9000}).status == 431
    assert not any(each.whole for each in app.requests)


def test_a_response_head_that_is_too_large_fails_only_its_own_request(serve, upstream2):
    # A connection that has never succeeded is replaced after any failure.
    app = upstream2(peer.reply(), peer.reply(headers={"a": "x" * 9000}), peer.reply())
    running = serve(over_http2(app) | SMALL_HEADS)
    assert [running.request().status for _ in range(3)] == [200, 502, 200]
    assert app.connections == 1


def resets(client):
    numbers = [client.new_stream().number for _ in range(2 * RESETS[0])]
    for number in numbers:
        yield from client.head_frames(number, request_head(), end=True)
        yield frames.RstStreamFrame(number, CANCEL)


EXCESSES = {
    "a head that swells from the table": lambda client: client.head_frames(
        1, request_head(headers=[("a", "x" * 3000)] * 1000), end=True
    ),
    "a head without end": lambda client: [
        frames.HeadersFrame(1, b"\x82"),
        *[frames.ContinuationFrame(1)] * 100,
    ],
    "useless frames": lambda _: [frames.ExtensionFrame(0xFA, 0)] * 3 * session.USELESS_FRAMES[0],
    "pings": lambda _: [frames.PingFrame(0)] * 5 * session.MOST_UNSENT_ACKS,
    "settings": lambda _: [frames.SettingsFrame(0)] * 5 * session.MOST_UNSENT_ACKS,
}


@pytest.mark.parametrize("excess", EXCESSES.values(), ids=EXCESSES)
def test_an_excess_ends_its_own_connection_only(serve, upstream, connect, excess):
    running = serve(one_route(upstream()))
    client, other = connect(running), connect(running)
    client.sync()
    client.send(*excess(client))
    client.wait(lambda: client.closed)
    assert [each.error_code for each in client.goaways] == [CALM]
    assert other.request().status == 200


def test_too_many_resets_end_the_connection(serve, upstream2, connect):
    running = serve(over_http2(upstream2(peer.hold)))
    client = connect(running)
    client.send(*resets(client))
    assert client.wait(lambda: client.goaways)[0].last_stream_id // 2 >= RESETS[0]
    client.wait(lambda: client.closed)


def test_a_client_that_reads_no_replies_is_not_read_either(serve, upstream, connect):
    running = serve(one_route(upstream(http1.reply(body=bytes(32 << 20)))))
    client = connect(running, settings={WINDOW: 1 << 30})
    client.give_window(0, 1 << 30)
    client.sync()
    client.begin(end=True)
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    client.socket.settimeout(0.5)
    filler = frames.ExtensionFrame(0xFA, 0, body=bytes(16000))
    filler.body_len = 16000
    with pytest.raises(TimeoutError):  # noqa: PT012
        for _ in range(20_000):
            client.send(filler)
    client.socket.settimeout(30)
    client.full |= {0, 1}
    assert len(client.finish(client.streams[1]).body) == 32 << 20


def test_small_responses_that_nobody_takes_stop_piling_up(serve, upstream2, connect):
    running = serve(over_http2(upstream2(peer.reply(body=bytes(10_000)))))
    client = connect(running, settings={WINDOW: 0})
    streams = [client.begin(end=True) for _ in range(100)]
    client.wait(lambda: all(each.fields for each in streams))
    assert 80 <= running.count("requests_in_flight") < 100
    client.send(frames.SettingsFrame(0, {WINDOW: 65535}))
    assert {len(client.finish(each).body) for each in streams} == {10_000}


def test_an_idle_connection_gets_goaway_but_a_busy_one_does_not(serve, upstream2, connect):
    app = upstream2(peer.hold)
    running = serve(over_http2(app) | {"limits": {"client_idle": "1s"}})
    busy = connect(running)
    stream = busy.begin(end=True)
    until(lambda: app.requests)
    idle = connect(running)
    idle.wait(lambda: idle.closed)
    assert [(each.last_stream_id, each.error_code) for each in idle.goaways] == [
        (2**31 - 1, NO_ERROR),
        (0, NO_ERROR),
    ]
    app.peers[0].send_head(1, {":status": "204"}, end=True)
    assert (busy.finish(stream).status, busy.goaways) == (204, [])


def test_the_preface_is_a_bad_request_after_http1_has_been_spoken(serve, upstream):
    client = serve(one_route(upstream())).connect()
    client.request()
    client.send(peer.PREFACE)
    assert client.read_response().status == 400


def test_answers_that_cross_our_resets_do_not_end_the_connection(serve, upstream2, connect):
    """Cancelled calls and lost hedges cause them, and the library finds them suspicious."""

    def answer_late(connection, request):
        connection.wait(lambda: request.reset is not None)
        head = connection.head_frames(request.number, {":status": "200"})
        connection.send(*[*head, frames.DataFrame(request.number, b"x")] * 15_000)

    app = upstream2(answer_late, peer.reply())
    client = connect(serve(over_http2(app)))
    stream = client.begin(end=True)
    until(lambda: app.requests)
    client.reset(stream.number)
    assert client.request("POST", body=b"x").status == 200
    assert app.connections == 1


def test_a_client_that_breaks_a_stream_limit_that_it_knows_gets_goaway(serve, upstream2, connect):
    client = connect(serve(over_http2(upstream2(peer.hold))))
    client.sync()
    for _ in range(session.MOST_STREAMS + 1):
        client.begin(end=True)
    assert client.wait(lambda: client.goaways)[0].error_code == peer.PROTOCOL_ERROR


def test_one_field_above_64_kib_ends_its_own_connection_only(serve, upstream, connect):
    running = serve(one_route(upstream()))
    client, other = connect(running), connect(running)
    client.begin("GET", "/", {"a": "x" * 80_000}, end=True)
    assert client.wait(lambda: client.goaways)[0].error_code != NO_ERROR
    assert other.request().status == 200


def test_a_post_is_not_both_sent_on_and_disowned_after_too_many_resets(serve, upstream, connect):
    """While the socket is full, the client cannot know of the GOAWAY, and goes on."""
    app = upstream(http1.reply(body=bytes(32 << 20)), http1.reply())
    running = serve(one_route(app))
    client = connect(running, settings={WINDOW: 1 << 30})
    client.give_window(0, 1 << 30)
    client.full |= {0, 1}
    download, spare = client.begin(end=True), client.begin("POST", fields=[("a", "malformed")])
    client.wait(lambda: download.fields)
    client.send(*[frames.RstStreamFrame(spare.number, CANCEL)] * (RESETS[0] - 1))
    time.sleep(0.3)  # the socket fills
    client.send(*[frames.RstStreamFrame(spare.number, CANCEL)] * 3 * RESETS[1])
    late = client.begin("POST", end=True)
    time.sleep(0.2)
    client.wait(lambda: client.closed)
    assert download.whole
    assert len(app.requests) == 1 + (client.goaways[-1].last_stream_id >= late.number)
