"""Metrics for Prometheus. They are the whole fleet's, so it does not matter which worker answers a scrape."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from cacheguard.guard import Guard

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_READS = ("local_hits", "store_hits", "stale", "collapsed", "misses", "bypassed", "invalid", "denied")
_COUNTERS = {
    "missing": "Reads that were answered with not found",
    "loads": "Calls of the source",
    "load_errors": "Calls of the source that failed",
    "load_seconds": "Time spent in the source",
    "leases": "Leases taken",
    "lost_leases": "Loads whose result was not stored, as they had been invalidated",
    "waits": "Reads that waited for another's lease",
    "wait_seconds": "Time spent waiting for leases",
    "refused": "Loads refused by a breaker, a limit or a budget",
    "fallbacks": "Reads that were given the fallback",
    "filter_errors": "Real rows that a filter did not know",
    "outage_reads": "Reads that were served without Redis",
    "spared": "Queries that the database was spared",
}
_OF_VIEWS = {
    "requests": "Requests, whether the view is cached or not",
    "failed": "Requests that were answered with 5xx",
    "page_hits": "Requests whose page came from the cache",
    "unshared": "Requests whose page could not be shared",
    "queries": "Queries that went to the database",
    "query_seconds": "Time spent in the database",
    "queries_spared": "Queries that cached pages and shared queries spared the database",
}


class Collector:
    """Register it with any registry. Takes a Guard, or a function that gives one."""

    def __init__(self, guard: Guard | Callable[[], Guard]) -> None:
        self._guard = guard

    def describe(self) -> list[Any]:
        return []  # or registering it would collect, and open a socket at import time

    def collect(self) -> Iterator[Any]:
        stats = (self._guard if isinstance(self._guard, Guard) else self._guard()).stats()
        up = stats["complete"] and all(stats["servers"].values())
        yield GaugeMetricFamily("cacheguard_redis_up", "Whether every worker reaches every server", int(up))
        unsent = stats["unsent_invalidations"]
        yield GaugeMetricFamily("cacheguard_unsent_invalidations", "Those that wait to be sent to Redis", unsent)
        if not stats["complete"] or stats["being_restored"]:
            return  # lower counts would pass for a reset, and then for a spike
        of_sources, ledger = ["ledger", "policy", "source"], stats["ledger"]
        reads = CounterMetricFamily("cacheguard_reads", "Guarded reads", labels=[*of_sources, "result"])
        counters = {
            name: CounterMetricFamily(f"cacheguard_{name}", text, labels=of_sources) for name, text in _COUNTERS.items()
        }
        for source in stats["sources"]:
            labels = [ledger, source["policy"], source["source"]]
            for name in _READS:
                reads.add_metric([*labels, name], source["counts"][name])
            for name, family in counters.items():
                family.add_metric(labels, source["counts"][name])
        yield from (reads, *counters.values())
        for name, text in _OF_VIEWS.items():
            family = CounterMetricFamily(f"cacheguard_view_{name}", text, labels=["ledger", "view"])
            for view in stats["views"]:
                family.add_metric([ledger, view["view"]], view["counts"][name])
            yield family
        breakers = GaugeMetricFamily("cacheguard_breaker_open", "Whether it is open in any worker", labels=["source"])
        for name, is_open in stats["breakers"].items():
            breakers.add_metric([name], int(is_open))
        alerts = GaugeMetricFamily("cacheguard_alerts", "Built-in alerts that are firing", labels=["kind"])
        kinds = [alert["kind"] for alert in stats["alerts"]]
        for kind in sorted(set(kinds)):
            alerts.add_metric([kind], kinds.count(kind))
        yield from (breakers, alerts)
        local_bytes = sum(worker["local_bytes"] for worker in stats["workers"])
        yield GaugeMetricFamily("cacheguard_workers", "Workers that report", len(stats["workers"]))
        yield GaugeMetricFamily("cacheguard_local_bytes", "Memory of all local tiers", local_bytes)


def render(guard: Guard) -> bytes:
    """The body of a metrics page, of type CONTENT_TYPE."""
    registry = CollectorRegistry()
    registry.register(Collector(guard))
    return generate_latest(registry)
