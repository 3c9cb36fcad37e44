"""A lease is the right to load a key and store the result. These are the leases of this process, from grant to end."""

import heapq
import math
import os
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar, Token
from time import monotonic

from cacheguard.config.policy import LEASE_SECONDS
from cacheguard.errors import StoreDown
from cacheguard.read.dependencies import Dependencies
from cacheguard.read.flights import Flight, FlightResult, Flights, Loaded
from cacheguard.read.request import CLAIM_PATIENCE, LOCALE, USER, VERBATIM, Request
from cacheguard.read.watchdog import FleetSlot, Watchdog
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import PerProcess, new_token, randomness
from cacheguard.runtime.semaphore import Semaphore
from cacheguard.runtime.threads import Clock
from cacheguard.stores.base import Ending, Store
from cacheguard.stores.entry import CLAIM, Entry
from cacheguard.stores.keys import OURS, decode_key

MAX_MISSING = 10_000  # "not found" and "uncacheable" entries that one process keeps in the store at a time
LONGEST_STAMP = 7 * 86_400.0  # seconds, for a value without expiry. Each read from the store extends it.
_UNCACHEABLE_FOR = 60.0
_HAND_OVER_FOR = 2.0
_UPLOAD_TIME = 120.0
_MAX_UNRELEASED = 1000


def token_for(request: Request) -> bytes:
    """Others wait only briefly for a claim, unless its own patience shows that its `set` is sure to come."""
    is_unsure = request.purpose == "claim" and request.patience <= CLAIM_PATIENCE
    return CLAIM + new_token()[1:] if is_unsure else new_token()


class Lease:
    flight: Flight | None = None
    thread: int | None = None  # that runs its load
    stamps: dict[str, str] | None = None  # its tags' stamps before the load began
    epoch = b""  # of the servers that hold its key and its stamps
    epochs: Collection[bytes] = ()  # of each of them, if it has stamps
    made_from: Dependencies | None = None
    is_write = False  # of a `put` or a `refresh`, which ends the entries that were made from the old value
    fence: float | None = None  # when a delayed delete falls due; the result must be gone by then
    context: Mapping[str, str | None] = {}  # what the load has read of who is asking
    cap: Semaphore | None = None  # the outage's cap on loads, if this lease holds or awaits a slot in it
    awaits_slot = False
    loaded_with: Lease | None = None  # in a batch: the one that takes the slot for all
    fleet_slot: FleetSlot | None = None
    claimed = False  # held from a `get` to a `set`, not around a loader
    renders = False  # a claim that the framework holds around a render
    ended = False  # nothing more may be stored under it
    settled = False  # and nothing of it is left in this process
    on_lapse: Callable[[Lease], None] | None = None

    def __init__(self, store: Store, request: Request, token: bytes | None) -> None:
        """Without a token the load goes ahead, and nothing is stored."""
        self.store, self.key, self.token = store, request.key, token
        # An exact key has no variants, but must not pass one caller's value off as everyone's.
        self.watches = (LOCALE, USER) if request.may_vary or request.audience.startswith(VERBATIM) else ()
        self.agreed, self.live, self.for_page = request.agreed, request.source.live, request.load.for_page
        self.began = self.renewed_at = monotonic()
        self.ends = self.began + request.source.policy.load_timeout
        if request.user and USER not in request.agreed:
            self.context = {USER: request.user}

    def dependencies(self) -> Dependencies:
        self.made_from = self.made_from or Dependencies()
        return self.made_from

    def leave_thread(self) -> None:
        """It goes on elsewhere or later, so a caller on this thread may wait for it."""
        self.thread = None
        if self.flight:
            self.flight.thread = None

    async def renew(self, io: IO) -> bool:
        ms = int(min(self.ends - monotonic(), LEASE_SECONDS) * 1000)
        if ms > 0 and self.token and await self.store.renew(io, self.key, self.token, ms):
            worker = f"process {os.getpid()} on {socket.gethostname()}, for {monotonic() - self.began:.1f} s"
            await self.store.remember(io, holder_key(self.token), worker.encode(), int(LEASE_SECONDS * 1000))
            return True
        if self.on_lapse and not self.ended:
            self.on_lapse(self)
        return False


def holder_key(token: bytes) -> str:
    """Where a slow load says who runs it, for `explain`."""
    return f"{OURS}holder:{decode_key(token)}"


# The leases of the loads that the current caller is inside.
holding: ContextVar[tuple[Lease, ...]] = ContextVar("cacheguard.holding", default=())


def enter_load(*leases: Lease) -> Token[tuple[Lease, ...]]:
    held = holding.get()
    return holding.set((*(each for each in held if not each.ended), *leases) if held else leases)


def running_loads() -> list[Lease]:
    """Those around the caller. A claim's lease stays in `holding` after its end, so it is taken out here."""
    leases = [lease for lease in holding.get() if not lease.ended]
    if not leases and holding.get():
        holding.set(())
    return leases


def note_entry(store: Store, key: str | None, identity: bytes, stamps: Mapping[str, str] | None, until: float) -> None:
    """The running code has read this entry, so every load that it is part of ends with it. A query has no key."""
    for lease in running_loads():
        made_from = lease.dependencies()
        if lease.store is store:
            made_from.add_entry(key, identity, stamps or {}, until)
        else:  # another cache's, or the outage's: only its lifetime can be passed on
            made_from.until = min(made_from.until, until)


def note_unstored(key: str, life: float) -> None:
    """The running code has been given a value that no entry holds. Loads around it may be kept for `life`."""
    for lease in reversed(running_loads()):
        if lease.key == key and lease.token:  # a loader has asked for its own key, which its own lease covers
            break
        made_from = lease.dependencies()
        made_from.until = min(made_from.until, monotonic() + life)


def note_unshared() -> None:
    for lease in running_loads():
        lease.dependencies().is_private = True


def lifetime(request: Request, lease: Lease, missing: bool) -> tuple[float, float]:
    """How long a result is fresh, and how long it is kept after that."""
    policy = request.source.policy
    life, grace = math.inf if request.ttl is None else request.ttl, policy.grace
    if missing:
        life, grace = min(life, policy.missing_ttl), 0.0
    if lease.made_from or lease.live:  # its stamps are not renewed
        life = min(life, LONGEST_STAMP, lease.dependencies().until - monotonic())
    if life != math.inf:
        life *= 1 - policy.jitter * randomness.random()
    if lease.fence is not None:
        life, grace = min(life, lease.fence - monotonic()), 0.0
    return min(life, request.max_life) if life >= 0.001 else 0.0, grace


class MissingQuota(PerProcess):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._ends: list[float] = []

    clear = _start_afresh

    def take(self, life: float) -> bool:
        now, ends = self._clock.now(), self._ends
        with self._lock:
            while ends and ends[0] <= now:
                heapq.heappop(ends)
            if has_room := len(ends) < MAX_MISSING:
                heapq.heappush(ends, now + life)
            return has_room


class _Unreleased:
    """A lease that the store may hold, or may yet grant, and that nobody will use."""

    def __init__(self, waiting: dict[bytes, _Unreleased], store: Store, key: str, token: bytes) -> None:
        self._waiting, self._store, self._key, self._token = waiting, store, key, token
        self.renewed_at = 0.0

    async def renew(self, io: IO) -> bool:
        await self._store.end(io, self._key, self._token, "release")
        self._waiting.pop(self._token, None)
        return False


class Leases(PerProcess):
    def __init__(self, clock: Clock) -> None:
        super().__init__()  # before the watchdog, so that after a fork we see its leases before it forgets them
        self.flights, self.watchdog, self.missing_quota = Flights(), Watchdog(), MissingQuota(clock)

    def _after_fork(self) -> None:
        for held in self.watchdog.kept:
            if isinstance(held, Lease):  # a claim may live on in the child's context, but the lease is the parent's
                held.ended = held.settled = True
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.asking: dict[bytes, int] = {}  # the thread of each token that may be granted a lease just now
        self.unreleased: dict[bytes, _Unreleased] = {}

    def hold(self, lease: Lease) -> None:
        assert lease.token
        lease.flight = flight = self.flights.join(lease.key, lease.token, lease)[0]  # a quick waiter may have opened it
        flight.loading, flight.leader, flight.thread = True, lease, threading.get_ident()
        lease.on_lapse, lease.thread = self._lapsed, flight.thread
        self.watchdog.keep(lease)
        self.asking.pop(lease.token, None)

    def is_loading_here(self, token: bytes) -> bool:
        """Whether this thread runs that lease's load. Its flight cannot say, since a late wake-up may have ended it."""
        here = threading.get_ident()
        return any(
            isinstance(each, Lease) and (each.token, each.thread) == (token, here) for each in list(self.watchdog.kept)
        )

    def awaits_slot(self, token: bytes) -> bool:
        leases = (each for each in list(self.watchdog.kept) if isinstance(each, Lease) and each.token == token)
        return any((lease.loaded_with or lease).awaits_slot for lease in leases)

    async def store(self, io: IO, lease: Lease, entry: Entry, life: float, grace: float, overtaken: bool) -> bool:
        """End the lease with its result. Those who wait in this process get that even if the store does not."""
        if overtaken:
            life, grace = min(life or _HAND_OVER_FOR, _HAND_OVER_FOR), 0.0
        entry.fresh_for, entry.life, entry.token = life, 0.0 if life == math.inf else life, lease.token or b""
        entry.cost, entry.stamps, entry.epoch = monotonic() - lease.began, lease.stamps, lease.epoch
        ms, meta = None if life == math.inf else int((life + grace) * 1000), entry.meta(entry.token, grace)
        if not life:
            await self.end(io, lease, "drop", Loaded(entry, meta, int(grace * 1000) + 1))
            return False
        how: Ending = "missing" if entry.raises else "hand over" if overtaken else "value"
        return await self.end(io, lease, how, Loaded(entry, meta, ms), entry.data, ms, meta) and not overtaken

    async def end(
        self, io: IO, lease: Lease, how: Ending, result: FlightResult = None, data: bytes = b"", ms: int | None = None,
        meta: bytes = b"",
    ) -> bool:  # fmt: skip
        if lease.ended:
            return False
        lease.ended = True
        lease.ends = monotonic() + _UPLOAD_TIME  # it is renewed for as long as a large value travels
        if lease.flight:
            lease.flight.loading = False  # the wake-up that our own store causes is no invalidation
        if how == "uncacheable":
            ms = ms or int(_UNCACHEABLE_FOR * 1000)
            if not (lease.flight and lease.flight.awaited) and not self.missing_quota.take(_UNCACHEABLE_FOR):
                how = "drop"
        try:
            done = lease.token is not None and await lease.store.end(
                io, lease.key, lease.token, how, data, ms, meta, lease.is_write
            )
        except BaseException as error:
            self.abandon(lease, result)
            if isinstance(error, StoreDown):
                return False
            raise
        self._settle(lease, result)
        return done

    def abandon(self, lease: Lease, result: FlightResult = None) -> None:
        """End it without I/O. Doing so twice does no harm."""
        if not lease.settled:
            lease.ended = True
            if lease.token:
                self.release_later(lease.store, lease.key, lease.token)
                self.asking.pop(lease.token, None)
            self._settle(lease, result)
            self.flights.abandon(lease.key, lease)

    def release_later(self, store: Store, key: str, token: bytes) -> None:
        if len(self.unreleased) < _MAX_UNRELEASED:
            self.unreleased[token] = unreleased = _Unreleased(self.unreleased, store, key, token)
            self.watchdog.keep(unreleased)

    def free_slots(self, lease: Lease) -> None:
        if lease.cap:
            lease.cap.leave(lease)
        if lease.fleet_slot:
            self.watchdog.kept.discard(lease.fleet_slot)

    def _lapsed(self, lease: Lease) -> None:
        if lease.flight:
            self.flights.finish(lease.flight, None)
        if lease.claimed:  # its `set` may never come
            self.free_slots(lease)

    def _settle(self, lease: Lease, result: FlightResult) -> None:
        self.watchdog.kept.discard(lease)
        self.free_slots(lease)
        if lease.flight:
            self.flights.finish(lease.flight, result)
        lease.settled, lease.flight = True, None
