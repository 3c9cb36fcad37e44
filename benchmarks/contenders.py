"""Who is timed, and with which settings. Each is set up in a process of its own, and gives a namespace of calls."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from . import sites
from .floor import leases_alone

TTL = 300
_DJANGO_CALLS = ("get", "aget", "set", "aset", "delete", "incr", "get_many", "set_many", "get_or_set", "aget_or_set")
_DJANGO_CALLS += ("aget_many", "aset_many")


def _django(backend: str, url: str, options: Any = None, page_options: Any = None) -> SimpleNamespace:
    """`page_options` are for cache_page, which stores response objects and so needs pickle."""
    from django.core.cache import cache, caches

    default = {"BACKEND": backend, "LOCATION": url, "TIMEOUT": TTL, "OPTIONS": options or {}}
    ours = backend.startswith("cacheguard")
    sites.configure_django({"default": default, "pages": {**default, "OPTIONS": page_options or {}}}, ours)
    if ours:
        from cacheguard_django import cached, cached_view

        decorate, cache_view = cached(ttl=TTL, key="product:{pk}"), cached_view(TTL)
        extras = {"cached": decorate, "acached": decorate, "guard": cache.guard}
        extras |= {"get_or_load_many": cache.get_or_load_many, "aget_or_load_many": cache.aget_or_load_many}
    else:
        from django.views.decorators.cache import cache_page

        # These backends have no decorator for functions, so they get the few lines that their users write.
        def by_hand(get_or_set: Any, load: Any) -> Any:
            return lambda pk: get_or_set(f"product:{pk}", lambda: load(pk))

        def aby_hand(load: Any) -> Any:
            async def call(pk: int) -> Any:
                if (found := await aget(key := f"product:{pk}")) is None:
                    await aset(key, found := await load(pk))
                return found

            return call

        cache_view, aget, aset = cache_page(TTL, cache="pages"), cache.aget, cache.aset
        extras = {"cached": partial(by_hand, cache.get_or_set), "acached": aby_hand}
    wsgi, asgi = sites.django_site(cache_view)
    calls = {name: getattr(caches["default"], name) for name in _DJANGO_CALLS}
    return SimpleNamespace(
        **calls, **extras, wsgi=wsgi, asgi=asgi, proxied_get_or_set=lambda key, load: cache.get_or_set(key, load)
    )


def _vcache(url: str, local: bool) -> SimpleNamespace:
    options = {"COMPRESS_MIN_LEN": 2**30, "CLIENT_SIDE_CACHE": {"ENABLED": local}}
    return _django("django_vcache.backend.ValkeyCache", url, options, {**options, "SERIALIZER": "pickle"})


def _cachex(url: str, local: bool) -> SimpleNamespace:
    options = {"tracking": local}
    fast = {**options, "serializer": "django_cachex.serializers.ormsgpack.OrmsgpackSerializer"}
    return _django("django_cachex.cache.ValkeyCache", url, fast, options)


def _core(url: str) -> SimpleNamespace:
    from cacheguard import Guard

    guard = Guard(url)
    decorate = guard.cached(ttl=TTL, key="product:{pk}")
    return SimpleNamespace(
        get_or_set=partial(guard.get_or_load, ttl=TTL),
        aget_or_set=partial(guard.aget_or_load, ttl=TTL),
        get_or_load_many=partial(guard.get_or_load_many, ttl=TTL),
        remote_get_or_set=partial(guard.get_or_load, ttl=TTL, local=False),
        cached=decorate,
        acached=decorate,
    )


def _backend(url: str, kind: str, app: Any) -> Any:
    from flask_caching import Cache

    return Cache(app, config={"CACHE_TYPE": kind, "CACHE_REDIS_URL": url, "CACHE_DEFAULT_TIMEOUT": TTL})


def _flask(url: str) -> SimpleNamespace:
    from flask import Flask

    from cacheguard_flask import CacheGuard, cached, cached_view

    app = Flask(__name__)
    app.config["CACHEGUARD_URL"] = url
    cache, decorate = CacheGuard(app), cached(ttl=TTL, key="product:{pk}")
    sites.flask_site(app, cached_view(TTL))
    return SimpleNamespace(
        get=cache.get,
        set=cache.set,
        delete=cache.delete,
        get_or_load_many=cache.get_or_load_many,
        cached=decorate,
        acached=decorate,
        memoized=_backend(url, "cacheguard_flask.GuardedCache", app).memoize(TTL),
        wsgi=app,
        context=app.app_context,
    )


def _flask_caching(url: str) -> SimpleNamespace:
    from flask import Flask

    cache = _backend(url, "RedisCache", app := Flask(__name__))
    sites.flask_site(app, cache.cached(TTL))
    decorate = cache.cached(TTL, make_cache_key=lambda pk: f"product:{pk}")
    calls = {"get": cache.get, "set": cache.set, "delete": cache.delete, "memoized": cache.memoize(TTL)}
    calls["get_many"] = lambda keys: {key: each for key, each in cache.get_dict(*keys).items() if each is not None}
    return SimpleNamespace(**calls, set_many=cache.set_many, cached=decorate, wsgi=app, context=app.app_context)


def _dogpile(url: str) -> SimpleNamespace:
    from dogpile.cache import make_region

    lock = {"distributed_lock": True, "thread_local_lock": False, "lock_timeout": 30, "lock_sleep": 0.01}
    arguments = {"url": url, "redis_expiration_time": 2 * TTL, **lock}
    region = make_region().configure("dogpile.cache.redis", expiration_time=TTL, arguments=arguments)
    call = region.get_or_create

    def many(keys: list[str], load: Any) -> Any:
        found = region.get_or_create_multi(keys, lambda *missing: list(map(load(missing).get, missing)))
        return dict(zip(keys, found, strict=True))

    calls = dict.fromkeys(("get_or_set", "remote_get_or_set", "proxied_get_or_set"), call)
    return SimpleNamespace(**calls, get_or_load_many=many, cached=region.cache_on_arguments())


def _cashews(url: str, local: bool) -> SimpleNamespace:
    from cashews import Cache

    cache = Cache()
    # Under RESP3, redis-py's PubSub drops the invalidations that the local tier listens for.
    cache.setup(url, suppress=False, client_side=local, protocol=2, socket_timeout=None, health_check_interval=0)
    return SimpleNamespace(aget_or_set=partial(cache.get_or_set, expire=TTL), acached=cache(TTL, key="product:{pk}"))


@dataclass(frozen=True)
class Contender:
    set_up: Callable[[str], SimpleNamespace]
    module: str
    settings: str
    local: tuple[str, ...] = ()  # the kinds of call that its local tier answers

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


_BOTH = ("sync", "async")
CONTENDERS = {
    "cacheguard": Contender(_core, "cacheguard", "defaults", _BOTH),
    "cacheguard_django": Contender(partial(_django, "cacheguard_django.GuardedCache"), "django", "defaults", _BOTH),
    "cacheguard_flask": Contender(_flask, "flask", "defaults", _BOTH),
    "django-redis": Contender(partial(_django, "django_redis.cache.RedisCache"), "django_redis", "hiredis, pickle"),
    "RedisCache": Contender(
        partial(_django, "django.core.cache.backends.redis.RedisCache"), "django", "Django's own; hiredis, pickle"
    ),
    "django-vcache": Contender(
        partial(_vcache, local=False), "django_vcache", "msgpack (pickle for pages), no compression"
    ),
    "django-vcache local": Contender(
        partial(_vcache, local=True), "django_vcache", "the same, with CLIENT_SIDE_CACHE", _BOTH
    ),
    "django-cachex": Contender(
        partial(_cachex, local=False), "django_cachex", "valkey-py with libvalkey, ormsgpack (pickle for pages)"
    ),
    "django-cachex local": Contender(
        partial(_cachex, local=True), "django_cachex", "the same, with tracking, which async reads bypass", ("sync",)
    ),
    "Flask-Caching": Contender(
        _flask_caching, "flask_caching", "hiredis; `cached` with a key function, since `memoize` takes two round trips"
    ),
    "dogpile.cache": Contender(_dogpile, "dogpile", "hiredis; the distributed lock, polled every 10 ms, not 100"),
    "leases alone": Contender(leases_alone, "cacheguard", "no cache: two bare scripts that lease and store a batch"),
    "cashews": Contender(
        partial(_cashews, local=False), "cashews", "hiredis, RESP2, no socket timeout or health check"
    ),
    "cashews local": Contender(
        partial(_cashews, local=True), "cashews", "the same, with client_side, whose hits are shallow copies", _BOTH
    ),
}
