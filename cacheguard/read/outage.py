"""Outage mode: what changes while Redis is away, or while what it holds is suspect."""

import functools
from collections.abc import Awaitable, Callable, Sequence

from redis.exceptions import ClusterDownError, OutOfMemoryError, ResponseError

from cacheguard.config.policy import Policy
from cacheguard.errors import StoreDown, Unavailable
from cacheguard.read.leases import Lease, holding
from cacheguard.read.request import Request
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import PerProcess
from cacheguard.runtime.semaphore import Semaphore
from cacheguard.runtime.threads import Clock
from cacheguard.stores.base import Store
from cacheguard.stores.keys import STAMP
from cacheguard.stores.memory import MemoryStore

OUTAGE_LIFE = 1.0
ANY_WRITE = f"{STAMP}any write"  # rows are not followed in an outage: each write of this process ends its live values
_STORE_BYTES = 80 * 2**20  # room for the largest value


class Outage(PerProcess):
    def __init__(self, redis: Store, clock: Clock, loads: int) -> None:
        self._redis, self._loads = redis, loads
        self.store = MemoryStore(_STORE_BYTES, clock)  # gives each key one load in this process, and keeps the limits
        self._adapt_policy = functools.lru_cache(256)(_in_outage)
        super().__init__()

    def _start_afresh(self) -> None:
        self.cap = Semaphore(self._loads)
        self.store.clear()

    def adapt(self, request: Request, down: StoreDown) -> Request:
        policy = self._adapt_policy(request.source.policy, down.outage)
        tags = (*request.tags, ANY_WRITE) if request.source.live else request.tags
        return request._replace(source=request.source._replace(policy=policy), max_life=OUTAGE_LIFE, tags=tags)

    async def on_either_store[T](self, operation: Callable[[Store], Awaitable[T]]) -> T:
        try:
            return await operation(self._redis)
        except StoreDown:
            return await operation(self.store)

    async def forget(self, io: IO, keys: Sequence[str]) -> None:
        if self.store.is_in_use:
            await self.store.invalidate(io, keys)

    def excuses_suspect(self, request: Request) -> bool:
        """Past the cap a suspect value is served, so that a failover is no avalanche."""
        return self.cap.is_full and not _must_reload(request)

    def take_slot(self, request: Request, lease: Lease) -> bool:
        """For the reload of a suspect value. A caller that must reload queues for its slot later, with the limits."""
        if _must_reload(request):
            return True
        lease.cap = self.cap
        return self.cap.enter(lease)

    async def wait_for_slot(self, io: IO, lease: Lease, timeout: float) -> None:
        # A load inside a load already has a slot, and waiting for a second one could deadlock.
        if lease.cap or any(not each.ended and (each.cap or not each.claimed) for each in holding.get()):
            return
        lease.cap = self.cap
        if not self.cap.enter(lease):
            lease.awaits_slot = True
            if not await self.cap.wait(io, lease, timeout):
                raise Unavailable("Redis is unavailable, and too many loads are queued.")
            lease.awaits_slot = False

    def forgives(self, error: Exception) -> bool:
        """Whether a plain get or set may fail quietly: inside a load, code that caches for itself must go on."""
        away = not isinstance(error, ResponseError) or isinstance(error, OutOfMemoryError | ClusterDownError)
        inside_load = any(not lease.ended and (lease.renders or not lease.claimed) for lease in holding.get())
        return inside_load and (away or not all(self._redis.servers().values()))


def _in_outage(policy: Policy, recovery_is_announced: bool) -> Policy:
    """Other processes' invalidations do not reach the outage's store, so only a failing source excuses an old value."""
    grace = policy.stale_if_error if recovery_is_announced else 0
    return policy.replace(stale=0, stale_if_error=grace, background=False, local=False)


def _must_reload(request: Request) -> bool:
    """Inside another load too, or the old value would become part of a fresh one."""
    return request.source.policy.strong or request.purpose == "warm" or any(not lease.ended for lease in holding.get())
