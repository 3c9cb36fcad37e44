"""A backend for Flask-Caching, with RedisCache's keys and bytes.

Flask-Caching's decorators get, compute and set, so what they get is a claim. An app's own calls are plain.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from flask import Flask, has_request_context
from flask_caching.backends.rediscache import RedisCache

from cacheguard.adapter import MISS, SYNC, VERBATIM, Site, escape_glob, own_dict, run

from . import private
from .connections import redis_cache, topology_for
from .extension import add_cache
from .versions import Versions

_was_found = ContextVar("cacheguard.was_found", default=False)  # by a decorator's last `get`


class _Codec:
    """Flask-Caching may give the backend another serializer after it has been made."""

    def __init__(self, cache: GuardedCache) -> None:
        self._cache = cache

    def dumps(self, value: object) -> Any:
        return self._cache.serializer.dumps(value)

    def loads(self, data: bytes) -> Any:
        return self._cache.serializer.loads(data)


class GuardedCache(private.RedisClients, RedisCache):
    """`CACHE_TYPE = "cacheguard_flask.GuardedCache"`"""

    def __init__(self, app: Flask, config: Mapping[str, Any], options: dict[str, Any]) -> None:
        self.default_timeout = options.pop("default_timeout", 300)
        self.ignore_delete_many_errors = options.pop("ignore_delete_many_errors", False)
        self.key_prefix = prefix = config.get("CACHE_KEY_PREFIX") or options.pop("key_prefix", "")
        self.unguarded = functools.cache(lambda: redis_cache(app, config, options))
        keys: Any = {"make_key": lambda key: prefix() + key} if callable(prefix) else {"prefix": prefix}
        self._site: Site = add_cache(app, url=topology_for(config, options), codec=_Codec(self), **keys)
        self.guard, self._values, self._versions = self._site.guard, self._site.values, Versions(self._site.engine)

    @classmethod
    def factory(cls, app: Flask, config: dict[str, Any], args: list[Any], kwargs: dict[str, Any]) -> GuardedCache:
        if args:
            logging.getLogger("cacheguard").warning("CACHE_ARGS is not used. Give the CACHE_REDIS_ settings instead.")
        return cls(app, config, dict(kwargs))

    def _full(self, key: object) -> str:
        return self._site.full_key(str(key))

    def _ttl(self, timeout: Any) -> float | None:
        seconds = self.seconds(timeout)
        return None if seconds in (0, -1) else seconds

    def get(self, key: str) -> Any:
        full = self._full(key)
        if (frame := private.decorator_calling("get")) is None:
            return run(self._values.get(SYNC, str(key), full, None))
        if (value := self._values.local(full, VERBATIM)) is MISS:
            environ = own_dict(private.request_context().request)["environ"] if has_request_context() else None
            value = run(self._values.claim(SYNC, str(key), full, private.cached_name(frame), environ))
        _was_found.set(value is not MISS)
        return None if value is MISS else value

    def has(self, key: str) -> bool:
        if private.decorator_calling("has"):  # it has just got None, and asks whether that was a value
            return _was_found.get()
        return run(self._values.has(SYNC, str(key), self._full(key)))

    def set(self, key: str, value: Any, timeout: Any = None) -> bool:
        full, ttl = self._full(key), self._ttl(timeout)
        if frame := private.decorator_calling("set"):
            return run(self._values.fill(SYNC, str(key), full, private.cached_name(frame), value, ttl))
        return run(self._values.set(SYNC, str(key), full, value, ttl, None))

    def add(self, key: str, value: Any, timeout: Any = None) -> bool:
        return run(self._values.set(SYNC, str(key), self._full(key), value, self._ttl(timeout), None, "NX"))

    def get_many(self, *keys: str) -> list[Any]:
        if keys and str(keys[0]).endswith(private.VERSION) and private.decorator_calling("get_many"):
            return [self._versions.get(key, self._full(key)) for key in keys]
        found = run(self._values.get_many(SYNC, {self._full(key): key for key in keys}))
        return list(map(found.get, keys))

    def set_many(self, mapping: Mapping[str, Any], timeout: Any = None) -> list[Any]:
        if frame := private.decorator_calling("set_many"):
            change: Callable[[str], None] = functools.partial(self._versions.keep, ttl=self._ttl(timeout))
            for key in mapping:
                (self._versions.end if private.resets_version(frame) else change)(self._full(key))
        else:
            items = [(str(key), self._full(key), value) for key, value in mapping.items()]
            run(self._values.set_many(SYNC, items, self._ttl(timeout), None))
        return list(mapping)

    def delete(self, key: str) -> bool:
        if private.decorator_calling("delete"):
            run(self._values.end(SYNC, self._full(key), self._versions.unseen_in(key)))
            return True
        return bool(run(self._values.delete(SYNC, [self._full(key)])))

    def delete_many(self, *keys: str) -> list[Any]:
        if private.decorator_calling("delete_many"):
            self._versions.end(self._full(keys[0]))
        else:
            run(self._values.delete(SYNC, list(map(self._full, keys))))
        return list(keys)

    def unlink(self, *keys: str) -> Any:
        return run(self._values.delete(SYNC, list(map(self._full, keys)))) if keys else None

    def clear(self) -> bool:
        return bool(run(self._values.delete_matching(SYNC, f"{escape_glob(self._full(''))}*")))

    def inc(self, key: str, delta: int = 1) -> Any:
        return run(self._values.store.incr(SYNC, self._full(key), delta, create=True))

    def dec(self, key: str, delta: int = 1) -> Any:
        return self.inc(key, -delta)
