"""The two stores give the same answers to the same operations."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from redis import ResponseError
from redis.crc import key_slot

from cacheguard.runtime.io import SYNC, run
from cacheguard.stores.entry import BARE
from cacheguard.stores.keys import LEASE, companion_suffix, escape_glob, glob_regex, owner
from cacheguard.stores.marks import space_of

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
keys, tokens = st.sampled_from(["a", "b}"]), st.sampled_from([b"1" * 24, b"x" * 24])
data, lives = st.sampled_from([b"1", b"2"]), st.sampled_from([None, 500_000])
records = st.sampled_from(["~cg:one", "~cg:two"])
META = b"1 x 0 0 0 "
operations = st.one_of(
    st.tuples(st.just("get"), keys),
    st.tuples(st.just("set"), keys, data, lives),
    st.tuples(st.just("set"), keys, data, lives, st.just("NX")),
    st.tuples(st.just("set"), keys, data, lives, st.just("XX")),
    st.tuples(st.just("get_many"), st.lists(keys, min_size=1)),
    st.tuples(st.just("set_many"), st.dictionaries(keys, data), lives),
    st.tuples(st.just("incr"), keys, st.sampled_from([1, -3, 2**63 - 1]), st.booleans()),
    st.tuples(st.just("expire"), keys, st.sampled_from([None, 300_000])),
    st.tuples(st.just("ttl"), keys),
    st.tuples(st.just("invalidate"), st.lists(keys | records, min_size=1), st.sampled_from([0, 200_000])),
    st.tuples(st.just("recall"), st.lists(records, min_size=1)),
    st.tuples(st.just("remember"), records, data, st.just(500_000), st.booleans()),
    st.tuples(st.just("shorten"), st.lists(records, min_size=1), st.just(100_000)),
    st.tuples(st.just("ttl"), records),
    st.tuples(st.just("delete"), st.lists(keys, unique=True)),
    st.tuples(st.just("scan"), st.just("a*")),
    st.tuples(st.just("delete_matching"), st.sampled_from(["a*", "*"])),
    st.tuples(
        st.just("read"),
        keys,
        st.sampled_from(["peek", "try", "need", "oust", "steal", "clear"]),
        tokens,
        st.just(90_000),
        st.sampled_from([b"", BARE, META]),
    ),
    st.tuples(
        st.just("end"),
        keys,
        tokens,
        st.sampled_from(["value", "missing", "drop", "uncacheable", "cool"]),
        data,
        st.just(900_000),
        st.just(META),
    ),
    st.tuples(st.just("end"), keys, tokens, st.just("release")),
    st.tuples(st.just("end"), keys, tokens, st.just("hand over"), data, st.just(900_000), st.just(META)),
    st.tuples(st.just("drop_loaded"), st.lists(keys, min_size=1)),
    st.tuples(st.just("loaded_keys"), st.sampled_from(["a*", "*"])),
    st.tuples(st.just("depend"), st.dictionaries(keys, st.sampled_from([b"x", b"y"]), min_size=1), st.just(500_000)),
    st.tuples(st.just("renew"), keys, tokens, st.just(90_000)),
    st.tuples(st.just("admit"), st.just("~cg:slots"), st.sampled_from("xyz"), st.just(2), st.just(90_000)),
    st.tuples(st.just("leave"), st.just("~cg:slots"), st.sampled_from("xyz")),
    st.tuples(st.just("admitted"), st.just("~cg:slots")),
)


def roughly(ms):
    return ms if ms < 0 else round(ms, -5)


def outcome(store, name, *args):
    try:
        result = run(getattr(store, name)(SYNC, *args))
    except ResponseError:
        return ResponseError
    if name == "read":
        holder = args[2] if result.granted else result.holder
        return result.data, result.meta, holder, result.granted, roughly(result.ttl), roughly(result.fence)
    if name == "depend":
        return list(map(bool, result))
    return {"admit": bool, "admitted": sorted, "loaded_keys": sorted, "ttl": roughly}.get(name, lambda same: same)(
        result
    )


@pytest.mark.slow
@settings(seeded, max_examples=300)
@given(st.lists(operations, min_size=8, max_size=20))
def test_the_stores_agree(server, make_guard, history):
    server.client.flushall()
    embedded, shared = make_guard().engine.store, make_guard(server.url).engine.store
    for operation in history:
        assert outcome(embedded, *operation) == outcome(shared, *operation), operation
    shared.close()


@settings(seeded, max_examples=500)
@given(st.text("ab{}é=#", max_size=6))
def test_a_companion_shares_its_keys_slot_and_names_it(key):
    companion = LEASE + companion_suffix(key)
    assert key_slot(companion.encode()) == key_slot(key.encode())
    assert owner(companion) == key


@pytest.mark.parametrize("glob", ["a*", "?b", "[ab]b", "[^a]*", "[a-c]b", r"a\*", "*[*]", escape_glob("a*"), "**b"])
def test_globs_mean_what_they_mean_in_redis(server, glob):
    names = ["a", "ab", "bb", "a*", "db", "a\nb"]
    server.client.mset(dict.fromkeys(names, 1))
    assert set(filter(glob_regex(glob).fullmatch, names)) == {key.decode() for key in server.client.keys(glob)}


def test_only_the_owner_ends_or_renews_a_lease(guard):
    store, mine, other = guard.engine.store, b"1" * 24, b"2" * 24
    assert run(store.read(SYNC, "k", "need", mine, 9000)).granted
    assert not run(store.end(SYNC, "k", other, "release"))
    assert not run(store.renew(SYNC, "k", other, 9000))
    assert run(store.read(SYNC, "k", "need", other, 9000)).holder == mine


def test_a_stamp_stands_until_it_is_invalidated(guard):
    store, tags = guard.engine.store, ["~cg:tag:a", "~cg:tag:b"]
    first = run(store.stamps(SYNC, tags, 100_000))
    assert first[0] != first[1] and run(store.stamps(SYNC, tags, 900_000)) == first
    assert run(store.ttl(SYNC, tags[0])) >= 900_000
    run(store.invalidate(SYNC, tags[:1]))
    second = run(store.stamps(SYNC, tags, 100_000))
    assert second[0] not in first and second[1] == first[1]
    assert len(set(run(store.epochs(SYNC, tags)))) == 1


def test_a_write_of_rows_is_logged_and_ends_its_stamps(guard, url):
    store, space, marks = guard.engine.store, space_of("site"), ["t", "t!", "t.id=1", "t.id=2"]

    def ended_by(*written):
        before = run(store.stamp_rows(SYNC, space, marks, ["t"], 100_000))
        run(store.invalidate(SYNC, [space + mark for mark in written]))
        after = run(store.stamp_rows(SYNC, space, marks, ["t"], 100_000))
        ended = [old != new for old, new in zip(before.stamps, after.stamps, strict=True)]
        assert ended == [before.now < time <= after.now for time in after.written]
        return list(itertools.compress(marks, ended))

    first = run(store.follow(SYNC, space, [("t", "id")], 100_000))
    assert ended_by("t", "t.id=1", "t?id") == ["t", "t.id=1"]
    second = run(store.follow(SYNC, space, [("t", "id"), ("t", "sku")], 100_000))
    assert second.tables == {"t": {"": first.now, "id": first.now, "sku": second.now}}
    assert first.notice != second.notice or not url  # nothing is watched in the embedded store
    assert (ended_by("t?id"), ended_by("t?id,sku")) == (["t!"], [])


def test_a_filter_is_swapped_in_only_with_every_add(guard):
    def call(name, *args):
        return run(getattr(guard.engine.store, f"filter_{name}")(SYNC, "~cg:filter:{f}", *args))

    header = {"generation": "g1", "size": 2, "bits_set": 2, "highest": 0}
    assert call("state", None).header is None
    assert call("swap", header, 0, []) == -1
    start = call("begin", "g1")
    assert call("add", "", ["early"], [], None)
    call("upload", "g1", memoryview(b"\x80\x00"))
    assert call("swap", header, start, []) == 0
    assert call("state", start)[1:3] == (start + 1, ["early"])
    assert call("swap", header, start + 1, [1]) == 1
    assert not call("add", "g0", ["lost"], [2], None)
    assert call("add", "g1", ["9"], [15], 9)
    state = call("state", start + 1)
    assert (state.header, state.added) == ({**header, "bits_set": 3, "highest": 9}, ["9"])
    assert bytes(call("bitmap", 2)) == b"\xc0\x01"
