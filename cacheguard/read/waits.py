"""Waiting for another's lease. In each process one caller watches the store, and the rest wait for that one."""

import math
import threading
from collections.abc import Sequence
from enum import Enum
from time import monotonic

from cacheguard.config.policy import LEASE_SECONDS
from cacheguard.errors import Unavailable
from cacheguard.read import transactions
from cacheguard.read.flights import Caller, Flight, FlightResult, Flights
from cacheguard.read.leases import Leases, holding, running_loads
from cacheguard.read.request import CLAIM_PATIENCE
from cacheguard.runtime.exceptions import copy_exception
from cacheguard.runtime.io import IO, Event
from cacheguard.stores.base import Store
from cacheguard.stores.entry import CLAIM, UNCACHEABLE, Found
from cacheguard.stores.keys import OURS, decode_key


class Next(Enum):
    ASK_AGAIN = 1
    OUST = 2  # take the lease from a claim
    LOAD_BESIDE = 3


async def instead_of_waiting(io: IO, leases: Leases, caller: Caller, found: Found) -> Next | None:
    holder, request = found.holder or b"", caller.request
    if unreleased := leases.unreleased.get(holder):
        await unreleased.renew(io)
        return Next.ASK_AGAIN
    if not io.is_async and leases.asking.get(holder) == threading.get_ident():
        return Next.LOAD_BESIDE  # we are in a signal handler, above the call that has just been granted it
    if own := next((lease for lease in holding.get() if lease.token == holder), None):
        return Next.OUST if own.claimed else Next.LOAD_BESIDE
    if not io.is_async and leases.is_loading_here(holder):
        return Next.LOAD_BESIDE  # on this thread's event loop, or below our signal handler
    if any(lease.cap for lease in running_loads()) and leases.awaits_slot(holder):
        return Next.LOAD_BESIDE  # in an outage. It may be our own slot that it waits for
    if holder[:1] == CLAIM and request.purpose != "claim" and monotonic() >= caller.began + CLAIM_PATIENCE:
        return Next.OUST
    if found.meta == UNCACHEABLE and (request.load.may_be_unshared or transactions.current()):
        return Next.LOAD_BESIDE
    return None


async def wait_for(io: IO, flights: Flights, caller: Caller, found: Found) -> Found | Exception | Next:
    """What the load gave, as the store would answer; or what it failed with; or what to do without either."""
    holder, request, policy = found.holder or b"", caller.request, caller.request.source.policy
    is_claim, started = request.purpose == "claim", monotonic()
    patience = request.patience if is_claim else request.load.patience
    deadline = caller.began + min(math.inf if policy.wait is None else policy.wait, patience)
    own = [lease.token for lease in holding.get() if lease.token and not lease.ended]
    # A caller that holds leases itself stops now and then, to look for a cycle.
    until = min(
        deadline, started + (min(0.1 + started - caller.began, 1) if own else policy.load_timeout + LEASE_SECONDS)
    )
    if holder[:1] == CLAIM:
        until = min(until, caller.began + CLAIM_PATIENCE)

    flight, watches = flights.join(request.key, holder, caller)
    first, flight.awaited, answer = not flight.awaited, True, None
    try:
        if watches:
            if answer := await _watch(io, caller, flight, found.identity, until):
                return answer
        elif flight.thread == threading.get_ident() and not io.is_async:
            return Next.LOAD_BESIDE  # this thread runs the load: on its event loop, or below our signal handler
        else:
            if first:  # listen, since our own process's load can be invalidated too
                caller.store.wakes(request.key)
            if await io.wait(flight.done, until - started):
                return _from_flight(flight.result, found, is_claim)
    finally:
        request.source.counts.wait_seconds += monotonic() - started
        if watches:
            flights.finish(flight, answer if answer and not answer.granted else None)

    if monotonic() < deadline:
        return Next.LOAD_BESIDE if own and await _in_cycle(io, caller.store, own, holder) else Next.ASK_AGAIN
    if is_claim or deadline == caller.began + patience:
        return Next.LOAD_BESIDE
    request.source.counts.refused += 1
    return Unavailable(f"Another load of {request.source.name} took longer than this policy's wait.")


def _from_flight(result: FlightResult, asked: Found, is_claim: bool) -> Found | Exception | Next:
    if result is None or isinstance(result, Exception):
        return copy_exception(result) if result and not is_claim else Next.ASK_AGAIN
    return result if isinstance(result, Found) else result.entry.as_found(result.meta, result.ms, asked.epoch)


async def _watch(io: IO, caller: Caller, flight: Flight, over: bytes, until: float) -> Found | None:
    """The store's first answer that shows a change. None once it is `until`."""
    pause = 0.002
    while True:
        # Listen first and read second, so that the end of the lease cannot fall between the two.
        flight.woken, announced = Event(), caller.store.wakes(flight.key)
        found = await caller.ask("need", over)
        if found.holder != flight.token or (found.data is not None and found.identity != over):
            return found
        if (left := until - monotonic()) <= 0:
            return None
        pause = found.lease_ttl / 1000 + 0.002 if announced else min(pause * 1.5, 0.05)  # polls without pub/sub
        await io.wait(flight.woken, min(pause, left))


async def _in_cycle(io: IO, store: Store, own: Sequence[bytes], awaited: bytes) -> bool:
    """Two loaders may wait for each other's keys. Publish whom we wait for, and see whether that chain leads to us."""
    for token in own:
        await store.remember(io, f"{OURS}waits:{decode_key(token)}", awaited, int(LEASE_SECONDS * 1000))
    following: bytes | None = awaited
    for _ in range(32):
        if following is None or following in own:
            break
        (following,) = await store.recall(io, [f"{OURS}waits:{decode_key(following)}"])
    return following in own
