"""Checks the Redis servers for what cacheguard needs. Each finding says what to do."""

import re
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import redis
from redis.exceptions import NoPermissionError

from cacheguard.ops.parts import Parts
from cacheguard.runtime.io import SYNC, run
from cacheguard.runtime.process import new_token
from cacheguard.stores.keys import LEASE, OURS, common_start, companion_suffix, escape_glob, shown_key
from cacheguard.stores.redis.client.node import Node
from cacheguard.stores.redis.client.tracker import CHANNEL
from cacheguard.stores.redis.store import RedisStore


class Finding(NamedTuple):
    level: Literal["ok", "warning", "fault"]
    check: str
    text: str


def examine(parts: Parts) -> list[Finding]:
    return [*(Finding("warning", "views", text) for text in parts.pages.unmatched_rules()), *_store(parts)]


def acl_rule(parts: Parts) -> str:
    # Django's keys end their prefix with a version, which incr_version changes.
    prefix = re.sub(r"\d+:$", "", common_start(*map(parts.engine.make_key, "ab")))
    commands = "+@read +@write +@scripting +@connection +@pubsub +@transaction +time +info +cluster|slots"
    return f"{commands} ~{OURS}* ~{escape_glob(prefix).replace(' ', '?')}* &{CHANNEL}"


def _store(parts: Parts) -> list[Finding]:
    store = parts.engine.store
    if not isinstance(store, RedisStore):
        text = "The embedded store is in use: each process has a cache of its own, and sees no other's invalidations."
        if parts.engine.host.in_production():
            return [Finding("fault", "store", f"{text} Give the cache a Redis URL.")]
        return [Finding("ok", "store", f"{text} Give the cache a Redis URL before production.")]
    try:
        run(store.router.discover(SYNC))
        nodes = store.topology.primaries()
    except redis.RedisError as error:
        advice = f"Check the addresses, the service's name and the passwords. An ACL must grant: {acl_rule(parts)}"
        return [Finding("fault", "reachability", f"{error}. {advice}")]
    return [finding for node in nodes for finding in _server(parts, store, node)]


def _server(parts: Parts, store: RedisStore, node: Node) -> Iterator[Finding]:
    keys = (parts.engine.make_key(f"cacheguard-doctor:{new_token().decode()}") for _ in range(10_000))
    key = next((key for key in keys if store.topology.primary(key) is node), parts.engine.make_key("cacheguard-doctor"))
    try:
        times = []
        for _ in range(21):
            began = time.perf_counter()
            _ask(node, "EXISTS", key)
            times.append((time.perf_counter() - began) * 1000)
    except redis.AuthenticationError:
        yield Finding("fault", "reachability", f"{node.name} refuses the password. Correct it in the URL or OPTIONS.")
        return
    except NoPermissionError as error:
        yield Finding("fault", "rights", f"Reads are refused ({error}). Grant the user: {acl_rule(parts)}")
        return
    except redis.RedisError as error:
        yield Finding("fault", "reachability", f"{node.name}: {error} Check the address, and that Redis is running.")
        return
    yield Finding("ok", "reachability", f"{node.name} answers.")
    took = statistics.median(times)
    advice = " Every miss pays it twice: move Redis nearer to the site." if took > 5 else ""
    yield Finding("warning" if advice else "ok", "round trip", f"{took:.2f} ms.{advice}")
    checks: dict[str, Any] = {
        "rights": partial(_rights, rule=acl_rule(parts)),
        "tracking": _tracking,
        "memory": _memory,
    }
    for name, check in checks.items():
        try:
            yield from check(node, key)
        except redis.RedisError as error:
            yield Finding(
                "warning", name, f"Cannot be checked here ({error}). Ask the provider, or check behind the proxy."
            )


def _ask(node: Node, *command: Any) -> Any:
    (reply,) = run(node.call(SYNC, [tuple(str(part) if type(part) is int else part for part in command)], None))
    if isinstance(reply, Exception):
        raise reply
    return reply


def _rights(node: Node, key: str, rule: str) -> Iterator[Finding]:
    grant = f"Grant the user: {rule}"
    lease = LEASE + companion_suffix(key)
    try:
        _ask(node, "SET", key, 1, "PX", 5000)
        _ask(node, "DEL", key, lease)
    except redis.ResponseError as error:
        full = isinstance(error, redis.OutOfMemoryError)
        advice = "Raise maxmemory, or set maxmemory-policy to allkeys-lru." if full else grant
        yield Finding("fault", "memory" if full else "rights", f"Writes are refused ({error}). {advice}")
        return
    try:
        published = _ask(node, "EVAL", f"return type(redis.pcall('PUBLISH', '{CHANNEL}', KEYS[1]))", 1, key)
    except redis.ResponseError as error:
        yield Finding("fault", "scripts", f"Lua scripts are refused ({error}), so there are no leases. {grant}")
        return
    yield Finding("ok", "scripts", "Lua scripts run.")
    needs = {"'TIME'": "limits, filters and stats fail", "'INFO', 'server'": "a failback may go unnoticed"}
    denied = [
        Finding("fault", "rights", f"{command.split(',')[0].strip(chr(39))} is refused, so {harm}. {grant}")
        for command, harm in needs.items()
        if _ask(node, "EVAL", f"return redis.pcall({command}).err and 1 or 0", 1, key)
    ]
    yield from denied
    if published == b"number" and not denied:
        yield Finding("ok", "rights", "Keys, companions, commands and the wake-up channel are allowed.")
    elif published != b"number":
        yield Finding("warning", "rights", f"The channel {CHANNEL} is refused, so waiters poll. {grant}")


def _tracking(node: Node, key: str) -> Iterator[Finding]:
    def within(seconds: float, condition: Any) -> float | None:
        began = time.perf_counter()
        while not condition():
            if time.perf_counter() - began > seconds:
                return None
            time.sleep(0.0001)
        return time.perf_counter() - began

    node.tracker.start()
    within(1.5, lambda: node.tracker.tracks or node.tracker.wakes)
    watch = node.tracker.watch(key, None, shared=False)
    if not watch or within(1, watch.holds) is None:
        text = "No client tracking, so the local tier is off and every hit costs a round trip."
        yield Finding("warning", "tracking", f"{text} Connect to Redis directly, and allow CLIENT TRACKING.")
        return
    _ask(node, "SET", key, 1, "PX", 100)
    lag = within(1, lambda: not watch.holds())
    if lag is None:
        yield Finding(
            "fault", "tracking", "Tracking is on, but no notice came. Set LOCAL_MEMORY to 0, or bypass the proxy."
        )
    else:
        yield Finding("ok", "tracking", f"A write's notice came {lag * 1000:.2f} ms after its reply.")


def _memory(node: Node, key: str) -> Iterator[Finding]:
    lines = _ask(node, "INFO", "memory").decode().splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    policy = info.get("maxmemory_policy", "unknown")
    if not int(info.get("maxmemory", 0)):
        yield Finding("warning", "eviction", "No maxmemory: Redis can outgrow its machine. Set one, with allkeys-lru.")
    elif policy == "noeviction":
        yield Finding("warning", "eviction", "noeviction: a full Redis refuses writes. For a cache, use allkeys-lru.")
    else:
        yield Finding("ok", "eviction", f"{policy}, {int(info['used_memory']) / int(info['maxmemory']):.0%} full.")
    if policy.endswith("lfu"):
        cursor, counts = b"0", []
        for _ in range(50):  # a sample, on a large server
            cursor, names = _ask(node, "SCAN", cursor, "COUNT", 1000)
            names = [name for name in names if not name.startswith(OURS.encode())]
            found = run(node.call(SYNC, [("OBJECT", "FREQ", name) for name in names], None)) if names else []
            counts += [(count, name) for count, name in zip(found, names, strict=True) if isinstance(count, int)]
            if cursor == b"0":
                break
        top = [f"{shown_key(name.decode(errors='replace'))} ({count})" for count, name in sorted(counts)[:-6:-1]]
        yield Finding("ok", "hot keys", f"By the server's own LFU counters: {', '.join(top) or 'none'}.")
