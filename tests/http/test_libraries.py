"""What the code assumes of httptools and uvloop, so that an upgrade cannot slip by.

Each test names the code that would need another look.
"""

import asyncio
import contextlib
import os
import socket
from unittest.mock import Mock

import pytest
import uvloop
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from retry_proxy.net.flow import READ_SIZE, SmallReads
from tests.support.steps import CHUNKED
from tests.support.wire import Peer, head, request_bytes


@pytest.mark.parametrize("line", ["LIST / HTTP/1.1", "GET /caf\xe9 HTTP/1.1"])
def test_httptools_refuses_some_sound_request_lines(line):
    """downstream.parser, which then checks that line itself"""
    with pytest.raises(HttpParserError):
        HttpRequestParser(None).feed_data(head(line))


def test_httptools_skips_the_body_of_a_request_that_offers_an_upgrade():
    """HeadParser._parse_fields, and BodyParser"""
    offer = request_bytes("PUT", "/", {"Connection": "Upgrade", "Upgrade": "h2c"}, b"up")
    with pytest.raises(HttpParserUpgrade) as raised:
        HttpRequestParser(None).feed_data(offer)
    assert raised.value.args == (len(offer) - 2,)


def callbacks(data):
    listener = Mock(spec=["on_header", "on_headers_complete", "on_message_complete"])
    HttpResponseParser(listener).feed_data(data)
    return [call[0].removeprefix("on_") for call in listener.method_calls]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (head("HTTP/1.1 103 Hints") * 2, "headers_complete message_complete " * 2),
        (head("HTTP/1.1 200 OK") + b"never complete", "headers_complete"),
        (head("RTSP/1.0 200 OK"), "headers_complete"),
        (head("HTTP/1.1 000 Zero"), "headers_complete"),
        (
            head("HTTP/1.1 200 OK", {"Transfer-Encoding": "gzip, chunked"}),
            "header headers_complete",
        ),
        (
            head("HTTP/1.1 200 OK", CHUNKED) + b"0\r\nTrailer: 1\r\n\r\n",
            "header headers_complete header message_complete",
        ),
    ],
)
def test_httptools_leaves_interim_responses_ends_protocols_codings_and_trailers_to_us(
    data, expected
):
    """upstream.parser.ResponseParser"""
    assert callbacks(data) == expected.split()


def test_httptools_says_where_a_tunnel_begins():
    """ResponseParser.feed"""
    switch = head("HTTP/1.1 101 Switching", {"Connection": "Upgrade", "Upgrade": "websocket"})
    with pytest.raises(HttpParserUpgrade) as raised:
        callbacks(switch + b"frames")
    assert raised.value.args == (len(switch),)


def test_httptools_keeps_a_callbacks_exception_as_the_context_of_its_own():
    """ResponseParser.feed"""
    with pytest.raises(HttpParserError) as raised:
        HttpResponseParser(Mock(on_status=Mock(side_effect=KeyError))).feed_data(
            b"HTTP/1.1 200 OK\r\n"
        )
    assert isinstance(raised.value.__context__, KeyError)


class Endpoint(asyncio.Protocol):
    paused = heard_eof = False

    def __init__(self):
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def pause_writing(self):
        self.paused = True

    def eof_received(self):
        self.heard_eof = True

    def connection_lost(self, error):
        self.unread = b""
        with contextlib.suppress(OSError):
            self.unread = os.read(self.transport.get_extra_info("socket").fileno(), 99)
        self.lost.set_result(error)


def on_uvloop(scenario):
    """Run `scenario(ours, theirs)` on the two ends of a connection."""

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            loop = asyncio.get_running_loop()
            transport, ours = await loop.create_connection(Endpoint, *listener.getsockname())
            with Peer(listener.accept()[0]) as theirs, contextlib.closing(transport):
                await asyncio.wait_for(scenario(ours, theirs), 20)

    uvloop.run(main())


def test_uvloop_with_no_write_buffer_pauses_only_when_the_kernel_takes_less_than_all():
    """downstream.http1.Http1Request._send"""

    async def scenario(ours, _):
        ours.transport.set_write_buffer_limits(0)
        ours.transport.write(b"small")
        assert (ours.paused, ours.transport.get_write_buffer_size()) == (False, 0)
        ours.transport.write(bytes(50_000_000))
        assert ours.paused
        ours.transport.abort()

    on_uvloop(scenario)


@pytest.mark.parametrize(("few", "largest"), [(0, READ_SIZE), (1 << 20, READ_SIZE + 1000)])
def test_uvloop_reads_no_more_than_fits_the_buffer_of_a_later_protocol(monkeypatch, few, largest):
    """net.flow.SmallReads"""
    monkeypatch.setattr("retry_proxy.net.flow.FEW", few)

    async def scenario(ours, theirs):
        sizes = []
        ours.data_received = lambda data: sizes.append(len(data))
        ours.transport.set_protocol(SmallReads(ours, ours.transport, exempts_few=True))
        theirs.send(bytes(READ_SIZE + 1000))
        theirs.close()
        await ours.lost
        assert (max(sizes), sum(sizes)) == (largest, READ_SIZE + 1000)

    on_uvloop(scenario)


def test_uvloop_takes_up_the_buffer_of_a_successor_when_reading_starts_again():
    """downstream.http1.Connection._switch_to_http2"""

    async def scenario(ours, theirs):
        sizes = []
        ours.data_received = lambda data: sizes.append(len(data))
        await asyncio.sleep(0.01)  # reading has begun
        ours.transport.pause_reading()
        ours.transport.set_protocol(SmallReads(ours, ours.transport))
        ours.transport.resume_reading()
        theirs.send(bytes(READ_SIZE + 1000))
        theirs.close()
        await ours.lost
        assert (max(sizes), sum(sizes)) == (READ_SIZE, READ_SIZE + 1000)

    on_uvloop(scenario)


def test_uvloop_leaves_unread_bytes_within_reach_after_a_failed_write():
    """upstream.http1.Connection._rescue"""

    async def scenario(ours, theirs):
        ours.transport.pause_reading()
        theirs.send(b"early")
        theirs.reset()
        ours.transport.write(bytes(1_000_000))
        assert isinstance(await ours.lost, OSError)
        assert ours.unread == b"early"

    on_uvloop(scenario)


def test_uvloop_does_not_report_a_reset_behind_data_as_an_orderly_end():
    """upstream.http1.Connection.eof_received"""

    async def scenario(ours, theirs):
        theirs.send(b"half")
        theirs.reset()
        assert isinstance(await ours.lost, ConnectionResetError)
        assert not ours.heard_eof

    on_uvloop(scenario)


def test_uvloops_clock_moves_in_whole_milliseconds():
    """Timer.set and policy.retry.CLOCK_SLACK"""

    async def scenario(*_):
        milliseconds = asyncio.get_running_loop().time() * 1000
        assert milliseconds == pytest.approx(round(milliseconds), abs=1e-4, rel=0)

    on_uvloop(scenario)
