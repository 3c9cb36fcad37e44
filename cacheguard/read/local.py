"""The local tier: copies of loaded values in this process's memory.

A copy is served only while every key that it depends on is watched, and every tracker that watches them has applied the
notices that have arrived and has a recent heartbeat.

Scans are kept out twice. A key gets a copy only on its second recent read. A new copy then waits in a small trial
queue, and joins the main queue only if it was hit there. "Not found" copies have a queue and a share of their own.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, cast

from cacheguard.read.copiers import IMMUTABLE, copier_of
from cacheguard.read.encoding import Held, load_exception
from cacheguard.read.leases import LONGEST_STAMP, holding, note_entry, running_loads
from cacheguard.read.request import MISS, Request, Source
from cacheguard.read.stamps import OVERTAKEN, REVISION
from cacheguard.read.transactions import hidden, joined
from cacheguard.read.variants import REDIRECTED, Redirect
from cacheguard.runtime.counters import Counters, Counts
from cacheguard.runtime.process import PerProcess, check_fork, unforked
from cacheguard.stores.base import Store
from cacheguard.stores.keys import LEASE, companion_suffix
from cacheguard.stores.watch import Watch

_DECODES = 100  # hits after which a value is worth a copier, which takes about 20 decodes to make
_COPY_OVERHEAD = 860  # bytes: the Copy, its tuples and floats, and its places in the dicts
_WATCH_OVERHEAD = 440
_SEEN_OVERHEAD = 100


class Copy:
    __slots__ = (
        "key", "data", "thaw", "size", "until", "life_end", "watches", "trackers", "stamps", "audiences", "counts",
        "missing", "hits", "credit", "queue", "identity", "fresh_until", "name", "born", "decodes",
    )  # fmt: skip

    def __init__(self, request: Request, held: Held, watches: list[Watch], hot: bool) -> None:
        entry, value, source = held.entry, held.value, request.source
        self.key, self.identity = request.key, entry.identity
        self.name = None if request.load.is_query else request.key  # by which it can be invalidated, or be hot
        self.fresh_until = held.read_at + entry.fresh_for
        self.born = self.fresh_until - entry.life if entry.life else None
        self.counts = Counts() if type(value) is Redirect else source.counts
        self.data: Any = entry.data
        self.thaw: Callable[[], object] | None = partial(_raise, source, entry.data)  # gives a caller its own object
        self.decodes, size = 0, len(entry.data)
        if type(value) in IMMUTABLE or type(value) is Redirect or getattr(type(value), "cacheguard_immutable", False):
            self.data, self.thaw, size = value, None, max(size, sys.getsizeof(value))
        elif not entry.raises:
            loads = getattr(source.codec, "loads_mutable", source.codec.loads)
            self.thaw, self.decodes = partial(loads, entry.data), _DECODES
        self.size = size + self.key.__sizeof__() + _COPY_OVERHEAD + _WATCH_OVERHEAD * len(watches)
        # A read from the store now and then keeps the tags of a value without expiry alive.
        end = held.read_at + (min(entry.fresh_for, LONGEST_STAMP / 2) if entry.stamps else entry.fresh_for)
        self.until = end - entry.refresh_ahead(hot)
        self.life_end = end - entry.refresh_ahead(hot=True)  # a hot key is refreshed from then on
        self.watches, self.trackers = tuple(watches), tuple({watch.tracker for watch in watches})
        self.stamps = entry.stamps or {}
        self.audiences: tuple[str, ...] = ()  # for whom the read path has found it good
        self.missing = type(value) is not Redirect and (entry.raises or request.load.is_missing(value))
        self.hits = 0  # not yet added to the counters
        self.credit = 0  # passes through the main queue that it can survive without a hit
        self.queue: _Queue | None = None

    def has_ended(self) -> bool:
        """False while it still awaits its confirmation, or a busy key would never get a copy."""
        now = monotonic()
        return now > self.until or any(watch.dead or 0 < watch.until < now for watch in self.watches)


def _raise(source: Source, data: bytes) -> None:
    raise load_exception(source, data)


class _Queue:
    def __init__(self) -> None:
        self.copies: OrderedDict[str, Copy] = OrderedDict()
        self.size = 0


class LocalTier(PerProcess):
    def __init__(self, limit: int, counters: Counters, store: Store) -> None:
        self.limit, self._counters, self._store = limit, counters, store
        self._seen_limit = limit // 4096
        self._room = limit - 2 * self._seen_limit * _SEEN_OVERHEAD
        self.pinned: Callable[[str], bool] = lambda key: False
        super().__init__()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._editing = False
        self._empty()

    def _empty(self) -> None:
        self.copies: dict[str, Copy] = {}
        self._trial, self._main, self._missing = _Queue(), _Queue(), _Queue()
        self._touched: set[Copy] = set()
        self._seen: set[int] = set()
        self._seen_before: set[int] = set()

    @property
    def size(self) -> int:
        return self._trial.size + self._main.size + self._missing.size

    def get(self, key: str, audience: str, drained: set[object] | None = None) -> Any:
        """The value, or MISS. Only this decides whether a copy may be served. It makes no call that it can avoid.

        A batch gives one `drained` for all its keys, so that each server's notices are looked for once.
        """
        if not unforked[0]:
            check_fork()
        copy = self.copies.get(key)
        if copy is None or audience not in copy.audiences:
            return MISS
        if joined.get() and (hidden((key,)) or hidden(copy.stamps)):
            return MISS
        now = monotonic()
        for tracker in copy.trackers:
            # In this order: if another thread has just emptied the socket, `draining` is still set.
            if drained is None or tracker not in drained:
                if tracker.pending() or tracker.draining:
                    tracker.drain()
                if drained is not None:
                    drained.add(tracker)
            if now > tracker.trusted_until:
                return MISS
        for watch in copy.watches:
            if now > watch.until:
                return MISS
        if now > copy.until:
            return MISS
        if holding.get() and running_loads():
            if now > copy.life_end:  # the load around us would inherit what little is left
                return MISS
            note_entry(self._store, copy.name, copy.identity, copy.stamps, copy.fresh_until)
        if not copy.hits:
            self._touched.add(copy)
        copy.hits += 1
        if (thaw := copy.thaw) is None:
            return copy.data
        if copy.decodes > 0:
            copy.decodes -= 1
            if copy.decodes <= 0 and (copier := copier_of(thaw())):
                self._edit(self._give_copier, copy, thaw, *copier)
        return thaw()

    def age(self, key: str) -> float | None:
        """Of the copy that `get` has just served, if its entry has an expiry."""
        copy = self.copies.get(key)
        return None if copy is None or copy.born is None else monotonic() - copy.born

    def keep(self, store: Store, request: Request, held: Held, marker: bytes | None) -> None:
        """The read path has found this entry good. `marker` is the lease companion's content, where that holds it."""
        key, entry, stamps = request.key, held.entry, held.entry.stamps or {}
        if not request.source.policy.local or REVISION in stamps or OVERTAKEN in stamps:
            return
        if len(entry.data) > self._room // 8 or store is not self._store:
            return
        audience = request.audience + REDIRECTED if type(held.value) is Redirect else request.audience
        copy = self.copies.get(key)
        if copy and not copy.has_ended() and copy.identity == entry.identity:
            if audience not in copy.audiences and (type(copy.data) is Redirect) == (type(held.value) is Redirect):
                copy.audiences = (*copy.audiences[-7:], audience)
            return
        if not (copy or self._was_read_lately(key)) or (entry.raises and not marker):
            return
        watches = [store.watch(key, None if entry.raises else entry.data)]
        if entry.raises:
            watches.append(store.watch(LEASE + companion_suffix(key), marker))
        watches += [store.watch(tag, stamp.encode(), shared=True) for tag, stamp in stamps.items()]
        if all(watches):
            copy = Copy(request, held, cast(list[Watch], watches), self.pinned(key))
            copy.audiences = (audience,)
            if copy.size <= self._room // 8:
                self._edit(self._put, copy)

    def _was_read_lately(self, key: str) -> bool:
        mark = hash(key)
        if mark in self._seen:
            return True
        if len(self._seen) >= self._seen_limit:
            self._seen_before, self._seen = self._seen, set()
        self._seen.add(mark)
        return mark in self._seen_before or self.pinned(key)

    def clear(self) -> None:
        for copy in list(self.copies.values()):
            copy.until = 0.0
        self._edit(self._remove_all)

    def settle(self) -> None:
        """Move the hits that copies have counted into the counters."""
        self._edit(self._settle_all)

    def _edit(self, change: Callable[..., None], *args: object) -> None:
        """A signal handler may raise, or call the cache, in the middle of a change to the queues."""
        with self._lock:
            if self._editing:
                return
            try:
                self._editing = True
                change(*args)
            except BaseException:
                self._empty()
                raise
            finally:
                self._editing = False

    def _put(self, copy: Copy) -> None:
        queue = self._missing if copy.missing else self._trial
        if old := self.copies.get(copy.key):
            if old.queue is self._main and not copy.missing:
                queue = self._main
            self._remove(old)
            copy.credit = old.credit
        self.copies[copy.key] = copy
        self._enqueue(copy, queue)
        while self._missing.size > self._room // 16:
            self._remove(next(iter(self._missing.copies.values())))
        self._make_room()

    def _give_copier(self, copy: Copy, decode: object, copier: Callable[[], object], size: int) -> None:
        queue = copy.queue if copy.thaw is decode else None  # another thread may have come first
        if queue and queue is not self._missing and self.copies.get(copy.key) is copy and size <= self._room // 16:
            copy.thaw, copy.size, queue.size = copier, copy.size + size, queue.size + size
            self._make_room()

    def _make_room(self) -> None:
        spared = 0
        while self.size > self._room - self._room // 16 + self._missing.size:
            spared += self._evict_one(spare_pinned=spared < 1000)

    def _remove_all(self) -> None:
        for copy in list(self.copies.values()):
            self._remove(copy)

    def _settle_all(self) -> None:
        while self._touched:
            self._settle(self._touched.pop())

    def hurry(self, key: str) -> None:
        """The key has turned hot: send a reader to the store when the last tenth of its life begins."""
        if copy := self.copies.get(key):
            copy.until = min(copy.until, copy.life_end)

    def _evict_one(self, spare_pinned: bool) -> bool:
        """Look at the oldest copy of a queue. True if only its pin saved it."""
        queue = self._trial if self._trial.size > self._room // 10 or not self._main.copies else self._main
        copy = next(iter(queue.copies.values()))
        self._settle(copy)
        pinned = not copy.credit and spare_pinned and self.pinned(copy.key)
        if pinned or (copy.credit and copy.until > monotonic()):
            copy.credit = max(copy.credit - 1, 0)
            self._dequeue(copy)
            self._enqueue(copy, self._main)
        else:
            self._remove(copy)
        return pinned

    def _settle(self, copy: Copy) -> None:
        hits, copy.hits = copy.hits, 0
        if hits:
            copy.credit = min(copy.credit + hits, 3)
            copy.counts.local_hits += hits
            if copy.missing:
                copy.counts.missing += hits
            if copy.name is not None:
                self._counters.keys.count(copy.name, hits)

    def _remove(self, copy: Copy) -> None:
        self._touched.discard(copy)
        self._settle(copy)
        self._dequeue(copy)
        del self.copies[copy.key]

    @staticmethod
    def _enqueue(copy: Copy, queue: _Queue) -> None:
        queue.copies[copy.key] = copy
        queue.size += copy.size
        copy.queue = queue

    @staticmethod
    def _dequeue(copy: Copy) -> None:
        assert copy.queue
        del copy.queue.copies[copy.key]
        copy.queue.size -= copy.size
