"""A real gRPC client and server get the same from each other through the proxy as directly."""

import collections
import contextlib
import itertools
import os
import queue
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_status import rpc_status

from tests.http2 import grpc_server
from tests.support.process import free_port, one_route, program, until

METADATA = (("my-text", "a b"), ("my-text", "again"), ("my-bin", bytes(range(256))))


@pytest.fixture(scope="module")
def server():
    with grpc_server.Server() as running:
        yield running


@pytest.fixture(params=["direct", "proxied"])
def channel(request, server, serve):
    port = server.port if request.param == "direct" else serve(one_route(server)).port
    with grpc_server.channel(port) as opened:
        yield opened


def own(metadata):
    return tuple((key, value) for key, value in metadata if key.startswith("my-"))


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value


def test_a_unary_call_keeps_its_text_and_binary_metadata(channel):
    answer, call = channel.unary_unary("/t.T/Echo").with_call(b"hello", metadata=METADATA)
    assert answer == b"hello"
    assert own(call.initial_metadata()) == own(call.trailing_metadata()) == METADATA


@pytest.mark.parametrize("size", [0, 16 << 20])
def test_a_message_of_any_size_arrives_whole(channel, size):
    message = os.urandom(size)
    assert channel.unary_unary("/t.T/Echo")(message, timeout=60) == message


def test_compressed_messages_pass_both_ways(channel):
    message = b"gzip" * 50_000
    assert channel.unary_unary("/t.T/Echo")(message, compression=grpc.Compression.Gzip) == message


def test_a_status_keeps_its_message_and_details(channel):
    error = failure(channel.unary_unary("/t.T/Fail"), b"\0why")
    assert (error.code(), error.details()) == (
        grpc.StatusCode.FAILED_PRECONDITION,
        "not yet: 100% café",
    )
    assert rpc_status.from_call(error).details[0].value == b"\0why"
    assert failure(channel.unary_unary("/t.T/No"), b"").code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_server_stream_keeps_its_order_and_a_late_status(channel):
    assert list(channel.unary_stream("/t.T/Count")(b"500")) == [b"%d" % n for n in range(500)]
    broken = channel.unary_stream("/t.T/Break")(b"one")
    assert next(broken) == b"one"
    assert failure(next, broken).code() == grpc.StatusCode.DATA_LOSS


def test_a_client_stream_arrives_in_order(channel):
    pieces = [os.urandom(size) for size in (0, 1, 100_000, 5) * 10]
    assert channel.stream_unary("/t.T/Join")(iter(pieces)) == b"".join(pieces)


def test_in_a_two_way_stream_each_side_can_wait_for_the_other(channel):
    outbox = queue.Queue()
    answers = channel.stream_stream("/t.T/Chat")(iter(outbox.get, None), timeout=30)
    for message in (b"a", b"b" * 300_000, b"c"):
        outbox.put(message)
        assert next(answers) == message.upper()
    outbox.put(None)
    assert (list(answers), answers.code()) == ([], grpc.StatusCode.OK)


def test_a_deadline_ends_the_call_at_both_ends(channel, server):
    channel.unary_unary("/t.T/Echo")(b"connected")
    error = failure(channel.unary_unary("/t.T/Hang"), b"", timeout=0.7)
    assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert server.began.acquire(timeout=20)
    assert server.cancelled.acquire(timeout=20)


def test_a_cancellation_reaches_the_server(channel, server):
    call = channel.unary_unary("/t.T/Hang").future(b"")
    assert server.began.acquire(timeout=20)
    call.cancel()
    assert server.cancelled.acquire(timeout=20)


def test_a_client_stream_that_is_not_read_holds_up_no_other(channel, server):
    outbox = queue.Queue()
    answers = channel.stream_stream("/t.T/Chat")(iter(outbox.get, None), timeout=30)
    unread = channel.stream_unary("/t.T/Ignore").future(itertools.repeat(bytes(1 << 20), 64))
    assert server.began.acquire(timeout=20)
    for _ in range(20):
        outbox.put(b"a" * 300_000)
        assert next(answers) == b"A" * 300_000
    outbox.put(None)
    assert unread.cancel()
    assert server.cancelled.acquire(timeout=20)


def test_grpcurl_finds_services_by_reflection(server, serve):
    command = [program("grpcurl"), "-plaintext", "-max-time", "20"]
    environment = {"PATH": os.environ["PATH"]}  # so with no proxy of the machine's
    direct, proxied = (
        subprocess.check_output([*command, f"127.0.0.1:{port}", "describe"], env=environment)
        for port in (server.port, serve(one_route(server)).port)
    )
    assert b"rpc ServerReflectionInfo" in proxied
    assert proxied == direct


def test_a_stream_whose_server_is_lost_ends_as_unavailable(serve, cleanup, tmp_path):
    port = free_port()
    server = cleanup.enter_context(grpc_server.process(port, tmp_path / "ledger"))
    running = serve(one_route(f"http://127.0.0.1:{port}"))
    grpc_server.listen(server)
    outbox = queue.Queue()
    with grpc_server.channel(running.port) as channel:
        answers = channel.stream_stream("/t.T/Chat")(iter(outbox.get, None), timeout=30)
        outbox.put(b"a")
        assert next(answers) == b"A"
        server.kill()
        assert failure(next, answers).code() == grpc.StatusCode.UNAVAILABLE
        outbox.put(None)
    assert running.failed("response_started") == 1


CALLERS = 8


@contextlib.contextmanager
def load(port):
    """Yields the results so far, by each call's number: the status that it got."""
    results, numbers, stop = {}, itertools.count(), threading.Event()

    def call_on(work):
        while not stop.is_set() and (number := next(numbers)) < 20_000:
            message = b"%d " % number + b"x" * (100_000 if number % 5 == 0 else 0)
            try:
                assert work(message, timeout=60) == message
                results[number] = grpc.StatusCode.OK
            except grpc.RpcError as error:
                results[number] = error.code()

    with grpc_server.channel(port) as channel, ThreadPoolExecutor(CALLERS) as threads:
        callers = [
            threads.submit(call_on, channel.unary_unary("/t.T/Work")) for _ in range(CALLERS)
        ]
        try:
            yield results
        finally:
            stop.set()
    assert [each.result() for each in callers] == [None] * CALLERS


def restart_under_load(serve, cleanup, ledger, end, rules=()):
    """Returns the status of each call that failed, and whether it ran."""
    port = free_port()
    old, new = (cleanup.enter_context(grpc_server.process(port, ledger)) for _ in range(2))
    policy = {
        "timeouts": {"total": "50s"},
        "breaker": {"hold": "50s"},
        "retry": {"rules": [*rules]},
    }
    running = serve(one_route(f"http://127.0.0.1:{port}", policy))
    grpc_server.listen(old)
    with load(running.port) as results:
        until(lambda: len(results) > 100)
        end(old)
        old.wait(30)
        before = len(results)
        grpc_server.listen(new)
        until(lambda: len(results) > before + 100)
    runs = collections.Counter(map(int, ledger.read_bytes().split()))
    assert max(runs.values()) == 1
    ends = [(status, number in runs) for number, status in results.items()]
    assert (grpc.StatusCode.OK, False) not in ends
    return [(status, ran) for status, ran in ends if status is not grpc.StatusCode.OK]


def test_a_graceful_restart_fails_only_calls_that_the_server_cancels(serve, cleanup, tmp_path):
    """As it stops, grpcio answers so to calls that it has read but not yet given to a handler."""
    failed = restart_under_load(serve, cleanup, tmp_path / "ledger", subprocess.Popen.terminate)
    assert set(failed) <= {(grpc.StatusCode.CANCELLED, False)}


def test_with_a_rule_for_those_a_graceful_restart_fails_no_call(serve, cleanup, tmp_path):
    rules = [{"when": {"grpc_statuses": ["cancelled"]}, "safe_to_repeat": True}]
    end = subprocess.Popen.terminate
    assert restart_under_load(serve, cleanup, tmp_path / "ledger", end, rules) == []


def test_a_hard_kill_fails_only_the_calls_under_way_and_runs_none_twice(serve, cleanup, tmp_path):
    failed = restart_under_load(serve, cleanup, tmp_path / "ledger", subprocess.Popen.kill)
    assert len(failed) <= CALLERS
