"""How long a client may take over its body, in virtual time."""

import asyncio
from math import inf

import pytest

from retry_proxy.http.messages import Body, Request
from retry_proxy.http.replay import Quotas, ReplayBody
from retry_proxy.http.transport import Timeouts, UpstreamRequest
from retry_proxy.simulator import virtual
from retry_proxy.upstream.upload import Upload


class Outlet:
    """An upstream that takes `stall` seconds over each piece."""

    def __init__(self, stall):
        self.stall = stall
        self.ended = asyncio.get_running_loop().create_future()

    def write(self, _):
        return bool(self.stall)

    async def drain(self):
        await asyncio.sleep(self.stall)

    def finish_upload(self, _):
        self.ended.set_result("whole")

    def fail(self, abort):
        self.ended.set_result(abort.message)

    def move_deadline(self, _):
        pass


def upload(pieces, rate, stall=0):
    """Send each size after its pause. Returns how the upload ended, and when."""

    async def send(source):
        for pause, size in pieces:
            await asyncio.sleep(pause)
            source.put(bytes(size))
        source.finish()

    async def main():
        loop, source, client = asyncio.get_running_loop(), Body(), Request("PUT", "/")
        began, outlet, client.min_body_rate = loop.time(), Outlet(stall), rate
        request = UpstreamRequest(
            *("PUT", "/", "app", b"", Timeouts(connect=inf, attempt=inf, total=inf, idle=60), inf),
        )
        request.body, request.client = ReplayBody(source, None, 0, Quotas()), client
        Upload(outlet, request)
        sending = asyncio.create_task(send(source))
        ending = await outlet.ended
        sending.cancel()
        return ending, round(loop.time() - began)

    return virtual.run(main())


SLOW = "the request's body is slower than limits.min_body_rate"


@pytest.mark.parametrize(
    ("pieces", "rate", "ending"),
    [
        ([(1, 1)] * 100, None, ("whole", 100)),
        ([(0.9, 1000)] * 100, 1000, ("whole", 90)),
        ([(9, 10_000)] * 10, 1000, ("whole", 90)),
        ([(9, 1)], 1000, ("whole", 9)),
        ([(1, 900)] * 100, 1000, (SLOW, 10)),
        ([(0, 1_000_000), *[(1, 1)] * 100], 1000, (SLOW, 20)),
        ([(5, 1), (100, 1)], None, ("the request's body stopped arriving", 65)),
    ],
    ids=["off", "steady", "bursts", "short", "slow", "quick at first", "stalled"],
)
def test_the_rate_is_averaged_over_ten_seconds(pieces, rate, ending):
    assert upload(pieces, rate) == ending


def test_time_spent_waiting_for_the_upstream_is_not_the_clients():
    assert upload([(1, 1), (101, 1), (101, 1)], rate=1000, stall=100) == ("whole", 203)
