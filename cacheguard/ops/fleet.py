"""Sums what all workers count, off the request path.

Once a tick each worker writes a report of its running totals, which expires if the worker dies. One worker, whoever
comes first, then folds the reports into the fleet's ledger and judges the alerts. A worker that has nothing to
count reports seldom.
"""

import contextlib
import json
import os
import re
import socket
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from cacheguard.errors import StoreDown
from cacheguard.filters.screen import Filters
from cacheguard.ops.alerts import Alert, Thresholds, failures, judge, of_workers
from cacheguard.ops.ledger import Ledger
from cacheguard.ops.shared import LEDGER_MS, SharedFigures
from cacheguard.ops.summary import VIEW, summary
from cacheguard.read.engine import Engine
from cacheguard.runtime.counters import HOT_KEYS, HOT_RATE
from cacheguard.runtime.process import PerProcess, at_exit, check_fork, new_token
from cacheguard.runtime.threads import Ticker, log

_LAPSE_MS = 5000
_IDLE_AFTER, _IDLE_PERIOD, _IDLE_LAPSE_MS = 3, 30, 65_000  # the first two in ticks
_LAST_REPORT_MS = 15_000
_REFUSALS = 3  # in a row, from which that is an incident
_HOT_PAGES = 1000
_RECOVERY_SHOWN = 300.0


class Monitor(PerProcess):
    PERIOD = 1.0

    def __init__(
        self,
        engine: Engine,
        filters: Filters,
        named_hot: list[re.Pattern[str]],
        thresholds: object,
        on_alert: Callable[[Alert], object] | None,
    ) -> None:
        self._engine, self._filters, self._store = engine, filters, engine.store
        self._thresholds = Thresholds.parse(thresholds)
        self._on_alert = on_alert
        self._ticker = Ticker("monitor", self.PERIOD, self.tick)
        report_last = weakref.WeakMethod(self._report_last)  # a guard that is dropped must still end
        self._at_exit = lambda: method() if (method := report_last()) else None
        self._hot: set[str] = set()
        hot = self._hot
        engine.reader.on_first_use = self._store.events.on_outage = self._start
        self._store.events.is_idle = lambda: self._idle_ticks >= _IDLE_AFTER
        self._engine.local.pinned = hot.__contains__
        if named_hot:
            self._engine.local.pinned = lambda key: key in hot or any(each.fullmatch(key) for each in named_hot)
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._id = new_token().decode()
        self._last: tuple[float, dict[str, dict[str, float]]] = (self._engine.clock.now(), {})
        self._latest: dict[str, Any] = {"rates": {}, "keys": [], "slowest": []}
        self._slow_ticks = self._busy_ticks = 0
        self._shared, self._idle_ticks = SharedFigures(self._store, self._engine.namespace, self._engine.clock), 0
        self._fleet_has_alerts = False
        self._alone: Ledger | None = None  # its own, since it could last report
        self._refusals: deque[str] = deque(maxlen=_REFUSALS)  # of its last reports in a row, by a Redis that is up
        self._own_alerts: dict[tuple[str, str], tuple[float, Alert]] = {}  # with their beginning
        self._recovered: dict[str, tuple[float, float]] = {}  # by server: when its last outage began and ended
        self._unsent = (0, 0)  # at the last two ticks
        self._hot.clear()

    def _start(self) -> None:
        self._ticker.start()
        at_exit.add(self._at_exit)

    def stop(self) -> None:
        self._ticker.stop()
        at_exit.discard(self._at_exit)

    clear = _start_afresh

    def tick(self) -> None:
        with self._lock:
            self._measure()
        self._announce_own()
        hot = {key for key, reads, *_ in self._latest["keys"][:HOT_KEYS] if reads >= HOT_RATE}
        is_busy = self._latest["rates"] or hot or self._own_alerts or self._alone or self._fleet_has_alerts
        self._idle_ticks = 0 if is_busy else self._idle_ticks + 1
        if self._idle_ticks > _IDLE_AFTER and self._idle_ticks % _IDLE_PERIOD:
            return
        try:
            self._publish()
            fleets_hot, stored = self._shared.read("hot", "sum")
            hot.update(fleets_hot or ())
            self._fleet_has_alerts = bool(stored and stored.get("alerts"))
            has_lost_counts = self._shared.has_lost_counts(stored.get("sum", 0) if stored else 0)
            if (self._idle_ticks >= _IDLE_AFTER or not self._take_turn()) and has_lost_counts:
                self._shared.keep(self._shared.fetch()[0])
            self._alone = None
            self._refusals.clear()
        except StoreDown as error:
            self._refusals.clear() if error.outage else self._refusals.append(str(error))
            self._count_alone()
        self._hot.intersection_update(hot)
        self._hot.update(hot)
        for key in hot:
            self._engine.local.hurry(key)

    def stats(self) -> dict[str, Any]:
        check_fork()
        try:
            if self._ticker.running:
                self._publish()
            else:  # a Redis that is full still answers, but with no worker's report
                self._shared.write("probe", 1, 1)
            ledger, reports = self._shared.fetch()
            self._shared.keep(ledger)
            history, trouble = ledger.history_until_now(is_gap=bool(self._alone)), ""
        except StoreDown as error:
            ledger, reports, trouble = Ledger(), [self._report()], str(error)
            ledger.add(reports)
            ledger.alerts = [alert for _, alert in list(self._own_alerts.values()) if alert.kind.endswith("_errors")]
            ledger.spans, history = {}, self._shared.last_known().history_until_now(is_gap=True)
        stats = self._summary(ledger, reports)
        stats.update(history=history, complete=not trouble, trouble=trouble, being_restored=ledger.is_being_restored)
        stats["ledger"] = ledger.name
        stats["servers"] |= self._store.servers()
        alerts = [
            *of_workers(stats["servers"], stats["unsent_invalidations"], trouble),
            *map(Alert._make, ledger.alerts),
        ]
        stats["alerts"] = [alert._asdict() for alert in alerts]
        for hot in stats["hot_keys"]:
            del hot["missing_now"], hot["stored_as"]
        return stats

    def hot_pages(self) -> list[str]:
        """The URLs that were read most in about the last day, hottest first."""
        with contextlib.suppress(StoreDown):
            return list(self._shared.read("pages")[0] or ())
        return []

    def _counts(self) -> dict[str, dict[str, float]]:
        self._engine.local.settle()
        counters = self._engine.counters
        sources = [
            *counters.sources.copy().items(),
            *(((VIEW, name), each) for name, each in counters.views.copy().items()),
        ]
        return {json.dumps(name): found for name, counts in sources if (found := counts.nonzero())}

    def _measure(self) -> None:
        (then, before), now, counts = self._last, self._engine.clock.now(), self._counts()
        self._last, counters = (now, counts), self._engine.counters
        elapsed = max(now - then, 0.001)
        rates = {
            source: {name: (value - before.get(source, {}).get(name, 0)) / elapsed for name, value in found.items()}
            for source, found in counts.items()
            if found != before.get(source)
        }
        self._slow_ticks += 1
        self._busy_ticks += bool(rates)
        if self._slow_ticks >= 60:  # the slowest loads are those of the last minute or two
            self._latest["slowest"], counters.slowest, self._slow_ticks = counters.slowest, [], 0
        self._latest |= {"rates": rates, "keys": counters.keys.rates(elapsed)}

    def _report(self) -> dict[str, Any]:
        engine, now = self._engine, self._engine.clock.now()
        breakers = [(name, each.is_recent) for (name, _), each in list(engine.resolver.breakers.items())]
        filters, slowest = list(self._filters.by_name.values()), [*self._latest["slowest"], *engine.counters.slowest]
        return {
            **self._latest,
            "id": self._id,
            "busy_ticks": self._busy_ticks,
            "worker": {"host": socket.gethostname(), "pid": os.getpid(), "local_bytes": engine.local.size,
                       "local_limit": engine.local.limit, "local_keys": len(engine.local.copies)},
            "counts": self._counts(),
            "slowest": slowest,
            "unsent": self._unsent[1] if all(self._unsent) else 0,  # a hiccup passes within a tick
            "recovered": [{"server": name, "ago": now - ended, "after": ended - began}
                          for name, (began, ended) in self._recovered.copy().items() if now - ended < _RECOVERY_SHOWN],
            "breakers": dict(sorted(breakers)),
            "servers": self._store.servers(),
            "outdated_filters": [each.name for each in filters if each.outdated_at and now - each.outdated_at < 10],
        }  # fmt: skip

    def _publish(self) -> None:
        with self._lock:  # or an older report could overwrite a newer one
            self._shared.report(self._report(), _IDLE_LAPSE_MS if self._idle_ticks >= _IDLE_AFTER else _LAPSE_MS)

    def _report_last(self) -> None:
        """A web server may replace its workers more often than they tick."""
        if self._engine.counters.views and self._store.servers():
            with contextlib.suppress(StoreDown):
                self._shared.report({**self._report(), "ended": True, "rates": {}, "keys": []}, _LAST_REPORT_MS)
                self._take_turn()

    def _summary(self, ledger: Ledger, reports: list[Any]) -> dict[str, Any]:
        return summary(ledger, reports, self._engine.make_key(""), self._engine.host.views_setting)

    def _take_turn(self) -> bool:
        """Keep the ledger, unless another worker has just done so."""
        if not self._shared.write("turn", 1, int(self.PERIOD * 900), only_new=True):
            return False
        ledger, reports = self._shared.fetch()
        stats = self._summary(ledger, reports)
        has_recovered = any(each["ago"] < ledger.now - ledger.clock for each in stats["recovered"])
        ledger.note_second(stats["rates"], bool(self._alone) or has_recovered, len(reports))
        stats["history"] = [tick for tick in ledger.history if "gap" not in tick]
        before = {(kind, subject): Alert(kind, subject, *rest) for kind, subject, *rest in ledger.alerts}
        now = {alert[:2]: alert for alert in judge(stats, ledger.memory, self._thresholds)}
        ledger.alerts = list(now.values())
        self._shared.store(ledger)
        self._fleet_has_alerts = bool(now)
        self._shared.write("hot", [hot["stored_as"] for hot in stats["hot_keys"]], _LAPSE_MS)
        self._note_pages(reports)
        for name in now.keys() - before.keys():
            self._announce(now[name])
        for name in before.keys() - now.keys():
            self._announce(before[name]._replace(resolved=True))
        return True

    def _count_alone(self) -> None:
        """Requests that fail must raise an alert while Redis is away too."""
        ledger = self._alone or Ledger(counted={self._id: [0, self._counts()]})
        ledger.now += self.PERIOD
        ledger.add(reports := [self._report()])
        stats = self._summary(ledger, reports)
        ledger.note_second(stats["rates"], False, 1)
        ledger.alerts = list(failures(stats, self._thresholds))
        self._alone = ledger

    def _note_pages(self, reports: list[dict[str, Any]]) -> None:
        if read := [(url, reads) for report in reports for _, reads, _, _, _, url in report["keys"] if url]:
            scores = Counter(
                {url: score * (1 - 1 / 86_400) for url, score in (self._shared.read("pages")[0] or {}).items()}
            )
            for url, reads in read:
                scores[url] += reads
            self._shared.write("pages", dict(scores.most_common(_HOT_PAGES)), LEDGER_MS)

    def _announce_own(self) -> None:
        """Without Redis the workers cannot agree on who tells, so each tells once."""
        now, before, ledger = self._engine.clock.now(), self._own_alerts, self._alone or Ledger()
        self._unsent = (self._unsent[1], self._store.unsent_invalidations())
        refusal = self._refusals[-1] if len(self._refusals) == _REFUSALS else ""
        own = of_workers(self._store.servers(), min(self._unsent), refusal)
        alerts = {alert[:2]: alert for alert in (*own, *ledger.alerts)}
        self._own_alerts = {name: before.get(name, (now, alert)) for name, alert in alerts.items()}
        for name in alerts.keys() - before.keys():
            self._announce(alerts[name])
        for began, alert in (before[name] for name in before.keys() - alerts.keys()):
            self._announce(alert._replace(resolved=True))
            if alert.kind == "redis_down":
                self._recovered[alert.subject] = (began, now)

    def _announce(self, alert: Alert) -> None:
        log.warning("%s: %r", "Recovered" if alert.resolved else "Alert", alert.message)
        for tell in filter(None, (self._engine.host.alert, self._on_alert)):
            try:
                with self._engine.host.background():
                    tell(alert)
            except Exception:
                log.exception("An alert callback failed.")
