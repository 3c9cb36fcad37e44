"""The Django backend."""

import asyncio
import gc
import os
import re
import subprocess
import threading

import pytest
import redis
from django.core.cache import cache as default_cache
from django.core.cache import caches
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_finished, request_started
from django.db import connections
from django.http import Http404
from django.test import AsyncClient, Client
from django_redis import get_redis_connection
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient

from cacheguard import testing
from cacheguard_django import cached, cached_view
from tests.helpers import Source, counted, results, start, waiting
from tests.servers import Redis, free_port, program, until
from tests.sites.models import Product

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(params=["embedded", "redis"])
def cache(request, configure, server):
    return configure(server.url if request.param == "redis" else "", KEYS={"named:*": {"stale": 60}})


def test_the_plain_api(cache):
    assert [cache.add("k", 1), cache.add("k", 2), cache.incr("k", 4), cache.decr("k"), cache.get("k")] == [
        True,
        False,
        5,
        4,
        4,
    ]
    assert [cache.touch("k", 100), cache.ttl("k"), cache.persist("k"), cache.ttl("k"), cache.ttl("no")] == [
        True,
        100,
        True,
        None,
        0,
    ]
    assert [cache.incr_version("k"), cache.get("k"), cache.get("k", version=2)] == [2, None, 4]
    cache.set_many({"a": None, "b": 1.5, 7: 2**63 - 1})
    assert [cache.incr("b"), cache.incr(7), cache.get_many(["a", "no"]), "a" in cache] == [
        2.5,
        2**63,
        {"a": None},
        True,
    ]
    assert [sorted(cache.keys("*")), cache.delete_pattern("[ab]"), cache.delete(7), cache.delete(7)] == [
        ["7", "a", "b"],
        2,
        True,
        False,
    ]
    assert [cache.get_or_set("n", 0), cache.incr("n"), cache.set("n", 1, 0), cache.get("n")] == [0, 1, True, None]
    with pytest.raises(ValueError, match="not found"):
        cache.incr("n")


def test_a_plain_value_lives_exactly_as_long_as_asked(configure):
    cache = configure(POLICIES={"default": {"jitter": 0.9, "stale": 999}}, KEYS={"django*": "default"})
    for key in ("code", "django.contrib.sessions.cacheabc"):
        cache.set(key, 1, 600)
        assert cache.ttl(key) == 600


def test_get_or_set_takes_its_timeout_from_the_call_the_policy_or_the_settings(configure):
    cache = configure(params={"TIMEOUT": 1000}, KEYS={"named": {"ttl": 100}})
    for key, timeout, longest in [("a", (10,), 10), ("named", (), 100), ("b", (), 1000)]:
        cache.get_or_set(key, lambda: 1, *timeout)
        assert 0.85 * longest < cache.ttl(key) <= longest
    assert [cache.get_or_set("never", lambda n=n: n, 0) for n in range(2)] == [0, 1]


@pytest.mark.parametrize("error", [Http404("no"), Product.DoesNotExist("no")], ids=["Http404", "DoesNotExist"])
def test_djangos_not_found_exceptions_are_remembered(cache, error):
    source = Source(error)
    for _ in range(3):
        with pytest.raises(type(error), match="no"):
            cache.get_or_set("k", source)
    assert (source.calls, cache.get("k", "absent"), cache.keys("*")) == (1, "absent", [])
    cache.clear()
    assert cache.get_or_set("k", lambda: 1) == 1


WRITES = {
    "delete": lambda cache: cache.delete("k"),
    "delete_many": lambda cache: cache.delete_many(["other", "k"]),
    "delete_pattern": lambda cache: cache.delete_pattern("k*"),
    "clear": lambda cache: cache.clear(),
    "aclear": lambda cache: asyncio.run(cache.aclear()),
    "set": lambda cache: cache.set("k", "new"),
    "set with no life": lambda cache: cache.set("k", "x", 0),
    "add": lambda cache: cache.add("k", "new"),
    "set_many": lambda cache: cache.set_many({"k": "new"}),
    "incr_version": lambda cache: cache.set("k", "new", version=0) and cache.incr_version("k", version=0),
    "client.delete": lambda cache: cache.client.delete("k") if cache.shared.urls else cache.delete("k"),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_beats_a_running_load(cache, write):
    old = Source("old", held=True)
    slow = start(cache.get_or_set, "k", old)
    old.entered.wait()
    WRITES[write](cache)
    assert cache.get_or_set("k", lambda: "new") == "new"
    old.release()
    assert (slow.result(5), cache.get("k")) == ("old", "new")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"SERIALIZER": "django_redis.serializers.json.JSONSerializer"},
        {"COMPRESSOR": "django_redis.compressors.zlib.ZlibCompressor", "PICKLE_VERSION": "2"},
        {"SERIALIZER": "cacheguard_django.SignedPickleSerializer"},
    ],
    ids=["pickle", "json", "zlib", "signed"],
)
def test_keys_and_bytes_are_django_rediss(configure, server, options):
    params = {"KEY_PREFIX": "shop", "VERSION": 3, "OPTIONS": options}
    ours, theirs = configure(params=params), RedisCache(server.url, params)
    for value in [0, -7, 2**70, True, 1.5, "", "12", None, {"a": ["b" * 100]}]:
        ours.clear()
        theirs.set("theirs", value), ours.set("plain", value), ours.get_or_set("loaded", lambda value=value: value)
        assert len(set(server.client.mget("shop:3:theirs", "shop:3:plain", "shop:3:loaded"))) == 1
        assert ours.get("theirs") == ours.get_or_set("theirs", Source()) == theirs.get("loaded") == value
        assert sorted(ours.keys("*")) == sorted(theirs.keys("*")) == ["loaded", "plain", "theirs"]


def test_clear_removes_all_versions_and_nobody_elses_keys(configure, server):
    cache = configure(params={"KEY_PREFIX": "a*"})
    others = {b"rq:job:1", b"a*:b:1:k", b"ab:1:k", b":1:k"}
    server.client.mset(dict.fromkeys(others, 1))
    cache.set("k", 1, version=7), cache.get_or_set("loaded", lambda: 1), cache.sadd("set", 1)
    cache.clear()
    assert {key for key in server.client.keys("*") if b"fleet" not in key} == others


def test_clear_with_a_key_function(configure, server):
    server.client.set("job", 1)
    hashed = configure(params={"KEY_FUNCTION": lambda key, prefix, version: f"site-{version}-{hash(key)}"})
    hashed.set("k", 1), hashed.clear()
    bare = configure(params={"KEY_FUNCTION": lambda key, prefix, version: key})
    with pytest.raises(ImproperlyConfigured, match="delete_pattern"):
        bare.clear()
    assert server.client.keys() == [b"job"]


def test_async_calls_hop_to_no_thread_and_connections_do_not_grow(configure, server, monkeypatch):
    cache = configure()

    async def request():
        await default_cache.aset("k", 1)
        await default_cache.aset_many({"a": 1})
        loaded = [await default_cache.aget_or_set("l", load) for load in (lambda: 5, lambda: asyncio.sleep(0, 6))]
        await default_cache.adelete("l")
        done = [await default_cache.aadd("k", 1), await default_cache.atouch("k"), await default_cache.ahas_key("k")]
        return [await default_cache.aincr("k"), await default_cache.aget_many(["a"]), *loaded, *done]

    for _ in range(5):  # connections are opened in a thread
        results([start(cache.get_or_set, "warm", lambda: 1) for _ in range(8)])
    cache.guard.parts.monitor.stop()
    until(lambda: cache.guard.engine.store.wakes(""))
    monkeypatch.setattr(asyncio.BaseEventLoop, "run_in_executor", lambda *args: pytest.fail("a thread hop"))
    opened = server.client.info("stats")["total_connections_received"]
    for _ in range(50):
        assert asyncio.run(request()) == [2, {"a": 1}, 5, 5, False, True, True]
    assert server.client.info("stats")["total_connections_received"] == opened


def test_state_is_per_process_and_aliases_keep_their_own_timeouts(settings, server):
    backend = {"BACKEND": "cacheguard_django.GuardedCache", "LOCATION": server.url}
    settings.CACHES = {"default": backend, "quick": {**backend, "OPTIONS": {"SOCKET_TIMEOUT": 0.25}}}
    assert start(lambda: caches["default"].guard).result(5) is caches["default"].guard is not caches["quick"].guard
    timeouts = [
        get_redis_connection(alias).connection_pool.connection_kwargs.get("socket_timeout") for alias in settings.CACHES
    ]
    assert timeouts[0] != timeouts[1] == caches["quick"].guard.engine.store.topology.primary("").timeout == 0.25


def test_override_settings_reaches_functions_that_are_already_decorated(configure, settings):
    cache = configure()

    @cached(key="k")
    def f():
        return 1

    f()
    settings.CACHEGUARD = {"POLICIES": {"default": {"ttl": 10}}}
    f.refresh()
    assert cache.ttl("k") <= 10


@pytest.mark.slow
def test_password_tls_and_unix_socket(configure, tmp_path):
    key, certificate, port, socket = (
        tmp_path / "key.pem",
        tmp_path / "cert.pem",
        free_port(),
        f"/tmp/cacheguard-{os.getpid()}.sock",
    )
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run([program("openssl"), *request], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with Redis(*tls, "--unixsocket", socket, password="p@ss") as server:
        for location, pool in [
            (f"rediss://127.0.0.1:{port}/1", {"ssl_ca_certs": str(certificate)}),
            (f"unix://{socket}?db=2", {}),
        ]:
            cache = configure(
                location, {"OPTIONS": {"PASSWORD": "p@ss", "CONNECTION_POOL_KWARGS": {"max_connections": 2, **pool}}}
            )
            large = os.urandom(3_000_000)
            asyncio.run(cache.aset("large", large))
            assert results([start(cache.get, "large") for _ in range(6)]) == [large] * 6
            until(lambda cache=cache: cache.get_or_set("k", lambda: 1) and counted(cache.guard, "local_hits"))
            get_redis_connection().set(":1:k", 2)
            until(lambda cache=cache: cache.get_or_set("k", lambda: 1) == 2, timeout=1)
        assert server.process.poll() is None
    os.unlink(socket)


def test_plain_reads_go_to_replicas_and_loaded_ones_to_the_primary(configure, server):
    with Redis() as replica:
        cache = configure(f"{server.url}, {replica.url}")
        replica.client.set(":1:k", 2)
        cache.set("k", 1)
        assert (cache.get("k"), cache.get_or_set("k", Source())) == (2, 1)


class Shouting(DefaultClient):
    def get(self, *args, **kwargs):
        return super().get(*args, **kwargs).upper()


def test_a_client_class_of_the_sites_own_is_used(configure):
    cache = configure(params={"OPTIONS": {"CLIENT_CLASS": f"{__name__}.Shouting"}})
    old = Source("old", held=True)
    slow = start(cache.get_or_set, "k", old)
    old.entered.wait()
    cache.delete("k")
    old.release()
    slow.result(5)
    assert (cache.get_or_set("k", lambda: "new"), cache.get("k"), asyncio.run(cache.aget("k"))) == ("new", "NEW", "NEW")


def test_what_needs_redis_says_so_on_the_embedded_store(configure):
    with pytest.raises(NotImplementedError, match="no LOCATION"):
        configure("").sadd("s", 1)


def in_request(function):
    def request(*args):
        request_started.send(None, environ={})
        try:
            return function(*args)
        finally:
            request_finished.send(None)

    return request


@in_request
def get_compute_set(key, compute):
    value = default_cache.get(key)
    if value is None:
        default_cache.set(key, value := compute(), 100)
    return value


def test_code_that_gets_computes_and_sets_computes_once(cache):
    source = Source(held=True)
    crowd = [start(get_compute_set, "named:k", source) for _ in range(20)]
    waiting(cache.guard, 19)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 20, 1)

    testing.advance(cache.guard, 101)
    source = Source("v2", held=True)
    refresher = start(get_compute_set, "named:k", source)
    source.entered.wait()
    assert get_compute_set("named:k", source) == "v1"
    source.release()
    assert refresher.result(5) == cache.get("named:k") == "v2"


@pytest.mark.parametrize("impatient", [False, True])
@pytest.mark.slow
def test_a_set_is_dropped_if_the_key_was_deleted_since_its_get(cache, impatient):
    sources = [Source("old", held=True) for _ in range(1 + impatient)]
    computing = []
    for source in sources:
        computing.append(start(get_compute_set, "named:k", source))
        assert source.entered.wait(5)  # the second waits for 2 s at most
    cache.delete("named:k")
    for source in sources:
        source.release()
    results(computing)
    assert not cache.has_key("named:k")


def test_a_callers_own_writes_and_reads_never_trip_over_its_lease(cache):
    assert cache.get("named:k") is cache.get("named:k") is None
    cache.delete("named:k")
    assert cache.set("named:k", 1) and cache.get("named:k") == 1
    assert cache.get("named:l") is None and cache.get_or_set("named:l", lambda: 2) == cache.get("named:l") == 2
    assert cache.get("named:m") is None and cache.add("named:m", 3) and not cache.add("named:m", 4)
    assert cache.get_many(["named:m", "named:n"]) == {"named:m": 3} and counted(cache.guard, "waits") == 0


def test_a_lease_ends_with_its_request_and_an_uncacheable_key_stops_making_callers_wait(cache):
    in_request(default_cache.get)("named:k")
    together = threading.Barrier(5)
    results([start(in_request(lambda: (default_cache.get("named:k"), together.wait(1.5)))) for _ in range(5)])
    assert counted(cache.guard, "waits") == 0 and not cache.guard.engine.leases.watchdog.kept


def test_cache_page_leaves_no_lease_behind_under_wsgi_or_asgi(configure, server):
    configure()
    assert Client().get("/private").content == asyncio.run(AsyncClient().get("/private?a")).content == b"private"
    assert server.client.keys("~cg:l{*") == [] and len(server.client.keys("~cg:m{*")) == 2


def test_a_background_refresh_closes_its_database_connection(configure):
    cache, used = configure(), []

    @cached(ttl=10, stale=100, background=True)
    def count():
        used.append(connections["default"])
        return Product.objects.count()

    count()
    Product.objects.create()
    testing.advance(cache.guard, 11)
    assert count() == 0
    testing.settle(cache.guard)
    assert count() == 1 and used[1] is not used[0] and used[1].connection is None


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"POLICIES": {"a": {"tll": 1}}}, "E001.*Did you mean 'ttl'"),
        ({"VIEWS": {"item": {"filters": {"pk": "nope"}}}}, "E001.*Unknown filter 'nope'"),
        ({"VIEWS": {"itme": 60}}, "W001.*Did you mean 'item'"),
        ({"VIEWS": {"item": 60, "admin:*": None}}, "^$"),
    ],
)
def test_system_checks(settings, config, expected):
    gc.collect()
    settings.CACHEGUARD = config
    found = " ".join(f"{each.id} {each.msg}" for each in run_checks(tags=["caches"]))
    assert re.search(expected, found)


def test_checks_of_decorators_the_middleware_and_the_store(settings, route):
    def ids(**options):
        return [each.id for each in run_checks(tags=["caches"], **options) if each.id.startswith("cacheguard")]

    gc.collect()
    assert ids(include_deployment_checks=True) == ["cacheguard.W003"]
    settings.MIDDLEWARE = settings.MIDDLEWARE[::-1]
    assert ids() == ["cacheguard.E002"]
    settings.MIDDLEWARE, settings.CACHEGUARD = settings.MIDDLEWARE[1:], {"VIEWS": {"admin:index": 5}}
    assert ids() == ["cacheguard.W002"]
    route("typo", cached_view("hto")(lambda request: None))
    assert ids() == ["cacheguard.E001"]


def test_a_wrong_location_is_a_clear_error_without_the_password(configure):
    with pytest.raises(ImproperlyConfigured, match="wrong port") as raised:
        configure("redis://:hunter2@localhost:x").get("k")
    assert "hunter2" not in str(raised.value) and not isinstance(raised.value, redis.RedisError)


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.slow
def test_a_get_that_no_set_follows_neither_stalls_nor_multiplies_loads(cache, ends):
    start(in_request(default_cache.get) if ends else default_cache.get, "named:k").result(5)
    source = Source()
    assert [each.result(10) for each in [start(cache.get_or_set, "named:k", source) for _ in range(20)]] == ["v1"] * 20
    assert source.calls == 1


def test_plain_calls_work_for_a_user_who_may_touch_only_the_caches_own_keys(configure):
    with Redis() as server:
        server.client.execute_command("ACL", "SETUSER", "default", "resetkeys", "~:1:*")
        cache = configure(server.url)
        assert [cache.set("n", 1), cache.incr("n"), cache.delete("n"), cache.get_or_set("k", lambda: 3)] == [
            True,
            2,
            True,
            3,
        ]


def test_tasks_outside_a_request_do_not_store_under_each_others_leases(cache):
    async def compute(value, has_missed, may_set):
        await cache.aget("named:k")
        has_missed.set()
        await may_set.wait()
        await cache.aset("named:k", value)

    async def main():
        await cache.adelete("named:k")  # both tasks inherit this context
        old_missed, old_sets, new_missed, new_sets = (asyncio.Event() for _ in range(4))
        old = asyncio.create_task(compute("old", old_missed, old_sets))
        await old_missed.wait()
        await cache.guard.ainvalidate("named:k")
        new = asyncio.create_task(compute("new", new_missed, new_sets))
        await new_missed.wait()
        old_sets.set()
        await old
        between = await cache.aget_many(["named:k"])
        new_sets.set()
        await new
        return between, await cache.aget("named:k")

    assert asyncio.run(main()) == ({}, "new")
