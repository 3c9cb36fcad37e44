"""An entry records the stamps of its tags, and of the entries and rows that it read. It counts while they stand.

A stamp is random, and invalidating a tag deletes it. So that takes constant time, leaves nothing behind, and a stamp
that was evicted can never come back.

A restart from a dump, or a failover, can bring back a deleted value or stamp. So an entry also records its epoch: which
servers held it and its stamps. Under another epoch it is suspect.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from cacheguard.errors import StoreDown
from cacheguard.read.followed import FollowedTables
from cacheguard.read.leases import LONGEST_STAMP, Lease
from cacheguard.read.request import FAMILY, Request
from cacheguard.read.transactions import hidden, joined
from cacheguard.runtime.io import IO
from cacheguard.stores.base import Store
from cacheguard.stores.entry import REDIRECT, Entry
from cacheguard.stores.keys import STAMP, dependents_key, encode_key
from cacheguard.stores.marks import EVERYTHING

REVISION = ""  # the name under which a strong entry records its key's revision
OVERTAKEN = f"{STAMP}overtaken"  # a stamp that never stands
_PROVISIONAL = b"?"  # ends the epoch of what is loaded while a replaced primary may still take invalidations


class Revisions(Protocol):
    """Where strong keys have their revisions: values/strong.py, or values/etcd.py."""

    async def current(self, io: IO, key: str) -> str | None:
        """The key's revision, or None while it is being updated."""

    def keys_in_store(self, key: str) -> list[str]: ...

    def update(self, key: str) -> AbstractContextManager[Callable[[], None]]:
        """Mark the key as being updated, and give the call that ends the mark. Outside the block it can lapse."""


class Stamps:
    def __init__(self, store: Store, revisions: Revisions, followed: FollowedTables) -> None:
        self._store, self.revisions, self._followed = store, revisions, followed
        self._live_stamp = followed.space + EVERYTHING

    async def record(self, io: IO, lease: Lease, request: Request, epoch: bytes) -> bool:
        """Note on the lease what stands before its load begins. False if a strong key is being updated."""
        lease.epochs = (epoch,)
        if request.tags or request.source.policy.strong:
            lease.stamps = await self._take(io, lease.store, request.tags, request.source.policy.load_timeout)
            if request.source.policy.strong:
                if (revision := await self.revisions.current(io, request.origin or request.key)) is None:
                    return False
                lease.stamps[REVISION] = revision
            lease.epochs = {epoch, *await self._epochs(io, lease.store, request, lease.stamps)}
            epoch = b"".join(sorted(lease.epochs))
        lease.epoch = provisional(lease.store, epoch)
        return True

    async def complete(self, io: IO, lease: Lease, request: Request, life: float) -> bool:
        """Add the stamps of what the load read, and make all last as long as its entry. False if it was overtaken.

        An invalidation of a tag, a row or another entry leaves the lease standing, so only this can tell.
        """
        try:
            if await self._complete(io, lease, request, LONGEST_STAMP if life == math.inf else life):
                return True
        except StoreDown:
            pass
        lease.stamps = {**(lease.stamps or {}), OVERTAKEN: "-"}
        return False

    async def stand(
        self,
        io: IO,
        store: Store,
        request: Request,
        entry: Entry,
        only_own: bool = False,
        read: Mapping[str, bytes | None] | None = None,
    ) -> bool:
        """With `only_own`, the entry must just be of the kind that the request asks for. `read` came with it."""
        stamps = dict(entry.stamps or {})
        revision = stamps.pop(REVISION, None)
        if revision or request.source.policy.strong:
            if not revision or revision != await self.revisions.current(io, request.origin or request.key):
                return False
        if not self._suffice(store, request, stamps, entry.data.startswith(REDIRECT)):
            return False
        if only_own or not stamps:
            return True
        if OVERTAKEN in stamps or (joined.get() and hidden(stamps)):
            return False
        expected = list(map(encode_key, stamps.values()))
        if entry.fresh_for == math.inf and all(tag.startswith(STAMP) for tag in stamps):
            return await store.stamps(io, list(stamps), int(LONGEST_STAMP * 1000)) == expected
        if read and stamps.keys() <= read.keys():
            return list(map(read.get, stamps)) == expected
        return await store.recall(io, list(stamps)) == expected

    def _suffice(self, store: Store, request: Request, stamps: Collection[str], is_redirect: bool) -> bool:
        """Another caller may have stored the key under a policy that follows less."""
        if request.source.live and store is self._store and not is_redirect:
            if self._live_stamp not in stamps and OVERTAKEN not in stamps:
                return False
        return all(tag in stamps or FAMILY in tag for tag in request.tags)

    async def is_suspect(self, io: IO, store: Store, request: Request, entry: Entry, epoch: bytes) -> bool:
        """`epoch` is that of the key's own server."""
        if entry.epoch and entry.stamps:
            epoch = b"".join(sorted({epoch, *await self._epochs(io, store, request, entry.stamps)}))
        return has_changed(entry.epoch, provisional(store, epoch))

    async def _complete(self, io: IO, lease: Lease, request: Request, life: float) -> bool:
        store, read, ms = lease.store, lease.made_from, int(life * 1000) + 1
        own = lease.stamps or {}
        stamps = {**read.stamps, **own} if read else dict(own)
        if read and (read.overtaken or OVERTAKEN in stamps or not read.stamps.items() <= stamps.items()):
            return False
        stamps.pop(REVISION, None)  # `updating` ends the dependents of a strong key
        if await self._take(io, store, list(stamps), life) != stamps:
            return False
        if REVISION in own:
            if own[REVISION] != await self.revisions.current(io, request.origin or request.key):
                return False
            stamps[REVISION] = own[REVISION]
        if read and read.entries:
            for key, stamp in zip(read.entries, await store.depend(io, read.entries, ms), strict=True):
                if stamp is None or stamps.setdefault(dependents_key(key), stamp.decode()) != stamp.decode():
                    return False
        if read and store is self._store and (lease.live or read.marks):
            rows = await self._followed.stamps(io, read, ms)
            if rows is None or any(stamps.get(name, stamp) != stamp for name, stamp in rows.items()):
                return False
            stamps.update(rows if lease.live else {})
        if len(stamps) > len(own):
            epochs = {*lease.epochs, *await self._epochs(io, store, request, stamps)}
            mark = _PROVISIONAL if lease.epoch.endswith(_PROVISIONAL) or store.is_settling() else b""
            lease.stamps, lease.epoch = stamps, b"".join(sorted(epochs)) + mark
        return True

    @staticmethod
    async def _take(io: IO, store: Store, names: Sequence[str], life: float) -> dict[str, str]:
        found = await store.stamps(io, names, int(life * 1000) + 1) if names else []
        return {name: stamp.decode() for name, stamp in zip(names, found, strict=True)}

    async def _epochs(self, io: IO, store: Store, request: Request, stamps: Collection[str]) -> list[bytes]:
        keys = [name for name in stamps if name not in (REVISION, OVERTAKEN)]
        keys += self.revisions.keys_in_store(request.origin or request.key) if REVISION in stamps else []
        return await store.epochs(io, keys)


def provisional(store: Store, epoch: bytes) -> bytes:
    return epoch + _PROVISIONAL if store.is_settling() else epoch


def has_changed(stored_epoch: bytes, current: bytes) -> bool:
    return bool(stored_epoch) and current not in (stored_epoch, stored_epoch + _PROVISIONAL)
