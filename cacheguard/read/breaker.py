"""The source's circuit breaker: opens on the error rate or the average time of recent loads."""

import threading
from collections import deque

from cacheguard.config.policy import BreakerRule
from cacheguard.runtime.process import PerProcess
from cacheguard.runtime.threads import Clock

_BUCKETS = 10


class Breaker(PerProcess):
    def __init__(self, rule: BreakerRule, clock: Clock) -> None:
        self.rule, self._clock = rule, clock
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._buckets: deque[list[float]] = deque()  # [start, calls, errors, seconds]
        self._closed_to: float | None = None  # while open: when the next trial may go

    @property
    def is_open(self) -> bool:
        return self._closed_to is not None

    @property
    def retry_after(self) -> float:
        return max((self._closed_to or 0) - self._clock.now(), 0)

    @property
    def is_recent(self) -> bool:
        """False once no load has come to try it for a while: it then says nothing of the source."""
        return self._closed_to is not None and self._clock.now() < self._closed_to + self.rule.window

    def close(self) -> None:
        with self._lock:
            self._closed_to = None
            self._buckets.clear()

    def take_trial(self) -> bool:
        """While open, one load goes through in each `open_for`. A trial that never reports costs only its turn."""
        with self._lock:
            if self.retry_after:
                return False
            if self.is_open:
                self._closed_to = self._clock.now() + self.rule.open_for
            return True

    def record(self, seconds: float, failed: bool, trial: bool) -> None:
        rule, now = self.rule, self._clock.now()
        with self._lock:
            if self.is_open:  # loads that began before it opened say nothing of the source now
                if trial:
                    self._closed_to = now + rule.open_for if failed or seconds > rule.slow else None
                return
            buckets = self._buckets
            while buckets and buckets[0][0] <= now - rule.window:
                buckets.popleft()
            if not buckets or buckets[-1][0] <= now - rule.window / _BUCKETS:
                buckets.append([now, 0, 0, 0.0])
            buckets[-1][1] += 1
            buckets[-1][2] += failed
            buckets[-1][3] += seconds
            _, calls, errors, total = map(sum, zip(*buckets, strict=True))
            if calls >= rule.min_calls and (errors / calls >= rule.error_rate or total / calls > rule.slow):
                self._closed_to = now + rule.open_for
                buckets.clear()
