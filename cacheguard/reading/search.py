"""The first half of a guarded read: ask one store until there is a value to serve, or a lease to load under."""

import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..entry import CLAIM, COOLING, UNCACHEABLE, Entry, Found, copy_exception
from ..errors import StoreDown
from ..interruptions import reraise_interruption
from ..local import MISS
from ..process import new_token
from ..stores.base import Mode, Store
from ..waiting import IO, Slots
from .copies import keep_copy
from .job import Job, NoValue
from .leases import PATIENCE, Lease, holding, lease_ms
from .stamps import current_epoch, is_suspect, provisional, stamp, stamps_stand
from .waits import GIVE_UP, wait_for

if TYPE_CHECKING:
    from .reader import Reader


class Search:
    __slots__ = ("reader", "io", "job", "store", "token", "began", "asked_at", "waited", "unsure", "slots", "epoch")

    def __init__(self, reader: "Reader", io: IO, job: Job, store: Store) -> None:
        self.reader, self.io, self.job, self.store = reader, io, job, store
        self.token = self._new_token()
        self.began = self.asked_at = monotonic()
        self.waited = False
        self.unsure = False  # the store may have granted a lease that no Lease stands for yet
        self.slots: Slots | None = None
        self.epoch = b""
        job.search = self

    def _new_token(self) -> bytes:
        return new_token() if self.job.patience is None else CLAIM + new_token()[1:]

    def clean_up(self) -> None:
        """Give up whatever no Lease has taken over. Doing so twice does no harm."""
        self.reader.asking.pop(self.token, None)
        if self.slots:
            self.slots.leave(self.token)
            self.slots = None
        if self.unsure:
            self.reader.watchdog.abandon(self.store, self.job.key, self.token)
            self.unsure = False

    async def run(self) -> Any:
        """The value, or a Lease. MISS, if the job only peeks."""
        try:
            return await self._run()
        finally:
            self.clean_up()

    async def steal(self, mode: Mode) -> Lease:
        """The lease for a write-through. The caller cleans up."""
        found, job = await self.ask(mode, b""), self.job
        job.lease = lease = Lease(self.store, job.key, self.token, job.source.policy.load_timeout)
        self.unsure = False
        self.reader.watchdog.keep(lease)
        await stamp(self.io, self.reader.revisions, job, lease, found.epoch)
        return lease

    async def _run(self) -> Any:
        job, policy = self.job, self.job.source.policy
        # Other processes' invalidations do not reach the spare store, so there only a failure excuses an old value.
        stale = policy.stale if self.store is self.reader.store else 0.0
        found = await (self._ask_together() if job.mode == "need" else self.ask(job.mode, b""))
        while not found.granted:
            entry, value = await self.open(found)
            mode: Mode = "need"
            job.old, job.suspect = None, bool(entry and entry.suspect)
            if entry:
                if self.waited and entry.fresh_for > 0 or not self._is_due(entry):
                    if policy.local and self.store is self.reader.store:
                        keep_copy(self.reader.local, self.store, job, entry, value, self.asked_at, found.lease)
                    return self._serve(entry, value)
                job.old = (entry, value, self.asked_at)
                cooling = found.lease == COOLING and entry.fresh_for > -policy.grace
                if entry.suspect and not cooling:
                    if job.mode != "peek" and not found.holder and not self._may_reload():
                        return self._serve(entry, value)
                elif cooling or entry.fresh_for > -stale:  # good enough, while one caller refreshes it
                    if cooling or found.holder or job.mode == "peek":
                        return self._serve(entry, value)
                    mode = "try"
            if job.mode == "peek":
                return MISS
            if found.holder:
                outcome = await self._meet(found.holder, found)
                if type(outcome) is Found:
                    found = outcome
                    continue
                if type(outcome) is Entry:
                    return self._serve(outcome, self.reader.results.decode(job, outcome))
                if outcome is not None:
                    return outcome
            found = await self.ask(mode, found.identity)
        return await self._use_lease(found)

    def _may_reload(self) -> bool:
        """Take a slot under the outage's cap. Past it a suspect value is served, so that a failover is no avalanche."""
        if self.slots or self.job.source.policy.strong or self.job.lead is not None:
            return True  # the gate lets it queue
        if any(not lease.ended for lease in holding.get()):
            return True  # or the old value would become part of a fresh one
        self.slots = self.reader.gate.outage_slots
        return self.slots.enter(self.token)

    def _is_due(self, entry: Entry) -> bool:
        return entry.fresh_for <= entry.refresh_ahead(self.reader.local.pinned(self.job.key), self.job.lead)

    async def _meet(self, holder: bytes, found: Found) -> Found | Entry | Lease | None:
        """Another load holds the lease. Gives its result, the store's next answer, or leave to load beside it."""
        job = self.job
        self.clean_up()
        if await self.reader.watchdog.release_abandoned(self.io, holder):
            return None
        if not self.io.is_async and self.reader.asking.get(holder) == threading.get_ident():
            return await self._beside(holder, found)  # we are in a signal handler, above the call that got the lease
        ours = next((lease for lease in holding.get() if lease.token == holder), None)
        overdue = holder[:1] == CLAIM and job.patience is None and monotonic() >= self.began + PATIENCE
        if overdue or (ours and ours.claimed):
            return await self.ask("oust", found.identity)
        if ours or (found.meta == UNCACHEABLE and job.may_be_unshared):
            return await self._beside(holder, found)
        job.source.counts.waits += not self.waited
        self.waited = True
        result = await wait_for(self, holder, found.identity)
        if result is GIVE_UP:
            return await self._beside(holder, found)
        if isinstance(result, Exception):
            self.reader.count(job, "collapsed")
            raise NoValue(copy_exception(result))
        # A tag's invalidation leaves the lease standing, so each waiter checks the result for itself.
        if type(result) is Entry and (
            (result.stamps and not await self._stamps_stand(result)) or await self._is_suspect(result)
        ):
            return None
        return result

    async def _use_lease(self, found: Found) -> Any:
        job, reader, policy = self.job, self.reader, self.job.source.policy
        job.source.counts.leases += 1
        if found.data is None:
            job.old = None
        job.lease = lease = Lease(self.store, job.key, self.token, policy.load_timeout)
        lease.slots, self.slots, self.unsure = self.slots, None, False
        if found.fence:
            lease.fence = self.asked_at + found.fence / 1000
        lease.lead(reader.flights, lease)
        reader.watchdog.keep(lease)
        if job.tags or policy.strong:
            try:
                await stamp(self.io, reader.revisions, job, lease, found.epoch)
            except StoreDown:
                await reader.results.end(self.io, lease, "release")
                raise
            if lease.stamps is None:  # a strong key that is being updated
                await reader.results.end(self.io, lease, "release")
                job.lease = lease = Lease(self.store, job.key, None, policy.load_timeout)
        else:
            lease.epoch = provisional(self.store, found.epoch)
        if job.old and policy.background and job.may_defer and lease.token and job.old[0].fresh_for > -policy.stale:
            if (
                not job.suspect
                and (self.store is reader.store or job.old[0].fresh_for > 0)
                and reader.defer(self.io, job, lease)
            ):
                job.lease = None
                return self._serve(job.old[0], job.old[1])
        reader.count(job, "miss")
        return lease

    async def _beside(self, holder: bytes, found: Found) -> Lease:
        """A caller that gets and sets borrows the holder's lease, so that an invalidation still wins."""
        job, timeout = self.job, self.job.source.policy.load_timeout
        lease = Lease(self.store, job.key, None if job.patience is None else holder, timeout)
        if lease.token:
            await stamp(self.io, self.reader.revisions, job, lease, found.epoch)
        self.reader.count(job, "miss")
        return lease

    def _serve(self, entry: Entry, value: Any) -> Any:
        job = self.job
        job.fresh_for = entry.fresh_for
        self.reader.count(job, "collapsed" if self.waited else "hit" if entry.fresh_for > 0 else "stale")
        if entry.raises or job.is_missing(value):
            job.source.counts.missing += 1
        if entry.raises:
            raise value
        return value

    async def ask(self, mode: Mode, over: bytes, again: bool = True) -> Found:
        job, self.asked_at, self.unsure = self.job, monotonic(), mode != "peek"
        self.reader.asking[self.token] = threading.get_ident()
        try:
            found = await self.store.read(
                self.io, job.key, mode, self.token, lease_ms(job.source.policy.load_timeout), over
            )
        except StoreDown as down:
            self.unsure &= down.sent
            if not (down.broken and again):
                raise
            self.clean_up()
            self.token = self._new_token()
            return await self.ask(mode, over, again=False)
        self.unsure, self.epoch = found.granted, found.epoch
        return found

    async def _ask_together(self) -> Found:
        if self.store is self.reader.spare:
            return await self.ask("need", b"")
        found = await self.reader.questions.ask(self.io, self.job.key, self)
        self.epoch = found.epoch
        return found

    async def open(self, found: Found) -> tuple[Entry | None, Any]:
        """The entry and its value, if it still counts and can be read."""
        job, policy = self.job, self.job.source.policy
        # A bare value may have lost its meta to eviction. It must not pass for fresh longer than `stale` allows.
        entry = Entry.parse(found, policy.grace - policy.stale)
        if entry is None or ((entry.stamps or job.tags or policy.strong) and not await self._stamps_stand(entry)):
            return None, None
        if entry.epoch and await self._is_suspect(entry):
            entry.suspect, entry.fresh_for = True, min(entry.fresh_for, 0.0)
        try:
            return entry, self.reader.results.decode(job, entry)
        except Exception as error:
            reraise_interruption(error)
            message = "A stored value of %s cannot be read, and is loaded again: %r"
            self.reader.quiet.warn(f"decode {job.source.name}", message, job.source.name, error)
            return None, None

    async def _is_suspect(self, entry: Entry) -> bool:
        if entry.epoch == self.epoch and not entry.stamps:
            return False
        current = await current_epoch(
            self.io, self.store, self.reader.revisions, self.job.key, self.epoch, entry.stamps or ()
        )
        return is_suspect(entry.epoch, current)

    async def _stamps_stand(self, entry: Entry) -> bool:
        return await stamps_stand(self.io, self.store, self.reader.revisions, self.job, entry)
