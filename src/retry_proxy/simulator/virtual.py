"""An event loop without I/O, whose clock jumps to the next timer instead of waiting for it."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


class _Handle:
    """A callback that is due, and can be cancelled."""

    def __init__(self, callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.callback: Callable[..., object] | None = callback
        self.arguments = arguments

    def cancel(self) -> None:
        self.callback, self.arguments = None, ()


class _Loop:
    """As much of asyncio's loop as tasks, futures and timers use, at a fraction of its cost."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._now = 0.0
        self._ready: deque[_Handle] = deque()
        self._timers: list[tuple[float, int, _Handle]] = []
        self._order = count()

    def time(self) -> float:
        return self._now

    def call_soon(self, callback: Any, *arguments: Any, context: object = None) -> _Handle:
        handle = _Handle(callback, arguments)
        self._ready.append(handle)
        return handle

    def call_at(self, when: float, callback: Any, *arguments: Any) -> _Handle:
        handle = _Handle(callback, arguments)
        heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(self, delay: float, callback: Any, *arguments: Any) -> _Handle:
        return self.call_at(self._now + delay, callback, *arguments)

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)  # type: ignore[arg-type]

    def create_task(self, coroutine: Coroutine[Any, Any, T], **options: Any) -> "asyncio.Task[T]":
        return asyncio.Task(coroutine, loop=self, **options)  # type: ignore[arg-type]

    def get_debug(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if "exception" in context:
            self.errors.append(context["exception"])

    def run_until(self, task: "asyncio.Task[Any]") -> None:
        ready, timers = self._ready, self._timers
        while ready or not task.done():
            if ready:
                handle = ready.popleft()
            elif timers:
                when, _, handle = heappop(timers)
                if handle.callback is not None and when > self._now:
                    self._now = when
            else:
                raise RuntimeError("every task is waiting for something that cannot happen")
            if handle.callback is not None:
                handle.callback(*handle.arguments)


def run(main: Coroutine[Any, Any, T]) -> T:
    """Like asyncio.run. An exception that any task or callback leaves behind is raised here."""
    loop: Any = _Loop()
    asyncio._set_running_loop(loop)
    try:
        task: asyncio.Task[T] = loop.create_task(main)
        loop.run_until(task)
    finally:
        asyncio._set_running_loop(None)
    if loop.errors:
        raise loop.errors[0]
    return task.result()
