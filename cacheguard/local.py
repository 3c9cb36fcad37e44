"""The local tier: copies of loaded values in this process's memory.

A copy is served only while every key that it depends on is watched, and every link that watches them has applied the
notices that have arrived and has a recent heartbeat.

Scans are kept out twice. A key gets a copy only on its second recent read. A new copy then waits in a small trial
queue, and joins the main queue only if it was hit there. "Not found" copies have a queue and a share of their own.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from .counters import Counters, Counts
from .process import PerProcess, check_fork, unforked

MISS: Any = object()

_COPY_OVERHEAD = 640  # bytes: the Copy, its tuples and floats, and its places in the dicts
_WATCH_OVERHEAD = 360
_SEEN_OVERHEAD = 100


class Link(Protocol):
    """A connection on which a server reports writes."""

    pending: Callable[[], Any]  # true if bytes wait to be read
    draining: bool
    trusted_until: float

    def drain(self) -> None: ...


class Watch:
    """One key's state as a link last confirmed it. `until` is 0 before the confirmation and after a write."""

    __slots__ = ("link", "expected", "until", "answered", "dead", "__weakref__")

    def __init__(self, link: Link, expected: bytes | None) -> None:
        self.link, self.expected = link, expected
        self.until = 0.0
        self.answered = self.dead = False

    def kill(self) -> None:
        self.dead = True
        self.until = 0.0

    def holds(self) -> bool:
        now, link = monotonic(), self.link
        if link.pending() or link.draining:
            link.drain()
        return now <= link.trusted_until and now <= self.until


class Copy:
    __slots__ = (
        "key", "data", "thaw", "size", "until", "life_end", "watches", "links", "counts", "missing", "url",
        "hits", "credit", "queue",
    )  # fmt: skip

    def __init__(
        self,
        key: str,
        data: Any,
        thaw: Callable[[Any], Any] | None,
        size: int,
        until: float,
        watches: list[Watch],
        counts: Counts,
    ) -> None:
        self.key, self.data, self.counts = key, data, counts
        self.thaw = thaw  # None: `data` is the value itself, which is immutable
        self.size = size + key.__sizeof__() + _COPY_OVERHEAD + _WATCH_OVERHEAD * len(watches)
        self.until = until
        self.life_end = until  # when the last tenth of its life begins: a hot key is refreshed from then on
        self.watches = tuple(watches)
        self.links = tuple({watch.link for watch in watches})
        self.missing = False
        self.url: str | None = None
        self.hits = 0  # not yet added to the counters
        self.credit = 0  # passes through the main queue that it can survive without a hit
        self.queue: _Queue | None = None


class _Queue:
    def __init__(self) -> None:
        self.copies: OrderedDict[str, Copy] = OrderedDict()
        self.size = 0


class LocalTier(PerProcess):
    def __init__(self, limit: int, counters: Counters) -> None:
        self.limit, self._counters = limit, counters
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

    def get(self, key: str) -> Any:
        """The value, or MISS. This is the hot path: it makes no call that it can avoid."""
        if not unforked[0]:
            check_fork()
        copy = self.copies.get(key)
        if copy is None:
            return MISS
        now = monotonic()
        for link in copy.links:
            # In this order: if another thread has just emptied the socket, `draining` is still set.
            if link.pending() or link.draining:
                link.drain()
            if now > link.trusted_until:
                return MISS
        for watch in copy.watches:
            if now > watch.until:
                return MISS
        if now > copy.until:
            return MISS
        if not copy.hits:
            self._touched.add(copy)
        copy.hits += 1
        thaw = copy.thaw
        return copy.data if thaw is None else thaw(copy.data)

    def wants(self, key: str, size: int) -> bool:
        """Note a read that went to the store, and say whether the key has earned a copy."""
        if size > self._room // 8:
            return False
        if copy := self.copies.get(key):
            # A copy that still awaits its confirmation is left alone, or a busy key would never get one.
            now = monotonic()
            return now > copy.until or any(watch.dead or 0 < watch.until < now for watch in copy.watches)
        mark = hash(key)
        if mark in self._seen:
            return True
        if len(self._seen) >= self._seen_limit:
            self._seen_before, self._seen = self._seen, set()
        self._seen.add(mark)
        return mark in self._seen_before or self.pinned(key)

    def put(self, copy: Copy) -> None:
        if copy.size <= self._room // 8:
            self._edit(self._put, copy)

    def clear(self) -> None:
        for copy in list(self.copies.values()):
            copy.until = 0.0
        self._edit(self._remove_all)

    def settle(self) -> None:
        """Move the hits that copies have counted into the counters."""
        self._edit(self._settle_all)

    def _edit(self, change: Callable[..., None], *args: Copy) -> None:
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
            self._counters.keys.count(copy.key, hits, copy.url)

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
