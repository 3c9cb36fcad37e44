"""Keeps what this process holds in the store from lapsing: leases, and slots in the fleet."""

import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Protocol

from cacheguard.config.policy import LEASE_SECONDS
from cacheguard.errors import StoreDown
from cacheguard.read.batch import Batch
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.process import PerProcess, new_token
from cacheguard.runtime.threads import Ticker, log
from cacheguard.stores.base import Store

_RENEW_AFTER = 0.5


class Renewable(Protocol):
    renewed_at: float

    async def renew(self, io: IO) -> bool:
        """False once there is nothing more to do."""


class Watchdog(PerProcess):
    def __init__(self) -> None:
        self._ticker = Ticker("watchdog", 0.1, self._tick)
        super().__init__()

    def _start_afresh(self) -> None:
        self.kept: set[Renewable] = set()

    def keep(self, held: Renewable) -> None:
        self.kept.add(held)
        if not self._ticker.running:
            self._ticker.start()

    @contextlib.contextmanager
    def keeping(self, held: Renewable) -> Iterator[None]:
        try:
            self.keep(held)
            yield
        finally:
            self.kept.discard(held)

    def stop(self) -> None:
        self._ticker.stop()

    def _tick(self) -> None:
        now, batch = monotonic(), Batch(SYNC)
        due = [held for held in self.kept.copy() if now - held.renewed_at >= _RENEW_AFTER]
        for held in due:
            held.renewed_at = now
        for held, kept in zip(due, run(batch.settle([held.renew(batch) for held in due])), strict=True):
            if not kept:
                self.kept.discard(held)
            elif isinstance(kept, Exception) and not isinstance(kept, StoreDown):
                log.error("A lease could not be kept or released.", exc_info=kept)


class FleetSlot:
    """One of a limited number of slots in the fleet, which lapses if its holder dies."""

    def __init__(self, store: Store, key: str, limit: int, lapse: float = LEASE_SECONDS) -> None:
        self._store, self._key, self._limit, self._ms = store, key, limit, int(lapse * 1000)
        self._token, self._left = new_token().decode(), False
        self.renewed_at = monotonic()

    async def take(self, io: IO) -> bool:
        return not await self._store.admit(io, self._key, self._token, self._limit, self._ms)

    async def renew(self, io: IO) -> bool:
        kept = await self.take(io)
        if self._left:  # it was given up while the renewal was on its way
            await self.leave(io)
        return kept

    async def leave(self, io: IO) -> None:
        self._left = True
        with contextlib.suppress(StoreDown):
            await self._store.leave(io, self._key, self._token)
