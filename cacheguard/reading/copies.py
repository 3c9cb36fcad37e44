"""Puts entries that were read or loaded into the local tier."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ..entry import Entry, load_exception
from ..keys import LEASE, companion_suffix
from ..local import Copy, LocalTier
from ..stores.base import Store
from .job import Job, Source
from .stamps import LONGEST_STAMP, REVISION

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def keep_copy(
    local: LocalTier, store: Store, job: Job, entry: Entry, value: Any, read_at: float, marker: bytes | None = None
) -> None:
    """`marker` is the lease companion's content, where that holds the entry."""
    key, source, stamps = job.key, job.source, entry.stamps or {}
    if REVISION in stamps or not local.wants(key, len(entry.data)):
        return
    wanted: list[tuple[str, bytes | None, bool]] = [(key, None if entry.raises else entry.data, False)]
    if entry.raises:
        wanted.append((LEASE + companion_suffix(key), marker, False))
    wanted += [(tag, stamp.encode(), True) for tag, stamp in stamps.items()]
    watches = []
    for name, expected, shared in wanted:
        if (watch := store.watch(name, expected, shared)) is None:
            return
        watches.append(watch)

    data: Any = entry.data
    size = len(data)
    thaw: Callable[[Any], Any] | None = source.codec.loads
    if entry.raises:
        thaw = partial(_raise, source)
    elif type(value) in _IMMUTABLE or getattr(type(value), "cacheguard_immutable", False):
        data, thaw, size = value, None, max(size, sys.getsizeof(value))
    # A read from the store now and then keeps the tags of a value without expiry alive.
    end = read_at + (min(entry.fresh_for, LONGEST_STAMP / 2) if stamps else entry.fresh_for)
    copy = Copy(key, data, thaw, size, end - entry.refresh_ahead(local.pinned(key)), watches, source.counts)
    copy.life_end = end - entry.refresh_ahead(hot=True)
    copy.missing, copy.url = entry.raises or job.is_missing(value), job.url
    local.put(copy)


def _raise(source: Source, data: bytes) -> None:
    raise load_exception(data, source.codec, source.missing)
