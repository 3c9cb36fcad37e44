"""Revisions of strong keys in the store itself: a stamp, and a set of writers."""

import contextlib
from collections.abc import Callable, Iterator

from cacheguard.errors import StoreDown, Unavailable
from cacheguard.read.watchdog import FleetSlot, Watchdog
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.runtime.process import new_token
from cacheguard.stores.base import Store
from cacheguard.stores.keys import OURS, STAMP, digest

UPDATE_LAPSE = 30.0  # seconds for which a dead writer keeps a key uncached; a frozen one is safe for as long


class StoreRevisions:
    def __init__(self, store: Store, watchdog: Watchdog) -> None:
        self._store, self._watchdog = store, watchdog

    async def current(self, io: IO, key: str) -> str | None:
        # The stamp first. A writer enters and then deletes it, so a stamp that is read before an empty set of writers
        # is either older than the next update, which deletes it, or newer than the last one.
        (stamp,) = await self._store.stamps(io, self.keys_in_store(key), 300_000)
        return None if await self._store.admitted(io, _writers_key(key)) else stamp.decode()

    def keys_in_store(self, key: str) -> list[str]:
        return [f"{STAMP}revision:{{{digest(key)}}}"]

    @contextlib.contextmanager
    def update(self, key: str) -> Iterator[Callable[[], None]]:
        (stamp_key,), slot = self.keys_in_store(key), FleetSlot(self._store, _writers_key(key), 2**31, UPDATE_LAPSE)
        try:
            run(slot.take(SYNC))
            run(self._store.remember(SYNC, stamp_key, new_token(), 300_000))
        except StoreDown as error:
            raise Unavailable(f"Cannot update a strong key while Redis is unavailable: {error}") from None

        def finish() -> None:
            run(self._store.invalidate(SYNC, [stamp_key]))
            run(slot.leave(SYNC))

        with self._watchdog.keeping(slot):
            yield finish


def _writers_key(key: str) -> str:
    return f"{OURS}writers:{{{digest(key)}}}"
