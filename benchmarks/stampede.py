"""200 callers in 4 processes on one cold key: how many load, and how late the slowest is beyond the load itself.

Each round forks from a process that has set the cache up and never used it, as gunicorn's --preload does.
"""

import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from .timers import Sample, Timer, context_of
from .values import value
from .workloads import WrongResult

PROCESSES, THREADS, LOAD_TIME = 4, 50, 0.1
_ids = itertools.count(1)


def stampede(api: Any, decorated: bool, warm: bool) -> Timer:
    """`warm` processes have been through a stampede on another key, so their connections are open."""
    fork = multiprocessing.get_context("fork")

    def timer(duration: float) -> Sample:
        pipes = [fork.Pipe() for _ in range(PROCESSES)]
        children = [fork.Process(target=_callers, args=(api, decorated, theirs), daemon=True) for _, theirs in pipes]
        for child in children:
            child.start()
        try:
            ends = [ours for ours, _ in pipes]
            _gather(ends)
            return [_charge(ends) for _ in range(1 + warm)][-1]
        finally:
            for child in children:
                child.kill()
                child.join()

    return timer


def _gather(ends: list[Any]) -> list[Any]:
    answers = [end.recv() if end.poll(30) else TimeoutError("a process of the stampede hangs") for end in ends]
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def _charge(ends: list[Any]) -> Sample:
    pk, start = next(_ids), monotonic() + 0.1
    for end in ends:
        end.send((pk, start))
    answers = _gather(ends)
    loads = sorted(load for _, each in answers for load in each)
    slowest, (_, load_time) = max(returned for returned, _ in answers), loads[0]
    return Sample(slowest - start - load_time, PROCESSES * THREADS, len(loads))


def _callers(api: Any, decorated: bool, pipe: Any) -> None:
    loads: list[tuple[float, float]] = []

    def load(pk: int) -> Any:
        began = monotonic()
        time.sleep(LOAD_TIME)
        loads.append((began, monotonic() - began))
        return value("500 B", pk)

    read = api.cached(load) if decorated else lambda pk: api.proxied_get_or_set(f"cold:{pk}", lambda: load(pk))
    everyone = threading.Barrier(THREADS)

    def call(pk: int, start: float) -> float:
        with context_of(api):
            time.sleep(max(start - monotonic(), 0))
            result, returned = read(pk), monotonic()
            everyone.wait(20)  # tidying up must not delay the callers that are still waiting
        if result != value("500 B", pk):
            raise WrongResult(f"{result!r:.80}")
        return returned

    pool = ThreadPoolExecutor(THREADS)
    list(pool.map(lambda _: everyone.wait(), range(THREADS)))  # starts every thread
    pipe.send("ready")
    while True:
        pk, start = pipe.recv()
        loads.clear()
        running = [pool.submit(call, pk, start) for _ in range(THREADS)]
        errors = [error for each in running if (error := each.exception())]
        causes = [error for error in errors if not isinstance(error, threading.BrokenBarrierError)] or errors
        pipe.send(RuntimeError(repr(causes[0])) if errors else (max(each.result() for each in running), loads))
