"""What the guard needs of a store. Times are milliseconds, as in Redis.

Plain operations fail with redis-py's errors. Guarded ones and bookkeeping fail with StoreDown, within half a second.
Every write to a key revokes the key's lease, wakes its waiters and deletes its dependents' stamp.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from cacheguard.runtime.io import IO
from cacheguard.stores.entry import Found
from cacheguard.stores.marks import Followed, RowStamps
from cacheguard.stores.watch import Events, Watch

# When a read takes the lease:
#   peek   never
#   try    if nobody is loading, and no refresh has just failed
#   need   if nobody is loading; else the holder is asked to wake us
#   oust   as need, and also from a claim
#   steal  always
#   clear  always, and the value is deleted
Mode = Literal["peek", "try", "need", "oust", "steal", "clear"]

# How a lease ends:
#   value        store `data` with `meta`
#   hand over    the same, but only if another process waits for it
#   missing      delete the value and remember `data`, an exception
#   drop         delete the value
#   uncacheable  delete the value, and tell later callers not to wait
#   cool         keep the value, and let nobody try a refresh for `ms`
#   release      change nothing
Ending = Literal["value", "hand over", "missing", "drop", "uncacheable", "cool", "release"]

# A lease that has lapsed is open to anyone, but stays for this long. Unless it is taken or revoked, its owner can still
# store: a load that blocked the watchdog, or ran past its load_timeout, is not wasted.
LINGER_MS = 600_000

FILTER_LOG = 10_000  # added members that are kept, for readers to catch up from
FILTER_LOG_WHILE_BUILDING = 1_000_000


class FilterState(NamedTuple):
    """A filter's header, and the members added since the position that the reader named."""

    header: dict[str, Any] | None  # None: there is no whole filter
    position: int
    added: list[str] | None  # None: the log does not reach back that far
    stamp: bytes | None  # what to watch for a change


class Store(ABC):
    events: Events

    def unsent_invalidations(self) -> int:
        return 0

    # Plain values

    @abstractmethod
    async def get(self, io: IO, key: str) -> bytes | None: ...

    @abstractmethod
    async def get_many(self, io: IO, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def set(self, io: IO, key: str, data: bytes, ms: int | None, only: str = "") -> bool:
        """`only` is "NX" (if absent) or "XX" (if present)."""

    @abstractmethod
    async def set_many(self, io: IO, items: Mapping[str, bytes], ms: int | None) -> None: ...

    @abstractmethod
    async def delete(self, io: IO, keys: Sequence[str]) -> int: ...

    @abstractmethod
    async def incr(self, io: IO, key: str, delta: int, create: bool = False) -> int | None:
        """None if there is no such key. ResponseError if it holds no 64-bit integer."""

    @abstractmethod
    async def expire(self, io: IO, key: str, ms: int | None) -> bool: ...

    @abstractmethod
    async def ttl(self, io: IO, key: str) -> int:
        """-1 without expiry, -2 without the key."""

    @abstractmethod
    async def scan(self, io: IO, glob: str) -> list[str]:
        """The keys that match, without our own."""

    @abstractmethod
    async def delete_matching(self, io: IO, glob: str, accept: Callable[[str], object] = bool) -> int: ...

    # Loaded values

    @abstractmethod
    async def read(
        self, io: IO, key: str, mode: Mode, token: bytes = b"", ms: int = 0, over: bytes = b"", tags: Sequence[str] = ()
    ) -> Found:
        """Read the entry. Take the lease for `ms` if there is none, or if its meta is `over`.

        A grant over a value comes with empty data: the caller has it already, and it may be large.
        A hit may come with the stamps of the `tags`, which spares the caller an exchange.
        """

    @abstractmethod
    async def end(
        self, io: IO, key: str, token: bytes, how: Ending, data: bytes = b"", ms: int | None = None, meta: bytes = b"",
        is_write: bool = False,
    ) -> bool:  # fmt: skip
        """End the lease, if `token` still holds it. A load that only renews the value is no write."""

    @abstractmethod
    async def renew(self, io: IO, key: str, token: bytes, ms: int) -> bool: ...

    @abstractmethod
    async def invalidate(self, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
        """Delete values, or our own keys. It never fails: what cannot be sent now is sent later."""

    @abstractmethod
    async def drop_loaded(self, io: IO, keys: Sequence[str]) -> None:
        """Like `invalidate`, but a plain value stays."""

    @abstractmethod
    async def loaded_keys(self, io: IO, glob: str) -> list[str]:
        """The keys that match, and that have a loaded value, a lease or dependents."""

    @abstractmethod
    async def depend(self, io: IO, entries: Mapping[str, bytes], ms: int) -> list[bytes | None]:
        """Each key's dependents' stamp, as `stamps` gives it. None if the key no longer holds the entry named."""

    def watch(self, key: str, expected: bytes | None, shared: bool = False) -> Watch | None:
        """Follow a key for as long as it holds `expected`. None where writes cannot be followed."""
        return None

    def wakes(self, key: str) -> bool:
        """Whether the end of this key's lease will be announced to this process."""
        return True

    # Bookkeeping

    @abstractmethod
    async def recall(self, io: IO, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def remember(self, io: IO, key: str, data: bytes, ms: int, only_new: bool = False) -> bool: ...

    @abstractmethod
    async def shorten(self, io: IO, keys: Sequence[str], ms: int) -> None:
        """Let the keys expire after `ms`."""

    @abstractmethod
    async def stamps(self, io: IO, keys: Sequence[str], ms: int) -> list[bytes]:
        """Each key's stamp, made to last at least `ms`. A key that has none gets a new one."""

    async def epochs(self, io: IO, keys: Sequence[str]) -> list[bytes]:
        """A name for each key's server, which changes when that server restarts or is replaced."""
        return [b""] * len(keys)

    @abstractmethod
    async def admit(self, io: IO, key: str, token: str, limit: int, ms: int) -> int:
        """Give `token` one of `limit` slots for `ms`, or renew its slot. 0, or the time until one is free."""

    @abstractmethod
    async def leave(self, io: IO, key: str, token: str) -> None: ...

    @abstractmethod
    async def admitted(self, io: IO, key: str) -> list[str]: ...

    # Rows. stores/marks.py explains them. A write is an `invalidate` of its marks' keys.

    @abstractmethod
    async def follow(self, io: IO, space: str, columns: Collection[tuple[str, str]], ms: int) -> Followed:
        """Have these tables and columns followed for `ms`, and list all that are."""

    @abstractmethod
    async def stamp_rows(self, io: IO, space: str, marks: Sequence[str], tables: Collection[str], ms: int) -> RowStamps:
        """Stamps that last `ms`. Those of the tables that are followed stay so for as long."""

    # Filters. `key` names one; docs/architecture.md gives the protocol.

    @abstractmethod
    async def filter_state(self, io: IO, key: str, position: int | None) -> FilterState: ...

    @abstractmethod
    async def filter_bitmap(self, io: IO, key: str, size: int) -> bytes: ...

    @abstractmethod
    async def filter_add(
        self, io: IO, key: str, generation: str, members: Sequence[str], bits: Sequence[int], highest: int | None
    ) -> bool:
        """False, with nothing done, if `bits` were worked out for another generation than the stored one."""

    @abstractmethod
    async def filter_begin(self, io: IO, key: str, generation: str) -> int:
        """Start a rebuild. Returns the position of the oldest logged member; the log is kept from there."""

    @abstractmethod
    async def filter_upload(self, io: IO, key: str, generation: str, bitmap: memoryview) -> None: ...

    @abstractmethod
    async def filter_swap(self, io: IO, key: str, header: dict[str, Any], position: int, bits: Sequence[int]) -> int:
        """Set `bits` in the upload and make it the filter. 1: done. 0: the log is past `position`. -1: lost."""

    # Upkeep

    def is_settling(self) -> bool:
        """Whether the primary has just changed, and the old one may still be taking writes."""
        return False

    def servers(self) -> dict[str, bool]:
        """Each server's address, and whether its breaker is closed."""
        return {}

    @abstractmethod
    def close(self) -> None: ...
