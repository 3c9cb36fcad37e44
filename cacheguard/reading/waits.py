"""Waiting for another's lease. In each process one caller watches the store, and the rest wait for that one."""

import math
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..entry import CLAIM, Found
from ..errors import Unavailable
from ..flights import Flight
from ..waiting import Signal
from .leases import LEASE, PATIENCE, holding, in_cycle

if TYPE_CHECKING:
    from .search import Search

GIVE_UP: Any = object()


async def wait_for(search: "Search", holder: bytes, over: bytes) -> Any:
    """The load's Entry or error, the store's next answer, None to ask again, or GIVE_UP to load beside it."""
    io, job, flights = search.io, search.job, search.reader.flights
    policy, started = job.source.policy, monotonic()
    patience = policy.wait if job.patience is None else job.patience
    deadline = math.inf if patience is None else search.began + patience
    held = [lease for lease in holding.get() if not lease.ended]
    # A caller that holds leases itself comes up for air, to see whether the load that it waits for waits for it.
    until = min(deadline, started + (min(0.1 + started - search.began, 1) if held else policy.load_timeout + LEASE))
    if holder[:1] == CLAIM and job.patience is None:
        until = min(until, search.began + PATIENCE)

    flight, watching = flights.join(job.key, holder, search)
    first, flight.awaited = not flight.awaited, True
    try:
        if watching:
            if found := await _watch(search, flight, over, until):
                return found
        elif flight.thread == threading.get_ident() and not io.is_async:
            return GIVE_UP  # this thread runs the load: on its event loop, or under the signal handler that we are in
        else:
            if first:  # listen, since our own process's load can be invalidated too
                search.store.wakes(job.key)
            if await io.wait(flight.done, until - started):
                return flight.result
    finally:
        job.source.counts.wait_seconds += monotonic() - started
        if watching:
            flights.finish(flight, None)

    if monotonic() < deadline:
        return GIVE_UP if held and await in_cycle(io, search.store, held, holder) else None
    if job.patience is not None:
        return GIVE_UP
    job.source.counts.refused += 1
    return Unavailable(f"Another load of {job.source.name} took longer than this policy's wait.")


async def _watch(search: "Search", flight: Flight, over: bytes, until: float) -> Found | None:
    """The store's first answer that shows a change. None once it is `until`."""
    pause = 0.002
    while True:
        # Listen first and read second, so that the end of the lease cannot fall between the two.
        flight.woken, announced = Signal(), search.store.wakes(flight.key)
        found = await search.ask("need", over)
        if found.holder != flight.token or (found.data is not None and found.identity != over):
            if not found.granted and found.meta not in (None, over):
                entry, _ = await search.open(found)
                search.reader.flights.finish(flight, entry if entry and entry.fresh_for > 0 else None)
            return found
        if (left := until - monotonic()) <= 0:
            return None
        pause = found.lease_ttl / 1000 + 0.002 if announced else min(pause * 1.5, 0.05)  # polls without pub/sub
        await search.io.wait(flight.woken, min(pause, left))
