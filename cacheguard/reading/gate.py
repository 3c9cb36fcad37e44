"""Decides whether a load may go to the source: the client's budget, the breaker, the rate and the concurrency."""

from time import monotonic

from ..errors import StoreDown, TooManyMisses, Unavailable
from ..keys import OURS, digest
from ..policy import Rate
from ..process import PerProcess, new_token
from ..stores.base import Store
from ..waiting import IO, Slots
from .host import Host
from .job import Job
from .leases import Place, Watchdog, holding


def is_nested() -> bool:
    """A load inside a load already has its slot under the outage's cap, and waiting for a second could deadlock."""
    return not all(lease.ended or (lease.claimed and not lease.slots) for lease in holding.get())


class Permit:
    """What a load holds while it runs. Giving it back twice does no harm."""

    probe = False
    place: Place | None = None

    def __init__(self, job: Job, watchdog: Watchdog, slots: Slots) -> None:
        self._breaker, self._watchdog, self._slots = job.source.breaker, watchdog, slots
        self.began = monotonic()

    def report(self, failed: bool) -> None:
        if self._breaker:
            self._breaker.record(monotonic() - self.began, failed, self.probe)

    async def give_back(self, io: IO) -> None:
        self.drop()
        if self.place:
            await self.place.leave(io)

    def drop(self) -> None:
        """Without I/O: its place in the fleet lapses."""
        self._slots.leave(self)
        if self.place:
            self._watchdog.kept.discard(self.place)


class Gate(PerProcess):
    def __init__(self, store: Store, spare: Store, watchdog: Watchdog, host: Host, namespace: str, loads: int) -> None:
        self._store, self._spare, self._watchdog, self._host = store, spare, watchdog, host
        self._namespace, self._outage_loads = namespace, loads
        super().__init__()

    def _start_afresh(self) -> None:
        self.outage_slots = Slots(self._outage_loads)

    async def enter(self, io: IO, job: Job, capped: bool) -> Permit:
        """Raises Unavailable if the load is refused."""
        source, slots = job.source, self.outage_slots
        job.permit = permit = Permit(job, self._watchdog, slots)
        policy, breaker = source.policy, source.breaker
        # Limits that an operator gave a named policy hold for all that use it together.
        group = f"{self._namespace}:{source.name if policy.name == 'default' else policy.name}"
        if policy.miss_budget and not job.old and (client := self._host.client(policy.client)) is not None:
            if wait := await self.spend(io, f"{OURS}misses:{group}:{digest(str(client))}", policy.miss_budget):
                raise TooManyMisses("This client has made too many uncached lookups.", wait)
        if breaker and breaker.retry_after:
            raise Unavailable(f"The breaker of {source.name} is open.", breaker.retry_after)
        if policy.rate and (wait := await self.spend(io, f"{OURS}rate:{group}", policy.rate)):
            raise Unavailable(f"{source.name} is over its rate of loads.", wait)
        try:
            if policy.max_loads:
                permit.place = await self._take_place(io, f"{OURS}loads:{group}", policy.max_loads, source.name)
                self._watchdog.keep(permit.place)
            if capped and not is_nested() and not slots.enter(permit):
                if not await slots.wait(io, permit, policy.load_timeout if policy.wait is None else policy.wait):
                    raise Unavailable("Redis is unavailable, and too many loads are queued.")
            if breaker and breaker.is_open:
                permit.probe = breaker.take_probe()
                if not permit.probe:
                    raise Unavailable(f"The breaker of {source.name} is open.", breaker.retry_after)
        except BaseException:
            await permit.give_back(io)
            raise
        permit.began = monotonic()
        return permit

    async def spend(self, io: IO, key: str, rate: Rate) -> float:
        """Use one unit of a rate: the fleet's, or this process's while Redis is away. 0, or the seconds to wait."""
        asked = (key, new_token().decode(), rate.amount, max(int(rate.seconds * 1000), 1))
        try:
            return await self._store.admit(io, *asked) / 1000
        except StoreDown:
            return await self._spare.admit(io, *asked) / 1000

    async def _take_place(self, io: IO, key: str, limit: int, name: str) -> Place:
        place = Place(self._store, key, limit)
        try:
            taken = await place.take(io)
        except StoreDown:
            place = Place(self._spare, key, limit)
            taken = await place.take(io)
        if not taken:
            raise Unavailable(f"{name} already has its max_loads running.")
        return place
