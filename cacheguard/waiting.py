"""The only code that exists twice for sync and asyncio: waiting, and calling out.

Everything else is an `async def` that takes an `IO`. With `SYNC`, no await ever suspends, so `run` finishes the
coroutine with one `send`.
"""

import asyncio
import contextlib
import inspect
import math
import select
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, TypeVar

from .process import check_fork, unforked

T = TypeVar("T")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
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


class Signal:
    """Fires once. Threads, greenlets and tasks on any loop can wait for it."""

    __slots__ = ("fired", "waiters")

    def __init__(self) -> None:
        self.fired = False
        self.waiters: dict[Callable[[], Any], None] = {}

    def fire(self) -> None:
        # Waiters add themselves and then look at `fired`, so neither side can miss the other.
        self.fired = True
        while self.waiters:
            with contextlib.suppress(KeyError, RuntimeError):  # it gave up meanwhile, or its loop is closed
                self.waiters.popitem()[0]()


class IO:
    """Blocks the calling thread."""

    is_async = False

    async def wait(self, signal: Signal, timeout: float) -> bool:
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

    async def blocking(self, function: Callable[[], T]) -> T:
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

    async def wait(self, signal: Signal, timeout: float) -> bool:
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
            # A blocked loop fires its timers late. That is no fault of the server's, so look once more.
            return await _within(future, timeout) or await SYNC.ready(fd, 0, write)
        finally:
            (loop.remove_writer if write else loop.remove_reader)(fd)

    async def blocking(self, function: Callable[[], T]) -> T:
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


class Slots:
    """A semaphore that threads and tasks share. Without contention it takes no lock: a list's pop is atomic."""

    def __init__(self, count: int) -> None:
        self._free = [True] * count
        self._queue: deque[Signal] = deque()
        self._lock = threading.Lock()

    def take_now(self) -> bool:
        return not self._queue and self._pop()  # those who wait come first

    def _pop(self) -> bool:
        try:
            return self._free.pop()
        except IndexError:
            return False

    async def take(self, io: IO, timeout: float) -> bool:
        # A waiter queues and then looks for a slot; a giver frees one and then looks for a waiter. One sees the other.
        self._queue.append(turn := Signal())
        self._hand_over()
        try:
            await io.wait(turn, timeout)
        except BaseException:
            if not self._withdraw(turn):
                self.give()
            raise
        return turn.fired or not self._withdraw(turn)

    def give(self) -> None:
        self._free.append(True)
        if self._queue:
            self._hand_over()

    def _hand_over(self) -> None:
        with self._lock:
            if not (self._queue and self._pop()):
                return
            turn = self._queue.popleft()
        turn.fire()

    def _withdraw(self, turn: Signal) -> bool:
        """False if a slot was handed over first."""
        with self._lock:
            try:
                self._queue.remove(turn)
            except ValueError:
                return False
            return True
