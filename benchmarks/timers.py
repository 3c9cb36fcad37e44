"""A timer is made once for a case, in the contender's process. Each call of it is one round, and gives a Sample."""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from . import workloads
from .workloads import Steps, WrongResult


class Sample(NamedTuple):
    seconds: float
    calls: int
    loads: int | None = None


Timer = Callable[[float], Sample]
_loop = functools.cache(asyncio.new_event_loop)


def context_of(api: Any) -> Any:
    return getattr(api, "context", contextlib.nullcontext)()


def calls(api: Any, workload: Any, batch: int = 50, awaited: bool = False, **options: Any) -> Timer:
    with context_of(api):
        steps = workload(api, **options)

    def timer(duration: float) -> Sample:
        with context_of(api):
            rounds = _batches(steps, duration, batch, awaited)
            return _loop().run_until_complete(rounds) if awaited else _finish(rounds)

    return timer


def page_hits(api: Any) -> Timer:
    """What a hit adds to a request whose view returns the same page ready-made."""
    hits, bare = workloads.requests(api, "/page"), workloads.requests(api, "/bare")
    next(hits)  # the page is rendered before `bare` starts to count renders

    def timer(duration: float) -> Sample:
        # Short turns, so that a change in the machine's speed meets both sides of the difference.
        pairs = [[_finish(_batches(steps, duration / 5, 20)) for steps in (hits, bare)] for _ in range(5)]
        added = sorted(hit.seconds - base.seconds for hit, base in pairs)
        return Sample(added[2], sum(hit.calls for hit, _ in pairs))

    return timer


def threads(api: Any, workload: Any, count: int, **options: Any) -> Timer:
    """Wall time for each call of all threads together. Here the checks cannot be kept off the clock."""
    call, arguments, expected = next(workload(api, **options))
    call(*arguments)
    pool = ThreadPoolExecutor(count)

    def timer(duration: float) -> Sample:
        start, stop = threading.Barrier(count + 1), []

        def work() -> int:
            start.wait()
            done = 0
            while not stop:
                if call(*arguments) != expected:
                    raise WrongResult(f"for {arguments[0]}")
                done += 1
            return done

        began = perf_counter()
        running = [pool.submit(work) for _ in range(count)]
        start.wait()
        time.sleep(2 * duration)
        stop.append(True)
        done = sum(each.result() for each in running)
        return Sample((perf_counter() - began) / done, done)

    return timer


async def _batches(steps: Steps, duration: float, size: int, awaited: bool = False) -> Sample:
    spent, done, end = 0.0, 0, perf_counter() + duration
    while not done or perf_counter() < end:
        batch = list(itertools.islice(steps, size))
        began = perf_counter()
        if awaited:
            results = [await call(*arguments) for call, arguments, _ in batch]
        else:
            results = [call(*arguments) for call, arguments, _ in batch]
        spent += perf_counter() - began
        _check(batch, results)
        began = perf_counter()
        results.clear()  # freeing a value is part of its cost
        spent += perf_counter() - began
        done += size
        if awaited:
            await asyncio.sleep(0)  # hits never suspend, and a listener on this loop needs its turn
    return Sample(spent / done, done)


def _check(batch: list[workloads.Step], results: list[Any]) -> None:
    for (_, arguments, expected), result in zip(batch, results, strict=True):
        if not (expected(result) if callable(expected) else result == expected):
            raise WrongResult(f"{result!r:.80} for {arguments[0]!r:.80}")


def _finish(coroutine: Any) -> Sample:
    """Sync calls are timed outside any event loop, as under WSGI."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("A sync round suspended.")
