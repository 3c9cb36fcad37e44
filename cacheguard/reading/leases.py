"""Leases that this process holds, and the watchdog that keeps them while their loads run."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from time import monotonic
from typing import Protocol

from ..errors import StoreDown
from ..flights import Flight, Flights
from ..keys import OURS, decode_key
from ..process import PerProcess, new_token
from ..stores.base import Store
from ..threads import Ticker, log
from ..waiting import IO, SYNC, Slots, run

LEASE = 2.4  # seconds that a dead holder keeps it
PATIENCE = 2.0  # seconds that anyone waits for a claim
_RENEW_AFTER = 0.5
_MAX_ABANDONED = 1000


class Renewable(Protocol):
    renewed_at: float

    async def renew(self) -> bool: ...


class Lease:
    """The right to load a key and store the result."""

    flight: Flight | None = None
    stamps: dict[str, str] | None = None  # its tags' stamps before the load began
    fence: float | None = None  # when a delayed delete falls due; the result must be gone by then
    epoch = b""
    slots: Slots | None = None  # in which its token holds a slot: it reloads a suspect entry
    claimed = False  # held from a `get` to a `set`, not around a loader
    renders = False  # a claim that the framework holds around a render
    ended = False  # nothing more may be stored under it
    settled = False  # and nothing of it is left in this process

    def __init__(self, store: Store, key: str, token: bytes | None, load_timeout: float) -> None:
        self.store, self.key = store, key
        self.token = token  # None: load, but store nothing
        self.began = self.renewed_at = monotonic()
        self.ends = self.began + load_timeout

    def lead(self, flights: Flights, leader: object) -> None:
        self._flights = flights
        self.flight = flight = flights.join(self.key, self.token or b"", leader)[0]  # a quick waiter may have opened it
        flight.loading, flight.leader, flight.thread = True, leader, threading.get_ident()

    async def renew(self) -> bool:
        left = self.ends - monotonic()
        if left > 0.001 and self.token and await self.store.renew(SYNC, self.key, self.token, lease_ms(left)):
            worker = f"process {os.getpid()} on {socket.gethostname()}, for {monotonic() - self.began:.1f} s"
            await self.store.remember(SYNC, holder_key(self.token), worker.encode(), lease_ms(LEASE))
            return True
        if self.flight and not self.ended:
            self._flights.finish(self.flight, None)
        if self.slots:
            self.slots.leave(self.token)
        return False


def holder_key(token: bytes) -> str:
    """Where a slow load says who runs it, for `explain`."""
    return f"{OURS}holder:{decode_key(token)}"


def lease_ms(load_timeout: float) -> int:
    return int((LEASE if load_timeout > LEASE else load_timeout) * 1000) or 1


class Place:
    """One of a limited number of places in the fleet, which lapses if its holder dies."""

    def __init__(self, store: Store, key: str, limit: int, lapse: float = LEASE) -> None:
        self._store, self._key, self._limit, self._ms = store, key, limit, int(lapse * 1000)
        self._token = new_token().decode()
        self.renewed_at = monotonic()
        self._left = False

    async def take(self, io: IO) -> bool:
        return not await self._store.admit(io, self._key, self._token, self._limit, self._ms)

    async def renew(self) -> bool:
        kept = await self.take(SYNC)
        if self._left:  # it was given up while the renewal was on its way
            await self.leave(SYNC)
        return kept

    async def leave(self, io: IO) -> None:
        self._left = True
        with contextlib.suppress(StoreDown):
            await self._store.leave(io, self._key, self._token)


class Watchdog(PerProcess):
    def __init__(self) -> None:
        self._ticker = Ticker("watchdog", 0.1, self._tick)
        super().__init__()

    def _start_afresh(self) -> None:
        self.kept: set[Renewable] = set()
        self._abandoned: dict[bytes, tuple[Store, str]] = {}

    def _after_fork(self) -> None:
        for held in self.kept:
            if isinstance(held, Lease):  # a claim may live on in the child's context, but the lease is the parent's
                held.ended = True
        self._start_afresh()

    def keep(self, held: Renewable) -> None:
        self.kept.add(held)
        if not self._ticker.running:
            self._ticker.start()

    def abandon(self, store: Store, key: str, token: bytes) -> None:
        """The store may hold, or may yet grant, a lease that nobody will use. Release it as soon as it answers."""
        if len(self._abandoned) < _MAX_ABANDONED:
            self._abandoned[token] = (store, key)
            self._ticker.start()

    async def release_abandoned(self, io: IO, token: bytes) -> bool:
        if not (abandoned := self._abandoned.get(token)):
            return False
        await abandoned[0].end(io, abandoned[1], token, "release")
        self._abandoned.pop(token, None)
        return True

    def stop(self) -> None:
        self._ticker.stop()

    def _tick(self) -> None:
        run(self._tend())

    async def _tend(self) -> None:
        for held in self.kept.copy():
            if monotonic() - held.renewed_at >= _RENEW_AFTER:
                held.renewed_at = monotonic()
                with _on_its_own():
                    if not await held.renew():
                        self.kept.discard(held)
        for token in self._abandoned.copy():
            with _on_its_own():
                await self.release_abandoned(SYNC, token)


@contextlib.contextmanager
def _on_its_own() -> Iterator[None]:
    """One lease's trouble must not cost the others their renewal."""
    try:
        yield
    except StoreDown:
        pass
    except Exception:
        log.exception("A lease could not be kept or released.")


# The leases of the loads that the current caller is inside.
holding: ContextVar[tuple[Lease, ...]] = ContextVar("cacheguard.holding", default=())


def inside_load() -> bool:
    return any(not lease.ended and (lease.renders or not lease.claimed) for lease in holding.get())


async def in_cycle(io: IO, store: Store, held: list[Lease], awaited: bytes) -> bool:
    """Publish that our loads wait for another, and follow the chain of waits to see whether it leads back to us."""
    ours = {lease.token for lease in held if lease.token}
    for token in ours:
        await store.remember(io, f"{OURS}waits:{token.decode()}", awaited, lease_ms(LEASE))
    following: bytes | None = awaited
    for _ in range(32):
        if following is None or following in ours:
            break
        (following,) = await store.recall(io, [f"{OURS}waits:{decode_key(following)}"])
    return following in ours
