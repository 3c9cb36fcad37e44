"""`CACHE_TYPE = "cacheguard_flask.GuardedCache"`, beside Flask-Caching's own RedisCache."""

import datetime
import itertools
import time

import flask
import flask_caching
import pytest
import redis
from cachelib.serializers import RedisSerializer

from cacheguard import ConfigurationError, testing
from cacheguard_flask import CacheGuard, cached_view, dashboard_blueprint
from tests.helpers import Source, counted, healthy, make_local, queued, results, start, waiting
from tests.servers import ClusterSet, Redis, SentinelSet, free_port, until

OURS = "cacheguard_flask.GuardedCache"


@pytest.fixture
def make_cache(server):
    made = []

    def make(kind=OURS, app=None, **config):
        app = app or flask.Flask("shop")
        config = config or {"CACHE_REDIS_URL": server.url}
        made.append(flask_caching.Cache(app, config={"CACHE_TYPE": kind, **config}))
        return made[-1]

    yield make
    for cache in made:
        if guard := getattr(cache.cache, "guard", None):
            guard.close()


def numbered():
    return map("v{}".format, itertools.count(1)).__next__


def price_from(cache, source, **options):
    @cache.memoize(**options)
    def price(pk):
        return source()

    return price


def three_kinds(cache, source):
    def within(function):
        def call():
            with cache.app.test_request_context("/page"):
                return function()

        return call

    fragment = "{% cache 60, 'menu' %}{{ load() }}{% endcache %}"
    price = price_from(cache, source)
    return {
        "cached": within(cache.cached(60)(lambda: source())),
        "memoize": lambda: price(1),
        "fragment": within(lambda: flask.render_template_string(fragment, load=source)),
    }


@pytest.mark.parametrize("kind", ["cached", "memoize", "fragment"])
def test_a_crowd_in_two_workers_loads_once_and_then_reads_locally(make_cache, kind):
    source, caches = Source(held=True), [make_cache(), make_cache()]
    reads = [three_kinds(cache, source)[kind] for cache in caches]
    crowd = [start(read) for read in reads * 10]
    source.entered.wait()
    until(lambda: sum(counted(cache.cache.guard, "waits") for cache in caches) >= 19)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 20, 1)
    make_local(caches[0].cache.guard, reads[0])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["cached", "memoize", "fragment"])
def test_each_backend_reads_what_the_other_stored(make_cache, kind, order):
    source = Source()
    reads = [three_kinds(make_cache(each), source)[kind] for each in (OURS, "RedisCache")][::order]
    assert ([read() for read in reads * 2], source.calls) == (["v1"] * 4, 1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("arguments", [(), (1,)])
def test_each_backend_ends_what_the_other_memoized(make_cache, arguments, order):
    source, (reader, writer) = numbered(), [make_cache(each) for each in (OURS, "RedisCache")][::order]
    read = price_from(reader, source)
    assert {read(1) for _ in range(5)} == {"v1"}
    writer.delete_memoized(price_from(writer, source), *arguments)
    until(lambda: read(1) == "v2", timeout=1)


def test_an_apps_own_calls_answer_and_store_as_with_rediscache(make_cache, server):
    def calls(cache):
        server.client.flushall()
        backend, soon = cache.cache, datetime.timedelta(seconds=50)
        answers = [cache.set("a", 1), cache.set("b", {"x": None}, 0), cache.add("a", 2), cache.add("c", "c", soon)]
        answers += [backend.inc("a"), backend.dec("n", 3), cache.has("a"), cache.has("no"), cache.get("no")]
        answers += [cache.set_many({"d": 1.5, 7: True}, 20), cache.get_many("d", "no", 7), cache.get_dict("b", "no")]
        stored = {key: (server.client.get(key), server.client.ttl(key) // 10) for key in server.client.keys("f*")}
        answers += [cache.delete("a"), cache.delete("a"), cache.delete_many("b", "no"), cache.unlink("c", "no")]
        answers += [backend._write_client.get("flask_cache_n"), cache.clear(), cache.clear()]
        return answers, stored

    assert calls(make_cache()) == calls(make_cache("RedisCache"))


def test_an_apps_own_gets_are_never_local_and_never_wait(make_cache, server):
    cache = make_cache()
    read = cache.memoize()(lambda n: cache.get("state"))
    assert [cache.get("state"), start(cache.get, "state").result(1)] == [None, None]
    for number in range(5):
        server.client.set("flask_cache_state", number)
        assert cache.get("state") == read(number) == number


@pytest.mark.parametrize("arguments", [(), (1,)])
def test_delete_memoized_beats_a_running_load(make_cache, arguments):
    cache, source = make_cache(), Source("old", held=True)
    price = price_from(cache, source)
    slow = start(price, 1)
    source.entered.wait()
    cache.delete_memoized(price, *arguments)
    source.value = "new"
    source.release()
    assert (slow.result(5), price(1)) == ("old", "new")


@pytest.mark.parametrize("why", ["None", "forced_update", "is_stale"])
def test_delete_memoized_beats_a_load_that_no_miss_led_to(make_cache, why):
    cache, source, is_on = make_cache(), Source("old", held=True), []
    options = {} if why == "None" else {why: lambda *args: bool(is_on)}
    price = price_from(cache, lambda: source() if is_on or source.calls else None if why == "None" else 1, **options)
    price(1), is_on.append(True)
    slow = start(price, 1)
    source.entered.wait()
    cache.delete_memoized(price, 1), is_on.clear()
    source.value = "new"
    source.release()
    assert (slow.result(5), price(1)) == ("old", "new")


@pytest.mark.slow
def test_in_a_request_callers_wait_out_a_slow_load_but_not_a_failed_one(make_cache):
    cache, source = make_cache(), Source(held=True)
    read = three_kinds(cache, source)["cached"]
    crowd = [start(read) for _ in range(5)]
    time.sleep(2.5)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 5, 1)
    cache.clear()
    with pytest.raises(ZeroDivisionError):
        three_kinds(cache, lambda: 1 / 0)["cached"]()
    assert start(read).result(1) == "v1"


@pytest.mark.slow
def test_a_failure_does_not_leave_the_next_crowd_unprotected(make_cache):
    cache, source = make_cache(), Source(held=True)
    with pytest.raises(ZeroDivisionError):
        three_kinds(cache, lambda: 1 / 0)["cached"]()
    time.sleep(1.1)
    crowd = [start(three_kinds(cache, source)["cached"]) for _ in range(5)]
    waiting(cache.cache.guard, 4)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 5, 1)


def test_cache_none_on_a_key_that_is_made_plain(make_cache):
    (app := flask.Flask("shop")).config["CACHEGUARD_KEYS"] = {"plain": None}
    assert make_cache(app=app).cached(key_prefix="plain", cache_none=True)(lambda: "real")() == "real"


def test_a_function_ends_with_one_that_it_called(make_cache):
    cache = make_cache()
    price = price_from(cache, numbered())
    label = cache.memoize()(lambda: f"{price(1)}!")
    assert [label(), price(2), label()] == ["v1!", "v2", "v1!"]
    cache.delete_memoized(price, 1)
    assert label() == "v3!"


@pytest.mark.parametrize("cache_none", [False, True])
def test_none(make_cache, cache_none):
    source = Source(None)
    price = price_from(make_cache(), lambda: source() and None, cache_none=cache_none)
    assert ([price(1), price(1)], source.calls) == ([None, None], 1 if cache_none else 2)


@pytest.mark.parametrize(("timeout", "least"), [(60, 1800), (10**6, 10**6), (0, -1)])
def test_a_version_outlives_its_values_and_expires_if_they_do(make_cache, server, timeout, least):
    price_from(make_cache(), Source(), timeout=timeout)(1)
    (version,) = server.client.keys("flask_cache_*_memver")
    assert server.client.ttl(version) >= least and (server.client.ttl(version) == -1) == (not timeout)


def test_lifetimes_have_jitter_and_never_pass_the_timeout(make_cache, server):
    price = price_from(make_cache(), Source(), timeout=1000)
    for pk in range(20):
        price(pk)
    lives = {server.client.ttl(key) for key in server.client.keys("flask_cache_*") if b"_memver" not in key}
    assert len(lives) > 5 and max(lives) <= 1000


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), (1,)])
def test_it_serves_and_deletes_while_redis_is_down(make_cache, arguments):
    with Redis() as server:
        cache, source = make_cache(CACHE_REDIS_URL=server.url), Source("old")
        price, guard = price_from(cache, source), cache.cache.guard
        cache.app.debug = True  # so that Flask-Caching hides no error
        make_local(guard, lambda: price(1))
        server.freeze()
        until(lambda: price(2) and not healthy(guard))
        source.value, before = "new", source.calls
        cache.delete_memoized(price, *arguments)
        assert set(results([start(price, 1) for _ in range(50)])) == {"new"} and source.calls - before <= 3
        with pytest.raises(redis.RedisError):
            cache.get("state")
        server.thaw()
        until(lambda: healthy(guard))
        assert price(1) == price_from(make_cache(CACHE_REDIS_URL=server.url), source)(1) == "new"


def test_while_redis_is_down_requests_load_no_more_keys_at_once_than_the_cap(make_cache):
    (app := flask.Flask("shop")).config["CACHEGUARD_OUTAGE_LOADS"] = 2
    cache, source = make_cache(app=app, CACHE_REDIS_URL=f"redis://127.0.0.1:{free_port()}"), Source(held=True)
    price, guard = price_from(cache, source), cache.cache.guard
    app.add_url_rule("/<pk>", "price", cache.cached()(lambda pk: price(pk)))
    crowd = [start(lambda pk: app.test_client().get(f"/{pk}").text, pk) for pk in range(6)]
    until(lambda: source.calls == 2 and queued(guard) == 4)
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 6, 6) and not guard.engine.outage.cap.is_full


def test_while_redis_is_down_the_cap_holds_for_a_result_that_is_not_stored(make_cache):
    (app := flask.Flask("shop")).config["CACHEGUARD_OUTAGE_LOADS"] = 2
    cache, source = make_cache(app=app, CACHE_REDIS_URL=f"redis://127.0.0.1:{free_port()}"), Source()
    app.add_url_rule("/", "page", cache.cached(response_filter=lambda response: False)(lambda: source()))
    app.test_client().get("/")  # so that nobody waits for the next load
    source, cap = Source(held=True), cache.cache.guard.engine.outage.cap
    crowd = [start(lambda: app.test_client().get("/").text) for _ in range(6)]
    until(lambda: cap.queued == 4)
    assert source.calls <= 2
    source.release()
    assert (results(crowd), source.calls) == (["v1"] * 6, 6) and not cap.is_full


def test_while_redis_is_down_a_requests_threads_share_its_slot(make_cache):
    (app := flask.Flask("shop")).config["CACHEGUARD_OUTAGE_LOADS"] = 1
    cache = make_cache(app=app, CACHE_REDIS_URL=f"redis://127.0.0.1:{free_port()}")
    price = price_from(cache, Source())
    app.add_url_rule("/", "page", cache.cached()(lambda: start(flask.copy_current_request_context(price), 1).result(5)))
    assert app.test_client().get("/").text == "v1"


def test_host_port_password_database_prefix_and_serializer(make_cache):
    class Reversed(RedisSerializer):
        def dumps(self, value):
            return value[::-1].encode()

        def loads(self, data):
            return data[::-1].decode()

    with Redis("--requirepass", "p@ss") as server:
        given = {"HOST": "127.0.0.1", "PORT": str(server.port), "PASSWORD": "p@ss", "DB": "2"}
        config = {f"CACHE_REDIS_{name}": value for name, value in given.items()}
        cache = make_cache(**config, CACHE_KEY_PREFIX="shop:", CACHE_SERIALIZER=Reversed)
        cache.set("k", "abc")
        assert redis.Redis(port=server.port, password="p@ss", db=2).get("shop:k") == b"cba"
    with pytest.raises(ConfigurationError, match="CACHE_REDIS_PORT"):
        make_cache(CACHE_REDIS_PORT="redis")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Sentinel", "Cluster"])
def test_sentinel_and_cluster(make_cache, kind):
    with SentinelSet() if kind == "Sentinel" else ClusterSet() as servers:
        hosts, _, rest = servers.url.partition("://")[2].partition("/")
        addresses = [(each.split(":")[0], int(each.split(":")[1])) for each in hosts.split(",")]
        config = {"CACHE_REDIS_SENTINELS": addresses, "CACHE_REDIS_SENTINEL_MASTER": rest.partition("/")[0]}
        config = config if kind == "Sentinel" else {"CACHE_REDIS_CLUSTER": hosts}
        cache, source = make_cache(**config), numbered()
        price = price_from(cache, source)
        assert [price(pk) for pk in (1, 2, 3) * 2] == ["v1", "v2", "v3"] * 2 and cache.set("k", 1)
        theirs = make_cache(f"Redis{kind}Cache", **config)
        until(lambda: theirs.get("k") == 1)
        cache.delete_memoized(price)
        assert price(1) == "v4"


@pytest.mark.parametrize("extension", ["none", "before", "after"])
def test_commands_views_and_the_dashboard_come_with_it(make_cache, server, extension):
    app = flask.Flask("shop")
    app.config.update({"CACHEGUARD_URL": server.url} if extension == "before" else {})
    CacheGuard(app) if extension == "before" else None
    cache, other = make_cache(app=app), make_cache(app=app, CACHE_REDIS_URL=server.url, CACHE_KEY_PREFIX="other_")
    CacheGuard(app) if extension == "after" else None
    app.register_blueprint(dashboard_blueprint(lambda: True))
    app.add_url_rule("/", "page", cached_view(lambda: "page"))
    assert [app.test_client().get("/").headers["Cache-Status"] for _ in range(2)][1] == "cacheguard; hit"
    assert app.test_cli_runner().invoke(args=["cacheguard", "purge", "/"]).output == "Purged /.\n"
    assert app.test_client().get("/cacheguard/").status_code == 200
    assert [cache.set("k", 1), other.get("k")] == [True, None]
    testing.settle(guard := app.extensions["cacheguard"].guard)
    guard.close()
