"""Stats, alerts, metrics, explain and doctor."""

import contextlib
import itertools
import json
import re
import time

import pytest

import cacheguard_django
import cacheguard_flask
from cacheguard import Unavailable, prometheus, testing
from cacheguard.ops.doctor import examine
from tests.helpers import Source, counted, results, start
from tests.ops.fleet import Fleet, metric
from tests.servers import ROOT, Redis, until


@pytest.fixture
def fleet(server, make_guard):
    return Fleet(make_guard(server.url), make_guard(server.url))


def read_hot(guard):
    for _ in range(200):
        guard.get_or_load("hot", lambda: 1)


def test_healthy_traffic_with_expiries_and_a_slow_reload_raises_nothing(fleet):
    fleet.ticks(12, read_hot)
    for _ in range(3):
        fleet.guard.invalidate("hot")
        source, waits = Source(1, held=True), counted(fleet.guard, "waits")
        crowd = [start(fleet.guard.get_or_load, "hot", source) for _ in range(100)]
        until(lambda waits=waits: counted(fleet.guard, "waits") == waits + 99)
        source.release()
        results(crowd)
        fleet.ticks(5, read_hot)
    fleet.ticks(20)
    assert fleet.alerts == []


@pytest.mark.slow
def test_a_hot_key_whose_hit_rate_falls(fleet):
    def churn(guard):
        for _ in range(200):
            guard.invalidate("hot")
            guard.get_or_load("hot", lambda: 1)

    fleet.ticks(3, read_hot)
    fleet.ticks(6, churn)
    assert fleet.told("hot_key_misses") == [False] and "hot key hot" in fleet.guard.stats()["alerts"][0]["message"]
    fleet.ticks(15, read_hot)
    assert fleet.told("hot_key_misses") == [False, True]


def test_lease_attempts_that_keep_failing(fleet):
    keys = itertools.count()

    def crowd(guard):
        source, key, waits = Source(held=True), f"k{next(keys)}", counted(guard, "waits")
        callers = [start(guard.get_or_load, key, source) for _ in range(8)]
        until(lambda: counted(guard, "waits") == waits + 7)
        source.release()
        results(callers)

    fleet.ticks(7, crowd)
    assert fleet.told("lease_contention") == [False] and "most of them for default." in fleet.alerts[0].message
    fleet.ticks(10)
    assert fleet.told("lease_contention") == [False, True]


def test_a_surge_of_loads(fleet):
    keys = itertools.count()
    fleet.ticks(10, lambda guard: guard.get_or_load(f"k{next(keys)}", lambda: 1))
    fleet.ticks(8, lambda guard: [guard.get_or_load(f"k{next(keys)}", lambda: 1) for _ in range(50)])
    assert fleet.told("load_surge") == [False]
    fleet.ticks(4)
    assert fleet.told("load_surge") == [False, True]


def test_loads_that_fail(fleet):
    def read(guard):
        for number in range(4):
            with contextlib.suppress(OSError):
                guard.get_or_load(f"k{time.monotonic_ns()}", Source(OSError() if number else "v"))

    fleet.ticks(2, read)
    fleet.ticks(1)
    (alert,) = fleet.guard.stats()["alerts"]
    assert alert["message"] == "12 of 16 loads of default failed in the last minute, most with OSError."
    fleet.ticks(61)
    stats = fleet.guard.stats()
    assert fleet.told("load_errors") == [False, True]
    assert (stats["counts"]["load_errors"], stats["last_minute"]["load_errors"]) == (12, 0)


def test_a_breaker_that_opens(fleet):
    def read(value):
        def traffic(guard):
            for _ in range(25):
                with contextlib.suppress(Unavailable):
                    guard.get_or_load(f"k{time.monotonic_ns()}", Source(value), breaker=True)

        return traffic

    fleet.ticks(3, read(OSError()))
    assert fleet.told("breaker_open") == [False]
    fleet.ticks(12, read("v"))
    assert fleet.told("breaker_open") == [False, True]


def test_a_filter_that_is_out_of_date(fleet):
    fleet.guard.filter("ids", list).rebuild()
    fleet.guard.cached(key="k:{pk}", filters={"pk": "ids"})(lambda pk: "real")(1)
    fleet.ticks(2)
    assert fleet.told("filter_outdated") == [False]
    fleet.ticks(10)
    assert fleet.told("filter_outdated") == [False, True]


@pytest.mark.slow
def test_a_dead_redis_is_announced_by_the_frameworks_signal(make_site):
    alerts = []

    def receiver(*args, alert, **kwargs):
        alerts.append((alert.kind, alert.resolved))

    cacheguard_django.alert.connect(receiver), cacheguard_flask.alert.connect(receiver)
    with Redis() as server:
        site = make_site(location=server.url)
        server.kill()
        assert site.get("/item/1").status == 200 and not site.guard.stats()["complete"]
        until(lambda: alerts)
        server.start()
        until(lambda: len(alerts) == 2)
    assert alerts == [("redis_down", False), ("redis_down", True)]


def test_stats_name_policies_views_and_slow_loads_and_keys_stay_text(site):
    for _ in range(3):
        site.get("/item/1")
    for key in ["\x1b[2J[red]evil", "session:hunter2"]:
        site.guard.get_or_load(key, lambda: 1, "hot")
    stats = json.loads(site.command("stats", "--json")[1])
    assert {name: (each["counts"]["hits"], each["counts"]["loads"]) for name, each in stats["policies"].items()} == {
        "default": (2, 1),
        "hot": (0, 2),
    }
    status, output = site.command("stats")
    assert status == 0 and "item" in output and r"\x1b[2J[red]evil" in output and "\x1b" not in output
    assert "hunter2" not in output + json.dumps(stats)


@pytest.mark.slow
def test_metrics_are_the_fleets_with_bounded_labels_and_survive_a_worker(fleet, server):
    def loads():
        return metric(fleet.guards[1], "cacheguard_loads_total").values()

    for number in range(300):
        fleet.guards[number % 3 // 2].get_or_load(f"k{number}", lambda: 1, name=f"policy{number}")
    fleet.guard.get_or_load("k", lambda: 1)
    fleet.ticks(1)
    assert sum(loads()) == 301 and len(loads()) == 301
    fleet.guard.get_or_load("l", lambda: 1, name="one more")
    del fleet.guards[0]
    fleet.guards *= 2
    testing.advance(fleet.guards[0], 6)
    fleet.ticks(1)
    assert sum(loads()) == 301 and len(fleet.guards[0].stats()["workers"]) == 1


def test_the_example_alert_rules_use_metrics_that_exist(fleet):
    exported = set(re.findall(r"cacheguard_\w+", prometheus.render(fleet.guard).decode()))
    used = set(re.findall(r"cacheguard_\w+", (ROOT / "docs/prometheus-alerts.yml").read_text()))
    assert used and used <= exported


@pytest.mark.slow
def test_explain_a_key(make_site):
    site, source = (
        make_site(KEYS={"product:{pk}": {"ttl": 100, "jitter": 0, "stale": 50, "tags": "product:{pk}"}}),
        Source("hunter2"),
    )
    site.guard.get_or_load("product:7", source)
    testing.advance(site.guard, 110)
    slow = Source(held=True)
    refreshing = start(site.guard.get_or_load, "product:7", slow)
    output = until(
        lambda: (text := site.command("explain", "product:7")[1]) and "held by process" in text and text, pause=0.1
    )
    slow.release()
    refreshing.result(5)
    for expected in [
        r"policy from +KEYS\['product:{pk}'\]",
        "loaded, stale",
        r"age +11\d\.",
        r"size +\d+ bytes",
        "tags +product:7",
    ]:
        assert re.search(expected, output), output
    assert "hunter2" not in output


def test_explain_names_the_function_that_a_key_belongs_to(site):
    @site.cached("hot", key="explained:{pk}")
    def thing(pk):
        return pk

    assert re.search(r"policy +hot.*@cached on \S+thing", site.command("explain", "explained:7")[1], re.DOTALL)


def test_explain_a_url(make_site):
    site = make_site(VIEWS={"pa*": "hot"})
    site.page(lambda r: f"{r.cookie('theme')} {r.parameters.get('page')}", cached=False)
    site.page(lambda r: r.with_cookie(), path="cookie")

    def explain(path):
        return " ".join(site.command("explain", f"http://{site.host}{path}")[1].split())

    assert "policy from VIEWS['pa*'] would be stored yes also depends on cookie:theme" in explain("/page")
    assert "entry none" in explain("/page") and site.get() and "entry loaded, fresh" in explain("/page")
    assert "entry none" in explain("/page?page=2") and site.get("/page?page=2")
    assert "entry loaded, fresh" in explain("/page?page=2&gclid=1")
    assert "no: it sets a cookie" in explain("/cookie") and "reaches no cached view" in explain("/nowhere")


@pytest.mark.parametrize(
    ("harm", "level", "check"),
    [
        ("CONFIG SET maxmemory-policy noeviction", "warning", "eviction"),
        ("CONFIG SET maxmemory 1", "fault", "memory"),
        ("ACL SETUSER default -@scripting", "fault", "scripts"),
        ("ACL SETUSER default resetkeys ~shop:*", "fault", "rights"),
        ("ACL SETUSER default resetchannels", "warning", "rights"),
        ("ACL SETUSER default -client|tracking", "warning", "tracking"),
        ("CONFIG SET requirepass hunter2", "fault", "reachability"),
    ],
)
@pytest.mark.slow
def test_doctor_finds(make_guard, harm, level, check):
    with Redis("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lfu") as server:
        server.client.set("busy", 1)
        healthy = examine(make_guard(server.url, prefix="shop:").parts)
        assert {finding.level for finding in healthy if finding.check != "round trip"} == {"ok"} and "busy" in healthy[
            -1
        ].text
        server.client.execute_command(*harm.split())
        assert (level, check) in [finding[:2] for finding in examine(make_guard(server.url, prefix="shop:").parts)]


def test_doctor_fails_for_a_dead_server_and_for_the_embedded_store_in_production(make_site):
    with Redis() as server:
        server.kill()
        site = make_site(location=server.url)
        assert site.command("doctor")[0] == site.command("purge", "/page")[0] == 1
    status, output = make_site(location="").command("doctor")
    assert status == 1 and "Give the cache a Redis URL" in output
