"""`get_or_load_many`, and `get_many` and `set_many` on keys that KEYS names."""

import asyncio
import collections
import threading

import pytest
from django.contrib.auth.models import Group
from django.db import transaction
from django.utils import translation

from cacheguard import Unavailable, testing
from cacheguard.stores.redis.client.connection import Connection
from tests.helpers import Source, healthy, make_local, results, run_script, start, waiting
from tests.servers import ClusterSet, Redis, until


class Loader:
    def __init__(self, held=False, absent=()):
        self.calls, self.source, self.absent = [], Source("v", held=held), absent

    def __call__(self, keys):
        self.calls.append(keys)
        value = self.source()
        return {key: f"{value} {key}" for key in keys if key not in self.absent}


def keys(count):
    return [f"k{number}" for number in range(count)]


def test_it_loads_the_missing_keys_at_once_and_shares_them_with_single_reads(guard):
    load = Loader(absent=["gone"])
    guard.get_or_load("b", lambda: "single")
    for _ in range(4):
        assert list(guard.get_or_load_many(["c", "b", "gone", "a", "c"], load).items()) == [
            ("c", "v c"),
            ("b", "single"),
            ("a", "v a"),
        ]
    assert (load.calls, guard.get_or_load("a", Source()), guard.get_or_load_many([], load)) == (
        [["c", "gone", "a"]],
        "v a",
        {},
    )
    testing.advance(guard, 31)
    guard.get_or_load_many(["a", "gone"], load)
    assert load.calls[1:] == [["gone"]]


def test_a_key_that_is_left_out_is_not_found_in_the_single_reads_own_way(guard):
    def absent():
        raise KeyError("own")

    make_local(guard, lambda: guard.get_or_load_many(["gone"], lambda keys: {}))
    with pytest.raises(KeyError, match="own"):
        guard.get_or_load("gone", absent)
    for _ in range(4):
        assert guard.get_or_load_many(["shared"], lambda keys: {}, missing=KeyError) == {}
    with pytest.raises(KeyError):
        guard.get_or_load("shared", Source(), missing=KeyError)


def test_async_and_cancelled(guard):
    async def load(keys):
        entered.set()
        await asyncio.sleep(0 if keys != ["slow"] else 60)
        return dict.fromkeys(keys, 1)

    async def main():
        slow = asyncio.create_task(guard.aget_or_load_many(["slow"], load))
        await entered.wait()
        slow.cancel()
        found = await asyncio.gather(*(guard.aget_or_load_many(each, load) for each in (["a", "b"], ["b", "a", "c"])))
        return found, await asyncio.wait_for(guard.aget_or_load("slow", lambda: 2), 2)

    entered = asyncio.Event()
    assert asyncio.run(main()) == ([{"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}], 2)


def test_an_invalidation_beats_the_running_batch_for_its_key_alone(guard):
    load = Loader(held=True)
    slow = start(guard.get_or_load_many, ["a", "b", "c"], load, tags=["t"])
    load.source.entered.wait()
    guard.invalidate("a")
    load.source.release()
    assert slow.result(5)["a"] == "v a"
    guard.get_or_load_many(["a", "b", "c"], load, tags=["t"])
    guard.invalidate_tags("t")
    guard.get_or_load_many(["a", "b", "c"], load, tags=["t"])
    assert load.calls[1:] == [["a"], ["a", "b", "c"]]


def test_it_loads_its_own_keys_before_it_waits_for_anothers(guard):
    single, load = Source("single", held=True), Loader()
    slow = start(guard.get_or_load, "b", single)
    single.entered.wait()
    batch = start(guard.get_or_load_many, ["b", "a"], load)
    waiting(guard, 1)
    assert guard.get_or_load("a", Source()) == "v a"
    single.release()
    assert results([slow, batch])[1] == {"b": "single", "a": "v a"} and load.calls == [["a"]]


def test_entries_nest_both_ways(guard):
    def page():
        return guard.get_or_load_many(["a", "b"], lambda keys: dict.fromkeys(keys, guard.get_or_load("rate", rate)))

    rate = iter("123").__next__
    assert guard.get_or_load("page", page) == {"a": "1", "b": "1"}
    guard.invalidate("rate")
    assert guard.get_or_load("page", page) == {"a": "2", "b": "2"}
    guard.invalidate("rate"), guard.put("b", "own")
    assert guard.get_or_load("page", page) == {"a": "3", "b": "own"}


def test_a_failure_reaches_the_caller_and_each_key_has_its_stale_value_or_fallback(guard):
    def fail(keys):
        raise OSError("down")

    with pytest.raises(OSError, match="down"):
        guard.get_or_load_many(["a", "b"], fail)
    guard.get_or_load_many(["a"], Loader(), 10, stale_if_error=100)
    testing.advance(guard, 11)
    assert guard.get_or_load_many(["a", "b"], fail, 10, stale_if_error=100, fallback="none") == {
        "a": "v a",
        "b": "none",
    }


def test_a_batch_counts_once_against_the_limits(guard):
    load = Loader()
    assert len(guard.get_or_load_many(keys(30), load, rate="1/minute", max_loads=1)) == 30
    with pytest.raises(Unavailable):
        guard.get_or_load_many(["k30", "k31"], load, rate="1/minute", max_loads=1)


@pytest.mark.parametrize(
    ("given", "load", "message"),
    [("ab", dict, "not one key"), (["a"], list, "must return a dict"), (["a"], {}, "callable"), ([1], dict, "text")]
    + [(keys(10_001), dict, "10,000 keys")],
    ids=range(5),
)
def test_wrong_use(guard, given, load, message):
    with pytest.raises((TypeError, ValueError), match=message):
        guard.get_or_load_many(given, load)


def test_a_cached_function_has_a_batch_form(guard):
    @guard.cached(key="price:{pk}", tags=["price:{pk}"], validate={"pk": {"integer": [1, 9]}})
    def price(pk):
        return "single"

    class Shop:
        @guard.cached
        @classmethod
        def stock(cls, pk, size):
            return "single"

    load = Loader()
    assert (price(1), price.many([1, 2, 3, 99], load), price(2)) == ("single", {1: "single", 2: "v 2", 3: "v 3"}, "v 2")
    guard.invalidate_tags("price:3")
    assert price.many([2, 3], load) and load.calls == [[2, 3], [3]]
    assert Shop.stock.many([(1, "L")], load) == {(1, "L"): Shop.stock(1, "L")} != {(1, "L"): "single"}


def test_both_adapters(site):
    load, single = Loader(), site.cache.get
    with site.context():
        assert site.cache.get_or_load_many(["a"], load, 60) == {"a": "v a"} and single("a") == "v a"
        assert asyncio.run(site.cache.aget_or_load_many(["a", "b"], load, 60)) == {"a": "v a", "b": "v b"}
    assert load.calls == [["a"], ["b"]]


@pytest.fixture
def exchanges(monkeypatch):
    """Those of this thread."""
    seen, original, here = [], Connection.exchange, threading.current_thread()

    def exchange(self, io, commands, timeout):
        seen.extend([commands] if threading.current_thread() is here else [])
        return original(self, io, commands, timeout)

    monkeypatch.setattr(Connection, "exchange", exchange)
    return seen


@pytest.mark.parametrize("kind", ["one server", pytest.param("cluster", marks=pytest.mark.slow)])
def test_the_number_of_exchanges_does_not_grow_with_the_batch(make_guard, server, exchanges, kind):
    with ClusterSet() if kind == "cluster" else Redis() as servers:
        guard, counts = make_guard(servers.url, local_memory=0), []
        for prefix, size in (("warm-up", 50), ("a", 50), ("b", 1000)):
            for _ in ("cold", "warm"):
                exchanges.clear()
                assert len(guard.get_or_load_many([prefix + key for key in keys(size)], Loader(), tags=["t"])) == size
                counts.append(len(exchanges))
        assert max(counts[2:]) <= (8 if kind == "one server" else 24)


def test_get_many_and_set_many_on_named_keys(make_site, exchanges):
    site = make_site(KEYS={"k*": 60})
    with site.context():
        cache = site.cache
        cache.get_many(["k-warm-up"])
        exchanges.clear()
        assert cache.get_many([*keys(50), "plain"]) == {}
        site.guard.invalidate("k7")
        cache.set_many(dict.fromkeys([*keys(50), "plain"], "old"))
        assert len(exchanges) <= 8
        assert {*keys(50), "plain"} - cache.get_many([*keys(50), "plain"]).keys() == {"k7"}


def test_a_crowd_that_gets_and_sets_many_computes_once_and_overlaps_do_not_wait(make_site):
    site, source = make_site(KEYS={"k*": 60}), Source(held=True)

    def read(names, compute):
        with site.context():
            found = site.cache.get_many(names)
            if new := {name: compute() for name in names if name not in found}:
                site.cache.set_many(new)
            return found | new

    crowd = [start(read, ["k1", "k2"], source)]
    source.entered.wait()
    assert start(read, ["k3", "k2"], lambda: "v1").result(1) == {"k3": "v1", "k2": "v1"}
    crowd += [start(read, ["k1"], source) for _ in range(5)]
    waiting(site.guard, 5)
    source.release()
    assert {each["k1"] for each in results(crowd)} == {"v1"} and source.calls == 2


@pytest.mark.slow
def test_overlapping_batches_in_several_processes_load_each_key_once(server):
    program = """
import random, sys, time, redis, cacheguard
from concurrent.futures import ThreadPoolExecutor
guard, client = cacheguard.Guard(sys.argv[1]), redis.from_url(sys.argv[1])
def load(keys):
    client.rpush("loaded", *keys), time.sleep(0.05)
    return {key: key for key in keys}
def read(seed):
    keys = [f"{seed // 8}:{n}" for n in random.Random(f"{sys.argv[2]} {seed}").sample(range(100), 40)]
    assert list(guard.get_or_load_many(keys, load, wait=20).values()) == keys
client.incr("ready")
while int(client.get("ready")) < 3:
    time.sleep(0.001)
list(ThreadPoolExecutor(8).map(read, range(40)))
"""
    results([start(run_script, program, server.url, number) for number in range(3)])
    assert set(collections.Counter(server.client.lrange("loaded", 0, -1)).values()) == {1}


@pytest.mark.slow
def test_during_an_outage(make_guard):
    with Redis() as server:
        guard, load = make_guard(server.url, outage_loads=2), Loader()
        server.kill()
        until(lambda: guard.get_or_load("other", Source()) and not healthy(guard))
        assert [len(guard.get_or_load_many(keys(50), load)) for _ in range(2)] == [50, 50] and len(load.calls) == 1


@pytest.mark.slow
def test_every_key_of_a_large_batch_ends_with_what_its_load_read(guard):
    def read():
        return guard.get_or_load_many(keys(1200), lambda keys: dict.fromkeys(keys, guard.get_or_load("rate", rate)))

    rate = iter("12").__next__
    read(), guard.invalidate("rate")
    assert set(read().values()) == {"2"}


def test_a_key_that_is_left_out_for_one_language(configure):
    guard = configure().guard
    for _ in range(8):
        assert guard.get_or_load_many(["a", "gone"], lambda keys: {"a": translation.gettext("May")}) == {"a": "May"}


def test_not_found_from_the_load_is_a_failure_and_any_class_can_stand_for_a_key_left_out(guard):
    class Gone(Exception):
        def __init__(self, pk):
            super().__init__(pk)

    def fail(keys):
        raise Gone(1)

    with pytest.raises(Gone):
        guard.get_or_load_many(["a", "b"], fail, missing=Gone)
    assert guard.get_or_load_many(["a", "b"], Loader(absent=["b"]), missing=Gone) == {"a": "v a"}


def test_each_rules_limits_apply(make_guard):
    guard = make_guard(keys={"rated:*": {"rate": "1/minute"}})
    guard.get_or_load_many(["a", "rated:1"], Loader())
    with pytest.raises(Unavailable):
        guard.get_or_load_many(["b", "rated:2"], Loader())


@pytest.mark.slow
def test_batches_keep_to_the_cap_of_an_outage(make_guard):
    with Redis() as server:
        guard, load = make_guard(server.url, outage_loads=2), Loader(held=True)
        server.kill()
        until(lambda: guard.get_or_load("other", Source()) and not healthy(guard))
        crowd = [start(guard.get_or_load_many, [f"{n}a", f"{n}b"], load) for n in range(6)]
        until(lambda: guard.engine.outage.cap.queued == 4)
        assert len(load.calls) == 2
        load.source.release(), results(crowd)


def test_a_cancelled_get_many_lets_go_of_its_claims(configure, server, monkeypatch):
    def exchange(self, io, commands, timeout):
        if threading.current_thread() is here and any("~cg:tag" in str(command) for command in commands):
            raise asyncio.CancelledError  # the other key has its lease by now
        return original(self, io, commands, timeout)

    cache, original, here = (
        configure(KEYS={"k": 60, "tagged": {"tags": "t"}}),
        Connection.exchange,
        threading.current_thread(),
    )
    monkeypatch.setattr(Connection, "exchange", exchange)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cache.aget_many(["k", "tagged"]))
    until(lambda: not server.client.keys("~cg:l*"), timeout=3)


def test_ids_as_text_find_the_rows_of_a_load_that_gives_numbers(guard):
    price = guard.cached(key="price:{pk}")(lambda pk: None)
    assert price.many(["5", "6"], lambda pks: {5: "tea"}) == {"5": "tea"} and price(5) == "tea"


@pytest.mark.slow
def test_a_large_batch_over_a_large_batch_is_given_but_not_stored(guard):
    def outer(names):
        guard.get_or_load_many([f"inner {name}" for name in names], inner)
        return load(names)

    inner, load = Loader(), Loader()
    assert [len(guard.get_or_load_many(keys(300), outer)) for _ in range(2)] == [300, 300]
    assert (len(load.calls), len(inner.calls)) == (2, 1)


@pytest.mark.django_db(transaction=True)
def test_what_the_load_itself_has_written_and_not_committed_is_not_shared(configure):
    def create(names):
        return {name: Group.objects.create(name=name).pk for name in names}

    cache = configure()
    with transaction.atomic():
        assert len(cache.get_or_load_many(["a", "b"], create)) == 2
        transaction.set_rollback(True)
    assert cache.get_many(["a", "b"]) == {}
