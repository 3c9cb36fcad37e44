"""The only code that exists twice for sync and asyncio: waiting, and calling out.

Everything else is an `async def` that takes an `IO`. With `SYNC`, no await ever suspends, so `run` finishes the
coroutine with one `send`.
"""

import asyncio
import inspect
import math
import select
import threading
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.process import check_fork, unforked


def run[T](coroutine: Coroutine[Any, Any, T]) -> T:
    if not unforked[0]:
        check_fork()
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    except RuntimeError as error:
        # Python wraps a loader's own StopIteration when it crosses a coroutine.
        if error.args == ("coroutine raised StopIteration",) and error.__cause__:
            raise error.__cause__ from None
        raise
    coroutine.close()
    raise RuntimeError("A synchronous call tried to suspend.")


class Event:
    """Fires once. Threads, greenlets and tasks on any loop can wait for it."""

    __slots__ = ("fired", "waiters")

    def __init__(self) -> None:
        self.fired = False
        self.waiters: dict[Callable[[], Any], None] = {}

    def fire(self) -> None:
        # Waiters add themselves and then look at `fired`, so neither side can miss the other.
        self.fired = True
        if self.waiters:
            for wake in self.waiters.copy():  # they remove themselves, so an interrupted fire can be repeated
                try:
                    wake()
                except RuntimeError as error:  # it is awake already, or its loop is closed
                    reraise_interruption(error)


class IO:
    """Blocks the calling thread."""

    is_async = False
    is_batch = False  # see read/batch.py

    async def wait(self, signal: Event, timeout: float) -> bool:
        gate = threading.Lock()
        gate.acquire()
        signal.waiters[gate.release] = None
        try:
            return signal.fired or gate.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))
        finally:
            signal.waiters.pop(gate.release, None)

    async def ready(self, fd: int, timeout: float, write: bool = False) -> bool:
        poller = select.poll()
        poller.register(fd, select.POLLOUT if write else select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    async def blocking[T](self, function: Callable[[], T]) -> T:
        """Call something that has no async form, such as opening a connection."""
        return function()

    async def result(self, value: Any) -> Any:
        """What a loader returned, as its value."""
        if type(value) is CoroutineType:
            value.close()
            raise TypeError("The loader is async: use aget_or_load or aget_or_set.")
        return value


class AsyncIO(IO):
    is_async = True

    async def wait(self, signal: Event, timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def wake() -> None:
            loop.call_soon_threadsafe(_resolve, future, True)

        signal.waiters[wake] = None
        try:
            return signal.fired or await _within(future, timeout) or signal.fired
        finally:
            signal.waiters.pop(wake, None)

    async def ready(self, fd: int, timeout: float, write: bool = False) -> bool:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        (loop.add_writer if write else loop.add_reader)(fd, _resolve, future, True)
        try:
            return await _within(future, timeout)
        finally:
            (loop.remove_writer if write else loop.remove_reader)(fd)

    async def blocking[T](self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def result(self, value: Any) -> Any:
        return await value if inspect.isawaitable(value) else value


def _resolve(future: asyncio.Future[bool], result: bool) -> None:
    if not future.done():
        future.set_result(result)


async def _within(future: asyncio.Future[bool], timeout: float) -> bool:
    if timeout == math.inf:
        return await future
    timer = future.get_loop().call_later(timeout, _resolve, future, False)
    try:
        return await future
    finally:
        timer.cancel()


SYNC, ASYNC = IO(), AsyncIO()
