"""Tags and strong reads: an entry records the stamps that stood when its load began, and counts while they stand.

A stamp is random, and invalidating a tag deletes it. So that takes constant time, leaves nothing behind, and a stamp
that was evicted can never come back.

A restart from a dump, or a failover, can bring back a deleted value or stamp. So an entry also records its epoch: which
servers held it and its stamps. Under another epoch it is suspect.
"""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Protocol

from cacheguard.errors import StoreDown
from cacheguard.read.leases import Lease
from cacheguard.read.request import Request
from cacheguard.runtime.io import IO
from cacheguard.stores.base import Store
from cacheguard.stores.entry import Entry
from cacheguard.stores.keys import OURS, encode_key

REVISION = ""  # the name under which a strong entry records its key's revision
LONGEST_STAMP = 7 * 86_400.0  # seconds, for a value without expiry. Each read from the store extends it.
_PROVISIONAL = b"?"  # ends the epoch of what is loaded while a replaced primary may still take invalidations


class Revisions(Protocol):
    """Where strong keys have their revisions: values/strong.py, or values/etcd.py."""

    async def current(self, io: IO, key: str) -> str | None:
        """The key's revision, or None while it is being updated."""

    def keys_in_store(self, key: str) -> list[str]: ...

    def update(self, key: str) -> AbstractContextManager[Callable[[], None]]:
        """Mark the key as being updated, and give the call that ends the mark. Outside the block it can lapse."""


class Stamps:
    def __init__(self, revisions: Revisions) -> None:
        self.revisions = revisions

    async def record(self, io: IO, lease: Lease, request: Request, epoch: bytes) -> bool:
        """Note on the lease what stands before its load begins. False if a strong key is being updated."""
        if request.tags or request.source.policy.strong:
            lease.stamps = await self._take(io, lease.store, request, request.source.policy.load_timeout)
            if lease.stamps is None:
                return False
            epoch = await self._with_stamps_epochs(io, lease.store, request, epoch, lease.stamps)
        lease.epoch = provisional(lease.store, epoch)
        return True

    async def extend(self, io: IO, lease: Lease, request: Request, life: float) -> bool:
        """Make the lease's stamps last as long as its entry. False if they no longer stand."""
        try:
            return (
                await self._take(io, lease.store, request, LONGEST_STAMP if life == math.inf else life) == lease.stamps
            )
        except StoreDown:
            return False

    async def stand(self, io: IO, store: Store, request: Request, entry: Entry) -> bool:
        stamps = dict(entry.stamps or {})
        revision = stamps.pop(REVISION, None)
        if revision or request.source.policy.strong:
            if not revision or revision != await self.revisions.current(io, request.origin or request.key):
                return False
        if not all(tag in stamps for tag in request.tags):
            return False
        expected = list(map(encode_key, stamps.values()))
        if stamps and entry.fresh_for == math.inf and all(tag.startswith(f"{OURS}tag:") for tag in stamps):
            return await store.stamps(io, list(stamps), int(LONGEST_STAMP * 1000)) == expected
        return not stamps or await store.recall(io, list(stamps)) == expected

    async def is_suspect(self, io: IO, store: Store, request: Request, entry: Entry, epoch: bytes) -> bool:
        """`epoch` is that of the key's own server."""
        if entry.epoch and entry.stamps:
            epoch = await self._with_stamps_epochs(io, store, request, epoch, entry.stamps)
        return has_changed(entry.epoch, provisional(store, epoch))

    async def _take(self, io: IO, store: Store, request: Request, life: float) -> dict[str, str] | None:
        found = await store.stamps(io, request.tags, int(life * 1000) + 1) if request.tags else []
        stamps = {tag: stamp.decode() for tag, stamp in zip(request.tags, found, strict=True)}
        if not request.source.policy.strong:
            return stamps
        revision = await self.revisions.current(io, request.origin or request.key)
        return None if revision is None else {**stamps, REVISION: revision}

    async def _with_stamps_epochs(
        self, io: IO, store: Store, request: Request, own: bytes, stamps: Collection[str]
    ) -> bytes:
        keys = [name for name in stamps if name != REVISION]
        keys += self.revisions.keys_in_store(request.origin or request.key) if REVISION in stamps else []
        return b"".join(sorted({own, *await store.epochs(io, keys)}))


def provisional(store: Store, epoch: bytes) -> bytes:
    return epoch + _PROVISIONAL if store.is_settling() else epoch


def has_changed(stored_epoch: bytes, current: bytes) -> bool:
    return bool(stored_epoch) and current not in (stored_epoch, stored_epoch + _PROVISIONAL)
