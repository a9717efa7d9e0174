"""A real gRPC client and server, with faults: what the client reads, and what the proxy counts."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from hyperframe.frame import DataFrame

from tests.http2 import peer
from tests.http2.grpc_server import channel
from tests.support.process import free_port, one_route, until

QUICK = {"backoff": {"base": "1ms"}}
READS = {"retry": QUICK | {"methods": ["POST"]}}


def fails(code, **trailers):
    def step(message, context):
        context.set_trailing_metadata([(k.replace("_", "-"), v) for k, v in trailers.items()])
        context.abort(code, "on purpose")

    return step


def fails_late(code):
    def step(message, context):
        context.send_initial_metadata([("begun", "yes")])
        context.abort(code, "too late")

    return step


def echoes(message, _):
    return message


class Scripted(grpc.GenericRpcHandler):
    """Takes the steps in turn, and repeats the last. `/Join` takes a stream of messages."""

    def __init__(self, steps):
        self.steps, self.seen = list(steps), []

    def service(self, details):
        if details.method.endswith("/Join"):
            return grpc.stream_unary_rpc_method_handler(lambda all, c: self._step(b"".join(all), c))
        return grpc.unary_unary_rpc_method_handler(self._step)

    def _step(self, message, context):
        self.seen.append((message, context.time_remaining()))
        return (self.steps.pop(0) if self.steps[1:] else self.steps[0])(message, context)


@contextlib.contextmanager
def serving(*steps, port=0):
    scripted = Scripted(steps)
    server = grpc.server(ThreadPoolExecutor(4), [scripted])
    scripted.url = f"http://127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    server.start()
    try:
        yield scripted
    finally:
        server.stop(0).wait()


def call(running, method="/t.T/Get", timeout=20, metadata=()):
    """The finished call, and all of its metadata."""
    with channel(running.port) as opened:
        done = opened.unary_unary(method).future(b"hello", timeout, metadata)
        done.exception()
    return done, dict([*done.initial_metadata(), *done.trailing_metadata()])


def counted(running, **labels):
    until(lambda: running.metric("grpc_requests_total", **labels))
    return running.metric("grpc_requests_total", **labels)


@pytest.fixture
def through(cleanup, proxy):
    def start(*steps, **route):
        server = cleanup.enter_context(serving(*steps))
        return proxy(one_route(server.url, **route), "--access-log", "on"), server

    return start


def test_a_retry_has_the_same_message_and_less_time(through):
    refusal = fails(StatusCode.UNAVAILABLE, grpc_retry_pushback_ms="300")
    running, server = through(refusal, echoes, policy=READS)
    done, metadata = call(running, timeout=3600)
    assert (done.result(), metadata["x-retry-attempts"]) == (b"hello", "2")
    assert [message for message, _ in server.seen] == [b"hello"] * 2
    assert server.seen[1][1] > 3000  # not cut down to `total`
    assert counted(running, grpc_status="ok") == running.metric("successes_total", via="retry") == 1
    assert until(lambda: running.events("attempt_failed"))[0]["grpc_status"] == "unavailable"
    assert until(lambda: running.events("request"))[0]["grpc_status"] == "ok"


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    ("message", "status", "attempts"), [(b"m", "0", 1), (b"m", "14", 1), (b"", "14", 4)]
)
def test_a_call_ends_the_same_whether_or_not_its_frames_come_together(
    serve, upstream2, connect, at_once, message, status, attempts
):
    def step(connection, request):
        head = connection.head_frames(request.number, {":status": "200"})
        end = connection.head_frames(request.number, {"my": "a", "grpc-status": status}, end=True)
        parts = [*head, DataFrame(request.number, message), *end]
        for together in [parts] if at_once else [[each] for each in parts]:
            connection.send(*together)
            connection.sync()

    running = serve(one_route(upstream2(step), READS))
    done = connect(running).request("POST", "/", peer.GRPC, b"x")
    assert (done.body, done.trailers) == (
        message,
        [(b"my", b"a"), (b"grpc-status", status.encode())],
    )
    assert done.header("x-retry-attempts") == str(attempts)
    until(lambda: running.count("successes_total" if status == "0" else "final_failures_total"))


def test_a_stream_of_messages_is_sent_again_whole(through):
    running, server = through(fails(StatusCode.UNAVAILABLE), echoes, policy=READS)
    messages = [bytes([each]) * 50_000 for each in range(30)]
    with channel(running.port) as opened:
        assert opened.stream_unary("/t.T/Join")(iter(messages), 20) == b"".join(messages)
    assert [message for message, _ in server.seen] == [b"".join(messages)] * 2


def test_the_last_status_reaches_the_client_which_is_told_not_to_retry(through):
    running, server = through(fails(StatusCode.UNAVAILABLE, why="busy"), policy=READS)
    retry = '"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.01s"'
    retry += ', "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]'
    config = '{"methodConfig": [{"name": [{}], "retryPolicy": {' + retry + "}}]}"
    options = [("grpc.service_config", config), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{running.port}", options) as retrying:
        error = retrying.unary_unary("/t.T/Get").future(b"", 20).exception()
    trailers = dict(error.trailing_metadata())
    assert (error.code(), error.details()) == (StatusCode.UNAVAILABLE, "on purpose")
    assert (trailers["why"], trailers["x-retry-stopped"]) == ("busy", "attempts_exhausted")
    assert len(server.seen) == 4
    assert counted(running, grpc_status="unavailable") == 1


@pytest.mark.parametrize("policy", [None, {"dedupe": "on"}])
def test_a_writes_status_after_the_head_is_not_retried_but_is_counted(through, policy):
    steps = fails_late(StatusCode.UNAVAILABLE), fails_late(StatusCode.NOT_FOUND)
    running, server = through(*steps, policy=policy)
    for key, code in (("a", StatusCode.UNAVAILABLE), ("b", StatusCode.NOT_FOUND)):
        done, metadata = call(running, metadata=[("idempotency-key", key)])
        assert (done.code(), done.details(), metadata["begun"]) == (code, "too late", "yes")
        assert counted(running, grpc_status=code.name.lower()) == 1
    assert len(server.seen) == 2
    assert running.metric("final_failures_total", reason="response_started") == 1
    assert running.metric("successes_total", via="first") == 1
    assert running.metric("attempts_total", result="status") == 1
    (failure,) = until(lambda: running.events("request_failed"))
    assert (failure["reason"], failure["grpc_status"]) == ("response_started", "unavailable")


def test_the_proxys_own_errors_are_statuses(proxy, cleanup):
    def hangs(message, context):
        until(lambda: not context.is_active())
        return message

    slow, dead = cleanup.enter_context(serving(hangs)).url, f"http://127.0.0.1:{free_port()}"

    def route(name, upstream, **keys):
        return {"name": name, "match": {"prefix": f"/{name}"}, "upstream": upstream, **keys}

    words, says_ok = "100% down\nfor café", {"headers": {"grpc-status": "0"}}
    running = proxy(
        {
            "routes": [
                route("dead", dead, policy="none"),
                route("slow", slow, policy={"timeouts": {"total": "200ms"}}),
                route("plain", dead, policy="none", fallback={"body": words}),
                route("coded", dead, policy="none", fallback={"headers": {"grpc-status": "5"}}),
                route("write", dead, policy="none", fallback=says_ok),
                route("empty", dead, policy="none", fallback=says_ok)
                | {"match": {"prefix": "/empty", "methods": "POST"}},
            ]
        }
    )
    for name, code, reason, details in [
        ("other", StatusCode.UNIMPLEMENTED, "no_route", "retry-proxy: no route matches"),
        ("dead", StatusCode.UNAVAILABLE, "attempts_exhausted", "could not be reached"),
        ("slow", StatusCode.DEADLINE_EXCEEDED, "not_idempotent", "did not answer in time"),
        ("plain", StatusCode.UNAVAILABLE, "attempts_exhausted", words),
        ("coded", StatusCode.NOT_FOUND, "attempts_exhausted", ""),
        ("write", StatusCode.UNAVAILABLE, "attempts_exhausted", "could not be reached"),
        ("empty", StatusCode.OK, "attempts_exhausted", ""),
    ]:
        done, metadata = call(running, f"/{name}/Get")
        assert (done.code(), metadata["x-retry-stopped"]) == (code, reason)
        assert details in (done.details() or "")
        assert not done.initial_metadata() or done.result() == b""  # or it is trailers-only
        label = "_unmatched" if name == "other" else name
        assert counted(running, route=label, grpc_status=code.name.lower()) == 1


def test_a_call_that_its_client_cancels_is_counted_so(through):
    running, server = through(lambda message, context: until(lambda: not context.is_active()))
    with channel(running.port) as opened:
        waiting = opened.unary_unary("/t.T/Get").future(b"")
        until(lambda: server.seen)
        waiting.cancel()
        assert counted(running, grpc_status="cancelled") == 1


def test_calls_are_held_until_their_server_is_up_and_then_run_once(proxy):
    port = free_port()
    running = proxy(one_route(f"http://127.0.0.1:{port}", policy={"breaker": {"hold": "30s"}}))
    messages = [b"%d" % each for each in range(20)]
    with channel(running.port) as opened:
        calls = [opened.unary_unary("/t.T/Put").future(each, 30) for each in messages]
        until(lambda: running.metric("requests_waiting", cause="hold") == len(messages))
        time.sleep(1)
        with serving(echoes, port=port) as server:
            assert [each.result() for each in calls] == messages
    assert sorted(message for message, _ in server.seen) == sorted(messages)
    assert max(left for _, left in server.seen) < 29.5


def test_a_rule_that_reads_bodies_holds_back_no_stream(proxy, cleanup):
    def chat(messages, _):
        yield next(messages)
        yield from messages

    methods = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("t", methods)]
    )
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    cleanup.callback(server.stop, 0)
    rule = {"when": {"statuses": [200], "body": ["error"]}}
    running, heard = proxy(one_route(url, policy={"retry": {"rules": [rule]}})), []

    def speak():
        yield b"error"
        until(lambda: heard)

    with channel(running.port) as opened:
        for each in opened.stream_stream("/t/Chat")(speak(), 5):
            heard.append(each)
    assert heard == [b"error"]


@pytest.mark.parametrize(
    ("code", "status"), [(0, "13"), (2, "13"), (7, "14"), (8, "1"), (11, "8"), (12, "7")]
)
def test_a_reset_before_the_head_gets_the_status_that_grpc_gives_it(
    serve, upstream2, connect, code, status
):
    client = connect(serve(one_route(upstream2(peer.reset(code)))))
    assert client.request("POST", "/", peer.GRPC, bytes(5)).header("grpc-status") == status
