"""Sending a request's body while listening for the response, which may come first."""

import asyncio
from collections.abc import Sequence
from math import inf
from typing import Protocol

from retry_proxy.http.heads import Field
from retry_proxy.http.messages import Sink, UploadMeter
from retry_proxy.http.outcome import Abort
from retry_proxy.http.transport import UpstreamRequest
from retry_proxy.net.timer import SocketTimer


class Outlet(Sink, Protocol):
    """The connection that a body is sent on."""

    def finish_upload(self, trailers: Sequence[Field], /) -> None: ...

    def move_deadline(self, deadline: float) -> None: ...

    def fail(self, cause: Abort, /) -> None: ...


class Upload:
    """Belongs to the connection, which stops it when the exchange ends.

    It is the sink of the client's body. One clock runs at a time: the client's while we wait for
    its bytes, and otherwise the attempt's. That gets back each wait after which the body moved on.
    """

    def __init__(self, outlet: Outlet, request: UpstreamRequest) -> None:
        body, client = request.body, request.client
        assert body is not None
        assert client is not None
        self._outlet = outlet
        self._request = request
        self._body = body
        idle = request.timeouts.stream_idle if client.is_grpc else request.timeouts.idle
        self._meter = body.meter = body.meter or UploadMeter(idle, client.min_body_rate)
        # A client that waits for the upstream's 100 Continue is not the one who is slow.
        self.held_back = client.awaits_continue and not body.received
        self._full = False
        self._waiting_since: float | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = SocketTimer(self._loop, self._check_pace)
        self._task: asyncio.Task[None] | None = self._loop.create_task(self._run())

    def proceed(self) -> None:
        """The upstream has said 100 Continue."""
        if self.held_back:
            self.held_back = False
            self._wait_for_client()

    def stop_timing_client(self) -> None:
        """For an outlet that takes over, and counts bytes in either direction as progress."""
        self._meter = UploadMeter(inf, None)

    async def wait(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    def stop(self) -> None:
        if (task := self._task) is not None:
            self._leave()
            task.cancel()

    def write(self, data: bytes) -> bool:
        self.proceed()
        self._body.moved_at = self._loop.time()
        self._meter.received(len(data), self._waited())
        self._full |= self._body.keep(data) | self._outlet.write(data)
        return self._full

    async def drain(self) -> None:
        # After the last byte the response may come at any moment, and must find us finished.
        if self._full and (self._body.source.size or not self._body.source.has_arrived()):
            self._full = False
            self._wait_for_upstream()
            began = self._loop.time()
            self._outlet.move_deadline(inf)  # the disk's time is neither peer's
            await self._body.drain()
            self._postpone(self._loop.time() - began)
            await self._wait_for_room()
            self._wait_for_client()

    async def _run(self) -> None:
        outlet, body = self._outlet, self._body
        try:
            offset = 0
            while offset < body.received:
                data = await body.reread(offset)
                offset += len(data)
                if outlet.write(data) and offset != body.length:
                    await self._wait_for_room()
            if not body.ended:
                self._wait_for_client()
                await body.source.pipe_to(self)
                body.end()
        except Abort as abort:
            outlet.fail(abort.with_traceback(None))  # which would keep the body in a cycle
        else:
            self._leave()
            outlet.finish_upload(self._request.trailers())

    async def _wait_for_room(self) -> None:
        began = self._loop.time()
        await self._outlet.drain()
        if self._task is None:
            await asyncio.sleep(0)  # the outlet's own timeout has cancelled us; that lands here
        self._body.moved_at = self._loop.time()
        self._postpone(self._body.moved_at - began)

    def _wait_for_client(self) -> None:
        if self._waiting_since is None and self._task is not None and not self.held_back:
            self._waiting_since = self._loop.time()
            self._outlet.move_deadline(inf)
            self._set_timer()

    def _wait_for_upstream(self) -> None:
        if self._waiting_since is not None:
            waited, self._waiting_since = self._loop.time() - self._waiting_since, None
            self._meter.waited += waited
            self._postpone(waited)

    def _postpone(self, seconds: float) -> None:
        self._outlet.move_deadline(self._request.postpone(seconds))

    def _waited(self) -> float:
        since = self._waiting_since
        return self._meter.waited + (0.0 if since is None else self._loop.time() - since)

    def _set_timer(self) -> None:
        self._timer.set(self._loop.time() + self._meter.next_check() - self._waited())

    def _check_pace(self) -> None:
        if self._waiting_since is None:
            return
        if (abort := self._meter.check(self._waited())) is None:
            self._set_timer()
        else:
            self._outlet.fail(abort)

    def _leave(self) -> None:
        self._wait_for_upstream()
        self._timer.close()
        self._task = None  # its traceback would lead back here, and keep the body in a cycle
