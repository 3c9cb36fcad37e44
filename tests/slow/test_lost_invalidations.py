"""A restart from a dump, or a failover, loses invalidations. Old values must not come back with it."""

import asyncio
import contextlib
import json
import time

import pytest
import redis

from cacheguard import testing
from cacheguard.stores.redis.client import router, tracker
from tests.helpers import Source, counted, healthy, make_local, results, run_script, start
from tests.servers import ClusterSet, Network, Redis, SentinelSet, Twemproxy, other_redis_programs, replicating, until


def restart_from_dump(server, meanwhile=lambda: None):
    server.client.save()
    server.kill()
    meanwhile()
    server.start()
    until(lambda: not server.client.info("persistence")["loading"])


def cut_off(replica, primary):
    """The replica cannot reconnect, so it misses what follows."""
    until(
        lambda: replica.client.info("replication")["master_repl_offset"] == primary.client.info()["master_repl_offset"]
    )
    replica.client.config_set("masterauth", "wrong")
    primary.client.client_kill_filter(_type="replica")


def prices(guard, value):
    def absent():
        if value == "old":
            raise KeyError
        return value

    found = [guard.get_or_load("plain", lambda: value), guard.get_or_load("tagged", lambda: value, tags=["t"])]
    found += [guard.get_or_load(policy, lambda: value, policy) for policy in ("hot", "reference", "strong")]
    with contextlib.suppress(KeyError):
        found.append(guard.get_or_load("absent", absent, missing=KeyError))
    return found


@pytest.mark.parametrize("binary", [None, *other_redis_programs()], ids=lambda path: (path or "system").split("/")[-1])
@pytest.mark.parametrize("may_ask_info", [True, False])
def test_what_a_dump_brings_back_is_loaded_again_once(make_guard, binary, may_ask_info):
    acl = "" if may_ask_info else "user default on nopass ~* &* +@all -info\nuser test on nopass ~* +@all\n"
    with Redis(binary=binary, config=acl) as server:
        if acl:
            server.client = redis.Redis(port=server.port, username="test", password="any", protocol=2)
        running = make_guard(server.url)
        make_local(running, lambda: prices(running, "old"))
        restart_from_dump(
            server,
            lambda: run_script("import sys, cacheguard as c; c.Guard(sys.argv[1]).invalidate('plain')", server.url),
        )
        assert server.client.exists("plain", "tagged", "hot") == 3
        assert prices(make_guard(server.url), "new") == ["new"] * 6
        until(lambda: healthy(running))
        assert prices(running, "newer") == ["new"] * 6


def test_behind_a_proxy_too(make_guard):
    with Redis() as first, Redis() as second, Twemproxy(first, second) as proxy:
        guard, keys = make_guard(proxy.url), [f"k{n}" for n in range(30)]
        for key in keys:
            guard.get_or_load(key, lambda: "old")
        lost = {key.decode() for key in first.client.keys("k*")}
        guard.parts.monitor.stop()
        restart_from_dump(first)
        until(lambda: healthy(guard))
        assert {key for key in keys if guard.get_or_load(key, lambda: "new") == "new"} == lost != set(keys)


def test_past_the_cap_on_loads_the_old_value_is_served(make_guard):
    with Redis() as server:
        for number in range(20):
            make_guard(server.url).get_or_load(f"k{number}", lambda: "old")
        restart_from_dump(server)
        guard, source = make_guard(server.url, outage_loads=3), Source("new", held=True)
        reloading = [start(guard.get_or_load, f"k{number}", source) for number in range(3)]
        until(lambda: source.calls == 3)
        waiter = start(guard.get_or_load, "k0", source)
        assert {guard.get_or_load(f"k{number}", source) for number in range(3, 20) for _ in range(3)} == {"old"}
        until(lambda: counted(guard, "waits"))
        source.release()
        assert results([*reloading, waiter]) == ["new"] * 4
        assert {guard.get_or_load(f"k{number}", source) for number in range(20)} == {"new"} and source.calls == 20


def test_pages_and_code_that_gets_and_sets(make_site):
    with Redis() as server:
        site, price = make_site(location=server.url, KEYS={"named": 60}), ["old"]
        cache = site.cache

        def get_then_set(request):
            return cache.get("named") or (cache.set("named", price[0]) and price[0])

        site.page(lambda request: price[0])
        site.page(get_then_set, path="named", cached=False)
        assert [site.get(path).body for path in ("/page", "/named") * 3] == ["old"] * 6
        restart_from_dump(server, lambda: price.insert(0, "new"))
        until(lambda: healthy(site.guard))
        assert [site.get(path).body for path in ("/page", "/named")] == ["new"] * 2


def test_a_filter_says_maybe_until_it_is_rebuilt(make_guard):
    with Redis() as server:
        rows = [1]
        make_guard(server.url).filter("ids", lambda: rows).rebuild()
        restart_from_dump(server, lambda: rows.append(2))
        stream = Source(rows, held=True)
        guard = make_guard(server.url)
        known = guard.filter("ids", stream)
        assert 2 in known and 999 in known
        stream.release()
        testing.settle(guard)
        assert 2 in known and 999 not in known


def test_a_sentinel_failover_that_drops_the_invalidation_of_a_process_that_has_exited(make_guard):
    with SentinelSet() as service:
        guard = make_guard(service.url)
        make_local(guard, lambda: prices(guard, "old"))
        cut_off(service.replica, service.primary)
        run_script("import sys, cacheguard; cacheguard.Guard(sys.argv[1]).invalidate('plain')", service.url)
        service.primary.kill()
        until(lambda: guard.engine.store.servers() == {f"127.0.0.1:{service.replica.port}": True}, 30, 0.05)
        assert service.replica.client.exists("plain")
        assert prices(guard, "new") == ["new"] * 6


def test_an_idle_process_seldom_asks_the_sentinel_and_still_follows_a_failover(make_guard):
    def commands():
        return service.sentinel.client.info("stats")["total_commands_processed"]

    with SentinelSet() as service:
        guard, other = make_guard(service.url), make_guard(service.url)
        make_local(guard, lambda: guard.get_or_load("k", lambda: "old"))
        until(lambda: guard.engine.store.router.undiscovered, 30, 0.1)
        before = commands()
        time.sleep(2)
        assert commands() - before <= 4
        service.sentinel.client.sentinel_failover("shop")  # the old primary goes on taking writes
        until(service.failed_over, 30)
        other.invalidate("k")
        assert guard.get_or_load("k", lambda: "new") == "new"
        assert list(guard.engine.store.servers()) == [f"127.0.0.1:{service.replica.port}"]


@pytest.mark.parametrize("cancelled", ["before", "after"])
def test_an_idle_processs_invalidation_reaches_the_new_primary_though_a_call_was_cancelled(make_guard, cancelled):
    async def cancel(key):
        service.sentinel.freeze()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(guard.ainvalidate(key), 0.05)
        await asyncio.sleep(0.3)  # in which the backlog's thread has its turn
        service.sentinel.thaw()

    def is_resting():
        return guard.engine.store.router.undiscovered and not guard.engine.store.unsent_invalidations()

    with SentinelSet() as service:
        (guard := make_guard(service.url)).get_or_load("k", lambda: "old")
        until(is_resting, 30, 0.1)
        if cancelled == "before":
            asyncio.run(cancel("other"))
            until(is_resting, 30, 0.1)
        service.sentinel.client.sentinel_failover("shop")
        until(service.failed_over, 30)
        guard.invalidate("k") if cancelled == "before" else asyncio.run(cancel("k"))
        until(lambda: not service.replica.client.exists("k"), 5)


def test_a_cluster_failover_that_brings_back_a_tag_of_values_on_other_shards(make_guard):
    with ClusterSet(replica=True) as cluster:
        guard, keys, (primary, *_, replica) = make_guard(cluster.url), [f"k{n}" for n in range(20)], cluster.nodes
        tag = next(tag for tag in "abcdefgh" if redis.crc.key_slot(guard.engine.resolver.tag_key(tag).encode()) <= 5460)
        for key in keys:
            guard.get_or_load(key, lambda: "old", tags=[tag])
        cut_off(replica, primary)
        guard.invalidate_tags(tag)
        cluster.ask(replica, "FAILOVER", "TAKEOVER")
        primary.kill()
        until(lambda: all(cluster.ask(node, "SLOTS")[0][2][1] == replica.port for node in cluster.nodes[1:]), 30, 0.05)
        later = make_guard(cluster.url)
        assert {later.get_or_load(key, lambda: "new", tags=[tag]) for key in keys} == {"new"}
        assert {later.get_or_load(key, Source(), tags=[tag]) for key in keys} == {"new"}


def test_a_primary_that_is_promoted_again_without_a_restart(make_guard):
    with Redis() as first, Redis("--replicaof", "127.0.0.1", first.port) as second:
        make_guard(first.url).get_or_load("k", lambda: "old")
        until(lambda: second.client.exists("k"))
        second.client.replicaof("NO", "ONE")
        first.client.replicaof("127.0.0.1", second.port)
        until(lambda: replicating(first))
        first.client.replicaof("NO", "ONE")
        assert make_guard(first.url).get_or_load("k", lambda: "new") == "new"


def test_an_idle_process_trusts_no_server_whose_name_may_have_moved(make_guard, monkeypatch):
    monkeypatch.setattr(tracker, "_IDLE_HEARTBEAT", 0.5)  # so that the old server has always just answered
    with Redis() as old, Redis() as new, Network(old.port) as name:
        idle = make_guard(name.url)
        make_local(idle, lambda: idle.get_or_load("k", lambda: "old"))
        until(lambda: idle.engine.store.topology.primary("").is_idle, 30, 0.1)
        name.target_port = new.port
        time.sleep(6.5)
        assert idle.get_or_load("k", lambda: "new") == "new"


def test_an_invalidation_that_still_went_to_the_old_primary(make_guard, monkeypatch):
    """1. One process finds the new primary, and stores v1 there. 2. Another saves v2, and tells the old one."""
    monkeypatch.setattr(router, "SETTLING", 1.0)
    with Redis() as old, Redis() as new, Network(old.port) as name:
        quick, slow = make_guard(name.url), make_guard(old.url)
        quick.get_or_load("other", lambda: 1)
        name.target_port = new.port
        assert quick.engine.store.topology.primary("").answers()
        make_local(quick, lambda: quick.get_or_load("k", lambda: "v1"))
        slow.invalidate("k")
        time.sleep(1)
        until(lambda: quick.get_or_load("k", lambda: "v2") == "v2", timeout=1)
        assert make_guard(name.url).get_or_load("k", Source()) == "v2"


def test_a_suspect_value_does_not_become_part_of_a_fresh_one(configure):
    with Redis() as server:
        cache, busy = configure(server.url, OUTAGE_LOADS=1, KEYS={"fragment": 60}), Source("new", held=True)
        cache.get_or_set("price", lambda: "old"), cache.get_or_set("busy", lambda: "old")
        restart_from_dump(server)
        until(lambda: healthy(cache.guard))
        taking_the_cap = start(cache.get_or_set, "busy", busy)
        busy.entered.wait()
        render = start(lambda: cache.get("fragment") or cache.set("fragment", cache.get_or_set("price", lambda: "new")))
        until(lambda: render.done() or cache.guard.engine.outage.cap.queued)
        busy.release()
        results([taking_the_cap, render])
        assert cache.get("fragment") == "new"


def test_a_filter_without_an_epoch_is_used_and_rebuilt(server, make_guard):
    make_guard(server.url).filter("ids", lambda: [1]).rebuild()
    (key,) = server.client.keys("~cg:filter:*}")
    header = json.loads(server.client.hget(key, "header"))
    del header["epoch"]
    server.client.hset(key, "header", json.dumps(header))
    guard, rows = make_guard(server.url), Source([1], held=True)
    assert 2 not in guard.filter("ids", rows)
    rows.release()
    until(lambda: b"epoch" in server.client.hget(key, "header"))
