"""The two stores give the same answers to the same operations."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from redis.crc import key_slot

from cacheguard.runtime.io import SYNC, run
from cacheguard.stores.entry import BARE
from cacheguard.stores.keys import LEASE, companion_suffix, escape_glob, glob_regex, owner

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
keys, tokens = st.sampled_from(["a", "b}"]), st.sampled_from([b"1" * 24, b"x" * 24])
data, lives = st.sampled_from([b"1", b"2"]), st.sampled_from([None, 500_000])
META = b"1 x 0 0 0 "
operations = st.one_of(
    st.tuples(st.just("get"), keys),
    st.tuples(st.just("set"), keys, data, lives),
    st.tuples(st.just("set"), keys, data, lives, st.just("NX")),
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
        st.sampled_from(["value", "missing", "drop", "uncacheable"]),
        data,
        st.just(900_000),
        st.just(META),
    ),
    st.tuples(st.just("end"), keys, tokens, st.just("release")),
    st.tuples(st.just("renew"), keys, tokens, st.just(90_000)),
    st.tuples(st.just("admit"), st.just("~cg:places"), st.sampled_from("xyz"), st.just(2), st.just(90_000)),
    st.tuples(st.just("leave"), st.just("~cg:places"), st.sampled_from("xyz")),
)


def outcome(store, name, *args):
    result = run(getattr(store, name)(SYNC, *args))
    if name == "read":
        holder = args[2] if result.granted else result.holder
        return result.data, result.meta, holder
    return bool(result) if name == "admit" else result


@settings(seeded, max_examples=300)
@given(st.lists(operations, max_size=12))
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
