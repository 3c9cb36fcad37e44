"""Reads Flask-Caching's CACHE_REDIS_ settings."""

from collections.abc import Mapping
from typing import Any

from flask import Flask
from flask_caching.backends import rediscache

from cacheguard import ConfigurationError
from cacheguard.adapter import SentinelService, Server, Topology, from_url, settings


def topology_for(config: Mapping[str, Any], options: Mapping[str, Any]) -> Topology:
    """`options` are CACHE_OPTIONS, which go to redis-py."""
    if options.get("decode_responses"):
        raise ConfigurationError("CACHE_OPTIONS: decode_responses cannot be used, since values are bytes.")
    given = {name: value for name, value in options.items() if not name.startswith(("sentinel_", "skip_full_"))}
    if password := config.get("CACHE_REDIS_PASSWORD"):
        given["password"] = password
    url = str(config.get("CACHE_REDIS_URL") or "").strip()
    if nodes := config.get("CACHE_REDIS_CLUSTER"):
        return from_url(url.replace("://", "+cluster://", 1) if url else f"redis+cluster://{nodes}", **given)
    if database := config.get("CACHE_REDIS_DB"):
        given["db"] = settings.count("CACHE_REDIS_DB", database, positive=False)
    if sentinels := config.get("CACHE_REDIS_SENTINELS"):
        own = {name.removeprefix("sentinel_"): value for name, value in options.items() if name.startswith("sentinel_")}
        own["password"] = config.get("CACHE_REDIS_SENTINEL_PASSWORD") or own.get("password")
        addresses = [(host, settings.count("a sentinel's port", port)) for host, port in sentinels]
        return SentinelService(addresses, config.get("CACHE_REDIS_SENTINEL_MASTER", "mymaster"), given, own)
    if url:
        return from_url(url, **given)
    host = config.get("CACHE_REDIS_HOST", "localhost")
    if not isinstance(host, str):
        raise ConfigurationError("CACHE_REDIS_HOST must be a host's name. In place of a client, give CACHE_REDIS_URL.")
    port = settings.count("CACHE_REDIS_PORT", config.get("CACHE_REDIS_PORT", 6379))
    return Server({**given, "host": host.strip(), "port": port})


def redis_cache(app: Flask, config: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """Flask-Caching's own backend for these settings, whose redis-py clients some apps reach for."""
    kind = "RedisCluster" if config.get("CACHE_REDIS_CLUSTER") else "Redis"
    kind = "RedisSentinel" if config.get("CACHE_REDIS_SENTINELS") else kind
    return getattr(rediscache, f"{kind}Cache").factory(app, dict(config), [], dict(options))
