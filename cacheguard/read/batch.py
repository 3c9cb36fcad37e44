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
from typing import Any, NamedTuple, Protocol

from cacheguard.runtime import tracing
from cacheguard.runtime.exceptions import copy_exception
from cacheguard.runtime.interruptions import is_interruption
from cacheguard.runtime.io import IO, Event

MAX_KEYS = 10_000


class Part(Protocol):
    """What one read wants loaded."""

    group: object  # parts of one group are loaded by one call

    def load_with(self, others: Sequence[Any], io: IO) -> Awaitable[Sequence[object]]:
        """Load them all, and give the answer for each read."""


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
        self._step_aside: list[Callable[[], object]] = []  # of each read that waits on behalf of other callers
        self._failure: BaseException | None = None
        self.results: list[Any] = []

    async def run[T](self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """What each returned. A failure is raised only when all have ended."""
        for result in await self.settle(coroutines):
            if isinstance(result, Exception):
                raise result
        return self.results

    async def settle[T](self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T | Exception]:
        """What each returned or raised."""
        self.results = [None] * len(coroutines)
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
        return self.results

    def _resume(self, task: _Task, answer: object) -> None:
        try:
            advance: Any = task.coroutine.throw if isinstance(answer, Exception) else task.coroutine.send
            queue, need = task.context.run(advance, answer)
            queue.append((task, need))
        except StopIteration as done:
            self.results[task.place] = done.value
        except Exception as error:
            if is_interruption(error):
                raise
            self.results[task.place] = error

    async def _step(self) -> bool:
        if self._calls:
            task, call = self._calls.pop()
            self._resume(task, await _attempt(call()))
        elif self._exchanges:
            await self._exchange()
        elif self._loads:
            await self._load()
        elif self._would_wait:
            for task, _ in _taken(self._would_wait):
                self._resume(task, None)
        elif self._waits:
            with tracing.span("cacheguard wait", {"cacheguard.keys": len(self._waits)}):
                await self._wait(_taken(self._waits))
        else:
            return False
        return True

    async def _exchange(self) -> None:
        groups, self._exchanges = self._exchanges, defaultdict(list)
        for (server, _, repeatable), group in groups.items():
            commands = [command for _, (own, _) in group for command in own]
            timeout = max(timeout or 0 for _, (_, timeout) in group) or None
            replies = await _attempt(server.call(self.io, commands, timeout, repeatable))
            end = 0
            for task, (own, _) in group:
                start, end = end, end + len(own)
                self._resume(task, copy_exception(replies) if isinstance(replies, Exception) else replies[start:end])

    async def _load(self) -> None:
        for step_aside in _taken(self._step_aside):  # we cannot watch for them while we load
            step_aside()
        kind = self._loads[0][1].group
        group = [each for each in self._loads if each[1].group == kind]
        self._loads[:] = [each for each in self._loads if each[1].group != kind]
        answers = await _attempt(group[0][1].load_with([part for _, part in group[1:]], self.io))
        for place, (task, _) in enumerate(group):
            self._resume(task, copy_exception(answers) if isinstance(answers, Exception) else answers[place])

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

    def exchange(self, server: Any, commands: Sequence[Any], timeout: float | None, repeatable: bool) -> Awaitable[Any]:
        return self._stop(self._exchanges[server, timeout is None, repeatable], (commands, timeout))

    def load(self, part: Part) -> Awaitable[Any]:
        return self._stop(self._loads, part)

    async def may_wait(self, step_aside: Callable[[], object]) -> bool:
        """Returns when its own loads are done. Claims end only with a later `set`, so with those it must not wait."""
        await self._stop(self._would_wait, None)
        self._step_aside.append(step_aside)
        return not self.holds_claims

    async def wait(self, signal: Event, timeout: float) -> bool:
        return await self._stop(self._waits, (signal, math.inf if timeout == math.inf else monotonic() + timeout))

    async def ready(self, fd: int, timeout: float, write: bool = False) -> bool:
        return await self._stop(self._calls, lambda: self.io.ready(fd, timeout, write))

    async def blocking[T](self, function: Callable[[], T]) -> T:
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


def _taken[T](queue: list[T]) -> list[T]:
    taken, queue[:] = queue[:], ()
    return taken
