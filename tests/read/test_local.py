"""The local tier and hot keys."""

import dataclasses
import gc
import itertools
import json
import pickle
import random
import time
import tracemalloc
import uuid
from collections import OrderedDict
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from cacheguard import Pickle, Policy, testing
from cacheguard.read.request import MISS
from cacheguard.runtime.counters import HotKeys
from tests.helpers import Source, counted, make_local
from tests.servers import Cable, Redis, until

AUDIENCE = Policy().audience


@pytest.fixture
def local(server, make_guard):
    guard = make_guard(server.url)
    make_local(guard, lambda: guard.get_or_load("k", lambda: "v1"))
    return guard


def test_a_local_hit_asks_redis_nothing(server, local):
    local.parts.monitor.stop()
    before = server.commands_run("evalsha", "get")
    assert {local.get_or_load("k", lambda: "v2") for _ in range(1000)} == {"v1"}
    assert server.commands_run("evalsha", "get") - before < 20


@pytest.mark.parametrize(
    "command",
    [("SET", "k", pickle.dumps("v2")), ("DEL", "k"), ("PEXPIRE", "k", 0), ("FLUSHALL",), ("RENAME", "k", "elsewhere")],
    ids=lambda command: command[0],
)
def test_a_write_by_any_client_drops_the_copy(server, local, command):
    server.client.execute_command(*command)
    server.client.ping()  # by now the notice has been sent
    assert local.get_or_load("k", lambda: "v2") == "v2"


def test_when_the_tracker_drops_the_tier_is_emptied_and_then_works_again(server, local):
    server.client.client_kill_filter(_type="pubsub")
    server.client.set("k", pickle.dumps("v2"))
    assert local.get_or_load("k", Source()) == "v2"
    make_local(local, lambda: local.get_or_load("k", Source()))


@pytest.mark.slow
def test_with_the_tracker_silently_cut_no_old_value_is_served_after_a_second(server, make_guard):
    with Cable(server.port) as cable:
        guard = make_guard(cable.url)
        make_local(guard, lambda: guard.get_or_load("k", lambda: "v1"))
        cable.cut = True
        server.client.delete("k")
        time.sleep(1)
        assert guard.get_or_load("k", lambda: "v2") == "v2"


def test_a_fill_that_a_write_overtook_is_dropped(server, local):
    server.client.set("other", "v2")
    watch = local.engine.store.watch("other", b"v1")
    until(lambda: watch.holds() or watch.dead)
    assert watch.dead


@pytest.mark.slow
def test_a_copy_has_a_deadline_of_its_own(make_guard):
    with Redis("--enable-debug-command", "yes") as server:
        server.client.execute_command("DEBUG", "SET-ACTIVE-EXPIRE", 0)  # so no notice of expiry comes
        guard = make_guard(server.url)
        make_local(guard, lambda: guard.get_or_load("k", lambda: "v1", ttl=0.5))
        time.sleep(0.5)
        assert guard.get_or_load("k", lambda: "v2", ttl=0.5) == "v2"


def test_an_idle_process_lets_no_notices_pile_up(server, local):
    make_local(local, lambda: local.get_or_load("other", lambda: 1))
    watch = local.engine.local.copies["other"].watches[0]
    server.client.delete("other")
    until(lambda: watch.dead)  # nobody reads, so only the link's thread can have applied it


def test_plain_and_strong_values_are_never_local(configure, server):
    cache = configure(KEYS={"balance": "strong"})
    cache.set("plain", 1)
    for _ in range(50):
        cache.get("plain"), cache.get_or_set("counter", 0), cache.get_or_set("balance", lambda: 5)
        cache.guard.get_or_load("off", lambda: 1, local=False)
    assert not cache.guard.engine.local.copies


def test_without_the_right_to_track_the_tier_is_off_and_says_so_once(make_guard, caplog):
    with Redis() as server:
        server.client.execute_command("ACL", "SETUSER", "default", "-client|tracking")
        guard = make_guard(server.url)
        until(lambda: guard.get_or_load("k", lambda: 1) and guard.engine.store.wakes("k"))
        assert {guard.get_or_load("k", lambda: 2) for _ in range(50)} == {1}
        assert (counted(guard, "local_hits"), caplog.text.count("local tier is off")) == (0, 1)


def test_a_tag_reaches_another_processs_copies_and_adds_no_round_trip(server, make_guard):
    reader, writer = make_guard(server.url), make_guard(server.url)
    for key in "ab":
        make_local(reader, lambda key=key: reader.get_or_load(key, lambda: "v1", tags=["t"]))
    assert reader.engine.local.get("a", reader.engine.policies.resolve(None, {"tags": ["t"]}).audience) == "v1"
    writer.invalidate_tags("t")
    assert [reader.get_or_load(key, lambda: "v2", tags=["t"]) for key in "ab"] == ["v2", "v2"]


def test_a_hit_that_is_not_local_reads_its_tags_with_its_value_and_still_ends_with_them(server, local, make_guard):
    def read(value):
        return local.get_or_load("tagged", lambda: value, tags=["a", "b"], local=False)

    local.parts.monitor.stop()
    assert {read(value) for value in ["v1"] + ["v2"] * 5} == {"v1"}
    before = server.commands_run("mget", "evalsha")
    assert {read("v2") for _ in range(100)} == {"v1"} and server.commands_run("mget", "evalsha") - before < 120
    make_guard(server.url).invalidate_tags("b")
    assert read("v2") == "v2"


@pytest.mark.parametrize(("key_length", "value_length"), [(10, 2000), (3000, 10), (10, 10)])
@pytest.mark.slow
def test_memory_stays_within_the_limit(server, make_guard, key_length, value_length):
    limit = 1_000_000
    guard = make_guard(server.url, local_memory=limit)
    make_local(guard, lambda: guard.get_or_load("k", lambda: 1))
    guard.parts.monitor.stop()
    tracemalloc.start()
    try:
        for number in range(10 * limit // (key_length + value_length + 1000)):
            for _ in range(2):
                guard.get_or_load(f"{number:{key_length}}", lambda: [b"x" * value_length])
        guard.engine.counters.keys.clear()
        gc.collect()
        only_ours = tracemalloc.Filter(False, "*/site-packages/*")
        used = sum(stat.size for stat in tracemalloc.take_snapshot().filter_traces([only_ours]).statistics("filename"))
    finally:
        tracemalloc.stop()
    assert limit / 2 < guard.engine.local.size <= limit and used <= limit


@pytest.mark.slow
def test_not_found_entries_do_not_push_out_real_values(server, make_guard):
    guard = make_guard(server.url, local_memory=500_000)
    make_local(guard, lambda: guard.get_or_load("real", lambda: "v"))
    for number in range(3000):
        for _ in range(3):
            guard.get_or_load(f"none{number}", lambda: None)
    assert guard.engine.local.get("real", AUDIENCE) == "v" and guard.engine.local.size < 50_000


def zipf(chance, keys, count):
    return chance.choices(
        range(keys), cum_weights=list(itertools.accumulate(1 / n for n in range(1, keys + 1))), k=count
    )


@pytest.mark.slow
def test_on_zipf_with_a_scan_the_hit_rate_beats_an_lru_of_the_same_size(server, make_guard):
    guard, chance = make_guard(server.url, local_memory=600_000), random.Random(1)
    make_local(guard, lambda: guard.get_or_load("k", lambda: 1))
    guard.parts.monitor.stop()
    keys = [f"s{n}" if n % 3 == 0 else f"z{key}" for n, key in enumerate(zipf(chance, 5000, 30_000))]
    link = guard.engine.store.topology.primary("").tracker
    for key in keys:
        guard.get_or_load(key, lambda: "v" * 100)
        while link._asked:  # a site has time between two reads of a key; this loop has none
            link.drain()
    room = 600_000 // guard.engine.local.copies["z0"].size
    lru, lru_hits = OrderedDict(), 0
    for key in keys:
        lru_hits += lru.pop(key, 0)
        lru[key] = 1
        if len(lru) > room:
            lru.popitem(last=False)
    assert counted(guard, "local_hits") > 1.05 * lru_hits


@pytest.mark.slow
def test_the_true_top_100_are_found_among_a_million_keys():
    hot, reads = HotKeys(), zipf(random.Random(2), 1_000_000, 1_000_000)
    for number, key in enumerate(reads):
        hot.count(f"z{key}", 1)
        if number % 2:
            hot.count(f"scan{number}", 1)
    assert len({key for key, *_ in hot.rates(1)[:100]} & {f"z{n}" for n in range(100)}) >= 95
    assert len(hot._tallies) <= 8192


@pytest.mark.slow
def test_hot_keys_are_merged_across_the_fleet(server, make_guard):
    guards = [make_guard(server.url) for _ in range(2)]

    def listed():
        for index, guard in enumerate(guards):
            for key in ["both"] * 20 + [f"only{index}"] * 10:
                guard.get_or_load(key, lambda: 1)
        return len(guards[0].hot_keys()) == 3 and guards[0].engine.local.pinned("only1")

    until(listed, pause=0.05)
    both, *others = guards[1].hot_keys()
    assert both["key"] == "both" and both["reads"] > max(other["reads"] for other in others) > 10


def test_a_key_that_is_named_hot_is_pinned_and_refreshed_in_the_last_tenth_of_its_life(server, make_guard):
    guard = make_guard(server.url, hot_keys=["sale:*"], local_memory=200_000, policies={"default": {"jitter": 0}})
    guard.get_or_load("cold", lambda: "v1")
    until(lambda: guard.engine.store.wakes(""))
    guard.get_or_load("sale:1", lambda: "v1")
    for number in range(1000):
        for _ in range(4):
            guard.get_or_load(f"k{number}", lambda: "x" * 500)
    assert guard.engine.local.get("sale:1", AUDIENCE) == "v1" and guard.engine.local.get("k0", AUDIENCE) is MISS
    testing.advance(guard, 275)
    assert [guard.get_or_load(key, lambda: "v2") for key in ("sale:1", "cold")] == ["v2", "v1"]


@dataclasses.dataclass
class Basket:
    lines: list


def containers(value):
    if isinstance(value, dict | list | set | bytearray | Basket):
        yield value
    parts = vars(value) if isinstance(value, Basket) else value
    for part in parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list | tuple) else ():
        yield from containers(part)


HOT_VALUES = {
    "plain": {
        "a": [1, {"b": [], (1, 2): frozenset([3])}],
        "at": datetime.now(UTC),
        "price": Decimal("1.10"),
        "id": uuid.uuid4(),
    },
    "rows": [{"id": pk, "pair": (pk, "a")} for pk in range(3)],
    "a set": [{1, 2}],
    "one tuple in many": [{"sizes": sizes} for sizes in [tuple(range(50))] * 50],
    "a tuple of text": ("a", ("b", frozenset("c"))),
    "a list in a tuple": [("a", [1])],
    "one list twice": [[1]] * 2,
    "an object": {"basket": Basket([1])},
    "a subclass": [OrderedDict(a=1)],
    "bytes that can change": [bytearray(b"a")],
    "deep": json.loads("[" * 200 + "]" * 200),
}


@pytest.mark.parametrize("name", HOT_VALUES)
def test_however_hot_a_value_is_each_caller_gets_an_object_of_its_own(local, name):
    value = HOT_VALUES[name]
    make_local(local, lambda: local.get_or_load("hot", lambda: value))
    given = [local.get_or_load("hot", Source()) for _ in range(120)]
    assert all(
        each == value and list(map(type, containers(each))) == list(map(type, containers(value))) for each in given
    )
    own = [{*map(id, containers(each))} for each in given]
    assert {len(ids) for ids in own} == {len({*map(id, containers(value))})}
    assert len(set().union(*own)) == sum(map(len, own))


def test_a_hot_value_that_holds_itself(local):
    (value := []).append(value)
    make_local(local, lambda: local.get_or_load("hot", lambda: value))
    assert all(each[0] is each for each in [local.get_or_load("hot", Source()) for _ in range(120)])


def test_hot_plain_data_is_not_decoded_for_each_caller_and_its_memory_counts(server, make_guard):
    class Counting(Pickle):
        decodes = 0

        def loads(self, data):
            self.decodes += 1
            return super().loads(data)

    def parsed(year):
        return [datetime.fromisoformat(f"{year + 1000}-0{month}-01T00:00+02:00") for month in range(1, 10)]

    guard, rows = (
        make_guard(server.url, codec=(codec := Counting())),
        [{"id": pk, "at": parsed(pk)} for pk in range(200)],
    )
    make_local(guard, lambda: guard.get_or_load("hot", lambda: rows))
    before = guard.engine.local.size
    tracemalloc.start()
    for _ in range(110):
        guard.get_or_load("hot", Source())
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    decodes = codec.decodes
    assert guard.get_or_load("hot", Source()) == rows and codec.decodes == decodes
    assert kept * 0.9 < guard.engine.local.size - before < kept * 1.5
