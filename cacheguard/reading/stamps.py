"""Tags and strong reads: an entry records the stamps that stood when its load began, and counts while they stand.

A stamp is random, and invalidating a tag deletes it. So that takes constant time, leaves nothing behind, and a stamp
that was evicted can never come back.

A restart from a dump, or a failover, can bring back a deleted value or stamp. So an entry also records its epoch: which
servers held it and its stamps. Under another epoch it is suspect.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from ..entry import Entry
from ..errors import StoreDown, Unavailable
from ..keys import OURS, digest, encode_key
from ..process import new_token
from ..stores.base import Store
from ..waiting import IO, SYNC, run
from .job import Job
from .leases import Lease, Place, Watchdog

REVISION = ""  # the name under which a strong entry records its key's revision
LONGEST_STAMP = 7 * 86_400.0  # seconds, for a value without expiry. Each read from the store extends it.
_PROVISIONAL = b"?"  # ends the epoch of what is loaded while a replaced primary may still take invalidations
UPDATE_LAPSE = 30.0  # seconds for which a dead writer keeps a key uncached; a frozen one is safe for as long


class Update(Protocol):
    def finish(self) -> None:
        """The write is committed: move the revision on and let reads be cached again."""


class Revisions(Protocol):
    async def current(self, io: IO, key: str) -> str | None:
        """The key's revision, or None while it is being updated."""

    def keys_in_store(self, key: str) -> list[str]:
        """Where the store holds this key's revision."""

    def update(self, key: str) -> AbstractContextManager[Update]:
        """Mark the key as being updated. The mark is renewed inside the block, and lapses unless it is finished."""


class StoreRevisions:
    """Revisions in the store itself: a stamp, and a set of writers."""

    def __init__(self, store: Store, watchdog: Watchdog) -> None:
        self._store, self._watchdog = store, watchdog

    async def current(self, io: IO, key: str) -> str | None:
        # The stamp first. A writer enters and then deletes it, so a stamp that is read before an empty set of writers
        # is either older than the next update, which deletes it, or newer than the last one.
        stamp_key, writers = self._keys(key)
        (stamp,) = await self._store.stamps(io, [stamp_key], 300_000)
        return None if await self._store.admitted(io, writers) else stamp.decode()

    def keys_in_store(self, key: str) -> list[str]:
        return [self._keys(key)[0]]

    @contextmanager
    def update(self, key: str) -> Iterator[Update]:
        store, (stamp_key, writers) = self._store, self._keys(key)
        place = Place(store, writers, 2**31, UPDATE_LAPSE)
        try:
            run(place.take(SYNC))
            run(store.remember(SYNC, stamp_key, new_token(), 300_000))
        except StoreDown as error:
            raise Unavailable(f"Cannot update a strong key while Redis is unavailable: {error}") from None

        class Running:
            def finish(self) -> None:
                run(store.invalidate(SYNC, [stamp_key]))
                run(place.leave(SYNC))

        self._watchdog.keep(place)
        try:
            yield Running()
        finally:
            self._watchdog.kept.discard(place)

    @staticmethod
    def _keys(key: str) -> tuple[str, str]:
        name = digest(key)
        return f"{OURS}tag:revision:{{{name}}}", f"{OURS}writers:{{{name}}}"


async def take_stamps(
    io: IO, store: Store, revisions: Revisions, job: Job, life: float | None
) -> dict[str, str] | None:
    """The stamps that stand now, made to last for `life`. None if a strong key is being updated."""
    stamps = {}
    if job.tags:
        found = await store.stamps(io, job.tags, int((LONGEST_STAMP if life is None else life) * 1000) + 1)
        stamps = {tag: stamp.decode() for tag, stamp in zip(job.tags, found, strict=True)}
    if job.source.policy.strong:
        revision = await revisions.current(io, job.key)
        if revision is None:
            return None
        stamps[REVISION] = revision
    return stamps


async def stamp(io: IO, revisions: Revisions, job: Job, lease: Lease, epoch: bytes) -> None:
    """Record on the lease what stands before its load begins."""
    lease.stamps = await take_stamps(io, lease.store, revisions, job, job.source.policy.load_timeout)
    lease.epoch = await current_epoch(io, lease.store, revisions, job.key, epoch, lease.stamps or ())


async def stamps_stand(io: IO, store: Store, revisions: Revisions, job: Job, entry: Entry) -> bool:
    stamps = dict(entry.stamps or {})
    revision = stamps.pop(REVISION, None)
    if (revision or job.source.policy.strong) and (not revision or revision != await revisions.current(io, job.key)):
        return False
    if not all(tag in stamps for tag in job.tags):
        return False
    if not stamps:
        return True
    if entry.fresh_for == math.inf and all(tag.startswith(f"{OURS}tag:") for tag in stamps):
        standing: Any = await store.stamps(io, list(stamps), int(LONGEST_STAMP * 1000))
    else:
        standing = await store.recall(io, list(stamps))
    return standing == list(map(encode_key, stamps.values()))


async def current_epoch(
    io: IO, store: Store, revisions: Revisions, key: str, own: bytes, stamps: Iterable[str]
) -> bytes:
    """`own` is the epoch of the key's server."""
    if stamps:
        keys = [each for name in stamps for each in (revisions.keys_in_store(key) if name == REVISION else [name])]
        own = b"".join(sorted({own, *await store.epochs(io, keys)}))
    return provisional(store, own)


def provisional(store: Store, epoch: bytes) -> bytes:
    return epoch + _PROVISIONAL if store.settling_until else epoch


def is_suspect(stored: bytes, current: bytes) -> bool:
    return bool(stored) and current != stored and current != stored + _PROVISIONAL
