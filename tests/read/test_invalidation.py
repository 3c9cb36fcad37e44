"""Tags, the delayed second delete, and strong reads."""

import asyncio
import contextlib
import itertools
import os
import time

import pytest

from cacheguard import Guard, Unavailable, testing
from tests.helpers import Source, processes, spawn, start
from tests.servers import Etcd, Redis, SentinelSet, until


def test_tags_take_placeholders_from_functions_and_keys(url, make_guard):
    guard, source = make_guard(url, keys={"price:{pk}": {"tags": ["product:{pk}"]}}), Source()

    @guard.cached(tags=["product:{pk}", "catalog"])
    def product(pk):
        return source()

    def read():
        return [product(1), product(2), guard.get_or_load("price:1", source), guard.get_or_load("price:2", source)]

    read()
    source.value = "v2"
    guard.invalidate_tags("product:1")
    assert read() == ["v2", "v1", "v2", "v1"]
    source.value = "v3"
    guard.invalidate_tags("catalog")
    assert read() == ["v3", "v3", "v2", "v1"]


def test_a_tag_costs_the_same_however_much_it_covers_and_leaves_nothing_behind(server, make_guard):
    guard = make_guard(server.url)
    for number in range(500):
        guard.get_or_load(f"k{number}", lambda: 1, tags=["t"])
    (tag,) = server.client.keys("~cg:tag:*")
    assert server.client.strlen(tag) < 50 and server.client.ttl(tag) > 0
    deletes = server.commands_run("del")
    guard.invalidate_tags("t")
    assert server.commands_run("del") - deletes == 1 and server.client.keys("~cg:tag:*") == []


@pytest.mark.parametrize("evicted", ["~cg:tag:*", "~cg:m{*"])
def test_an_eviction_revives_nothing(server, make_guard, evicted):
    guard = make_guard(server.url)
    guard.get_or_load("k", lambda: "v1", tags=["t"])
    guard.invalidate_tags("t")
    guard.get_or_load("other", lambda: 1, tags=["t"])
    server.client.delete(*server.client.keys(evicted))
    assert guard.get_or_load("k", lambda: "v2", tags=["t"]) == "v2"


def test_a_tag_outlives_its_entries(guard):
    guard.get_or_load("k", lambda: "v1", tags=["t"], ttl=10_000)
    testing.advance(guard, 8000)
    assert guard.get_or_load("k", lambda: "v2", tags=["t"], ttl=10_000) == "v1"


@pytest.mark.slow
def test_the_second_delete_is_followed_by_the_reload(guard):
    reloaded = Source("new")
    guard.invalidate("k", again_after=0.3, reload=lambda: guard.get_or_load("k", reloaded))
    guard.get_or_load("k", lambda: "lagging")
    testing.settle(guard)
    assert (reloaded.calls, guard.get_or_load("k", lambda: "later")) == (1, "new")


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as server:
        yield server


@pytest.fixture(params=["store", "etcd"])
def strong(request, url, make_guard):
    return make_guard(url, etcd=request.getfixturevalue("etcd").url if request.param == "etcd" else None)


@pytest.mark.slow
def test_no_read_after_an_update_gets_the_older_value(strong):
    def read(value):
        return strong.get_or_load("balance", lambda: value, "strong")

    assert [read(1), read(2)] == [1, 1]
    strong.invalidate("balance")
    slow = Source(1, held=True)
    loading = start(strong.get_or_load, "balance", slow, "strong")
    slow.entered.wait()
    with pytest.raises(OSError), strong.updating("balance"):
        slow.release()
        loading.result(5)
        assert [read(1), read(2)] == [1, 2]  # nothing is cached meanwhile
        raise OSError
    assert [read(2), read(3)] == [2, 2]


@pytest.mark.slow
def test_without_etcd_reads_go_to_the_source_and_updates_fail(server, make_guard):
    with Etcd() as etcd:
        guard = make_guard(server.url, etcd=etcd.url)
        guard.get_or_load("k", lambda: 1, "strong")
        etcd.freeze()
        assert [guard.get_or_load("k", lambda n=n: n, "strong") for n in (2, 3)] == [2, 3]
        with pytest.raises(Unavailable, match="etcd is unavailable"), guard.updating("k"):
            pytest.fail("the write must not begin")


def test_without_redis_reads_go_to_the_source_and_updates_fail(make_guard):
    with Redis() as server:
        server.kill()
        guard = make_guard(server.url)
        assert [guard.get_or_load("k", lambda n=n: n, "strong") for n in (2, 3)] == [2, 3]
        with pytest.raises(Unavailable, match="Redis is unavailable"), guard.updating("k"):
            pytest.fail("the write must not begin")


def writer(url, etcd, row, finished, die):
    guard = Guard(url, etcd=etcd)
    while True:
        with contextlib.suppress(Unavailable):
            with guard.updating("balance"):
                row.value += 1
                if die.value:
                    finished.value = row.value
                    os._exit(1)
            finished.value = row.value
        time.sleep(0.03)


def reader(url, etcd, row, finished, counts):
    """Counts [reads, hits, old values]."""
    guard, loads = Guard(url, etcd=etcd), itertools.count()

    def load():
        value = row.value
        time.sleep(0.002)
        return value, (os.getpid(), next(loads))

    last = None
    while True:
        least = finished.value
        value, origin = guard.get_or_load("balance", load, "strong")
        with counts.get_lock():
            counts[0] += 1
            counts[1] += origin == last
            counts[2] += value < least
        last = origin
        time.sleep(0.001)


@pytest.mark.parametrize("with_etcd", [False, True])
@pytest.mark.slow
def test_a_history_with_a_killed_writer_and_a_lossy_failover_has_no_old_read(with_etcd):
    row, finished, die = (spawn.Value("i", 0, lock=False) for _ in range(3))
    counts = spawn.Array("i", 3)
    with SentinelSet() as service, Etcd() if with_etcd else contextlib.nullcontext() as etcd:
        shared = (service.url, etcd and etcd.url, row, finished)
        with processes(2, reader, *shared, counts), processes(1, writer, *shared, die) as (writing,):
            until(lambda: row.value > 20 and counts[1] > 20, 60)
            if with_etcd:
                service.replica.client.config_set("masterauth", "wrong")
                service.primary.client.client_kill_filter(_type="replica")
                missed = row.value
                until(lambda: row.value > missed + 5)
                service.primary.kill()
                until(service.failed_over, 30, 0.05)
            hits = counts[1]
            until(lambda: counts[1] > hits + 20, 30)
            die.value = 1
            writing.join(10)
            reads = counts[0]
            until(lambda: counts[0] > reads + 100, 30)
    assert counts.get_obj()[2] == 0  # without the lock, which a killed reader may hold


def test_the_async_twins(guard):
    async def main():
        seen = []
        for write in (
            lambda: guard.aput("k", "put", tags=["t"]),
            lambda: guard.ainvalidate("k"),
            lambda: guard.ainvalidate_tags("t"),
        ):
            await write()
            seen.append(await guard.aget_or_load("k", lambda: len(seen), tags=["t"]))
        return seen

    assert asyncio.run(main()) == ["put", 1, 2]
