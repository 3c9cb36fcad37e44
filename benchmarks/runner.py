"""Gives each contender a process and a Redis, and lets them take turns."""

import contextlib
import gc
import multiprocessing
import os
import signal
import statistics
import traceback
from dataclasses import dataclass, field
from typing import Any

import redis

from .cases import Case
from .contenders import CONTENDERS
from .servers import delaying_proxy, redis_server
from .timers import Sample

CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
# Left alone, glibc moves these by a process's history, and the time for a 1 MB value then varies threefold.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(256 * 2**20), "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20)}


class Failed(Exception):
    pass


@dataclass
class Result:
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples)

    @property
    def loads(self) -> int | None:
        """The most in any round."""
        return max((sample.loads for sample in self.samples if sample.loads is not None), default=None)


class Worker:
    def __init__(self, name: str, delay: float, stack: contextlib.ExitStack) -> None:
        port, self._redis_pid = stack.enter_context(redis_server())
        self.redis = redis.Redis.from_url(f"redis://127.0.0.1:{port}")
        url = f"redis://127.0.0.1:{delaying_proxy(port, delay) if delay else port}/0"
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=_work, args=(name, url, theirs))
        self._process.start()
        theirs.close()
        stack.callback(self._stop)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `answer` reports it
            self._pipe.send(message)

    def answer(self) -> Any:
        try:
            if not self._pipe.poll(90):
                self._stop()
            answer = self._pipe.recv()
        except EOFError, OSError:
            raise Failed("its process died or hung") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def pin(self, pinned: bool) -> None:
        """Across cores, a loopback round trip takes one of two very different times."""
        for pid in (self._process.pid, self._redis_pid) if CORES else ():
            with contextlib.suppress(FileNotFoundError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(int(thread), {max(CORES)} if pinned else CORES)

    def commands(self) -> int:
        return self.redis.info("stats")["total_commands_processed"]

    def _stop(self) -> None:
        self._pipe.close()
        self._process.join(5)
        self._process.kill()


def _work(name: str, url: str, pipe: Any) -> None:
    """A function starts a case, a number runs a round of that many seconds, and None ends the case."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the closed pipe ends it, after it has stopped its servers
    api = CONTENDERS[name].set_up(url)
    api.name, api.url, api.cleanup = name, url, contextlib.ExitStack()
    gc.freeze()  # or else a collection would cost most for whoever imports most
    with api.cleanup, contextlib.suppress(EOFError, OSError):
        while True:
            message, answer = pipe.recv(), None
            try:
                if callable(message):
                    timer = message(api)
                elif message is None:
                    timer = api.cleanup.close()
                else:
                    answer = timer(message)
            except Exception as error:
                traceback.print_exc()
                answer = Failed(f"{type(error).__name__}: {error}")
            pipe.send(answer)
    os._exit(0)  # some peers' threads and tasks would hold up the exit


class Runner(contextlib.ExitStack):
    def __init__(self, rounds: int, duration: float) -> None:
        super().__init__()
        os.environ.update(_MALLOC)
        self.rounds, self._duration = rounds, duration
        self._workers: dict[str, Worker] = {}
        self._kind: Any = None

    def run(self, case: Case) -> dict[str, Result]:
        if self._kind != (case.delay, case.unused):
            self._kind = (case.delay, case.unused)
            self._workers.clear()
            self.close()
        results = {name: Result() for name in case.contenders if CONTENDERS[name].installed}
        for name in results:
            if name not in self._workers:
                self._workers[name] = Worker(name, case.delay, self)
            self._workers[name].pin(False)
            self._workers[name].send(case.timer)
        for name, result in results.items():
            try:
                self._workers[name].answer()
            except Failed as error:
                result.error = str(error)
            self._workers[name].pin(case.pinned)

        names, rounds = list(results), min(self.rounds, 5) if case.unused else self.rounds
        for turn in range(0 if case.unused else -1, rounds):
            # The order moves on, so that nobody always follows the same neighbour.
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                if not results[name].error:
                    self._round(case, name, results[name], warm_up=turn < 0)

        for name in results:
            self._workers[name].send(None)
        for name in results:
            with contextlib.suppress(Failed):
                self._workers[name].answer()
            self._workers[name].redis.flushall()
        return results

    def _round(self, case: Case, name: str, result: Result, warm_up: bool) -> None:
        worker = self._workers[name]
        try:
            for _ in range(3 if warm_up and case.hot else 1):  # a local tier may take a few reads to admit a key
                before = worker.commands()
                worker.send(self._duration / 2 if warm_up else self._duration)
                sample = worker.answer()
            if warm_up:
                return
            # The margin is for heartbeats, statistics and this count itself.
            if case.hot in CONTENDERS[name].local and worker.commands() - before > 30 + sample.calls / 2:
                raise Failed("its local tier did not answer")
            result.samples.append(sample)
        except Failed as error:
            result.error = str(error)
