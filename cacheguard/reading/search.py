"""The first half of a guarded read: ask one store until there is a value to serve, or a lease to load under."""

from time import monotonic
from typing import TYPE_CHECKING, Any

from ..entry import CLAIM, COOLING, LEASED, UNCACHEABLE, Entry, Found, copy_exception
from ..errors import StoreDown
from ..local import MISS
from ..process import new_token
from ..stores.base import Mode, Store
from ..waiting import IO
from .copies import keep_copy
from .job import Job, NoValue
from .leases import PATIENCE, Lease, holding, lease_ms
from .stamps import stamps_stand, take_stamps
from .waits import GIVE_UP, wait_for

if TYPE_CHECKING:
    from .reader import Reader


class Search:
    __slots__ = ("reader", "io", "job", "store", "token", "began", "asked_at", "waited")

    def __init__(self, reader: "Reader", io: IO, job: Job, store: Store) -> None:
        self.reader, self.io, self.job, self.store = reader, io, job, store
        self.token = new_token() if job.patience is None else CLAIM + new_token()[1:]
        self.began = self.asked_at = monotonic()
        self.waited = False

    async def run(self) -> Any:
        """The value, or a Lease. MISS, if the job only peeks."""
        job, policy = self.job, self.job.source.policy
        found = await (self._ask_together() if job.mode == "need" else self.ask(job.mode, b""))
        while not found.granted:
            entry, value = await self.open(found)
            mode: Mode = "need"
            job.old = None
            if entry:
                if self.waited and entry.fresh_for > 0 or not self._is_due(entry):
                    if policy.local and self.store is self.reader.store:
                        keep_copy(self.reader.local, self.store, job, entry, value, self.asked_at, found.lease)
                    return self._serve(entry, value)
                job.old = (entry, value, self.asked_at)
                cooling = found.lease == COOLING and entry.fresh_for > -policy.grace
                if cooling or entry.fresh_for > -policy.stale:  # good enough, while one caller refreshes it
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

    def _is_due(self, entry: Entry) -> bool:
        return entry.fresh_for <= entry.refresh_ahead(self.reader.local.pinned(self.job.key), self.job.lead)

    async def _meet(self, holder: bytes, found: Found) -> Found | Entry | Lease | None:
        """Another load holds the lease. Gives its result, the store's next answer, or leave to load beside it."""
        job = self.job
        ours = next((lease for lease in holding.get() if lease.token == holder), None)
        overdue = holder[:1] == CLAIM and job.patience is None and monotonic() >= self.began + PATIENCE
        if overdue or (ours and ours.claimed):
            return await self.ask("oust", found.identity)
        if ours or (found.meta == UNCACHEABLE and job.may_be_unshared):
            return await self._beside(holder)
        job.source.counts.waits += not self.waited
        self.waited = True
        result = await wait_for(self, holder, found.identity)
        if result is GIVE_UP:
            return await self._beside(holder)
        if isinstance(result, Exception):
            self.reader.count(job, "collapsed")
            raise NoValue(copy_exception(result))
        # A tag's invalidation leaves the lease standing, so each waiter checks the result for itself.
        if type(result) is Entry and result.stamps and not await self._stamps_stand(result):
            return None
        return result

    async def _use_lease(self, found: Found) -> Any:
        job, reader, policy = self.job, self.reader, self.job.source.policy
        job.source.counts.leases += 1
        if found.data is None:
            job.old = None
        lease = Lease(self.store, job.key, self.token, policy.load_timeout)
        if found.fence:
            lease.fence = self.asked_at + found.fence / 1000
        lease.lead(reader.flights, self.io)
        reader.watchdog.keep(lease)
        if job.tags or policy.strong:
            try:
                lease.stamps = await take_stamps(self.io, self.store, reader.revisions, job, policy.load_timeout)
            finally:
                if lease.stamps is None:
                    await reader.results.end(self.io, lease, "release")
            if lease.stamps is None:  # a strong key that is being updated
                lease = Lease(self.store, job.key, None, policy.load_timeout)
        if job.old and policy.background and job.may_defer and lease.token and job.old[0].fresh_for > -policy.stale:
            if reader.defer(self.io, job, lease):
                return self._serve(job.old[0], job.old[1])
        reader.count(job, "miss")
        return lease

    async def _beside(self, holder: bytes) -> Lease:
        """A caller that gets and sets borrows the holder's lease, so that an invalidation still wins."""
        job, timeout = self.job, self.job.source.policy.load_timeout
        lease = Lease(self.store, job.key, None if job.patience is None else holder, timeout)
        if lease.token and job.tags:
            lease.stamps = await take_stamps(self.io, self.store, self.reader.revisions, job, timeout)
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

    async def ask(self, mode: Mode, over: bytes) -> Found:
        job, self.asked_at = self.job, monotonic()
        try:
            return await self.store.read(
                self.io, job.key, mode, self.token, lease_ms(job.source.policy.load_timeout), over
            )
        except BaseException as error:
            if not isinstance(error, StoreDown) or error.sent:
                self.reader.watchdog.abandon(self.store, job.key, self.token)
            raise

    async def _ask_together(self) -> Found:
        if self.store is self.reader.spare:
            return await self.ask("need", b"")
        io, key, questions, batch, shared = self.io, self.job.key, self.reader.questions, None, None
        if turn := questions.begin(io, key):
            await questions.wait(io, key, turn)
            if (batch := turn.batch) is None:
                return turn.found or await self.ask("need", b"")
        try:
            shared = found = await self.ask("need", b"")
            if batch and found.granted:
                shared = found._replace(granted=False, lease=LEASED + self.token)
            return found
        finally:
            questions.end(io, key, batch, shared)

    async def open(self, found: Found) -> tuple[Entry | None, Any]:
        """The entry and its value, if it still counts and can be read."""
        job, policy = self.job, self.job.source.policy
        # A bare value may have lost its meta to eviction. It must not pass for fresh longer than `stale` allows.
        entry = Entry.parse(found, policy.grace - policy.stale)
        if entry is None or ((entry.stamps or job.tags or policy.strong) and not await self._stamps_stand(entry)):
            return None, None
        try:
            return entry, self.reader.results.decode(job, entry)
        except Exception as error:
            message = "A stored value of %s cannot be read, and is loaded again: %r"
            self.reader.quiet.warn(f"decode {job.source.name}", message, job.source.name, error)
            return None, None

    async def _stamps_stand(self, entry: Entry) -> bool:
        return await stamps_stand(self.io, self.store, self.reader.revisions, self.job, entry)
