"""One guarded read: what is asked for, and what became of it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from ..breaker import Breaker
from ..codecs import Codec
from ..counters import Counts, Tally
from ..entry import Entry
from ..policy import Policy
from ..stores.base import Ending, Mode
from ..waiting import IO


class Source(NamedTuple):
    """A function, view or key rule under one policy. It has counters and a breaker of its own."""

    name: str
    policy: Policy
    codec: Codec
    counts: Counts
    breaker: Breaker | None
    missing: tuple[type[Exception], ...]


class Unshared(Exception):
    """Raised by a load whose result is for its own caller alone."""

    def __init__(self, ending: Ending, failed: bool = False) -> None:
        self.ending, self.failed = ending, failed


class NoValue(Exception):
    """The load that this caller waited for failed, or took too long."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Job:
    # Defaults stand on the class, so that the usual read sets four attributes.
    tags: Sequence[str] = ()  # as keys in the store
    mode: Mode = "need"
    lead: float | None = None  # a warm-up's: refresh now unless it will outlast this many seconds with room to spare
    patience: float | None = None  # wait this long for another's load, and then load beside it
    may_be_unshared = False  # its last load proving so is a reason not to wait for the next
    remember_missing = True
    may_defer = True  # False where the caller wants the refresh done before it returns
    url: str | None = None

    tally: Tally
    outcome = "miss"  # or "hit", "stale", "collapsed", "fallback"
    stored = False
    fresh_for = 0.0
    old: tuple[Entry, Any, float] | None = None  # the entry to fall back on, its value, and when it was read
    error: Exception | None = None  # why an old value or the fallback was given
    outage = False  # the store's breaker is open
    search: Any = None  # these three are what must be cleaned up if the read is interrupted
    lease: Any = None
    permit: Any = None
    suspect = False  # the entry that it replaces was stored before a server changed

    def __init__(self, key: str, load: Callable[[], Any], source: Source, ttl: float | None) -> None:
        self.key, self.load, self.source, self.ttl = key, load, source, ttl

    def call(self, io: IO) -> Awaitable[Any]:
        return io.result(self.load())

    def is_missing(self, value: Any) -> bool:
        return value is None

    def in_background(self, io: IO) -> "tuple[Job, IO] | None":
        """The same read without its caller, and the IO that it needs. None if there can be no such thing."""
        twin = Job(self.key, self.load, self.source, self.ttl)
        twin.tags = self.tags
        return twin, io

    def not_found(self) -> Any:
        """The answer when a check or a filter says that there is no such thing."""
        if missing := self.source.policy.missing:
            raise missing[0]()
        return None

    def fallback(self, *args: Any, **kwargs: Any) -> Any:
        fallback = self.source.policy.fallback
        return (
            fallback(*args, **kwargs)
            if callable(fallback)
            else self.source.codec.loads(self.source.codec.dumps(fallback))
        )
