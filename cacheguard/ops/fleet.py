"""Sums what all workers count, off the request path.

Once a tick each worker writes a report of its running totals, which expires if the worker dies. One worker, whoever
comes first, then folds the reports into the fleet's ledger and judges the alerts. The ledger remembers how much of each
report it has counted, so nothing is counted twice and totals never fall.
"""

import contextlib
import json
import os
import re
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from cacheguard.errors import StoreDown
from cacheguard.filters.screen import Filters
from cacheguard.ops.alerts import Alert, Thresholds, judge
from cacheguard.read.engine import Engine
from cacheguard.runtime.counters import HITS, HOT_KEYS, HOT_RATE, NAMES, READS
from cacheguard.runtime.io import SYNC, run
from cacheguard.runtime.process import PerProcess, check_fork, new_token
from cacheguard.runtime.threads import Ticker, log
from cacheguard.stores.keys import OURS, shown_key

_LAPSE_MS = 5000
_LEDGER_MS = 7 * 86_400_000
_HISTORY = 120
_HOT_PAGES = 1000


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
        self._name = f"{OURS}fleet1:{self._engine.namespace}"  # 1 is the format version
        self._ticker = Ticker("monitor", self.PERIOD, self.tick)
        self._hot: set[str] = set()
        hot = self._hot
        engine.reader.on_first_read = self._store.events.on_outage = self._ticker.start
        self._engine.local.pinned = hot.__contains__
        if named_hot:
            self._engine.local.pinned = lambda key: key in hot or any(each.fullmatch(key) for each in named_hot)
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._id = new_token().decode()
        self._last: tuple[float, dict[str, dict[str, float]]] = (self._engine.clock.now(), {})
        self._latest: dict[str, Any] = {"rates": {}, "keys": [], "slowest": []}
        self._slow_ticks = 0
        self._down: set[str] = set()
        self._hot.clear()

    def stop(self) -> None:
        self._ticker.stop()

    clear = _start_afresh

    def tick(self) -> None:
        with self._lock:
            self._measure()
        hot = {key for key, reads, *_ in self._latest["keys"][:HOT_KEYS] if reads >= HOT_RATE}
        try:
            self._publish()
            if run(self._store.remember(SYNC, f"{self._name}:turn", b"1", int(self.PERIOD * 900), only_new=True)):
                self._keep_ledger()
            hot.update(self._recall("hot")[0] or ())
        except StoreDown:
            pass
        self._hot.intersection_update(hot)
        self._hot.update(hot)
        for key in hot:
            self._engine.local.hurry(key)
        self._announce_outages()

    def stats(self) -> dict[str, Any]:
        check_fork()
        try:
            if self._ticker.running:
                self._publish()
            ledger, reports = self._fetch()
            complete = True
        except StoreDown:
            ledger, reports, complete = _new_ledger(), [self._report()], False
        stats = {**_summary(ledger, reports), "complete": complete, "history": ledger["history"]}
        stats["servers"] |= self._store.servers()
        down = [_outage(name) for name, up in stats["servers"].items() if not up]
        stats["alerts"] = [alert._asdict() for alert in (*down, *(Alert(*each) for each in ledger["alerts"]))]
        for hot in stats["hot_keys"]:
            del hot["url"], hot["missing_now"], hot["stored_as"]
        return stats

    def hot_pages(self) -> list[str]:
        """The URLs that were read most in about the last day, hottest first."""
        with contextlib.suppress(StoreDown):
            return list(self._recall("pages")[0] or ())
        return []

    def _counts(self) -> dict[str, dict[str, float]]:
        self._engine.local.settle()
        sources = list(self._engine.counters.sources.items())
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
        if self._slow_ticks >= 60:  # the slowest loads are those of the last minute or two
            self._latest["slowest"], counters.slowest, self._slow_ticks = counters.slowest, [], 0
        self._latest |= {"rates": rates, "keys": counters.keys.rates(elapsed)}

    def _report(self) -> dict[str, Any]:
        engine, now = self._engine, self._engine.clock.now()
        breakers = [(name, each.is_recent) for (name, _), each in list(engine.resolver.breakers.items())]
        filters = list(self._filters.by_name.values())
        return {
            **self._latest,
            "id": self._id,
            "worker": {"host": socket.gethostname(), "pid": os.getpid(), "local_bytes": engine.local.size,
                       "local_limit": engine.local.limit, "local_keys": len(engine.local.copies)},
            "counts": self._counts(),
            "slowest": [*self._latest["slowest"], *engine.counters.slowest],
            "breakers": dict(sorted(breakers)),
            "servers": self._store.servers(),
            "outdated_filters": [each.name for each in filters if each.outdated_at and now - each.outdated_at < 10],
        }  # fmt: skip

    def _publish(self) -> None:
        with self._lock:  # or an older report could overwrite a newer one
            self._remember(f"worker:{self._id}", self._report(), _LAPSE_MS)
        run(self._store.admit(SYNC, f"{self._name}:workers", self._id, 1000, _LAPSE_MS))

    def _fetch(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The ledger with the live workers' reports counted in, and those reports."""
        workers = run(self._store.admitted(SYNC, f"{self._name}:workers"))
        ledger, *found = self._recall("ledger", *(f"worker:{worker}" for worker in workers))
        ledger, reports = ledger or _new_ledger(), [report for report in found if report]
        for report in reports:
            counted = ledger["counted"].get(report["id"], [0, {}])[1]
            for source, counts in report["counts"].items():
                known = source in ledger["totals"] or len(ledger["totals"]) < 1000
                totals = ledger["totals"].setdefault(source if known else '["other", "other"]', {})
                for name, value in counts.items():
                    totals[name] = totals.get(name, 0) + max(value - counted.get(source, {}).get(name, 0), 0)
            ledger["counted"][report["id"]] = [0, report["counts"]]
        return ledger, reports

    def _keep_ledger(self) -> None:
        ledger, reports = self._fetch()
        # A worker that was only paused comes back with the same totals, so it is remembered for a while.
        silent = sorted(ledger["counted"].items(), key=lambda item: item[1][0])[: len(reports) + 100]
        ledger["counted"] = {worker: [ticks + 1, counts] for worker, (ticks, counts) in silent if ticks < 600}
        stats = _summary(ledger, reports)
        tick = {name: round(stats["rates"][name], 2) for name in ("reads", "hits", "loads", "waits", "leases")}
        ledger["history"] = stats["history"] = [*ledger["history"][1 - _HISTORY :], tick]
        before = {(kind, subject): Alert(kind, subject, *rest) for kind, subject, *rest in ledger["alerts"]}
        now = {alert[:2]: alert for alert in judge(stats, ledger["memory"], self._thresholds)}
        ledger["alerts"] = list(now.values())
        self._remember("ledger", ledger, _LEDGER_MS)
        self._remember("hot", [hot["stored_as"] for hot in stats["hot_keys"]], _LAPSE_MS)
        self._note_pages(reports)
        for name in now.keys() - before.keys():
            self._announce(now[name])
        for name in before.keys() - now.keys():
            self._announce(before[name]._replace(resolved=True))

    def _note_pages(self, reports: list[dict[str, Any]]) -> None:
        if read := [(url, reads) for report in reports for _, reads, _, _, _, url in report["keys"] if url]:
            scores = Counter({url: score * (1 - 1 / 86_400) for url, score in (self._recall("pages")[0] or {}).items()})
            for url, reads in read:
                scores[url] += reads
            self._remember("pages", dict(scores.most_common(_HOT_PAGES)), _LEDGER_MS)

    def _announce_outages(self) -> None:
        """Without Redis the workers cannot agree on who tells, so each tells once."""
        before, self._down = self._down, {name for name, up in self._store.servers().items() if not up}
        for name in before ^ self._down:
            self._announce(_outage(name)._replace(resolved=name in before))

    def _announce(self, alert: Alert) -> None:
        log.warning("%s: %r", "Recovered" if alert.resolved else "Alert", alert.message)
        for tell in filter(None, (self._engine.host.alert, self._on_alert)):
            try:
                with self._engine.host.background():
                    tell(alert)
            except Exception:
                log.exception("An alert callback failed.")

    def _remember(self, part: str, value: Any, ms: int) -> None:
        run(self._store.remember(SYNC, f"{self._name}:{part}", json.dumps(value).encode(), ms))

    def _recall(self, *parts: str) -> list[Any]:
        found = run(self._store.recall(SYNC, [f"{self._name}:{part}" for part in parts]))
        return [_parsed(data, list if part == "hot" else dict) for part, data in zip(parts, found, strict=True)]


def _parsed(data: bytes | None, kind: type) -> Any:
    """None for what is absent or garbage."""
    try:
        value = json.loads(data or b"null")
    except ValueError:
        return None
    return value if isinstance(value, kind) else None


def _outage(server: str) -> Alert:
    return Alert("redis_down", server, f"Redis at {server} is unavailable. Loaded values come from the source.")


def _new_ledger() -> dict[str, Any]:
    return {"totals": {}, "counted": {}, "history": [], "alerts": [], "memory": {}}


def _with_sums(parts: list[dict[str, float]]) -> dict[str, Any]:
    total: dict[str, Any] = {name: sum(part.get(name, 0) for part in parts) for name in NAMES}
    total["hits"], total["reads"] = sum(total[name] for name in HITS), sum(total[name] for name in READS)
    total["hit_rate"] = total["hits"] / total["reads"] if total["reads"] else None
    return total


def _summary(ledger: dict[str, Any], reports: list[dict[str, Any]]) -> dict[str, Any]:
    sources, by_policy = [], defaultdict(list)
    for name, counts in sorted(ledger["totals"].items() or (reports[0]["counts"].items() if reports else ())):
        policy, source = json.loads(name)
        rates = _with_sums([report["rates"].get(name, {}) for report in reports])
        sources.append({"source": source, "policy": policy, "counts": _with_sums([counts]), "rates": rates})
        by_policy[policy].append(sources[-1])
    keys: dict[str, list[Any]] = {}
    for report in reports:
        for key, *figures, url in report["keys"]:
            *sums, _ = keys.get(key, (0, 0, 0, 0, None))
            keys[key] = [*map(sum, zip(sums, figures, strict=True)), url]
    hottest = sorted(keys.items(), key=lambda item: -item[1][0])[:HOT_KEYS]
    by_key = {load[2]: load for load in sorted(load for report in reports for load in map(tuple, report["slowest"]))}
    slowest = sorted(by_key.values(), reverse=True)[:10]

    def summed(parts: list[dict[str, Any]]) -> dict[str, Any]:
        return {kind: _with_sums([part[kind] for part in parts]) for kind in ("counts", "rates")}

    def states(kind: str, worst: Callable[[Any], bool]) -> dict[str, bool]:
        names = sorted({name for report in reports for name in report[kind]})
        return {name: worst(report[kind][name] for report in reports if name in report[kind]) for name in names}

    return {
        **summed(sources),
        "workers": [report["worker"] for report in reports],
        "policies": {policy: summed(parts) for policy, parts in by_policy.items()},
        "sources": sources,
        "hot_keys": [
            {"key": shown_key(key), "stored_as": key, "reads": reads, "hit_rate": max(1 - misses / reads, 0),
             "misses": misses, "load_seconds": load_seconds, "missing_now": bool(new_misses), "url": url}
            for key, (reads, misses, load_seconds, new_misses, url) in hottest
            if reads >= HOT_RATE
        ],
        "slowest": [{"seconds": seconds, "source": source, "key": shown_key(key)} for seconds, source, key in slowest],
        "breakers": states("breakers", any),
        "servers": states("servers", all),
        "outdated_filters": sorted({name for report in reports for name in report["outdated_filters"]}),
    }  # fmt: skip
