"""Decides whether a load may go to the source: the client's budget, the breaker, the rate and the concurrency."""

from cacheguard.config.policy import Rate
from cacheguard.errors import TooManyMisses, Unavailable
from cacheguard.read.leases import Lease, Leases
from cacheguard.read.outage import Outage
from cacheguard.read.request import Request
from cacheguard.read.watchdog import FleetSlot
from cacheguard.runtime.host import Host
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import new_token
from cacheguard.stores.base import Store
from cacheguard.stores.keys import OURS, digest


class Limits:
    def __init__(self, outage: Outage, leases: Leases, host: Host) -> None:
        self._outage, self._leases, self._host = outage, leases, host

    async def enter(self, io: IO, request: Request, lease: Lease, capped: bool, refreshes: bool) -> bool:
        """Raises Unavailable if the load is refused. True if it is the trial of a breaker that is open."""
        source, policy, breaker = request.source, request.source.policy, request.source.breaker
        try:
            if policy.miss_budget and not refreshes and (client := self._host.client(policy.client)) is not None:
                key = f"{OURS}misses:{source.limit_group}:{digest(str(client))}"
                if wait := await self.spend(io, key, policy.miss_budget):
                    raise TooManyMisses("This client has made too many uncached lookups.", wait)
            if breaker and breaker.retry_after:
                raise Unavailable(f"The breaker of {source.name} is open.", breaker.retry_after)
            if policy.rate and (wait := await self.spend(io, f"{OURS}rate:{source.limit_group}", policy.rate)):
                raise Unavailable(f"{source.name} is over its rate of loads.", wait)
            if policy.max_loads and not await self._take_slot(io, lease, source.limit_group, policy.max_loads):
                raise Unavailable(f"{source.name} already has its max_loads running.")
            if capped:
                await self._outage.wait_for_slot(io, lease, policy.load_timeout if policy.wait is None else policy.wait)
            trial = bool(breaker and breaker.is_open)
            if breaker and trial and not breaker.take_trial():
                raise Unavailable(f"The breaker of {source.name} is open.", breaker.retry_after)
            return trial
        except BaseException as error:
            source.counts.refused += isinstance(error, Unavailable)
            await self.leave(io, lease)
            raise

    async def leave(self, io: IO, lease: Lease) -> None:
        self._leases.free_slots(lease)
        if lease.fleet_slot:
            await lease.fleet_slot.leave(io)

    async def spend(self, io: IO, key: str, rate: Rate) -> float:
        """Use one unit of a rate: the fleet's, or this process's while Redis is away. 0, or the seconds to wait."""
        token, ms = new_token().decode(), max(int(rate.seconds * 1000), 1)
        return await self._outage.on_either_store(lambda store: store.admit(io, key, token, rate.amount, ms)) / 1000

    async def _take_slot(self, io: IO, lease: Lease, group: str, limit: int) -> bool:
        async def take(store: Store) -> bool:
            slot = FleetSlot(store, f"{OURS}loads:{group}", limit)
            if taken := await slot.take(io):
                lease.fleet_slot = slot
                self._leases.watchdog.keep(slot)
            return taken

        return await self._outage.on_either_store(take)
