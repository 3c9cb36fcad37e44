"""What this process has counted. Counting does no I/O and takes no lock.

`counts.x += 1` is exact under the GIL: CPython switches threads only at calls and backward jumps.
"""

import heapq
import math
import re
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from cacheguard.runtime.process import PerProcess

NAMES = (
    "local_hits", "store_hits", "stale", "collapsed", "misses", "missing", "bypassed",
    "loads", "load_errors", "load_seconds", "leases", "waits", "wait_seconds", "lost_leases",
    "invalid", "denied", "filter_errors", "refused", "fallbacks", "outage_reads", "spared",
    "passed_over",  # reads that found another visitor's page, and went on to their own
)  # fmt: skip
HITS = ("local_hits", "store_hits", "stale")
READS = (*HITS, "collapsed", "misses")
VIEW_NAMES = ("requests", "failed", "page_hits", "stored", "unshared", "queries", "query_seconds", "queries_spared")
REASON = "? "  # starts the name of a reason's counter

MAX_SOURCES, _MAX_VIEWS, _MAX_REASONS, _MAX_TEXT = 200, 300, 16, 200
HOT_KEYS = 100
HOT_RATE = 10.0  # reads a second, below which no key is hot
_WHAT_IT_NAMES = re.compile(r"\S*[:.].*", re.S)
_MAX_KEY_LENGTH = 512
_TRACKED_KEYS = 8192


class _Counted:
    NAMES: tuple[str, ...]
    reasons: dict[str, int]  # why a page was not shared, or a load failed: the text, a line break, and who caused it

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        for name in self.NAMES:
            setattr(self, name, 0)
        self.reasons = {}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> float: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def note_reason(self, text: str, who: str = "") -> None:
        reasons, name = self.reasons, f"{REASON}{text[:_MAX_TEXT]}\n{who[:_MAX_TEXT]}"
        if name not in reasons and len(reasons) >= _MAX_REASONS:  # a reason can name what a visitor has sent
            name = f"{REASON}{_WHAT_IT_NAMES.sub('…', text[:_MAX_TEXT])}\n"
        if name in reasons or len(reasons) < 4 * _MAX_REASONS:
            reasons[name] = reasons.get(name, 0) + 1

    def nonzero(self) -> dict[str, float]:
        return {name: round(value, 6) for name in self.NAMES if (value := getattr(self, name))} | self.reasons


class ViewCounts(_Counted):
    """The requests of one view, cached or not."""

    NAMES = VIEW_NAMES


class Counts(_Counted):
    """The counters of one function, view or key rule under one policy."""

    NAMES = NAMES

    def note_read(self, outcome: str, tally: Tally | None) -> None:
        if outcome == "hit":
            self.store_hits += 1
        elif outcome == "stale":
            self.stale += 1
        elif tally:
            tally.misses += 1
            self.misses += outcome == "miss"
            self.collapsed += outcome != "miss"


class RequestCost:
    """What one request has cost the database, and what the cache has made of it."""

    queries = spared = 0
    seconds = 0.0
    page: Literal["", "hit", "stored", "unshared"] = ""  # "" if it has not asked a cache for its page
    reason = ""  # why that was no hit
    is_counted = True
    has_written = False

    def query(self, run: Callable[[Any], Any], params: object) -> Any:
        began = perf_counter()
        try:
            return run(params)
        finally:
            self.queries += 1
            self.seconds += perf_counter() - began


request_cost: ContextVar[RequestCost | None] = ContextVar("cacheguard.request_cost", default=None)


class Tally:
    __slots__ = ("reads", "misses", "load_seconds", "misses_before")

    def __init__(self) -> None:
        self.reads = self.misses = self.load_seconds = self.misses_before = 0.0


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
        self.urls: dict[str, str] = {}  # of pages' keys

    def note_url(self, key: str, url: str) -> None:
        if len(self.urls) >= _TRACKED_KEYS // 2:
            self.urls = {}  # those that are still read are noted again
        if len(key) <= _MAX_KEY_LENGTH:
            self.urls[key] = url

    def count(self, key: str, reads: int) -> Tally:
        tally = self._tallies.get(key)
        if tally is None:
            tally = Tally()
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
            (
                key,
                t.reads / span,
                t.misses / span,
                t.load_seconds / span,
                t.misses > t.misses_before,
                self.urls.get(key),
            )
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
        self.views: dict[str, ViewCounts] = {}
        self.keys = HotKeys()
        super().__init__()

    def _start_afresh(self) -> None:
        for counts in self.sources.values():
            counts.clear()
        self.views.clear()
        self.keys.clear()
        self.slowest: list[tuple[float, str, str]] = []  # a heap of (seconds, source, key)

    clear = _start_afresh

    def of(self, policy: str, source: str) -> Counts:
        counts = self.sources.get((policy, source))
        if counts is None:
            name = (policy, source) if len(self.sources) < MAX_SOURCES else ("other", "other")
            counts = self.sources.setdefault(name, Counts())
        return counts

    def of_view(self, name: str) -> ViewCounts:
        return self.views.get(name) or self.views.setdefault(
            name if len(self.views) < _MAX_VIEWS else "other", ViewCounts()
        )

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
