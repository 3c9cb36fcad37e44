"""The guarded read. Its callers have already tried the local tier.

    search.py:  store -> a value to serve | another's lease, to wait for | our own lease
    loader.py:  gate -> source -> store the result if the lease still stands -> wake the waiters

While Redis is away, the same path runs on a spare store in this process.
"""

from collections.abc import Callable
from typing import Any

from ..breaker import Breaker
from ..codecs import Codec
from ..counters import Counters
from ..errors import StoreDown, Unavailable
from ..flights import Flights, Questions
from ..keys import OURS, digest
from ..local import MISS, LocalTier
from ..policy import Policy
from ..process import PerProcess, check_fork, unforked
from ..stores.base import Store
from ..stores.memory import MemoryStore
from ..threads import Clock, Quiet
from ..waiting import IO
from .background import Background
from .gate import Gate
from .host import Host
from .job import Job, NoValue, Source, Unshared
from .leases import Lease, Watchdog
from .loader import Loader
from .results import Results
from .search import Search
from .stamps import Revisions, StoreRevisions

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
        self.questions = Questions()
        self._sources: dict[tuple[str, Policy], Source] = {}
        self.on_first_read: Callable[[], None] = lambda: None
        self.quiet = Quiet()
        store.on_wake = self.spare.on_wake = self.flights.wake
        store.has_waiters = self.flights.has_waiters
        store.on_flush, store.on_recovery = self.local.clear, self.spare.clear
        super().__init__()

    def _start_afresh(self) -> None:
        self._has_read = False
        self.asking: dict[bytes, int] = {}  # the thread of each token that may be granted a lease just now
        self.spare.clear()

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
            try:
                result = await self.find(io, job)
            except NoValue as no:
                return await self.loader.without_load(io, job, no.error)
            return await self.loader.load(io, job, result) if type(result) is Lease else result
        except BaseException:
            self.clean_up(job)
            raise

    def clean_up(self, job: Job) -> None:
        """A signal handler can raise anywhere, in a `finally` too. This lets go of whatever the read still holds."""
        if job.search:
            job.search.clean_up()
            self.flights.abandon(job.key, job.search)
        if job.permit:
            job.permit.drop()
        if job.lease:
            self.results.abandon(job.lease)
            self.flights.abandon(job.key, job.lease)

    async def find(self, io: IO, job: Job) -> Any:
        """The value, or a Lease under which to load it. MISS, if the job only peeks."""
        if not unforked[0]:
            check_fork()
        if not self._has_read:
            self._has_read = True
            self.on_first_read()
        job.tally = self.counters.keys.count(job.key, 1, job.url)
        store: Store = self.store
        private = self.host.uncommitted()  # it may see what others have stored, unless its changes made that old
        if private:
            job.mode = "peek"
        found = MISS
        try:
            if not (private and job.tags):
                found = await Search(self, io, job, store).run()
        except StoreDown as down:
            job.outage, store = down.outage, self.spare
            job.source.counts.outage_reads += 1
            private = private or job.source.policy.strong
        if store is self.spare and not private:
            found = await Search(self, io, job, store).run()
        if found is MISS and private:
            self.count(job, "miss")
            return Lease(store, job.key, None, job.source.policy.load_timeout)
        job.search = None  # a circle of references would keep the value alive
        return found

    def defer(self, io: IO, job: Job, lease: Lease) -> bool:
        """Hand the refresh to the background. False if the caller must do it."""
        detached = job.in_background(io)
        if detached is None:
            return False
        twin, twin_io = detached
        twin.old, twin.tally, twin.may_defer = job.old, job.tally, False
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

    def count(self, job: Job, outcome: str) -> None:
        job.outcome, counts = outcome, job.source.counts
        if outcome == "hit":
            counts.store_hits += 1
        elif outcome == "stale":
            counts.stale += 1
        else:
            job.tally.misses += 1
            if outcome == "miss":
                counts.misses += 1
            else:
                counts.collapsed += 1
