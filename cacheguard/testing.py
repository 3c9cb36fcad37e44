"""Helpers for testing code that uses cacheguard. Each takes a Guard: in Django and Flask, that is `cache.guard`."""

import contextlib
from collections.abc import Callable
from time import monotonic
from typing import Any

import redis

from cacheguard.guard import Guard
from cacheguard.runtime.io import ASYNC, IO, SYNC, Event, run
from cacheguard.stores.keys import OURS, escape_glob, is_companion, route_of
from cacheguard.stores.memory import MemoryStore
from cacheguard.stores.redis.client.connection import Command
from cacheguard.stores.redis.store import RedisStore

# Takes time off a key's life, and off the slots in one of our sorted sets.
_AGE = """
local ttl = redis.call('PTTL', KEYS[1])
if ttl < 0 then return 0 end
if string.sub(KEYS[1], 1, 4) == '~cg:' and redis.call('TYPE', KEYS[1]).ok == 'zset' then
  for _, token in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do redis.call('ZINCRBY', KEYS[1], -ARGV[1], token) end
end
return redis.call('PEXPIRE', KEYS[1], string.format('%d', ttl - ARGV[1]))
"""


def advance(guard: Guard, seconds: float) -> None:
    """Move the guard's clock forward. On Redis this shortens the life of every key in the database."""
    guard.engine.clock.offset += seconds
    with contextlib.suppress(redis.RedisError):  # a test of an outage
        run(_for_each_key(guard, "*", lambda key: ("EVAL", _AGE, "1", key, str(int(seconds * 1000)))))
    guard.engine.local.clear()


def settle(guard: Guard, timeout: float = 10) -> None:
    """Wait until the background refreshes, reloads and filter rebuilds have ended."""
    run(_settle(guard, SYNC, timeout))


async def asettle(guard: Guard, timeout: float = 10) -> None:
    """Like `settle`, but lets the running loop's refresh tasks proceed."""
    await _settle(guard, ASYNC, timeout)


def reset(guard: Guard) -> None:
    """Forget every value under the guard's prefix, and all filters, limits, breaker states and counts."""
    settle(guard)
    engine = guard.engine
    run(engine.store.delete_matching(SYNC, f"{escape_glob(engine.make_key(''))}*"))
    run(_for_each_key(guard, f"{OURS}*", lambda key: ("EXISTS" if is_companion(key) else "DEL", key)))
    stores = [store for store in (engine.store, engine.outage.store) if isinstance(store, MemoryStore)]
    states: list[Any] = [*stores, engine.local, engine.leases.missing_quota, engine.counters, guard.parts.monitor]
    for state in (*states, guard.parts.pages.query_cache, *guard.parts.filters.by_name.values()):
        state.clear()
    for breaker in engine.resolver.breakers.values():
        breaker.close()


async def _settle(guard: Guard, io: IO, timeout: float) -> None:
    deadline = monotonic() + timeout
    while guard.engine.background.busy:
        if monotonic() > deadline:
            raise TimeoutError("Background work is still running.")
        await io.wait(Event(), 0.002)


async def _for_each_key(guard: Guard, glob: str, command: Callable[[str], Command]) -> None:
    """The embedded store needs none of this: its lifetimes follow the guard's clock."""
    if isinstance(store := guard.engine.store, RedisStore):
        keys = {key async for batch in store.router.scan_batches(SYNC, glob) for key in batch}
        await store.router.call_each(SYNC, [(route_of(key), [command(key)]) for key in keys])
