"""Time, and the work that runs beside requests. Threads are daemons, start on first use and are forgotten by a fork."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from cacheguard.runtime.process import PerProcess, check_fork, may_start_threads

log = logging.getLogger("cacheguard")


class Clock:
    """Monotonic time that tests can move forward."""

    def __init__(self) -> None:
        self.offset = 0.0

    def now(self) -> float:
        return time.monotonic() + self.offset


def spawn(name: str, target: Callable[..., Any], *args: Any) -> None:
    threading.Thread(target=target, args=args, name=f"cacheguard-{name}", daemon=True).start()


class Ticker(PerProcess):
    """Calls a method on a period, until it is stopped or the method's object is gone."""

    def __init__(self, name: str, period: float, method: Callable[[], None]) -> None:
        self._name, self._period, self._method = name, period, weakref.WeakMethod(method)
        super().__init__()

    def _start_afresh(self) -> None:
        self._state: dict[str, object] = {}
        self.running = False

    def start(self) -> None:
        check_fork()
        if not self.running and may_start_threads():
            spawn(self._name, self._run, self._state)

    def stop(self) -> None:
        self._start_afresh()

    def _run(self, state: dict[str, object]) -> None:
        # The thread takes its turn itself, so that an interrupted `start` leaves nothing half done.
        turn = object()
        if state is not self._state or state.setdefault("turn", turn) is not turn:
            return
        self.running = True
        while True:
            time.sleep(self._period)
            method = self._method()
            if method is None or self._state.get("turn") is not turn:
                return
            try:
                method()
            except Exception:
                log.exception("The %s thread met an error and goes on.", self._name)
            del method


class Workers(PerProcess):
    """A bounded pool. Unlike ThreadPoolExecutor, it never holds up the exit of a script."""

    THREADS, QUEUE = 4, 256

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._queue: deque[Callable[[], None]] = deque()
        self.active = 0

    @property
    def busy(self) -> bool:
        return bool(self._queue or self.active)

    def submit(self, work: Callable[[], None]) -> bool:
        check_fork()
        if not may_start_threads():
            return False
        with self._lock:
            if len(self._queue) >= self.QUEUE:
                return False
            self._queue.append(work)
            if self.active >= self.THREADS:
                return True
        spawn("worker", self._work)
        return True

    def _work(self) -> None:
        with self._lock:
            if self.active >= self.THREADS:
                return
            self.active += 1
        while True:
            with self._lock:
                if not self._queue:
                    self.active -= 1
                    return
                work = self._queue.popleft()
            try:
                work()
            except BaseException:
                log.exception("Background work failed.")


class ThrottledLog:
    """Logs each kind of trouble once a minute, however many requests meet it."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def warn(self, kind: str, message: str, *args: Any, **options: Any) -> None:
        now = time.monotonic()
        if now >= self._until.get(kind, 0):
            if len(self._until) > 1000:
                self._until.clear()
            self._until[kind] = now + 60
            log.warning(message, *args, **options)
