"""The cache backend: django-redis's API, keys and bytes, on the guard's store.

Each call of Django's cache API is written once, as an `async def` over an IO, and offered in both forms.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, overload

import redis
from asgiref.sync import sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT
from django.core.exceptions import ImproperlyConfigured
from django_redis.cache import RedisCache
from django_redis.exceptions import ConnectionInterrupted
from django_redis.util import CacheKey

from cacheguard import Guard
from cacheguard.adapter import ASYNC, FROM_POLICY, IO, MISS, SYNC, VERBATIM, Result, run

from . import private
from .shared import shared_for

# What django-redis lets IGNORE_EXCEPTIONS ignore, and Cluster's own errors.
_REDIS_ERRORS = (redis.ConnectionError, redis.TimeoutError, redis.ResponseError, redis.exceptions.RedisClusterException)


def _ttl(timeout: Any) -> Any:
    if isinstance(timeout, str):
        raise TypeError(f"timeout must be seconds, not {timeout!r}. A key gets a policy from KEYS.")
    return FROM_POLICY if timeout is DEFAULT_TIMEOUT else timeout and max(timeout, 0)


def _both_forms(
    name: str, call: Callable[..., Coroutine[Any, Any, Any]], ignored: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`ignored` takes the call's arguments, and gives its result when an error is ignored."""
    inherited = getattr(RedisCache, name)

    def sync(self: GuardedCache, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._inherits or kwargs.get("client") is not None:
                return inherited(self, *args, **kwargs)
            return run(call(self, SYNC, *args, **kwargs))
        except _REDIS_ERRORS as error:
            if self._inherits and self._forgives(name, error, *args, **kwargs):
                return ignored(*args, **kwargs)
            return self.ignore(error, ignored(*args, **kwargs))

    async def asynchronous(self: GuardedCache, *args: Any, **kwargs: Any) -> Any:
        if self._inherits:
            return await sync_to_async(sync)(self, *args, **kwargs)
        try:
            return await call(self, ASYNC, *args, **kwargs)
        except _REDIS_ERRORS as error:
            return self.ignore(error, ignored(*args, **kwargs))

    sync.__name__, asynchronous.__name__ = name, f"a{name}"
    return sync, asynchronous


def _gives(make: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: make()


_NONE, _FALSE = _gives(lambda: None), _gives(bool)


class _Misconfigured:
    def __init__(self, error: Exception) -> None:
        self._message = str(error)

    def __getattr__(self, name: str) -> Any:
        raise ImproperlyConfigured(self._message)


def _needs_redis(*args: Any) -> Any:
    raise NotImplementedError("This needs Redis, and the cache has no LOCATION.")


class GuardedCache(private.BackendInternals):
    guard: Guard
    shared: Any
    _store: Any
    _values: Any

    def __init__(self, server: Any, params: dict[str, Any]) -> None:
        self._given = (server, params)
        self.attach()

    def attach(self) -> None:
        server, params = self._given
        shared: Any
        try:
            shared = shared_for(server, params)
        except ImproperlyConfigured as error:
            # As with django-redis, an alias that is never used does no harm. The app's start-up reports it.
            super().__init__(server, params)
            broken: Any = _Misconfigured(error)
            self.shared = self.guard = self._store = self._values = broken
            self._local: Callable[[str, str], Any] = lambda key, audience: broken.local
            self._inherits = self._usual_keys = False
            return
        super().__init__(shared.server, shared.params)
        self.use_client_class(shared.client_class if shared.urls else _needs_redis)
        self.shared, self.guard = shared, shared.site.guard
        self._store, self._values, self._inherits = shared.store, shared.site.values, shared.inherits
        self._local = shared.site.values.local
        self._usual_keys = bool(shared.prefix)
        self._timed_client: Any = None

    def _full(self, key: object, version: int | None = None) -> str:
        if type(key) is CacheKey:
            return str(key)
        if self._usual_keys:
            return f"{self.key_prefix}:{self.version if version is None else version}:{key!s}"
        return self.shared.make_key(key, self.version if version is None else version, self.key_prefix)

    def _forgives(
        self, name: str, error: Exception, key: Any = (), *args: Any, nx: bool = False, **kwargs: Any
    ) -> bool:
        """The core's rule, for the calls that a client class of the site's own makes."""
        keys = key if name in ("get_many", "set_many") else [key]
        return name in ("get", "set", "get_many", "set_many") and not nx and self._values.forgives(error, keys)

    # Loaded values

    @overload
    def get_or_set[T](
        self, key: object, default: Callable[[], T], timeout: Any = ..., version: int | None = None
    ) -> T: ...
    @overload
    def get_or_set[T](self, key: object, default: T, timeout: Any = ..., version: int | None = None) -> T: ...
    def get_or_set(self, key: object, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> Any:
        if not callable(default):
            with self._forgiving(key):
                return super().get_or_set(key, default, timeout, version)
            return default
        if version is None and type(key) is str and self._usual_keys:  # _full, without the call
            full = f"{self.key_prefix}:{self.version}:{key}"
        else:
            full = self._full(key, version)
        value = self._local(full, VERBATIM)
        return run(self._load(SYNC, key, full, default, timeout)).get() if value is MISS else value

    @overload
    async def aget_or_set[T](
        self, key: object, default: Callable[[], Awaitable[T]], timeout: Any = ..., version: int | None = None
    ) -> T: ...
    @overload
    async def aget_or_set[T](
        self, key: object, default: Callable[[], T], timeout: Any = ..., version: int | None = None
    ) -> T: ...
    @overload
    async def aget_or_set[T](self, key: object, default: T, timeout: Any = ..., version: int | None = None) -> T: ...
    async def aget_or_set(
        self, key: object, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        if not callable(default):
            with self._forgiving(key):
                return await super().aget_or_set(key, default, timeout, version)
            return default
        value = self._local(full := self._full(key, version), VERBATIM)
        return (await self._load(ASYNC, key, full, default, timeout)).get() if value is MISS else value

    def get_or_load_many[K, T](
        self, keys: Iterable[K], load: Callable[[list[K]], Mapping[K, T]], timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
    ) -> dict[K, T]:  # fmt: skip
        """`get_or_set` for many keys. `load` is called once, with those that are not in the cache."""
        return run(self._load_many(SYNC, keys, load, timeout, version))

    async def aget_or_load_many[K, T](
        self, keys: Iterable[K], load: Callable[[list[K]], Awaitable[Mapping[K, T]] | Mapping[K, T]],
        timeout: Any = DEFAULT_TIMEOUT, version: int | None = None,
    ) -> dict[K, T]:  # fmt: skip
        return await self._load_many(ASYNC, keys, load, timeout, version)

    def _load_many(self, io: IO, keys: Any, load: Any, timeout: Any, version: int | None) -> Coroutine[Any, Any, Any]:
        full = self._full if version is None else functools.partial(self._full, version=version)
        return self._values.get_or_set_many(io, keys, full, load, _ttl(timeout), self.default_timeout)

    def _load(
        self, io: IO, key: object, full: str, load: Callable[[], object], timeout: Any
    ) -> Coroutine[Any, Any, Result]:
        return self._values.get_or_set(io, str(key), full, load, _ttl(timeout), self.default_timeout)

    @contextlib.contextmanager
    def _forgiving(self, key: object) -> Iterator[None]:
        try:
            yield
        except _REDIS_ERRORS as error:
            if not self._values.forgives(error, [key]):
                raise

    # Plain values, and keys that KEYS names

    def _get_value(
        self, io: IO, key: object, default: object = None, version: int | None = None, client: object = None
    ) -> Any:
        return self._values.get(io, str(key), self._full(key, version), default)

    def _set(
        self,
        io: IO,
        key: object,
        value: object,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: object = None,
        nx: bool = False,
        xx: bool = False,
    ) -> Any:
        ttl, only = FROM_POLICY if timeout is DEFAULT_TIMEOUT else timeout, "NX" if nx else "XX" if xx else ""
        return self._values.set(io, str(key), self._full(key, version), value, ttl, self.default_timeout, only)

    def _add(
        self,
        io: IO,
        key: object,
        value: object,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        client: object = None,
    ) -> Any:
        return self._set(io, key, value, timeout, version, nx=True)

    def _get_many(self, io: IO, keys: Any, version: int | None = None, client: object = None) -> Any:
        return self._values.get_many(io, {self._full(key, version): key for key in keys})

    async def _set_many(
        self, io: IO, data: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None, client: object = None
    ) -> list[Any]:
        items = [(str(key), self._full(key, version), value) for key, value in data.items()]
        await self._values.set_many(
            io, items, FROM_POLICY if timeout is DEFAULT_TIMEOUT else timeout, self.default_timeout
        )
        return []

    async def _delete(
        self, io: IO, key: object, version: int | None = None, prefix: Any = None, client: object = None
    ) -> bool:
        full = self._full(key, version) if prefix is None else self.key_func(key, prefix, version or self.version)
        return bool(await self._values.delete(io, [full]))

    async def _delete_many(self, io: IO, keys: Any, version: int | None = None, client: object = None) -> int | None:
        listed = [self._full(key, version) for key in keys]
        return await self._values.delete(io, listed) if listed else None

    def _has_key(self, io: IO, key: object, version: int | None = None, client: object = None) -> Any:
        return self._values.has(io, str(key), self._full(key, version))

    async def _touch(
        self, io: IO, key: object, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None, client: object = None
    ) -> bool:
        full, timeout = self._full(key, version), self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return await self._store.expire(io, full, None if timeout is None else int(timeout * 1000))

    async def _incr(
        self,
        io: IO,
        key: object,
        delta: Any = 1,
        version: int | None = None,
        client: object = None,
        ignore_key_check: bool = False,
    ) -> Any:
        full = self._full(key, version)
        try:
            if type(delta) is not int:
                raise redis.ResponseError("value is not an integer")
            total = await self._store.incr(io, full, delta, ignore_key_check)
        except redis.ResponseError as error:
            if "integer" not in str(error) and "overflow" not in str(error):
                raise
            # A float, or past 64 bits. As in django-redis, this is not atomic.
            value, ms = await self._read_with_ttl(io, full)
            total = None if value is MISS else value + delta
            if total is not None:
                await self._store.set(io, full, self.shared.codec.dumps(total), ms)
        if total is None:
            raise ValueError(f"Key '{full!r}' not found")
        return total

    def _decr(self, io: IO, key: object, delta: Any = 1, version: int | None = None, client: object = None) -> Any:
        return self._incr(io, key, -delta, version)

    async def _incr_version(
        self, io: IO, key: Any, delta: int = 1, version: int | None = None, client: object = None
    ) -> int:
        version = self.version if version is None else version
        old = self._full(key, version)
        value, ms = await self._read_with_ttl(io, old)
        if value is MISS:
            raise ValueError(f"Key '{key!r}' not found")
        new = self._full(key.original_key() if isinstance(key, CacheKey) else key, version + delta)
        await self._store.set(io, new, self.shared.codec.dumps(value), ms)
        await self._values.delete(io, [old])
        return version + delta

    async def _read_with_ttl(self, io: IO, full: str) -> tuple[Any, int | None]:
        data, ms = await self._store.get(io, full), await self._store.ttl(io, full)
        return MISS if data is None or ms in (-2, 0) else self.shared.codec.loads(data), None if ms == -1 else ms

    async def _pttl(self, io: IO, key: object, version: int | None = None, client: object = None) -> int | None:
        ms = await self._store.ttl(io, self._full(key, version))
        return None if ms == -1 else max(ms, 0)

    async def _ttl(self, io: IO, key: object, version: int | None = None, client: object = None) -> int | None:
        ms = await self._pttl(io, key, version)
        return ms and (ms + 500) // 1000

    def _persist(self, io: IO, key: object, version: int | None = None, client: object = None) -> Any:
        return self._touch(io, key, None, version)

    def _expire(self, io: IO, key: object, timeout: Any, version: int | None = None, client: object = None) -> Any:
        return self._touch(io, key, timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout, version)

    def _pexpire(self, io: IO, key: object, timeout: Any, version: int | None = None, client: object = None) -> Any:
        return self._expire(io, key, timeout / 1000 if isinstance(timeout, int | float) else timeout, version)

    async def _keys(self, io: IO, search: str, version: int | None = None, client: object = None) -> list[Any]:
        naming = self.shared.naming
        return [
            naming.reverse_key(key) for key in await self._store.scan(io, str(naming.make_pattern(search, version)))
        ]

    get, aget = _both_forms("get", _get_value, lambda key, default=None, *args, **kwargs: default)
    set, aset = _both_forms("set", _set, _FALSE)
    add, aadd = _both_forms("add", _add, _FALSE)
    get_many, aget_many = _both_forms("get_many", _get_many, _gives(dict))
    set_many, aset_many = _both_forms("set_many", _set_many, lambda data, *args, **kwargs: list(data))
    delete, adelete = _both_forms("delete", _delete, _FALSE)
    delete_many, adelete_many = _both_forms("delete_many", _delete_many, _gives(int))
    has_key, ahas_key = _both_forms("has_key", _has_key, _FALSE)
    touch, atouch = _both_forms("touch", _touch, _FALSE)
    incr, aincr = _both_forms("incr", _incr, _NONE)
    decr, adecr = _both_forms("decr", _decr, _NONE)
    incr_version, aincr_version = _both_forms("incr_version", _incr_version, _NONE)
    ttl, attl = _both_forms("ttl", _ttl, _gives(int))
    pttl, apttl = _both_forms("pttl", _pttl, _gives(int))
    persist, apersist = _both_forms("persist", _persist, _FALSE)
    expire, aexpire = _both_forms("expire", _expire, _FALSE)
    pexpire, apexpire = _both_forms("pexpire", _pexpire, _FALSE)
    keys, akeys = _both_forms("keys", _keys, _gives(list))

    def iter_keys(
        self, search: str, itersize: Any = None, client: object = None, version: int | None = None
    ) -> Iterator[Any]:
        # django-redis streams them, but would show our own keys too if KEY_FUNCTION adds no prefix.
        if self.shared.urls and self.shared.prefix and not self._store.topology.sharded:
            return self.client.iter_keys(search, itersize=itersize, client=client, version=version)
        return iter(self.keys(search, version=version))

    def delete_pattern(self, pattern: str, *args: Any, **kwargs: Any) -> Any:
        if self.shared.urls:
            return super().delete_pattern(pattern, *args, **kwargs)
        return self.delete_matching(str(self.shared.naming.make_pattern(pattern, *args, **kwargs)))

    def clear(self) -> None:
        """Remove this cache's keys, in all versions, and nobody else's."""
        self.delete_matching(*self.shared.own_keys())

    async def aclear(self) -> None:
        try:
            await self._values.delete_matching(ASYNC, *self.shared.own_keys())
        except _REDIS_ERRORS as error:
            self.ignore(error, None)

    def delete_matching(self, glob: str, accept: Callable[[str], object] = bool) -> int:
        try:
            return run(self._values.delete_matching(SYNC, glob, accept))
        except _REDIS_ERRORS as error:
            return self.ignore(error, 0)

    def _through_django_redis(self, name: str, args: Any, kwargs: Any) -> Any:
        """With the plain calls' timeout and breaker, which raw connections do not have."""
        if self._timed_client is None:
            params = self.shared.params if self.shared.urls else _needs_redis()
            options = {**params["OPTIONS"], "SOCKET_TIMEOUT": params["OPTIONS"].get("SOCKET_TIMEOUT") or 2}
            self._timed_client = self.shared.new_client(self, {**params, "OPTIONS": options})
        full = self._full(args[0] if args else kwargs.get("key", ""), kwargs.get("version"))
        with self._store.under_breaker(full):
            try:
                return getattr(self._timed_client, name)(*args, **kwargs)
            except ConnectionInterrupted as error:
                raise error.__cause__ from None


def _inherit(names: str, ignored: Callable[[], Any]) -> None:
    def method_for(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(RedisCache, name))
        def method(self: GuardedCache, *args: Any, **kwargs: Any) -> Any:
            try:
                return self._through_django_redis(name, args, kwargs)
            except _REDIS_ERRORS as error:
                return self.ignore(error, ignored())

        return method

    for name in names.split():
        setattr(GuardedCache, name, method_for(name))


_inherit(
    "sadd scard sdiffstore sinterstore srem sunionstore hset hdel hlen zadd zcard zcount zrem zremrangebyscore", int
)
_inherit("sdiff sinter smembers sscan sunion", set)
_inherit("smismember hkeys zrange zrangebyscore zrevrange zrevrangebyscore", list)
_inherit("sismember smove hexists expire_at pexpire_at", bool)
_inherit("spop srandmember zincrby zpopmax zpopmin zrank zscore", lambda: None)
