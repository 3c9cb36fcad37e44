"""The embedded store: the same behaviour as Redis with our scripts, for one process. Least recently used goes first."""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from typing import Any

from redis.exceptions import ResponseError

from cacheguard.errors import SerializationError
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import PerProcess, new_token
from cacheguard.runtime.threads import Clock
from cacheguard.stores.base import LINGER_MS, Ending, Mode, Store
from cacheguard.stores.entry import BARE, CLAIM, COOLING, LEASED, MISSING, UNCACHEABLE, Entry, Found
from cacheguard.stores.keys import DEPENDENTS, FENCE, OURS, dependents_key, glob_regex, owner
from cacheguard.stores.marks import ROWS, Followed, RowStamps, split
from cacheguard.stores.memory_filters import MemoryFilters
from cacheguard.stores.memory_rows import RowLog
from cacheguard.stores.watch import Events

NOTE = f"{OURS}note:"  # beside a key: "not found", cooling or uncacheable
_OVERHEAD = 300  # bytes for each key, beside its text and data


class MemoryStore(MemoryFilters, Store, PerProcess):
    def __init__(self, limit: int, clock: Clock) -> None:
        self.limit, self._clock, self.events = limit, clock, Events()
        self._items: OrderedDict[str, tuple[Any, float, bytes | None, int]] = OrderedDict()  # data, end, meta, size
        self.size = 0
        self._rows: dict[str, RowLog] = defaultdict(RowLog)
        MemoryFilters.__init__(self)
        PerProcess.__init__(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._leases: dict[str, tuple[bytes, float]] = {}  # apart from the items: a lease is never evicted

    @property
    def is_in_use(self) -> bool:
        return bool(self._items or self._leases)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._leases.clear()
            self._filters.clear()
            self.size = 0
        self.events.on_wake(None)

    async def get(self, io: IO, key: str) -> bytes | None:
        with self._lock:
            return self._find(key)[0]

    async def get_many(self, io: IO, keys: Sequence[str]) -> list[bytes | None]:
        with self._lock:
            return [self._find(key)[0] for key in keys]

    async def set(self, io: IO, key: str, data: bytes, ms: int | None, only: str = "") -> bool:
        with self._lock:
            if only and (self._find(key)[0] is None) != (only == "NX"):
                return False
            self._put(key, data, ms)
            self._revoke(key)
            return True

    async def set_many(self, io: IO, items: Mapping[str, bytes], ms: int | None) -> None:
        for key, data in items.items():
            await self.set(io, key, data, ms)

    async def delete(self, io: IO, keys: Sequence[str]) -> int:
        deleted = 0
        with self._lock:
            for key in keys:
                deleted += self._find(key)[0] is not None
                self._drop(key)
                self._revoke(key)
        return deleted

    async def incr(self, io: IO, key: str, delta: int, create: bool = False) -> int | None:
        with self._lock:
            data, ttl, _ = self._find(key)
            if data is None and not create:
                return None
            try:
                total = int(data or b"0") + delta
            except ValueError:
                raise ResponseError("value is not an integer") from None
            if not -(2**63) <= total < 2**63:
                raise ResponseError("increment or decrement would overflow")
            self._put(key, b"%d" % total, ttl if ttl >= 0 else None)
            self._revoke(key)
            return total

    async def expire(self, io: IO, key: str, ms: int | None) -> bool:
        with self._lock:
            data, ttl, _ = self._find(key)
            if changes := data is not None and not (ms is None and ttl == -1):
                self._put(key, data or b"", ms)
            self._revoke(key)
            return changes

    async def ttl(self, io: IO, key: str) -> int:
        with self._lock:
            return self._find(key)[1]

    async def scan(self, io: IO, glob: str) -> list[str]:
        matches, now = glob_regex(glob).fullmatch, self._clock.now()
        with self._lock:
            live = [key for key, item in self._items.items() if item[1] > now]
        return [key for key in live if not key.startswith(OURS) and matches(key)]

    async def delete_matching(self, io: IO, glob: str, accept: Callable[[str], object] = bool) -> int:
        with self._lock:
            keys = {*await self.scan(io, glob), *await self.loaded_keys(io, glob)}
            return await self.delete(io, [key for key in keys if not key or accept(key)])

    async def loaded_keys(self, io: IO, glob: str) -> list[str]:
        with self._lock:
            keys = set(self._leases)
            for key, (_, _, meta, _) in list(self._items.items()):
                if meta or key.startswith((NOTE, DEPENDENTS)):
                    keys.add(owner(key) if key.startswith(DEPENDENTS) else key.removeprefix(NOTE))
        return list(filter(glob_regex(glob).fullmatch, keys))

    async def drop_loaded(self, io: IO, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                if self._find(key)[2]:
                    self._drop(key)
                self._revoke(key)

    async def depend(self, io: IO, entries: Mapping[str, bytes], ms: int) -> list[bytes | None]:
        stamps: list[bytes | None] = []
        with self._lock:
            for key, identity in entries.items():
                entry = Entry.parse(await self.read(io, key, "peek"))
                same = entry and entry.identity == identity
                stamps += await self.stamps(io, [dependents_key(key)], ms) if same else [None]
        return stamps

    async def follow(self, io: IO, space: str, columns: Collection[tuple[str, str]], ms: int) -> Followed:
        with self._lock:
            log = self._rows[space]
            return Followed(log.tick(self._clock.now()), log.follow(columns, ms), b"")

    async def stamp_rows(self, io: IO, space: str, marks: Sequence[str], tables: Collection[str], ms: int) -> RowStamps:
        with self._lock:
            log, stamps = self._rows[space], await self.stamps(io, [space + mark for mark in marks], ms)
            return RowStamps(log.tick(self._clock.now()), log.extend(tables, ms), list(map(log.written, marks)), stamps)

    async def read(
        self, io: IO, key: str, mode: Mode, token: bytes = b"", ms: int = 0, over: bytes = b"", tags: Sequence[str] = ()
    ) -> Found:
        with self._lock:
            if mode == "clear":
                await self.delete(io, [key])
            data, ttl, meta = self._find(key)
            note, note_ttl, _ = self._find(NOTE + key)
            lease, lease_ttl = self._lease(key)
            if note == UNCACHEABLE:
                meta = meta if data is not None else note
            elif note and not lease:
                lease, lease_ttl = note, note_ttl
            if mode == "peek" or (mode != "steal" and data is not None and (meta or BARE) != over):
                return Found(data, ttl, meta, lease, lease_ttl)
            if lease and mode != "steal":
                kind = lease[:1]
                held = kind == LEASED and not (mode == "oust" and lease[1:2] == CLAIM)
                if held or (kind == COOLING and mode == "try") or (kind == MISSING and lease != over):
                    return Found(data, ttl, meta, lease, lease_ttl)
            if note != UNCACHEABLE:
                self._drop(NOTE + key)
            if lease:
                self.events.on_wake(key)
            if len(self._leases) > 10_000:  # claims whose callers are gone
                self._leases = {name: each for name, each in self._leases.items() if self._lease(name)[0]}
            self._leases[key] = (LEASED + token, self._clock.now() + ms / 1000)
            return Found(data and b"", ttl, meta, None, 0, True, max(self._find(FENCE + key)[1], 0))

    async def end(
        self, io: IO, key: str, token: bytes, how: Ending, data: bytes = b"", ms: int | None = None, meta: bytes = b"",
        is_write: bool = False,
    ) -> bool:  # fmt: skip
        with self._lock:
            if not self._owns(key, token):
                return False
            if how in ("release", "hand over"):
                self._leases.pop(key, None)
                self.events.on_wake(key)
                return True
            if how == "value" and self._size_of(key, data, meta) <= self.limit:  # else it is loaded each time
                self._put(key, data, ms, meta)
            elif how != "cool":
                self._drop(key)
            self._revoke(key, is_write)
            if note := {"missing": MISSING + meta + b"\n" + data, "uncacheable": UNCACHEABLE, "cool": COOLING}.get(how):
                if self._size_of(NOTE + key, note, None) <= self.limit:
                    self._put(NOTE + key, note, ms)
            return True

    async def renew(self, io: IO, key: str, token: bytes, ms: int) -> bool:
        with self._lock:
            if not self._owns(key, token):
                return False
            self._leases[key] = (LEASED + token, self._clock.now() + ms / 1000)
            return True

    async def invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        with self._lock:
            for space, mark in [split(key) for key in keys if key.startswith(ROWS)]:
                self._rows[space].tick(self._clock.now())
                if ended := self._rows[space].write(mark):
                    self._drop(space + ended)
            await self.delete(io, keys)
            for key in keys:
                self._filters.pop(key, None)
                if fence_ms:
                    self._put(FENCE + key, b"1", fence_ms)

    recall = get_many

    async def remember(self, io: IO, key: str, data: bytes, ms: int, only_new: bool = False) -> bool:
        return await self.set(io, key, data, ms, "NX" if only_new else "")

    async def shorten(self, io: IO, keys: Sequence[str], ms: int) -> None:
        for key in keys:
            await self.expire(io, key, ms)

    async def stamps(self, io: IO, keys: Sequence[str], ms: int) -> list[bytes]:
        stamps = []
        with self._lock:
            for key in keys:
                stamp, ttl, _ = self._find(key)
                stamps.append(stamp or new_token())
                if ttl < ms:
                    self._put(key, stamps[-1], 2 * ms)
        return stamps

    async def admit(self, io: IO, key: str, token: str, limit: int, ms: int) -> int:
        with self._lock:
            now, slots = self._clock.now(), self._slots(key)
            if slots.pop(token, None) is None and len(slots) >= limit:
                return math.ceil((min(slots.values()) - now) * 1000)
            slots[token] = now + ms / 1000
            self._put(key, slots, ms, size=150 * len(slots))
            return 0

    async def leave(self, io: IO, key: str, token: str) -> None:
        with self._lock:
            self._slots(key).pop(token, None)

    async def admitted(self, io: IO, key: str) -> list[str]:
        with self._lock:
            return list(self._slots(key))

    def close(self) -> None:
        self.clear()

    def _slots(self, key: str) -> OrderedDict[str, float]:
        slots, now = self._find(key)[0] or OrderedDict(), self._clock.now()
        while slots:  # without an iterator, which a signal handler's own call would break
            token, end = slots.popitem(last=False)
            if end > now:
                slots[token] = end
                slots.move_to_end(token, last=False)
                break
        return slots

    def _find(self, key: str) -> tuple[Any, int, bytes | None]:
        now = self._clock.now()
        if key not in self._items:
            return None, -2, None
        item = self._items[key]
        left = item[1] - now
        if left <= 0:
            self._drop(key)
            return None, -2, None
        self._items.move_to_end(key)
        return item[0], -1 if left == math.inf else math.ceil(left * 1000), item[2]

    def _lease(self, key: str) -> tuple[bytes | None, int]:
        lease, end = self._leases.get(key, (None, 0.0))
        left = math.ceil((end - self._clock.now()) * 1000)
        return (lease, left) if left > 0 else (None, 0)

    def _owns(self, key: str, token: bytes) -> bool:
        lease, end = self._leases.get(key, (None, 0.0))
        return lease == LEASED + token and self._clock.now() < end + LINGER_MS / 1000

    @staticmethod
    def _size_of(key: str, data: Sized, meta: bytes | None) -> int:
        return len(data) + key.__sizeof__() + len(meta or b"") + _OVERHEAD

    def _put(self, key: str, data: Any, ms: int | None, meta: bytes | None = None, size: int = 0) -> None:
        size += self._size_of(key, data, meta)
        if size > self.limit:
            raise SerializationError(
                f"A value of {len(data):,} bytes does not fit the embedded store's {self.limit:,}."
            )
        item = (data, math.inf if ms is None else self._clock.now() + ms / 1000, meta, size)
        self._drop(key)
        self._items[key] = item
        self.size += size
        while self.size > self.limit:
            self._drop(next(iter(self._items)))

    def _drop(self, key: str) -> None:
        if key in self._items:  # no call in between, so no signal handler either
            self.size -= self._items[key][3]
            del self._items[key]

    def _revoke(self, key: str, is_write: bool = True) -> None:
        if is_write:
            self._drop(dependents_key(key))
        self._drop(NOTE + key)
        if self._leases.pop(key, None):
            self.events.on_wake(key)
