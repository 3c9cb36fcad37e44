"""Redis frozen, killed, full, failed over and resharded, for real."""

import asyncio
import contextlib
import gc
import itertools
import os
import threading
import time

import pytest
import redis

from cacheguard import testing
from cacheguard.stores.redis import backlog
from tests.helpers import Source, counted, healthy, make_local, results, start
from tests.servers import Cable, ClusterSet, Redis, SentinelSet, until


class Traffic(contextlib.AbstractContextManager):
    """Steady reads of a table, and on request writes that invalidate. It notes every error and the slowest call."""

    def __init__(self, guards, keys, writes=False, **policy):
        self.table = dict.fromkeys(keys, 0)
        self.reads = self.loads = self.slowest = 0
        self.errors, self._guards, self._policy, self._stop = [], guards, policy, threading.Event()
        self._threads = [start(self._read, guard) for guard in guards for _ in range(2)]
        if writes:
            self._threads.append(start(self._write))

    def read(self, guard, key):
        def load():
            self.loads += 1
            return self.table[key]

        return guard.get_or_load(key, load, **self._policy)

    def _read(self, guard):
        for key in itertools.cycle(self.table):
            if self._stop.wait(0.001):
                return
            began = time.monotonic()
            try:
                self.read(guard, key)
            except Exception as error:
                self.errors.append(error)
            self.reads += 1
            self.slowest = max(self.slowest, time.monotonic() - began)

    def _write(self):
        for key in itertools.cycle(self.table):
            if self._stop.wait(0.01):
                return
            self.table[key] += 1
            self._guards[0].invalidate(key)

    def __exit__(self, *error):
        self._stop.set()
        results(self._threads)

    def is_right(self):
        return all(self.read(guard, key) == value for guard in self._guards for key, value in self.table.items())


def test_frozen_then_killed_then_restarted_empty(make_guard):
    with Redis() as server:
        guards, keys = [make_guard(server.url) for _ in range(2)], [f"k{n}" for n in range(20)]
        with Traffic(guards, keys) as traffic:
            until(lambda: traffic.reads > 500)
            server.freeze()
            time.sleep(3)
            server.kill()
            time.sleep(1)
            server.start()
            until(lambda: server.client.exists(*keys) == len(keys), timeout=3)
    assert traffic.errors == [] and traffic.slowest < 1
    assert traffic.loads < traffic.reads / 10


def test_a_lease_that_a_frozen_server_grants_late_is_released(make_guard):
    with Redis() as server:
        guard = make_guard(server.url)
        guard.get_or_load("other", lambda: 1)
        server.freeze()
        assert guard.get_or_load("k", lambda: "v") == "v"
        server.thaw()
        until(lambda: healthy(guard) and not guard.engine.leases.unreleased)
        assert guard.get_or_load("k", lambda: "v2", wait=0) == "v2"


@pytest.fixture
def down(make_guard):
    """A guard that starts while its server is dead."""
    with Redis() as server:
        server.kill()
        yield server, make_guard(server.url, outage_loads=3)


def test_in_an_outage_a_key_has_one_load_and_its_result_is_kept_for_a_second(down):
    _, guard = down
    source = Source(held=True)
    crowd = [start(guard.get_or_load, "k", source) for _ in range(20)]
    until(lambda: counted(guard, "waits") == 19)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 20, 1)
    testing.advance(guard, 1)
    assert guard.get_or_load("k", lambda: "v2") == "v2"
    guard.invalidate("k")
    assert asyncio.run(guard.aget_or_load("k", lambda: "v3")) == "v3"


@pytest.mark.parametrize("policy", ["hot", {"stale_if_error": 60}])
def test_in_an_outage_an_old_value_is_served_only_while_the_source_fails(down, policy):
    _, guard = down
    seen = []
    for row in ("v1", "v2", OSError("the database is down"), "v3", None):
        seen.append(guard.get_or_load("price", Source(row), policy))
        testing.advance(guard, 2)
    assert seen == ["v1", "v2", "v2", "v3", None]


def test_in_an_outage_loads_queue_behind_a_cap(down):
    _, guard = down
    source = Source(held=True)
    crowd = [
        start(guard.get_or_load, f"k{n}", lambda: guard.get_or_load(f"inner{id(object())}", source)) for n in range(12)
    ]
    until(lambda: guard.engine.outage.cap.queued == 9)
    assert source.calls <= 3
    source.release()
    assert results(crowd) == ["v1"] * 12


@pytest.mark.parametrize("how", ["key", "tag", "put", "overflow"])
def test_an_invalidation_that_could_not_be_sent_is_applied_before_redis_is_trusted(
    server, make_guard, monkeypatch, how
):
    monkeypatch.setattr(backlog, "MAX_BYTES", 1000)
    with Cable(server.port) as cable:
        guard = make_guard(cable.url)
        make_local(guard, lambda: guard.get_or_load("k", lambda: "v1", tags=["t"]))
        server.client.set("session", "state")
        cable.cut = True
        if how == "overflow":
            guard.invalidate(*(f"other{n}" for n in range(100)))
        {"tag": lambda: guard.invalidate_tags("t"), "put": lambda: guard.put("k", "v2")}.get(
            how, lambda: guard.invalidate("k")
        )()
        cable.cut = False
        until(lambda: guard.get_or_load("k", lambda: "v2", tags=["t"]) != "v2" or healthy(guard))
        assert guard.get_or_load("k", lambda: "v2", tags=["t"]) == "v2"
    assert make_guard(server.url).get_or_load("k", lambda: "v2", tags=["t"]) == "v2"
    assert server.client.get("session") == b"state"


def test_a_wrong_password_is_logged_as_such_once_and_never_shown(make_guard, caplog):
    with Redis(password="right") as server:
        guard = make_guard(server.url.replace("right", "hunter2"))
        assert [guard.get_or_load(f"k{n}", lambda: 1) for n in range(50)] == [1] * 50
    assert caplog.text.count("refused the password") == 1 and "hunter2" not in caplog.text


def test_a_full_redis_is_logged_as_such_once_and_still_serves_what_it_has(make_guard, caplog):
    with Redis() as server:
        guard = make_guard(server.url)
        guard.get_or_load("old", lambda: "v1")
        server.client.config_set("maxmemory", 1)
        assert [guard.get_or_load(f"k{n}", lambda: 1) for n in range(50)] == [1] * 50
        assert guard.get_or_load("old", lambda: "v2") == "v1"
        guard.invalidate("old")
        assert guard.get_or_load("old", lambda: "v2") == "v2"
    assert caplog.text.count("Redis is full") == 1


def test_a_cancelled_call_leaves_no_reply_for_the_next(make_guard):
    async def main():
        await guard.aget_or_load("a", lambda: "a", local=False), await guard.aget_or_load("b", lambda: "b", local=False)
        server.freeze()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(guard.aget_or_load("a", lambda: "?", local=False), 0.05)
        server.thaw()
        return await guard.aget_or_load("b", lambda: "?", local=False)

    with Redis() as server:
        guard = make_guard(server.url)
        assert asyncio.run(main()) == "b"


def test_plain_calls_keep_their_timeout_then_fail_fast_and_are_never_sent_twice(configure):
    with Redis() as server:
        cache = configure(server.url, {"OPTIONS": {"SOCKET_TIMEOUT": "0.2"}})
        cache.set("n", 0)
        cache.incr("n")
        server.freeze()
        with pytest.raises(redis.TimeoutError, match="Timeout reading"):
            cache.incr("n")
        for call in (lambda: cache.incr("n"), lambda: cache.get("n"), lambda: cache.sadd("s", 1)):
            with pytest.raises(redis.TimeoutError, match="is unavailable"):
                call()
        server.thaw()
        until(lambda: healthy(cache.guard))
        assert cache.get("n") == 2


def test_a_pause_too_long_for_a_loaded_read_does_not_fail_plain_calls(configure):
    with Redis() as server:
        cache = configure(server.url, {"OPTIONS": {"SOCKET_TIMEOUT": 20}})
        cache.set("session", "state")
        server.freeze()
        assert cache.get_or_set("k", lambda: "v") == "v"
        plain = start(cache.get, "session")
        server.thaw()
        assert plain.result(20) == "state"


def test_ignored_errors_give_results_of_the_right_type(configure):
    with Redis() as server:
        server.kill()
        cache = configure(server.url, {"OPTIONS": {"IGNORE_EXCEPTIONS": True}})
        assert [cache.get("k", 7), cache.get_many(["k"]), cache.set_many({"k": 1}), cache.keys("*")] == [
            7,
            {},
            ["k"],
            [],
        ]
        assert [cache.set("k", 1), cache.add("k", 1), cache.touch("k"), cache.delete("k"), "k" in cache] == [False] * 5
        assert [cache.ttl("k"), cache.sadd("s", 1), cache.hset("h", "f", 1), cache.delete_pattern("*")] == [0] * 4
        assert (cache.smembers("s"), asyncio.run(cache.aget("k", 7)), cache.get_or_set("k", 3)) == (set(), 7, 3)


def test_a_primary_that_became_a_replica_is_reconnected_to(make_guard):
    with Redis() as old, Redis() as new, Cable(old.port) as name:
        guard = make_guard(name.url)
        guard.get_or_load("k", lambda: 1)
        old.client.replicaof("127.0.0.1", new.port)
        name._target = new.port
        keys = (f"k{n}" for n in itertools.count())
        until(lambda: guard.get_or_load(next(keys), lambda: 1) and new.client.keys("k*"))


@pytest.mark.parametrize("how", ["killed", "forced"])
def test_a_sentinel_failover(make_guard, how):
    with SentinelSet() as service:
        guards = [make_guard(service.url) for _ in range(2)]
        with Traffic(guards, [f"k{n}" for n in range(30)], writes=True) as traffic:
            until(lambda: traffic.reads > 300)
            service.primary.kill() if how == "killed" else service.sentinel.client.sentinel_failover("shop")
            until(service.failed_over, 30, 0.05)
        new = f"127.0.0.1:{service.replica.port}"
        until(lambda: all(guard.engine.store.servers() == {new: True} and healthy(guard) for guard in guards))
        assert traffic.errors == [] and traffic.is_right()
        make_local(guards[1], lambda: traffic.read(guards[1], "k0"))


BRACED = ["plain", "{tag}a", "a}b", "x{}y", "{", *(f"k{n}" for n in range(25))]


def test_a_cluster_failover_and_a_dead_shard(make_guard):
    with ClusterSet(replica=True) as cluster:
        guards = [make_guard(cluster.url) for _ in range(2)]
        with Traffic(guards, BRACED, writes=True, tags=["t"]) as traffic:
            until(lambda: traffic.reads > 300)
            cluster.nodes[0].kill()
            until(lambda: cluster.nodes[3].client.info("replication")["role"] == "master", 30, 0.05)
            promoted = f"127.0.0.1:{cluster.nodes[3].port}"
            until(lambda: all(promoted in guard.engine.store.servers() and healthy(guard) for guard in guards))
        assert traffic.errors == [] and traffic.is_right()

        guard, keys = guards[0], [f"other{n}" for n in range(30)]
        alive = [
            key for key in keys if guard.engine.store.topology.primary(key).name != f"127.0.0.1:{cluster.nodes[1].port}"
        ]
        for key in keys:
            guard.get_or_load(key, lambda: "v1", local=False)
        cluster.nodes[1].kill()
        assert [key for key in keys if guard.get_or_load(key, lambda: "v2", local=False) == "v1"] == alive != keys


def test_a_live_resharding(make_guard):
    with ClusterSet() as cluster:
        guards = [make_guard(cluster.url) for _ in range(2)]
        slots = {redis.crc.key_slot(key.encode()) for key in BRACED}
        with Traffic(guards, BRACED, writes=True) as traffic:
            until(lambda: traffic.reads > 300)
            for slot in slots:
                owner = (slot > 5460) + (slot > 10922)
                cluster.move_slot(slot, owner, (owner + 1) % 3)
        until(lambda: all(map(healthy, guards)))
        assert traffic.errors == []
        until(traffic.is_right, timeout=1.5)  # a result loaded while its slot was half moved is kept for a second


@pytest.fixture(scope="module", params=["cluster", "sentinel"])
def several(request):
    with ClusterSet() if request.param == "cluster" else SentinelSet() as servers:
        yield servers


def test_the_django_api_on_several_machines(configure, several):
    from django_redis import get_redis_connection

    cache, values = configure(several.url), dict.fromkeys(BRACED, 1)
    cache.set_many(values)
    assert cache.get_many(BRACED) == asyncio.run(cache.aget_many(BRACED)) == values
    assert sorted(cache.keys("*")) == sorted(cache.iter_keys("*")) == sorted(BRACED)
    assert (cache.incr("a}b"), cache.sadd("set", 1), get_redis_connection().get(":1:a}b")) == (2, 1, b"2")
    assert (cache.delete_pattern("k1*"), cache.delete_many(["{tag}a", "x{}y", "absent"])) == (11, 2)
    with cache.lock("lock"):
        assert cache.has_key("lock")
    cache.clear()
    assert cache.keys("*") == []


def test_leases_wake_ups_the_local_tier_and_filters_on_several_machines(make_site, make_guard, several):
    site = make_site(location=several.url)
    other = make_guard(several.url, prefix=site.guard.engine.make_key(""))
    for key in BRACED[:5]:
        source = Source(held=True)
        loading = start(other.get_or_load, key, source)
        source.entered.wait()
        waits = counted(site.guard, "waits")
        waiter = start(asyncio.run, site.guard.aget_or_load(key, source))
        until(lambda waits=waits: counted(site.guard, "waits") > waits)
        source.release()
        assert (results([loading, waiter]), source.calls) == (["v1", "v1"], 1)
        make_local(site.guard, lambda key=key: site.guard.get_or_load(key, Source()))
        other.invalidate(key)
        assert site.guard.get_or_load(key, lambda: "v2") == "v2"
        other.invalidate(key)
    known = site.guard.filter("ids", lambda: range(100))
    assert known.rebuild() and 5 in known and 500 not in known
    assert site.command("doctor")[0] == 0


def test_django_rediss_own_sentinel_settings(configure):
    with SentinelSet() as service:
        options = {
            "CLIENT_CLASS": "django_redis.client.SentinelClient",
            "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
            "SENTINELS": [("127.0.0.1", service.sentinel.port)],
        }
        cache = configure("redis://shop/2", {"OPTIONS": options})
        cache.set("n", 1)
        assert (cache.get_or_set("k", lambda: 2), cache.sadd("s", 1)) == (2, 1)
        assert redis.Redis(port=service.primary.port, db=2).mget(":1:n", ":1:k") == [b"1", b"2"]


def test_threads_sockets_and_memory_are_flat_over_repeated_faults(make_guard):
    def ours():
        gc.collect()
        threads = sum(thread.name.startswith("cacheguard") for thread in threading.enumerate())
        return threads, len(os.listdir("/dev/fd")), len(gc.get_objects())

    with Redis() as server:
        guard, sizes = make_guard(server.url), []
        with Traffic([guard], [f"k{n}" for n in range(20)], writes=True) as traffic:
            for fault in [server.kill, server.freeze] * 4:
                fault()
                until(lambda: not healthy(guard))
                server.start() if fault == server.kill else server.thaw()
                until(lambda: healthy(guard) and guard.engine.store.wakes(""))
                sizes.append(ours())
    growth = [late - early for early, late in zip(sizes[1], sizes[-1], strict=True)]
    assert traffic.errors == [] and growth[0] <= 2 and growth[1] <= 6 and growth[2] < 2000


def test_a_plain_delete_that_timed_out_is_not_repeated_on_anothers_lock(configure):
    with Redis() as server, Cable(server.port) as cable:
        cache = configure(cable.url, {"OPTIONS": {"SOCKET_TIMEOUT": 0.1}})
        cache.add("lock", 1)
        cable.cut = True
        with pytest.raises(redis.TimeoutError):
            cache.delete("lock")
        server.client.set(":1:lock", 2)
        cable.cut = False
        until(lambda: healthy(cache.guard))
        assert cache.get("lock") == 2
