"""Helpers for testing code that uses cacheguard. Each takes a Guard: in Django and Flask, that is `cache.guard`."""

import asyncio
import time

from .guard import Guard
from .keys import escape_glob
from .waiting import SYNC, run


def advance(guard: Guard, seconds: float) -> None:
    """Move the guard's clock forward. On Redis this shortens the life of every key in the database."""
    guard.clock.offset += seconds
    guard.store.age(int(seconds * 1000))
    guard.reader.local.clear()


def settle(guard: Guard, timeout: float = 10) -> None:
    """Wait until the background refreshes, reloads and filter rebuilds have ended."""
    deadline = time.monotonic() + timeout
    while _busy(guard, deadline):
        time.sleep(0.002)


async def asettle(guard: Guard, timeout: float = 10) -> None:
    """Like `settle`, but lets the running loop's refresh tasks proceed."""
    deadline = time.monotonic() + timeout
    while _busy(guard, deadline):
        await asyncio.sleep(0.002)


def reset(guard: Guard) -> None:
    """Forget every value under the guard's prefix, and all filters, limits, breaker states and counts."""
    settle(guard)
    reader, own = guard.reader, guard.make_key("")
    run(guard.store.delete_matching(SYNC, f"{escape_glob(own)}*"))
    run(guard.store.forget_bookkeeping(SYNC))
    for state in (reader.spare, reader.local, reader.results, reader.counters, guard.monitor):
        state.clear()
    for breaker in reader.breakers.values():
        breaker.close()
    for known in guard.lookups.filters.values():
        known.clear()


def _busy(guard: Guard, deadline: float) -> bool:
    if guard.reader.background.busy and time.monotonic() > deadline:
        raise TimeoutError("Background work is still running.")
    return guard.reader.background.busy
