"""The fleet's figures through restarts, outages and failovers of Redis."""

import json
import time
from collections import defaultdict

import pytest

from tests.helpers import make_local, run_script
from tests.ops.fleet import Fleet, metric, samples
from tests.servers import ClusterSet, Redis, SentinelSet, until
from tests.web import site_environment


def load(count):
    return lambda guard: [guard.get_or_load(f"k{time.monotonic_ns()}", lambda: 1) for _ in range(count)]


def loads(guard):
    return metric(guard, "cacheguard_loads_total").get("default default")


def is_up(fleet):
    fleet.ticks(1)
    return all(guard.stats()["complete"] and all(guard.stats()["servers"].values()) for guard in fleet.guards)


@pytest.mark.parametrize("loss", ["flush", "restart", "an old dump"])
def test_counters_never_fall_when_redis_loses_its_data(make_guard, loss):
    with Redis() as server:
        newer, dead, keeper = (make_guard(server.url) for _ in range(3))
        fleet = Fleet(keeper, dead, newer)
        fleet.ticks(2, load(5))
        if loss == "an old dump":
            server.client.save()
        fleet.ticks(2, load(5))
        fleet.guards = [keeper, newer]
        fleet.ticks(2)
        assert loads(keeper) == 60
        if loss == "flush":
            server.client.flushall()
        else:
            server.kill(), server.start()
        fleet.guards, seen = [newer, keeper], []  # the next ledger is begun by one that has never read any
        until(lambda: is_up(fleet) if loss != "flush" else True)
        for _ in range(6):
            seen += map(loads, fleet.guards)
            fleet.ticks(1)
        assert {*seen} <= {None, 60} and seen[-2:] == [60, 60]
        fleet.ticks(2, load(1))
        assert loads(make_guard(server.url)) == 64


@pytest.mark.parametrize("loss", ["flush", "an old dump"])
def test_no_series_falls_or_jumps_when_a_new_worker_is_the_first_to_be_scraped_after_a_loss(make_guard, loss):
    series = defaultdict(list)

    def scrape(guard):
        for sample in samples(guard, "cacheguard_loads_total"):
            series[sample.labels["ledger"]].append(sample.value)

    with Redis() as server:
        (fleet := Fleet(make_guard(server.url))).ticks(2, load(5))
        server.client.save()
        fleet.ticks(10, load(1))
        scrape(fleet.guard)
        server.client.flushall() if loss == "flush" else (server.kill(), server.start())
        Fleet(new := make_guard(server.url))
        load(1)(new), new.parts.monitor._publish(), scrape(new)
        until(lambda: is_up(fleet))
        for _ in range(6):
            fleet.ticks(1), scrape(new), scrape(fleet.guard)
    assert all(len({*values}) == 1 for values in series.values())
    assert [values[0] for values in series.values()] == [20, 1 if loss == "flush" else 11, 21]


def test_a_series_goes_on_while_nothing_is_lost_and_an_idle_workers_old_counts_never_join_one(server, make_guard):
    def series():
        return [(sample.labels["ledger"], sample.value) for sample in samples(busy, "cacheguard_loads_total")]

    idle, busy = make_guard(server.url), make_guard(server.url)
    (fleet := Fleet(idle, busy)).ticks(6, load(1))
    ((name, _),) = series()
    Fleet(busy, make_guard(server.url)).ticks(6, load(1))
    assert series() == [(name, 24)]
    server.client.flushall()
    Fleet(busy := make_guard(server.url)).ticks(2, load(50))
    ((name, _),) = series()
    fleet.guards = [busy, idle]
    fleet.ticks(6)
    assert series()[0][0] != name and series()[0][1] >= 106


def test_an_outage_is_a_gap_in_the_history_and_then_a_recovery(make_guard):
    with Redis() as server:
        fleet = Fleet(make_guard(server.url), make_guard(server.url))
        fleet.ticks(10, load(1))
        server.kill()
        fleet.ticks(2, load(1))
        fleet.guard.invalidate("a", "b")
        fleet.ticks(46)
        stats = fleet.guard.stats()
        assert [alert["kind"] for alert in stats["alerts"]] == ["redis_down", "invalidations_unsent"]
        assert stats["unsent_invalidations"] >= 2 and "gap" in stats["history"][-1] and "gap" not in stats["history"][9]
        server.start()
        until(lambda: all(all(guard.engine.store.servers().values()) for guard in fleet.guards))
        until(lambda: not any(guard.engine.store.unsent_invalidations() for guard in fleet.guards))
        fleet.ticks(5, load(1))
        stats = fleet.guards[1].stats()
        gap = sum("gap" in tick for tick in stats["history"])
        assert 47 <= gap <= len(stats["history"]) - 14 and "gap" not in stats["history"][-1]
        assert stats["alerts"] == [] and stats["recovered"][0]["after"] >= 46 and stats["counts"]["loads"] == 34
        assert fleet.told("invalidations_unsent")[-1] is True and fleet.told("redis_refuses") == []


def test_the_figures_through_a_sentinel_failover(make_guard):
    with SentinelSet() as service:
        fleet = Fleet(make_guard(service.url), make_guard(service.url))
        fleet.ticks(5, load(3))
        assert loads(fleet.guard) == 30 and len(fleet.guard.stats()["workers"]) == 2
        service.primary.kill()
        until(service.failed_over, 60)
        until(lambda: is_up(fleet), 60, 0.1)
        fleet.ticks(5, load(1))
        stats = fleet.guard.stats()
        assert (loads(fleet.guard), len(stats["workers"]), stats["alerts"]) == (40, 2, [])
        assert list(stats["servers"]) == [f"127.0.0.1:{service.replica.port}"]


def test_the_figures_on_a_cluster_that_loses_a_node(make_guard):
    with ClusterSet() as cluster:
        fleet = Fleet(make_guard(cluster.url), make_guard(cluster.url))
        fleet.ticks(4, load(10))
        stats = fleet.guard.stats()
        assert (loads(fleet.guard), len(stats["workers"]), list(stats["servers"].values())) == (80, 2, [True] * 3)
        for node in cluster.nodes:
            node.client.flushall()
        fleet.ticks(5)
        cluster.nodes[1].freeze()
        fleet.ticks(1, load(20))
        assert "redis_down" in [alert["kind"] for alert in fleet.guard.stats()["alerts"]]
        cluster.nodes[1].thaw()
        until(lambda: is_up(fleet), 60, 0.1)
        fleet.ticks(5)
        stats = fleet.guard.stats()
        assert loads(fleet.guard) == 120 and stats["alerts"] == [] and stats["recovered"]


def test_a_ledger_and_a_report_of_format_1_are_counted_on(server, make_guard):
    name, tick = '["default", "default"]', dict.fromkeys(("reads", "hits", "loads", "waits", "leases"), 1)
    ledger = {"totals": {name: {"loads": 7}}, "counted": {"w": [1, {name: {"loads": 2}}]}, "history": [tick]}
    report = {"id": "w", "counts": {name: {"loads": 3}}, "worker": {"local_bytes": 0}, "outdated_filters": []}
    report |= {"rates": {}, "keys": [], "slowest": [], "breakers": {}, "servers": {}}
    server.client.set("~cg:fleet1::ledger", json.dumps(ledger | {"alerts": [], "memory": {}}), ex=7 * 86_400)
    server.client.set("~cg:fleet1::worker:w", json.dumps(report))
    server.client.zadd("~cg:fleet1::workers", {"w": 1e15})
    Fleet(guard := make_guard(server.url)).ticks(2, load(1))
    assert loads(guard) == 10


def test_a_full_redis_silences_no_alert(make_site, make_guard):
    with Redis("--maxmemory-policy", "noeviction") as server:
        site = make_site(location=server.url)
        site.page(lambda r: 1 / 0, cached=False)
        (fleet := Fleet(site.guard)).ticks(2)
        server.client.config_set("maxmemory", 1)
        fleet.ticks(6, lambda guard: [site.get() for _ in range(3)])
        assert {alert.kind for alert in fleet.alerts} == {"redis_refuses", "request_errors"}
        assert [alert["kind"] for alert in make_guard(server.url).stats()["alerts"]] == ["redis_refuses"]


def test_workers_that_end_sooner_than_they_tick_are_counted(server, make_guard):
    script = "import tests.sites.flask_site as s; [*map(s.create_app().test_client().get, ['/item/1'] * 7)]"
    for _ in range(3):
        run_script(script, env=site_environment(server.url))
    stats = make_guard(server.url, prefix="cacheguard:site:").stats()
    assert (stats["counts"]["requests"], stats["workers"]) == (21, [])


def test_an_idle_worker_leaves_redis_alone(make_guard):
    def commands():
        return server.client.info("stats")["total_commands_processed"]

    with Redis() as server:
        guard, other = make_guard(server.url), make_guard(server.url)
        make_local(guard, lambda: guard.get_or_load("k", lambda: "v"))
        (node,) = guard.engine.store.topology.nodes.values()
        until(lambda: node.tracker.trusted_until < time.monotonic() and node.is_idle, 30, 0.1)
        before = commands()
        time.sleep(7)
        assert commands() - before < 7 and len(other.stats()["workers"]) == 1
        make_local(guard, lambda: guard.get_or_load("k", lambda: "v"))
