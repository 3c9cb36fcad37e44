"""The fleet's totals, and its last minutes. It is kept in Redis, and whoever has read it keeps a copy.

It remembers how much of each worker's running totals it has counted, so nothing is counted twice. Every ledger is
thus a lower bound of the truth, and two are merged by taking the larger of each total. That is how totals outlast a
Redis that loses its data.

Its clock counts seconds from when it was begun, so no two hosts compare their time.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from cacheguard.runtime.counters import REASON

Totals = dict[str, dict[str, float]]  # by source or view, and then by counter

HISTORY = 120  # seconds
TICK = ("reads", "hits", "bypassed", "loads", "waits", "leases", "queries", "queries_spared")
_SPAN, _SPANS = 10, 6  # the last minute is kept in so many spans, of so many seconds
_MAX_NAMES, _MAX_COUNTERS = 1500, 80
_FEW_TICKS = 5
_RESTORING = 3.0  # seconds in which every worker has merged its copy


@dataclass
class Ledger:
    totals: Totals = field(default_factory=dict)
    counted: dict[str, list[Any]] = field(default_factory=dict)  # by worker: ticks since its last report, its totals
    history: list[dict[str, float]] = field(default_factory=list)  # each second's rates, up to `clock`
    alerts: list[Any] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)  # of the alerts
    clock: float = 0.0
    spans: dict[str, Totals] = field(default_factory=dict)
    name: str = ""  # under one name, its totals neither fall nor jump
    epoch: str = ""  # of the server from which it was last read
    busy_ticks: dict[str, int] = field(default_factory=dict)  # by worker: those that it has counted
    restored_at: float = -_RESTORING
    now: float = 0.0  # by its clock. Whoever reads it sets this

    @classmethod
    def parse(cls, stored: Mapping[str, Any] | None, age: float) -> Ledger:
        ledger = cls(**{each.name: stored[each.name] for each in fields(cls) if stored and each.name in stored})
        ledger.now = ledger.clock + (age if stored else 0.0)
        return ledger

    @property
    def sum(self) -> int:
        """It falls only if counts have been lost."""
        return sum(int(value) for counts in self.totals.values() for value in counts.values())

    @property
    def is_being_restored(self) -> bool:
        """Counts have just been lost, and some worker may yet bring back more."""
        return self.now < self.restored_at + _RESTORING

    def is_behind(self, report: Mapping[str, Any]) -> bool:
        """Whether it would count more than a few seconds of that worker's at once."""
        return report.get("busy_ticks", 0) - self.busy_ticks.get(report["id"], 0) > _FEW_TICKS

    def add(self, reports: Iterable[Mapping[str, Any]]) -> None:
        # What workers have counted during a long gap does not belong to the last minute.
        is_recent = self.now - self.clock < _SPAN * _SPANS
        span = self.spans.setdefault(str(int(self.now // _SPAN)), {}) if is_recent else {}
        for report in reports:
            counted = self.counted.get(report["id"], [0, {}])[1]
            for name, counts in report["counts"].items():
                if counts != (before := counted.get(name, {})):
                    known = name if name in self.totals or len(self.totals) < _MAX_NAMES else '["other", "other"]'
                    more = {counter: value - before.get(counter, 0) for counter, value in counts.items()}
                    _add(self.totals.setdefault(known, {}), more)
                    _add(span.setdefault(known, {}), more)
                    counted[name] = _larger(before, counts)
            self.counted[report["id"]] = [0, counted]
            self.busy_ticks[report["id"]] = report.get("busy_ticks", 0)

    def merge(self, copy: Ledger) -> bool:
        """Both have been given the same reports. True if the copy knew of more."""
        before = self.sum
        _merge(self.totals, copy.totals)
        if self.sum == before:
            return False
        for worker, (ticks, counts) in copy.counted.items():
            _merge(self.counted.setdefault(worker, [ticks, {}])[1], counts)
        return True

    def carry_on_from(self, copy: Ledger) -> None:
        """Before any report is added. A ledger that is new, or from an old dump, gets the copy's recent past."""
        self.clock, self.history, self.spans = copy.clock, copy.history, copy.spans
        self.alerts, self.memory = copy.alerts, copy.memory

    def last_minute(self) -> Totals:
        sums: Any = defaultdict(Counter)
        for span in self._spans_kept().values():
            for name, counts in span.items():
                sums[name].update(counts)
        return sums

    def history_until_now(self, is_gap: bool) -> list[dict[str, float]]:
        """A gap is a time without Redis. In any other in which nobody has reported, there was nothing to report."""
        missed = int(self.now - self.clock) - 1
        filler = {**dict.fromkeys(TICK, 0.0), **({"gap": True} if is_gap else {})}
        return [*self.history, *[filler] * min(missed if missed > 1 else 0, HISTORY)][-HISTORY:]

    def note_second(self, rates: Mapping[str, float], after_gap: bool, workers: int) -> None:
        history, seconds = self.history_until_now(after_gap), round(self.now - self.clock)
        tick = {name: round(rates[name], 2) for name in TICK}
        # Turns come a little more or less often than once a second.
        self.history = [*(history if seconds else history[:-1]), *[tick] * (2 if seconds == 2 else 1)][-HISTORY:]
        self.clock, self.spans = self.clock + seconds, self._spans_kept()
        # A worker that was only paused comes back with the same totals, so it is remembered for a while.
        silent = sorted(self.counted.items(), key=lambda item: item[1][0])[: workers + 100]
        self.counted = {worker: [ticks + 1, counts] for worker, (ticks, counts) in silent if ticks < 600}
        self.busy_ticks = {worker: ticks for worker, ticks in self.busy_ticks.items() if worker in self.counted}

    def _spans_kept(self) -> dict[str, Totals]:
        return {number: span for number, span in self.spans.items() if int(number) > self.now // _SPAN - _SPANS}


def _add(totals: dict[str, float], more: Mapping[str, float]) -> None:
    for name, value in more.items():
        if value > 0 and (name in totals or len(totals) < _MAX_COUNTERS or not name.startswith(REASON)):
            totals[name] = round(totals.get(name, 0) + value, 6)


def _larger(one: Mapping[str, float], other: Mapping[str, float]) -> dict[str, float]:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in {**one, **other}}


def _merge(totals: Totals, other: Totals) -> None:
    totals.update({name: _larger(totals.get(name, {}), counts) for name, counts in other.items()})
