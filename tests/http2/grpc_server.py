"""A real gRPC server, whose messages are plain bytes. As a program, it notes calls in a file."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.rpc import status_pb2
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from tests.support.process import ROOT

LARGE = [(f"grpc.max_{way}_message_length", 32 << 20) for way in ("send", "receive")]


def channel(port, credentials=None):
    """Its own retries are off, so that they hide nothing."""
    options = [*LARGE, ("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
    options.append(("grpc.use_local_subchannel_pool", 1))
    if credentials is None:
        return grpc.insecure_channel(f"127.0.0.1:{port}", options)
    return grpc.secure_channel(f"127.0.0.1:{port}", credentials, options)


class Server:
    def __init__(
        self, port=0, note=lambda message: None, credentials=None, health=None, host="127.0.0.1"
    ):
        self.began, self.cancelled = threading.Semaphore(0), threading.Semaphore(0)
        self._note = note
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods = {
            "Echo": unary(self._echo),
            "Work": unary(self._work),
            "Fail": unary(self._fail),
            "Hang": unary(self._hang),
            "Ignore": grpc.stream_unary_rpc_method_handler(self._hang),
            "Count": stream(lambda n, _: (b"%d" % each for each in range(int(n)))),
            "Break": stream(self._break),
            "Join": grpc.stream_unary_rpc_method_handler(lambda each, _: b"".join(each)),
            "Chat": grpc.stream_stream_rpc_method_handler(lambda each, _: map(bytes.upper, each)),
        }
        self.server = grpc.server(ThreadPoolExecutor(32), options=LARGE)
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t.T", methods)])
        if health is not None:
            checks = {"Check": unary(health)}
            handler = grpc.method_handlers_generic_handler("grpc.health.v1.Health", checks)
            self.server.add_generic_rpc_handlers([handler])
        reflection.enable_server_reflection([reflection.SERVICE_NAME], self.server)
        address = f"{host}:{port}"
        if credentials is None:
            self.port = self.server.add_insecure_port(address)
        else:
            self.port = self.server.add_secure_port(address, credentials)
        self.url = f"{'https' if credentials else 'http'}://{host}:{self.port}"
        self.server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop(0).wait()

    def _echo(self, message, context):
        own = [each for each in context.invocation_metadata() if each.key.startswith("my-")]
        context.send_initial_metadata(own)
        context.set_trailing_metadata(own)
        if message.startswith(b"gzip"):
            context.set_compression(grpc.Compression.Gzip)
        return message

    def _work(self, message, _):
        self._note(message)
        time.sleep(0.01)
        return message

    def _fail(self, message, context):
        status = status_pb2.Status(code=9, message="not yet: 100% café")
        status.details.add(type_url="t.test/Why", value=message)
        context.abort_with_status(rpc_status.to_status(status))

    def _hang(self, _, context):
        over = threading.Event()
        context.add_callback(over.set)
        self.began.release()
        if over.wait(30):
            self.cancelled.release()
        return b""

    def _break(self, message, context):
        yield message
        context.abort(grpc.StatusCode.DATA_LOSS, "after one")


@contextlib.contextmanager
def process(port, ledger):
    """It is imported and waiting. A line on its input makes it listen, and it answers with one."""
    command = [sys.executable, "-m", "tests.http2.grpc_server", str(port), str(ledger)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, bufsize=0, **pipes) as running:
        try:
            yield running
        finally:
            running.kill()


def listen(running):
    running.stdin.write(b"\n")
    assert running.stdout.readline()


def main(port, ledger):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    file = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    if sys.stdin.readline():
        server = Server(port, lambda message: os.write(file, message.split()[0] + b"\n"))
        print(flush=True)
        signal.sigtimedwait([signal.SIGTERM], 120)
        server.server.stop(30).wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
