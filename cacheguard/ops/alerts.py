"""The built-in alerts. They are judged once a tick, from what the workers report, and count ticks rather than time."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

from cacheguard.config import settings
from cacheguard.runtime.counters import HOT_RATE

_HEALTHY_HIT_RATE = 0.97
_SUSTAINED = 3  # ticks; one expiry or invalidation passes sooner
_FEW_FAILURES, _FEW_UNSHARED = 5, 20  # in a minute


class Alert(NamedTuple):
    kind: str  # docs/operations.md lists them
    subject: str
    message: str
    resolved: bool = False


class Thresholds(NamedTuple):
    hot_hit_rate: float = 0.8
    lease_failures: float = 0.3
    load_surge: float = 5.0  # times the last minute's rate
    min_loads: float = 20.0  # a second; below it, nothing is a surge
    failures: float = 0.25

    @classmethod
    def parse(cls, given: object) -> Thresholds:
        fields = settings.fields("alert threshold", given, cls._fields)
        shares = ("hot_hit_rate", "lease_failures", "failures")
        return cls(**{name: settings.number(name, v, most=1 if name in shares else 1e9) for name, v in fields.items()})


def judge(stats: dict[str, Any], memory: dict[str, Any], limits: Thresholds) -> list[Alert]:
    """The incidents that are going on. `memory` is this function's own, and is kept between ticks."""
    history = stats["history"]
    alerts = [
        *_hot_keys(stats["hot_keys"], memory, limits),
        *_leases(history, stats["sources"], limits),
        *_surge(history, memory, limits),
        *failures(stats, limits),
        *_unshared(stats["views"]),
    ]
    for name, is_open in stats["breakers"].items():
        if is_open:
            alerts.append(Alert("breaker_open", name, f"The breaker of {name} is open: its source is slow or failing."))
    for name in stats["outdated_filters"]:
        message = f"The filter {name} did not know a row that exists. Have the code that makes rows add them to it."
        alerts.append(Alert("filter_outdated", name, message))
    return alerts


def of_workers(servers: dict[str, bool], unsent: int, trouble: str) -> list[Alert]:
    """The incidents that a worker knows of without Redis."""
    down = "Redis at {} is unavailable. Loaded values come from the source."
    alerts = [Alert("redis_down", name, down.format(name)) for name, up in servers.items() if not up]
    if trouble and not alerts:
        alerts.append(Alert("redis_refuses", "", f"Redis takes no reports, and may store nothing else: {trouble}"))
    if unsent:
        message = f"Invalidations wait to be sent to Redis: {unsent:,}. A worker that ends now loses its own."
        alerts.append(Alert("invalidations_unsent", "", message))
    return alerts


def failures(stats: dict[str, Any], limits: Thresholds) -> Iterator[Alert]:
    for each in stats["sources"]:
        name, failed, loads = each["source"], each["last_minute"]["load_errors"], each["last_minute"]["loads"]
        if failed >= max(_FEW_FAILURES, limits.failures * loads):
            cause = f", most with {_commonest(each['errors'])['reason']}" if each["errors"] else ""
            yield Alert(
                "load_errors", name, f"{failed:,} of {loads:,} loads of {name} failed in the last minute{cause}."
            )
    for each in stats["views"]:
        name, failed, requests = each["view"], each["last_minute"]["failed"], each["last_minute"]["requests"]
        if failed >= max(_FEW_FAILURES, limits.failures * requests):
            message = f"{failed:,} of {requests:,} requests for {name} failed in the last minute."
            yield Alert("request_errors", name, message)


def _unshared(views: list[dict[str, Any]]) -> Iterator[Alert]:
    """A page that is not shared is no incident while most of its queries are."""
    for view in views:
        counts = view["last_minute"]
        unshared, shared = counts["unshared"] - counts["failed"], counts["page_hits"] + counts["stored"]
        if unshared >= _FEW_UNSHARED and not shared and counts["queries_spared"] <= counts["queries"]:
            why = f": it {_commonest(view['reasons'])['reason']}" if view["reasons"] else ""
            yield Alert(
                "pages_unshared", view["view"], f"No page of {view['view']} was shared in the last minute{why}."
            )


def _commonest(reasons: list[dict[str, Any]]) -> dict[str, Any]:
    return max(reasons, key=lambda reason: reason["last_minute"])


def _hot_keys(hot_keys: list[dict[str, Any]], memory: dict[str, Any], limits: Thresholds) -> list[Alert]:
    # key -> [ticks since it was healthy, ticks for which it has been bad]
    known = {key: [since + 1, bad] for key, (since, bad) in memory.get("keys", {}).items() if since < 60 or bad}
    alerts, bad_now = [], set()
    for hot in hot_keys:
        key, rate = hot["key"], hot["hit_rate"]
        if rate >= _HEALTHY_HIT_RATE:
            known[key] = [0, 0]
        elif key in known and rate < limits.hot_hit_rate and hot["reads"] >= HOT_RATE:
            bad_now.add(key)
            # The rate is smoothed, so one slow reload would keep it low. Only ticks with new misses count.
            known[key][1] += hot["missing_now"]
            if known[key][1] >= _SUSTAINED:
                alerts.append(
                    Alert(
                        "hot_key_misses", key, f"The hit rate of the hot key {hot['label']} has fallen to {rate:.0%}."
                    )
                )
    latest = sorted(known.items(), key=lambda item: (item[0] not in bad_now, item[1][0]))[:500]
    memory["keys"] = {key: [since, bad if key in bad_now else 0] for key, (since, bad) in latest}
    return alerts


def _leases(history: list[dict[str, float]], sources: list[dict[str, Any]], limits: Thresholds) -> list[Alert]:
    recent = history[-10:]
    waits, leases = sum(tick["waits"] for tick in recent), sum(tick["leases"] for tick in recent)
    crowded = sum(tick["waits"] > limits.lease_failures * (tick["waits"] + tick["leases"]) for tick in recent)
    if crowded < 5 or waits < 50 or waits / (waits + leases) <= limits.lease_failures:
        return []
    worst = max(sources, key=lambda each: each["last_minute"]["waits"])["source"]
    share = f"{waits / (waits + leases):.0%} of misses wait for another caller's load, most of them for {worst}."
    return [Alert("lease_contention", "", f"{share} Give its policy a longer ttl, or stale.")]


def _surge(history: list[dict[str, float]], memory: dict[str, Any], limits: Thresholds) -> list[Alert]:
    loads = [tick["loads"] for tick in history[-60 - _SUSTAINED :]]
    if len(loads) < 5 + _SUSTAINED:
        return []
    # The usual rate stays as it was during a surge, for up to ten minutes. After that the surge is the usual rate.
    usual, ticks = memory.pop("surge", None) or (fmean(loads[:-_SUSTAINED]), 0)
    recent = loads[-_SUSTAINED:]
    if (max(recent) if ticks else min(recent)) <= max(limits.min_loads, limits.load_surge * usual) or ticks > 600:
        return []
    memory["surge"] = (usual, ticks + 1)
    return [Alert("load_surge", "", f"Loads have surged from {usual:.0f} to {fmean(recent):.0f} a second.")]
