"""Turns LOCATION and django-redis's OPTIONS into the core's topology, and into django-redis clients."""

import functools
from typing import Any
from urllib.parse import urlsplit

import redis
from django.utils.module_loading import import_string
from django_redis.client import DefaultClient, HerdClient, SentinelClient, ShardClient
from django_redis.exceptions import ConnectionInterrupted
from django_redis.pool import SentinelConnectionFactory
from redis.sentinel import SentinelManagedSSLConnection

from cacheguard import ConfigurationError
from cacheguard.adapter import SYNC, Cluster, SentinelService, Server, Servers, Topology, from_url, run, settings

from . import private

_POOL_ONLY = ("connection_pool", "himport_registry", "maint_notifications_pool_handler", "parser_class")


def clean_options(params: dict[str, Any]) -> dict[str, Any]:
    """A copy of a CACHES entry in which numbers and flags from environment variables have their types."""
    options = dict(settings.mapping("OPTIONS", params.get("OPTIONS", {})))
    for name in {"SOCKET_TIMEOUT", "SOCKET_CONNECT_TIMEOUT"} & options.keys():
        options[name] = options[name] and settings.number(name, options[name])
    for name in {"IGNORE_EXCEPTIONS", "CLOSE_CONNECTION"} & options.keys():
        options[name] = settings.flag(name, options[name] or False)
    return params if options == params.get("OPTIONS") else {**params, "OPTIONS": options}


def locations(server: Any) -> list[str]:
    if isinstance(server, str):
        text = server.strip()
        server = [text] if "+" in text.partition("://")[0] else text.split(",")
    return [url.strip() for url in server or () if url.strip()]


def is_own_url(urls: list[str]) -> bool:
    """redis+sentinel:// and redis+cluster:// are cacheguard's, and unknown to django-redis."""
    return bool(urls) and "+" in urls[0].partition("://")[0]


def topology_for(client: Any, urls: list[str], options: dict[str, Any]) -> Topology:
    factory = client.connection_factory
    if is_own_url(urls):
        given = factory.make_connection_params("") | options.get("CONNECTION_POOL_KWARGS", {})
        return from_url(urls[0], **{name: value for name, value in given.items() if name not in ("url", *_POOL_ONLY)})
    if isinstance(factory, SentinelConnectionFactory):
        pool = _pool_options(factory, urls[0])
        secure = issubclass(pool["connection_class"], SentinelManagedSSLConnection | redis.SSLConnection)
        pool["connection_class"] = redis.SSLConnection if secure else redis.Connection
        service = urlsplit(urls[0]).hostname or ""
        return SentinelService(options["SENTINELS"], service, pool, options.get("SENTINEL_KWARGS") or {})
    if isinstance(client, ShardClient):
        return Servers({url: _pool_options(factory, url) for url in urls}, client.get_server_name)
    return Server(_pool_options(factory, urls[0]), [_pool_options(factory, url) for url in urls[1:]])


def check_urls(urls: list[str]) -> None:
    """Before django-redis sees them, since redis-py's own messages can repeat a password."""
    for url in urls:
        from_url(url.replace("is_master=", "db="))


def _pool_options(factory: Any, url: str) -> dict[str, Any]:
    """What the user's own factory and pool class make of the settings."""
    pool = factory.get_connection_pool(factory.make_connection_params(url))
    own = ("orig_", "maint_", "maintenance_")
    options = {
        name: v for name, v in pool.connection_kwargs.items() if name not in _POOL_ONLY and not name.startswith(own)
    }
    limit = factory.options.get("CONNECTION_POOL_KWARGS", {}).get("max_connections")
    return {**options, "connection_class": pool.connection_class, "max_connections": limit}


def needs_own_client(client_class: type) -> bool:
    """Whether a CLIENT_CLASS reads or writes in a way of its own, so that plain calls must go through it."""
    if client_class in (DefaultClient, SentinelClient, ShardClient):
        return False
    harmless = {"encode", "decode", "connect", "disconnect", "close", "make_key", "make_pattern"}
    stock = (*ShardClient.__mro__, *SentinelClient.__mro__)
    changed = {name for base in client_class.__mro__ if base not in stock for name in vars(base) if name[0] != "_"}
    return issubclass(client_class, HerdClient) or bool((changed & set(dir(DefaultClient))) - harmless)


class GuardedClient(private.ClientInternals):
    """Mixed into the client class, so that writes through `cache.client` beat running loads too."""

    make_key: Any
    make_pattern: Any

    def connect(self, index: int = 0) -> Any:
        shared = self.backend.shared
        if is_own_url(shared.urls):
            return shared.raw_client()
        self.use_pools(shared.pools)
        return super().connect(index)  # type: ignore[misc]

    def _revoke(self, *keys: str) -> None:
        try:
            run(self.backend.shared.store.revoke(SYNC, [str(key) for key in keys]))
        except redis.RedisError as error:
            raise ConnectionInterrupted(connection=None) from error

    def set(self, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        self._revoke(self.make_key(key, version=args[1] if len(args) > 1 else kwargs.get("version")))
        return super().set(key, value, *args, **kwargs)  # type: ignore[misc]

    def delete(self, key: Any, version: Any = None, prefix: Any = None, **kwargs: Any) -> Any:
        self._revoke(self.make_key(key, version=version, prefix=prefix))
        return super().delete(key, version=version, prefix=prefix, **kwargs)  # type: ignore[misc]

    def delete_many(self, keys: Any, version: Any = None, **kwargs: Any) -> Any:
        keys = list(keys)
        self._revoke(*(self.make_key(key, version=version) for key in keys))
        return super().delete_many(keys, version=version, **kwargs)  # type: ignore[misc]

    def delete_pattern(
        self, pattern: str, version: Any = None, prefix: Any = None, client: Any = None, itersize: Any = None
    ) -> int:
        return self.backend.delete_matching(str(self.make_pattern(pattern, version=version, prefix=prefix)))

    def clear(self, client: Any = None) -> None:
        self.backend.clear()


@functools.cache
def client_class_for(path: str) -> Any:
    try:
        base = import_string(path)
    except ImportError as error:
        raise ConfigurationError(f"CLIENT_CLASS: {error}") from error
    return type(base.__name__, (GuardedClient, base), {"plain_calls_inherited": needs_own_client(base)})


def raw_client(topology: Topology, options: dict[str, Any]) -> Any:
    """What get_redis_connection gives for our own kinds of URL."""
    if isinstance(topology, Cluster):
        return topology.client(retry=None, **options.get("REDIS_CLIENT_KWARGS", {}))
    assert isinstance(topology, SentinelService)
    return topology.client()
