"""One bad key or value stops nothing else."""

import contextlib
import re
import urllib.request

import pytest

from cacheguard import Unavailable, testing
from cacheguard.ops.doctor import acl_rule, examine
from cacheguard.values import etcd
from tests.helpers import Source, counted, healthy, make_local, results, start
from tests.servers import ClusterSet, Etcd, Network, Redis, free_port, until

SURROGATE = "name:\ud800}"


def test_a_key_with_a_lone_surrogate_is_a_key_like_any_other(server, make_guard):
    guard, other = make_guard(server.url), make_guard(server.url)
    make_local(guard, lambda: guard.get_or_load(SURROGATE, lambda: "v1", tags=["tag\ud800"]))
    assert guard.get_or_load("name:\udc00}", lambda: "another") == "another"
    for number in range(2):
        other.invalidate_tags("tag\ud800") if number else other.invalidate(SURROGATE)
        make_local(guard, lambda number=number: guard.get_or_load(SURROGATE, lambda: number, tags=["tag\ud800"]))
        assert guard.get_or_load(SURROGATE, Source()) == number
    assert counted(guard, "outage_reads") == 0 and guard.stats()["complete"]


def test_a_queued_invalidation_that_redis_refuses_holds_up_no_other(make_guard):
    with Redis() as server, Network(free_port()) as network:
        server.client.mset({"allowed:1": 1, "allowed:\ud800".encode(errors="surrogatepass"): 1})
        server.client.execute_command("ACL", "SETUSER", "default", "resetkeys", "~allowed:*", "~~cg:*")
        guard = make_guard(network.url)
        guard.invalidate("forbidden", "allowed:\ud800", "allowed:1")
        network.target_port = server.port
        until(lambda: server.client.keys("allowed:*") == [])
        assert [guard.get_or_load("allowed:1", lambda n=n: n) for n in range(2)] == [0, 0]


HARMS = {
    "bytes": lambda client, key: client.set(key, b"\xff\xfe garbage", keepttl=True),
    "json": lambda client, key: client.set(key, b"[1]", keepttl=True),
    "meta": lambda client, key: client.set(key, b'1 x 1 0 1 {"~cg:tag:t": 1}', keepttl=True),
    "a list of stamps": lambda client, key: client.set(key, b"1 x 1 0 1 [1]", keepttl=True),
    "a hash": lambda client, key: client.delete(key) and client.hset(key, "field", 1),
}


@pytest.mark.parametrize("harm", HARMS)
def test_garbage_in_any_of_our_keys_costs_one_load(server, make_guard, harm):
    options = {"filters": {"ids": {"members": lambda: [*range(9), 20]}}, "local_memory": 0}
    guard, source = make_guard(server.url, **options), Source(list(range(5)))
    paged = guard.cached(key="paged:{pk}", page_size=2, filters={"pk": "ids"})(lambda pk: source())
    reads = [
        lambda: guard.get_or_load("plain", source),
        lambda: guard.get_or_load("tagged", source, tags=["t"], rate=1000, max_loads=5),
        lambda: guard.get_or_load("for ever", source, tags=["u"], ttl=None),
        lambda: guard.get_or_load("strong", source, "strong"),
        lambda: paged(1),
    ]
    guard.filter("ids").rebuild()
    guard.invalidate("plain", again_after=1000)
    guard.filter("ids").add(20)
    for read in reads:
        read()
    guard.parts.monitor.tick()
    for key in server.client.keys("*"):
        HARMS[harm](server.client, key)
        assert [read() for read in reads] == [source.value] * len(reads), key
        calls = source.calls
        assert [read() for read in reads] == [source.value] * len(reads) and source.calls == calls, key
        guard.parts.monitor.tick()
        assert guard.stats()["complete"] and 20 in guard.filter("ids")
    assert counted(guard, "outage_reads") == 0


def test_a_value_over_32_mb_does_not_cut_the_link(make_guard):
    with Redis() as server:
        guard = make_guard(server.url, local_memory=2**30)
        make_local(guard, lambda: guard.get_or_load("small", lambda: 1))
        (link,) = server.client.client_list("pubsub")
        make_local(guard, lambda: guard.get_or_load("large", lambda: b"x" * 40_000_000))
        watch = guard.engine.store.watch("large", b"it was small when we read it")
        until(lambda: watch.holds() or watch.dead)
        server.client.delete("large")
        server.client.ping()
        assert watch.dead and guard.get_or_load("large", lambda: "new") == "new"
        assert [client["id"] for client in server.client.client_list("pubsub")] == [link["id"]]


def test_the_tags_of_values_without_expiry_last_only_while_they_are_read(server, make_guard):
    guard, source = make_guard(server.url), Source()
    server.client.set(guard.engine.resolver.tag_key("from format 1"), "0" * 24)
    guard.get_or_load("gone", source, ttl=None, tags=["unused", "from format 1"])
    guard.invalidate("gone")
    for _ in range(10):
        guard.get_or_load("read", source, ttl=None, tags=["used"])
        testing.advance(guard, 6 * 86_400)
    assert source.calls == 2 and server.client.keys("~cg:tag:*") == [guard.engine.resolver.tag_key("used").encode()]


def test_etcd_is_compacted(server, make_guard, monkeypatch):
    monkeypatch.setattr(etcd, "_HISTORY", 20)
    monkeypatch.setattr(etcd, "_COMPACT_EVERY", 10)
    with Etcd() as member:
        guard = make_guard(server.url, etcd=member.url)
        guard.get_or_load("untouched", lambda: "v1", "strong")
        for _ in range(30):
            with guard.updating("k"):
                pass
        metrics = urllib.request.urlopen(f"{member.url}/metrics").read().decode()
        compacted, current = (
            float(re.search(rf"^etcd_debugging_mvcc_{name}_revision (.*)", metrics, re.M)[1])
            for name in ("compact", "current")
        )
        assert 20 <= current - compacted <= 35 and guard.get_or_load("untouched", Source(), "strong") == "v1"


def test_strong_reads_go_on_when_an_etcd_member_dies(server, make_guard):
    peers = {name: f"http://127.0.0.1:{free_port()}" for name in "abc"}
    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(Etcd(name, peers)) for name in peers]
        until(lambda: all(member.is_ready() for member in members), 30)
        guard = make_guard(server.url, etcd=" , ".join(member.url for member in members) + "\r\n")
        assert [guard.get_or_load("k", lambda n=n: n, "strong") for n in (1, 2)] == [1, 1]
        members[0].kill()

        def updated():
            with contextlib.suppress(Unavailable), guard.updating("other"):
                return True

        until(updated, 30)
        with guard.updating("k"):
            pass
        assert [guard.get_or_load("k", lambda n=n: n, "strong") for n in (3, 4)] == [3, 3]


@pytest.mark.parametrize("clustered", [False, True])
def test_every_feature_works_under_the_acl_rule_that_doctor_prints(configure, make_guard, clustered):
    with ClusterSet() if clustered else Redis() as servers:
        nodes, url = servers.nodes if clustered else [servers], servers.url.replace("://", "://site:secret@")
        settings = {"params": {"KEY_PREFIX": "shop"}, "FILTERS": {"ids": {"members": lambda: range(9)}}}
        for node in nodes:
            node.client.execute_command("ACL", "SETUSER", "site", "on", ">secret", "+@connection")
        (advice,) = {
            finding.text for finding in examine(configure(url, **settings).guard.parts) if finding.level == "fault"
        }
        rule = advice[advice.index("+@read") :].split()
        for node in nodes:
            node.client.execute_command("ACL", "SETUSER", "site", *rule)
        cache = configure(url, KEYS={"named": 60}, **settings)
        guard, source = cache.guard, Source(held=True)
        for node in nodes:
            node.client.acl_log_reset()

        other = make_guard(url, prefix="shop:1:")
        crowd = [start(each.get_or_load, "k", source, tags=["t"], rate=9, max_loads=9) for each in (guard, other)]
        until(lambda: counted(guard, "waits") + counted(other, "waits"))
        source.release()
        assert results(crowd) == ["v1"] * 2
        make_local(guard, lambda: guard.get_or_load("large", lambda: "x" * 100_000))
        assert guard.filter("ids").rebuild() and guard.filter("ids").add(50) is None and 99 not in guard.filter("ids")
        with guard.updating("balance"):
            guard.get_or_load("balance", source, "strong")
        guard.put("k", 1), guard.invalidate("k", again_after=1), guard.invalidate_tags("t")
        assert guard.cached(key="list", page_size=1)(lambda: [1, 2]).page(page=2).items == [2]
        cache.get("named"), cache.set("named", 1), cache.set_many({"n": 1}), cache.touch("n"), cache.incr_version("n")
        assert (cache.incr("n", version=2), cache.sadd("s", 1), cache.ttl("s")) == (2, 1, None)
        with cache.lock("lock"):
            guard.parts.monitor.tick()
        cache.delete_pattern("k*"), cache.clear()
        assert guard.stats()["complete"] and healthy(guard) and counted(guard, "outage_reads") == 0
        assert not [finding for finding in examine(guard.parts) if finding.level == "fault"]
        assert [entry["object"] for node in nodes for entry in node.client.acl_log()] == []


@pytest.mark.parametrize("command", ["time", "info"])
def test_doctor_misses_no_command_of_its_own_rule(make_guard, command):
    with Redis() as server:
        guard = make_guard(server.url.replace("://", "://site:secret@"), prefix="shop:")
        server.client.execute_command(
            "ACL", "SETUSER", "site", "on", ">secret", *acl_rule(guard.parts).split(), f"-{command}"
        )
        assert [finding.text.split()[0] for finding in examine(guard.parts) if finding.level == "fault"] == [
            command.upper()
        ]
