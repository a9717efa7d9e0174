"""The answer to a gRPC health check: its status, a line break, and its body.

It passes only with the one message SERVING, or from a server that has no health service.
"""

import asyncio
from types import SimpleNamespace

from retry_proxy.http import grpc
from retry_proxy.http.messages import Body, End, Response
from retry_proxy.http.transport import Timeouts, UpstreamRequest
from tests.tools.fuzz.links import field_value
from tests.tools.fuzz.steered import run

SERVING = b"\0\0\0\0\2\x08\1"
SEEDS = [b"0\n" + SERVING, b"0\n\0\0\0\0\2\x08\2", b"12\n", b"14\n" + SERVING, b"0\n\0\0\0\0\0"]
WORDS = [b"0\n", b"12\n", SERVING, b"\x08"]


def check(data):
    status, _, message = data.partition(b"\n")
    status = field_value(status)
    outcome = run(_ask(status, message))
    assert (outcome.fault is None) == (status == b"12" or (status, message) == (b"0", SERVING))
    assert outcome.describe().isprintable()


async def _ask(status, message):
    async def send(_):
        (body := Body(whole=message)).finish(End([(b"grpc-status", status)]))
        return Response(200, [grpc.CONTENT_TYPE], body)

    deadline = asyncio.get_running_loop().time() + 5
    probe = UpstreamRequest("GET", grpc.HEALTH_CHECK, "app", b"", Timeouts(5, 5, 5, 5), deadline)
    return await grpc.check_health(SimpleNamespace(send=send), probe)
