"""Many reads at once, each on the one read path, with their exchanges and their loads taken together.

Each read is a coroutine, which `Batch` runs until it needs something. When all are stopped, it does the first of these
that any of them needs, for all that need it:

1. an exchange with a server
2. a load
3. a wait for another's lease

So a batch never waits while it holds a lease that it could use, and two batches cannot deadlock.
"""

import contextvars
import math
import types
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from cacheguard.read.encoding import copy_exception
from cacheguard.read.leases import Lease, holding
from cacheguard.runtime.interruptions import is_interruption
from cacheguard.runtime.io import IO, Event

T = TypeVar("T")
MAX_KEYS = 10_000
Loaded = tuple[object, bool]  # a value, and whether it is a "not found" exception


class _Task(NamedTuple):
    coroutine: Coroutine[Any, Any, Any]
    context: contextvars.Context
    place: int


class Batch(IO):
    """The IO of each of its reads."""

    is_batch = True
    holds_claims = False

    def __init__(self, io: IO) -> None:
        self.io, self.is_async = io, io.is_async
        self._exchanges: defaultdict[Any, list[tuple[_Task, Any]]] = defaultdict(list)
        self._loads: list[tuple[_Task, Any]] = []
        self._would_wait: list[tuple[_Task, Any]] = []
        self._waits: list[tuple[_Task, Any]] = []
        self._calls: list[tuple[_Task, Any]] = []
        self._failure: BaseException | None = None

    async def run(self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T | Exception]:
        """What each returned or raised."""
        self._results: list[Any] = [None] * len(coroutines)
        tasks = [_Task(each, contextvars.copy_context(), place) for place, each in enumerate(coroutines)]
        try:
            for task in tasks:
                self._resume(task, None)
            while await self._step():
                pass
        except BaseException as error:  # each read must let go of its lease, and can do so without I/O
            self._failure = error
            for task in tasks:
                try:
                    task.context.run(task.coroutine.throw, error)
                except BaseException:
                    continue
            raise
        return self._results

    def _resume(self, task: _Task, answer: object) -> None:
        try:
            advance: Any = task.coroutine.throw if isinstance(answer, Exception) else task.coroutine.send
            queue, need = task.context.run(advance, answer)
            queue.append((task, need))
        except StopIteration as done:
            self._results[task.place] = done.value
        except Exception as error:
            if is_interruption(error):
                raise
            self._results[task.place] = error

    async def _step(self) -> bool:
        if self._calls:
            task, call = self._calls.pop()
            self._resume(task, await _attempt(call()))
        elif self._exchanges:
            await self._exchange()
        elif self._loads:
            await self._load(_taken(self._loads))
        elif self._would_wait:
            for task, _ in _taken(self._would_wait):
                self._resume(task, None)
        elif self._waits:
            await self._wait(_taken(self._waits))
        else:
            return False
        return True

    async def _exchange(self) -> None:
        groups, self._exchanges = self._exchanges, defaultdict(list)
        for (server, *options), group in groups.items():
            replies = await _attempt(server.call(self.io, [each for _, own in group for each in own], *options))
            end = 0
            for task, own in group:
                start, end = end, end + len(own)
                self._resume(task, copy_exception(replies) if isinstance(replies, Exception) else replies[start:end])

    async def _load(self, group: list[tuple[_Task, Any]]) -> None:
        """It counts once against the limits, as the first key's load. All its keys are made from what it reads."""
        (first, lease), *others = (need for _, need in group)
        first.request.load.take_along([read.request.load for read, _ in others])
        outer, first.io = holding.set((*holding.get(), *(lease for _, lease in others))), self.io
        try:
            answer = await _attempt(first.call_source(lease))
        finally:
            holding.reset(outer)
            first.io = self
        for task, (read, _) in group:
            failed = isinstance(answer, Exception)
            self._resume(task, copy_exception(answer) if failed else read.request.load.own_part(answer, read.request))

    async def _wait(self, group: list[tuple[_Task, Any]]) -> None:
        any_of_them = Event()
        try:
            for _, (event, _) in group:
                event.waiters[any_of_them.fire] = None
            if not any(event.fired for _, (event, _) in group):
                await self.io.wait(any_of_them, min(until for _, (_, until) in group) - monotonic())
        finally:
            for _, (event, _) in group:
                event.waiters.pop(any_of_them.fire, None)
        for task, (event, until) in group:
            if event.fired or monotonic() >= until:
                self._resume(task, event.fired)
            else:
                self._waits.append((task, (event, until)))

    # What its reads call

    @types.coroutine
    def _stop(self, queue: list[Any], need: object) -> Generator[Any, Any, Any]:
        if self._failure:
            raise self._failure
        return (yield queue, need)

    def exchange(self, server: Any, commands: Sequence[Any], *options: object) -> Awaitable[list[Any]]:
        return self._stop(self._exchanges[server, *options], commands)

    def load(self, read: Any, lease: Lease) -> Awaitable[Loaded]:
        return self._stop(self._loads, (read, lease))

    async def may_wait(self) -> bool:
        """Returns when its own loads are done. Claims end only with a later `set`, so with those it must not wait."""
        await self._stop(self._would_wait, None)
        return not self.holds_claims

    async def wait(self, signal: Event, timeout: float) -> bool:
        return await self._stop(self._waits, (signal, math.inf if timeout == math.inf else monotonic() + timeout))

    async def ready(self, fd: int, timeout: float, write: bool = False) -> bool:
        return await self._stop(self._calls, lambda: self.io.ready(fd, timeout, write))

    async def blocking(self, function: Callable[[], T]) -> T:
        return await self._stop(self._calls, lambda: self.io.blocking(function))

    async def result(self, value: Any) -> Any:
        # In a list, since the value may be an exception.
        return (await self._stop(self._calls, lambda: _listed(self.io.result(value))))[0]


async def _attempt(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except Exception as error:
        if is_interruption(error):
            raise
        return error


async def _listed(awaitable: Awaitable[Any]) -> list[Any]:
    return [await awaitable]


def _taken(queue: list[T]) -> list[T]:
    taken, queue[:] = queue[:], ()
    return taken
