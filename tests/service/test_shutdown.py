import signal
import socket
import threading
import time

import pytest

from tests.support.process import free_port, one_route, until
from tests.support.steps import named_upstream
from tests.support.upstream import hang, raw, reply
from tests.support.wire import chunk, head, request_bytes

CHUNKED = head("HTTP/1.1 200 OK", {"Transfer-Encoding": "chunked"})


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_requests_under_way_and_within_the_delay_both_finish(upstream, proxy):
    draining = threading.Event()

    def slow(peer, request):
        draining.wait(60)
        return reply(200, b"slow")(peer, request)

    app = upstream(slow, reply(200, b"late"))
    running = proxy(one_route(app), "--shutdown-delay", "2s", "--shutdown-timeout", "30s")
    client = running.connect()
    client.send(request_bytes())
    until(lambda: app.requests)
    running.process.terminate()
    until(lambda: running.admin("/readyz").status == 503)
    late = running.request()
    assert (late.body, late.header("connection")) == (b"late", "close")
    until(lambda: not is_listening(running.port))
    draining.set()
    assert client.read_response().body == b"slow"
    assert running.process.wait(20) == 0


def test_an_upload_and_a_stream_go_on_through_the_drain(upstream, proxy):
    app = upstream(raw(CHUNKED, chunk(b"a"), 1, chunk(b"b"), chunk(b"")))
    running = proxy(one_route(app), "--shutdown-timeout", "30s")
    idle, client = running.connect(), running.connect()
    client.send(request_bytes("POST", "/", {"Content-Length": 4}, b"up"))
    until(lambda: app.requests)
    running.process.terminate()
    assert idle.is_closed()
    assert not is_listening(running.port)
    client.send(b"up")
    response = client.read_response()
    assert (response.body, response.whole, app.requests[0].body) == (b"ab", True, b"upup")
    assert running.process.wait(20) == 0


def test_when_the_time_is_up_waiters_get_503_and_streams_are_visibly_cut(upstream, proxy):
    app = upstream(hang(), hang(CHUNKED, chunk(b"a")))
    running = proxy(one_route(app), "--shutdown-timeout", "200ms")
    waiter, reader = running.connect(), running.connect()
    for count, client in enumerate((waiter, reader), start=1):
        client.send(request_bytes())
        until(lambda count=count: len(app.requests) == count)
    started = reader.read_head()
    running.process.terminate()
    response = waiter.read_response()
    assert (response.verdict, response.header("retry-after")) == ((503, 1, "shutdown"), "1")
    assert not reader.read_body(started).whole
    assert running.process.wait(20) == 0
    assert until(lambda: running.events("stopped"))[0]["unfinished"] == 2


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_during_a_drain_stops_at_once_and_cleanly(upstream, proxy, first):
    app = upstream(hang())
    running = proxy(one_route(app), "--shutdown-delay", "1h", "--shutdown-timeout", "1h")
    client = running.connect()
    client.send(request_bytes())
    until(lambda: app.requests)
    running.process.send_signal(first)
    until(lambda: running.events("stopping"))
    running.process.send_signal(signal.SIGINT)
    assert client.read_response().status == 503
    assert running.process.wait(20) == 0


def test_a_second_sigterm_does_not_cut_the_drain_short(upstream, proxy):
    app = upstream(reply(201, after=1))
    running = proxy(one_route(app), "--shutdown-timeout", "1h")
    client = running.connect()
    client.send(request_bytes("POST", body=b"order"))
    until(lambda: app.requests)
    running.process.terminate()
    until(lambda: running.events("stopping"))
    running.process.terminate()
    assert client.read_response().status == 201
    assert running.process.wait(20) == 0


def test_signals_in_the_last_moments_do_not_change_the_exit_status(proxy):
    process = proxy(one_route("unix:/nonexistent")).process
    deadline = time.monotonic() + 20
    while process.poll() is None and time.monotonic() < deadline:
        process.terminate()
        time.sleep(0.001)
    assert process.returncode == 0


# The loop runs on until its threads have ended. This one holds it for as long as ten probes take.
SLOW_THREAD = """
import asyncio, time
from retry_proxy.service import Service
stop = Service.stop
async def stop_slowly(self, delay):
    await stop(self, delay)
    asyncio.get_running_loop().run_in_executor(None, time.sleep, 1)
Service.stop = stop_slowly
"""


def test_no_probe_begins_once_the_proxy_has_stopped(upstream, proxy):
    port = free_port()
    policy = {"retry": {"max_attempts": 1}, "breaker": {"hold": "1m"}}
    file = named_upstream(f"http://127.0.0.1:{port}", policy, probe_path="/health")
    running = proxy(file, prelude=SLOW_THREAD)
    running.request()
    app = upstream(hang(), port=port)
    until(lambda: app.requests)
    running.process.terminate()
    until(lambda: running.events("stopped"))
    probes = app.connections
    assert running.process.wait(20) == 0
    assert app.connections <= probes + 2  # those under way may be counted late


def test_sighup_without_a_file_changes_nothing(upstream, proxy):
    running = proxy(None, "--upstream", upstream().url)
    running.process.send_signal(signal.SIGHUP)
    assert running.request().status == 200
