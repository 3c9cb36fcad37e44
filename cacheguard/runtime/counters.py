"""What this process has counted. Counting does no I/O and takes no lock.

`counts.x += 1` is exact under the GIL: CPython switches threads only at calls and backward jumps.
"""

import heapq
import math
from typing import TYPE_CHECKING

from cacheguard.runtime.process import PerProcess

NAMES = (
    "local_hits", "store_hits", "stale", "collapsed", "misses", "missing", "bypassed",
    "loads", "load_errors", "load_seconds", "leases", "waits", "wait_seconds", "lost_leases",
    "invalid", "denied", "filter_errors", "refused", "fallbacks", "outage_reads", "spared",
)  # fmt: skip
HITS = ("local_hits", "store_hits", "stale")
READS = (*HITS, "collapsed", "misses")

MAX_SOURCES = 200
HOT_KEYS = 100
HOT_RATE = 10.0  # reads a second, below which no key is hot
_MAX_KEY_LENGTH = 512
_TRACKED_KEYS = 8192


class Counts:
    """The counters of one function, view or key rule under one policy."""

    __slots__ = NAMES

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        for name in NAMES:
            setattr(self, name, 0)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> float: ...

        def __setattr__(self, name: str, value: float) -> None: ...

    def note_read(self, outcome: str, tally: "Tally | None") -> None:
        if outcome == "hit":
            self.store_hits += 1
        elif outcome == "stale":
            self.stale += 1
        elif tally:
            tally.misses += 1
            self.misses += outcome == "miss"
            self.collapsed += outcome != "miss"

    def nonzero(self) -> dict[str, float]:
        return {name: value for name in NAMES if (value := getattr(self, name))}


class Tally:
    __slots__ = ("reads", "misses", "load_seconds", "misses_before", "url")

    def __init__(self, url: str | None) -> None:
        self.reads = self.misses = self.load_seconds = self.misses_before = 0.0
        self.url = url


class HotKeys:
    """Finds the most read keys in fixed memory: when the table is full, its colder half is forgotten.

    Counts fade with a time constant of FADE seconds, so a count divided by `span` is a rate.
    """

    FADE = 3.0

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._tallies: dict[str, Tally] = {}
        self._span = 0.0

    def count(self, key: str, reads: int, url: str | None = None) -> Tally:
        tally = self._tallies.get(key)
        if tally is None:
            tally = Tally(url)
            if len(key) <= _MAX_KEY_LENGTH:
                if len(self._tallies) >= _TRACKED_KEYS:
                    self._tallies = dict(self._top(_TRACKED_KEYS // 2))
                self._tallies[key] = tally
        tally.reads += reads
        return tally

    def rates(self, elapsed: float) -> list[tuple[str, float, float, float, bool, str | None]]:
        """(key; reads, misses and load seconds a second; whether it missed since the last call; URL), hottest first."""
        self._span += elapsed
        span = max(self._span, 1.0)
        top = [
            (key, t.reads / span, t.misses / span, t.load_seconds / span, t.misses > t.misses_before, t.url)
            for key, t in self._top(2 * HOT_KEYS)
        ]
        kept = math.exp(-elapsed / self.FADE)
        self._span *= kept
        for key, tally in self._tallies.copy().items():
            tally.reads *= kept
            tally.misses = tally.misses_before = tally.misses * kept
            tally.load_seconds *= kept
            if tally.reads < 0.2:
                self._tallies.pop(key, None)
        return top

    def _top(self, count: int) -> list[tuple[str, Tally]]:
        return sorted(self._tallies.copy().items(), key=lambda item: item[1].reads, reverse=True)[:count]


class Counters(PerProcess):
    def __init__(self) -> None:
        self.sources: dict[tuple[str, str], Counts] = {}
        self.keys = HotKeys()
        super().__init__()

    def _start_afresh(self) -> None:
        for counts in self.sources.values():
            counts.clear()
        self.keys.clear()
        self.slowest: list[tuple[float, str, str]] = []  # a heap of (seconds, source, key)

    clear = _start_afresh

    def of(self, policy: str, source: str) -> Counts:
        counts = self.sources.get((policy, source))
        if counts is None:
            name = (policy, source) if len(self.sources) < MAX_SOURCES else ("other", "other")
            counts = self.sources.setdefault(name, Counts())
        return counts

    def note_load(
        self, counts: Counts, tally: Tally | None, seconds: float, failed: bool, source: str, key: str
    ) -> None:
        counts.loads += 1
        counts.load_seconds += seconds
        counts.load_errors += failed
        if tally:
            tally.load_seconds += seconds
        slowest = self.slowest
        if len(slowest) < 10:
            heapq.heappush(slowest, (seconds, source, key[:_MAX_KEY_LENGTH]))
        elif seconds > slowest[0][0]:
            heapq.heapreplace(slowest, (seconds, source, key[:_MAX_KEY_LENGTH]))
