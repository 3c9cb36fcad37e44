"""The guarded read, top to bottom. Its callers have already tried the local tier.

    find:  store -> a value to serve | another's lease, to wait for | our own lease
    load (loader.py):  gate -> source -> store the result if the lease still stands -> wake the waiters

While Redis is away, the same path runs on a spare store in this process.
"""

import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from ..breaker import Breaker
from ..codecs import Codec
from ..counters import Counters
from ..entry import BARE, CLAIM, COOLING, LEASED, UNCACHEABLE, Entry, Found, copy_exception
from ..errors import StoreDown, Unavailable
from ..flights import Flights, Questions
from ..keys import OURS, digest
from ..local import MISS, LocalTier
from ..policy import Policy
from ..stores.base import Mode, Store
from ..stores.memory import MemoryStore
from ..threads import Clock, PerProcess, Quiet
from ..waiting import IO, Signal
from .background import Background
from .copies import keep_copy
from .gate import Gate
from .host import Host
from .job import Job, Source, Unshared
from .leases import LEASE, PATIENCE, Lease, Watchdog, holding, in_cycle, lease_ms, new_token
from .loader import Loader
from .results import Results
from .stamps import Revisions, StoreRevisions, stamps_stand, take_stamps

_SPARE_BYTES = 80 * 2**20  # room for the largest value


class Reader(PerProcess):
    def __init__(
        self,
        store: Store,
        host: Host,
        clock: Clock,
        namespace: str,
        local_bytes: int,
        outage_loads: int,
        revisions: Any,
    ) -> None:
        self.store, self.host, self.clock, self.namespace = store, host, clock, namespace
        self.spare = MemoryStore(_SPARE_BYTES, clock)
        self.counters = Counters()
        self.local = LocalTier(local_bytes, self.counters)
        self.flights, self.watchdog, self.background = Flights(), Watchdog(), Background(host)
        self.revisions: Revisions = revisions(self.watchdog) if revisions else StoreRevisions(store, self.watchdog)
        self.gate = Gate(store, self.spare, self.watchdog, host, namespace, outage_loads)
        self.results = Results(self.spare, self.flights, self.watchdog, self.revisions, clock)
        self.loader = Loader(store, self.spare, self.gate, self.results, self.local, self.counters)
        self.breakers: dict[tuple[str, Any], Breaker] = {}
        self._questions = Questions()
        self._sources: dict[tuple[str, Policy], Source] = {}
        self.on_first_read: Callable[[], None] = lambda: None
        self.quiet = Quiet()
        store.on_wake = self.spare.on_wake = self.flights.wake
        store.has_waiters = self.flights.has_waiters
        store.on_flush, store.on_recovery = self.local.clear, self.spare.clear
        super().__init__()

    def _start_afresh(self) -> None:
        self._has_read = False

    def tag_key(self, name: str, kind: str = "tag") -> str:
        return f"{OURS}tag:{self.namespace}:{kind}:{name if len(name) <= 200 else digest(name)}"

    def source(self, name: str, policy: Policy, codec: Codec) -> Source:
        source = self._sources.get((name, policy))
        if source is None:
            rule = policy.breaker
            breaker = self.breakers.setdefault((name, rule), Breaker(rule, self.clock)) if rule else None
            counts, missing = self.counters.of(policy.name, name), (*policy.missing, *self.host.missing)
            if len(self._sources) >= 2000:
                self._sources.clear()
            source = self._sources[name, policy] = Source(name, policy, codec, counts, breaker, missing)
        return source if source.codec is codec else source._replace(codec=codec)

    async def read(self, io: IO, job: Job) -> Any:
        try:
            result = await self.find(io, job)
        except NoValue as no:
            return await self.loader.without_load(io, job, no.error)
        return await self.loader.load(io, job, result) if type(result) is Lease else result

    async def find(self, io: IO, job: Job) -> Any:
        """The value, or a Lease under which to load it. MISS, if the job only peeks."""
        if not self._has_read:
            self._has_read = True
            self.on_first_read()
        policy = job.source.policy
        self.counters.keys.count(job.key, 1, job.url)
        if self.host.uncommitted():
            job.mode = "peek"
            found = MISS if job.tags else await self._find_anywhere(io, job)
            return self._miss(job, Lease(self.store, job.key, None, policy.load_timeout)) if found is MISS else found
        return await self._find_anywhere(io, job)

    async def _find_anywhere(self, io: IO, job: Job) -> Any:
        try:
            return await self._find(io, job, self.store)
        except StoreDown as down:
            job.outage = down.outage
            job.source.counts.outage_reads += 1
        if job.source.policy.strong:
            return self._miss(job, Lease(self.spare, job.key, None, job.source.policy.load_timeout))
        return await self._find(io, job, self.spare)

    async def _find(self, io: IO, job: Job, store: Store) -> Any:
        policy, key, token = (
            job.source.policy,
            job.key,
            new_token() if job.patience is None else CLAIM + new_token()[1:],
        )
        mode, over, began, waited = job.mode, b"", monotonic(), False
        asked_at = began
        found = await (
            self._ask_together(io, job, store, token)
            if mode == "need"
            else self._ask(io, job, store, mode, token, over)
        )
        while not found.granted:
            entry, value = await self._open(io, job, store, found)
            mode, over = "need", (found.lease or b"") if found.data is None else (found.meta or BARE)
            if entry:
                if entry.fresh_for > (0 if waited else entry.refresh_ahead(self.local.pinned(key), job.lead)):
                    if policy.local and store is self.store:
                        keep_copy(self.local, store, job, entry, value, asked_at, found.lease)
                    return self._serve(job, entry, value, waited)
                job.old = (entry, value, asked_at)
                cooling = found.lease == COOLING and entry.fresh_for > -policy.grace
                if entry.fresh_for > -policy.stale or cooling:
                    if found.holder or cooling or job.mode == "peek":
                        return self._serve(job, entry, value, waited)
                    mode = "try"
            else:
                job.old = None
            if job.mode == "peek":
                return MISS
            if holder := found.holder:
                ours = next((lease for lease in holding.get() if lease.token == holder), None)
                impatient = holder[:1] == CLAIM and job.patience is None and monotonic() >= began + PATIENCE
                if impatient or (ours and ours.claimed):
                    mode = "oust"
                elif ours or (found.meta == UNCACHEABLE and job.may_be_unshared):
                    return await self._beside(io, job, store, holder)
                else:
                    job.source.counts.waits += not waited
                    waited = True
                    result = await self._wait(io, job, store, holder, token, over, began)
                    if result is _GIVE_UP:
                        return await self._beside(io, job, store, holder)
                    if isinstance(result, Exception):
                        self._count(job, "collapsed")
                        raise NoValue(copy_exception(result))
                    if isinstance(result, Entry):
                        if not result.stamps or await stamps_stand(io, store, self.revisions, job, result):
                            return self._serve(job, result, self.results.decode(job, result), waited)
                    elif result:
                        asked_at, found = result
                        continue
            asked_at, found = monotonic(), await self._ask(io, job, store, mode, token, over)

        if found.data is None:
            job.old = None
        lease = await self._hold(io, job, store, token, asked_at, found)
        old = job.old
        if old and policy.background and job.may_defer and old[0].fresh_for > -policy.stale and lease.token:
            if self._defer(io, job, lease):
                return self._serve(job, old[0], old[1], waited)
        return self._miss(job, lease)

    async def _ask_together(self, io: IO, job: Job, store: Store, token: bytes) -> Found:
        if store is self.spare:
            return await self._ask(io, job, store, "need", token, b"")
        questions, batch, shared = self._questions, None, None
        if turn := questions.begin(io, job.key):
            await questions.wait(io, job.key, turn)
            if (batch := turn.batch) is None:
                return turn.found or await self._ask(io, job, store, "need", token, b"")
        try:
            shared = found = await self._ask(io, job, store, "need", token, b"")
            if batch and found.granted:
                shared = found._replace(granted=False, lease=LEASED + token)
            return found
        finally:
            questions.end(io, job.key, batch, shared)

    async def _ask(self, io: IO, job: Job, store: Store, mode: Mode, token: bytes, over: bytes) -> Found:
        try:
            return await store.read(io, job.key, mode, token, lease_ms(job.source.policy.load_timeout), over)
        except BaseException as error:
            if not isinstance(error, StoreDown) or error.sent:
                self.watchdog.abandon(store, job.key, token)
            raise

    async def _open(self, io: IO, job: Job, store: Store, found: Found) -> tuple[Entry | None, Any]:
        """The entry and its value, if it still counts and can be read."""
        policy = job.source.policy
        # A bare value may have lost its meta to eviction. It must not pass for fresh longer than `stale` allows.
        entry = Entry.parse(found, policy.grace - policy.stale)
        if entry is None:
            return None, None
        if (entry.stamps or job.tags or policy.strong) and not await stamps_stand(
            io, store, self.revisions, job, entry
        ):
            return None, None
        try:
            return entry, self.results.decode(job, entry)
        except Exception as error:
            name = job.source.name
            self.quiet.warn(
                f"decode {name}", "A stored value of %s cannot be read, and is loaded again: %r", name, error
            )
            return None, None

    async def _wait(
        self, io: IO, job: Job, store: Store, holder: bytes, token: bytes, over: bytes, began: float
    ) -> Any:
        """Wait for another's lease. Gives its result, the store's next answer, None to ask again, or _GIVE_UP."""
        policy, started = job.source.policy, monotonic()
        patience = policy.wait if job.patience is None else job.patience
        deadline = math.inf if patience is None else began + patience
        held = [lease for lease in holding.get() if not lease.ended]
        # A caller that holds leases itself comes up for air, to see whether the load that it waits for waits for it.
        until = min(deadline, started + (min(0.1 + started - began, 1) if held else policy.load_timeout + LEASE))
        if holder[:1] == CLAIM and job.patience is None:
            until = min(until, began + PATIENCE)
        flight, leading = self.flights.join(job.key, holder)
        unheard, flight.awaited = not flight.awaited, True
        try:
            if leading:
                flight.thread = flight.thread or (threading.get_ident() if io.is_async else None)
                if answer := await self._watch(io, job, store, flight, token, over, until):
                    return answer
            elif flight.thread == threading.get_ident() and not io.is_async:
                return _GIVE_UP  # blocking here would block the loop that runs the load
            else:
                if unheard:  # an invalidation of our own process's load is announced too
                    store.wakes(job.key)
                if await io.wait(flight.done, until - started):
                    return flight.result
        finally:
            job.source.counts.wait_seconds += monotonic() - started
            if leading:
                self.flights.finish(flight, None)
        if monotonic() < deadline:
            return _GIVE_UP if held and await in_cycle(io, store, held, holder) else None
        if job.patience is not None:
            return _GIVE_UP
        job.source.counts.refused += 1
        return Unavailable(f"Another load of {job.source.name} took longer than this policy's wait.")

    async def _watch(
        self, io: IO, job: Job, store: Store, flight: Any, token: bytes, over: bytes, until: float
    ) -> tuple[float, Found] | None:
        """Wait for another process on behalf of all callers in this one. None once it is `until`."""
        pause = 0.002
        while True:
            # Listen first and read second, so that the end of the lease cannot fall between the two.
            flight.woken, announced = Signal(), store.wakes(job.key)
            asked_at, found = monotonic(), await self._ask(io, job, store, "need", token, over)
            if found.holder != flight.token or (found.data is not None and (found.meta or BARE) != over):
                entry = None if found.granted else Entry.parse(found)
                if entry and entry.fresh_for > 0 and found.meta not in (None, over) and not job.source.policy.strong:
                    self.flights.finish(flight, entry if (await self._open(io, job, store, found))[0] else None)
                return asked_at, found
            pause = min(pause * 1.5, 0.05)  # only where there is no pub/sub
            if until <= monotonic():
                return None
            await io.wait(
                flight.woken, min(found.lease_ttl / 1000 + 0.002 if announced else pause, until - monotonic())
            )

    async def _hold(self, io: IO, job: Job, store: Store, token: bytes, asked_at: float, found: Found) -> Lease:
        policy = job.source.policy
        job.source.counts.leases += 1
        lease = Lease(store, job.key, token, policy.load_timeout)
        lease.on_loss = self._lost
        if found.fence:
            lease.fence = asked_at + found.fence / 1000
        lease.flight = flight = self.flights.join(job.key, token)[0]  # a quick waiter may have opened it
        flight.loading, flight.thread = True, threading.get_ident() if io.is_async else None
        self.watchdog.keep(lease)
        if job.tags or policy.strong:
            try:
                lease.stamps = await take_stamps(io, store, self.revisions, job, policy.load_timeout)
            finally:
                if lease.stamps is None:
                    await self.results.end(io, lease, "release")
            if lease.stamps is None:
                return Lease(store, job.key, None, policy.load_timeout)
        return lease

    async def _beside(self, io: IO, job: Job, store: Store, holder: bytes) -> Lease:
        """Load beside the holder. A caller that gets and sets borrows its lease, so that an invalidation still wins."""
        lease = Lease(store, job.key, None if job.patience is None else holder, job.source.policy.load_timeout)
        if lease.token and job.tags:
            lease.stamps = await take_stamps(io, store, self.revisions, job, job.source.policy.load_timeout)
        return self._miss(job, lease)

    def _lost(self, lease: Lease) -> None:
        if lease.flight and not lease.ended:
            self.flights.finish(lease.flight, None)

    def _defer(self, io: IO, job: Job, lease: Lease) -> bool:
        detached = job.in_background(io)
        if detached is None:
            return False
        twin, twin_io = detached
        twin.old, twin.may_defer = job.old, False
        if lease.flight and not twin_io.is_async:
            lease.flight.thread = None

        async def refresh() -> None:
            try:
                again = await self.find(twin_io, twin) if lease.ended else lease  # after its task was cancelled
                if type(again) is Lease:
                    await self.loader.load(twin_io, twin, again)
            except Exception as error:
                if not isinstance(error, (Unshared, Unavailable, *job.source.missing)):
                    self.loader.log_failure(job, error)

        return self.background.start(twin_io, refresh)

    def _serve(self, job: Job, entry: Entry, value: Any, waited: bool) -> Any:
        job.fresh_for = entry.fresh_for
        self._count(job, "collapsed" if waited else "hit" if entry.fresh_for > 0 else "stale")
        if entry.raises or job.is_missing(value):
            job.source.counts.missing += 1
        if entry.raises:
            raise value
        return value

    def _miss(self, job: Job, lease: Lease) -> Lease:
        self._count(job, "miss")
        return lease

    def _count(self, job: Job, outcome: str) -> None:
        job.outcome, counts = outcome, job.source.counts
        if outcome == "hit":
            counts.store_hits += 1
        elif outcome == "stale":
            counts.stale += 1
        else:
            self.counters.keys.count(job.key, 0).misses += 1
            if outcome == "miss":
                counts.misses += 1
            else:
                counts.collapsed += 1


_GIVE_UP: Any = object()


class NoValue(Exception):
    """The load that this caller waited for failed, or took too long."""

    def __init__(self, error: Exception) -> None:
        self.error = error
