"""Ends a lease: decides how long a result lives, stores it, and hands it to this process's waiters."""

import heapq
import math
import threading
from time import monotonic
from typing import Any

from ..entry import Entry, dump_exception, load_exception
from ..errors import SerializationError, StoreDown
from ..flights import Flights
from ..interruptions import reraise_interruption
from ..process import PerProcess, new_token, randomness
from ..stores.base import Ending, Store
from ..threads import Clock
from ..waiting import IO
from .job import Job
from .leases import Lease, Watchdog
from .stamps import Revisions, take_stamps

MAX_VALUE = 64 * 2**20
MAX_MISSING = 10_000  # "not found" and "uncacheable" entries that one process keeps in the store at a time
OUTAGE_LIFE = 1.0
UNCACHEABLE_FOR = 60.0
_UPLOAD_TIME = 120.0


class Results(PerProcess):
    def __init__(self, spare: Store, flights: Flights, watchdog: Watchdog, revisions: Revisions, clock: Clock) -> None:
        self._spare, self._flights, self._watchdog = spare, flights, watchdog
        self._revisions, self._clock = revisions, clock
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._missing_ends: list[float] = []

    clear = _start_afresh

    @staticmethod
    def encode(job: Job, value: Any, raises: bool = False) -> tuple[Entry, Any]:
        """The stored form, and the value as every later caller will get it."""
        source = job.source
        try:
            data = dump_exception(value, source.codec) if raises else source.codec.dumps(value)
            if len(data) <= MAX_VALUE:
                return Entry(data, 0.0, raises=raises), value if raises else source.codec.loads(data)
        except Exception as error:
            reraise_interruption(error)
            raise SerializationError(
                f"The {type(value).__name__} from {source.name} cannot be stored: {error}"
            ) from error
        raise SerializationError(
            f"The value from {source.name} is {len(data):,} bytes, over the limit of {MAX_VALUE:,}. "
            "A long list can be stored with page_size."
        )

    @staticmethod
    def decode(job: Job, entry: Entry) -> Any:
        source = job.source
        return (
            load_exception(entry.data, source.codec, source.missing) if entry.raises else source.codec.loads(entry.data)
        )

    async def store(self, io: IO, job: Job, lease: Lease, entry: Entry, missing: bool) -> bool:
        """True if the entry is now in the store. A lost lease or a dead store never fails the caller."""
        life, grace = self._lifetime(job, lease, missing)
        entry.fresh_for, entry.life = life, 0.0 if life == math.inf else life
        entry.cost, entry.stamps, entry.epoch = monotonic() - lease.began, lease.stamps, lease.epoch
        ms = None if life == math.inf else int((life + grace) * 1000)
        how: Ending = "missing" if entry.raises else "value"
        if life < 0.001:
            how = "drop"
        elif job.tags and lease.token is not None:
            try:
                if await take_stamps(io, lease.store, self._revisions, job, ms and ms / 1000) != lease.stamps:
                    how = "release"
            except StoreDown:
                how = "release"
        meta = entry.meta(lease.token or new_token(), grace)
        data = b"" if how in ("drop", "release") else entry.data
        job.stored = await self.end(io, lease, how, entry, data, ms, meta) and how in ("value", "missing")
        job.fresh_for = life
        if not job.stored and how != "drop" and lease.token:
            job.source.counts.lost_leases += 1
        return job.stored

    async def end(
        self,
        io: IO,
        lease: Lease,
        how: Ending,
        result: Entry | Exception | None = None,
        data: bytes = b"",
        ms: int | None = None,
        meta: bytes = b"",
    ) -> bool:
        if lease.ended:
            return False
        lease.ended = True
        lease.ends = max(lease.ends, monotonic() + _UPLOAD_TIME)  # it is renewed for as long as a large value travels
        if lease.flight:
            lease.flight.loading = False  # the wake-up that our own store causes is no invalidation
        if how == "uncacheable":
            ms = int(UNCACHEABLE_FOR * 1000)
            if not (lease.flight and lease.flight.awaited) and not self._room_for_missing(UNCACHEABLE_FOR):
                how = "drop"
        try:
            done = lease.token is not None and await lease.store.end(io, lease.key, lease.token, how, data, ms, meta)
        except StoreDown:
            self.abandon(lease, result)
            return False
        except BaseException:
            self.abandon(lease, result)
            raise
        self._let_go(lease, result)
        return done

    def abandon(self, lease: Lease, result: Entry | Exception | None = None) -> None:
        """End it without I/O. The watchdog tells the store."""
        if not lease.settled:
            lease.ended = True
            if lease.token:
                self._watchdog.abandon(lease.store, lease.key, lease.token)
            self._let_go(lease, result)

    def _let_go(self, lease: Lease, result: Entry | Exception | None) -> None:
        self._watchdog.kept.discard(lease)
        if lease.slots:
            lease.slots.leave(lease.token)
        if lease.flight:
            self._flights.finish(lease.flight, result)
        lease.settled = True

    def _lifetime(self, job: Job, lease: Lease, missing: bool) -> tuple[float, float]:
        """How long the result is fresh, and how long it is kept after that."""
        policy = job.source.policy
        life, grace = math.inf if job.ttl is None else job.ttl, policy.grace
        if missing:
            life, grace = min(life, policy.missing_ttl), 0.0
        if life != math.inf:
            life *= 1 - policy.jitter * randomness.random()
        if lease.store is self._spare:
            # Other processes' invalidations cannot reach it here.
            life, grace = min(life, OUTAGE_LIFE), policy.stale_if_error if job.outage and not missing else 0.0
        if lease.fence is not None:
            life, grace = min(life, lease.fence - monotonic()), 0.0
        if missing and not (job.remember_missing and (lease.store is self._spare or self._room_for_missing(life))):
            life = 0.0
        return life, grace

    def _room_for_missing(self, life: float) -> bool:
        now = self._clock.now()
        with self._lock:
            ends = self._missing_ends
            while ends and ends[0] <= now:
                heapq.heappop(ends)
            if len(ends) >= MAX_MISSING:
                return False
            heapq.heappush(ends, now + life)
            return True
