"""What goes into the read path, and what comes out."""

import copy
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from cacheguard.config.arguments import NO_ARGUMENTS
from cacheguard.config.codecs import Codec
from cacheguard.config.policy import Policy
from cacheguard.read.breaker import Breaker
from cacheguard.runtime.counters import Counts
from cacheguard.runtime.io import IO
from cacheguard.stores.base import Ending

MISS: Any = object()  # no value, since None is one

LOCALE, USER, RELEASE = "locale", "user", "release"  # what a value can vary by: see variants.py
FAMILY = ":family:"  # in the key of a tag that stands for all the tags of one template: see rows/models.py
VERBATIM = "verbatim"  # the audience of callers that name the exact key, as Django's cache API does

CLAIM_PATIENCE = 2.0  # seconds that anyone waits for a claim, and that a claim waits for anyone

Arguments = Mapping[str, Any]
Outcome = Literal["hit", "stale", "collapsed", "miss", "fallback", "denied"]

#   read     get the value, and load it if need be
#   warm     the same, but never hand the load to the background
#   refresh  load it even if it is fresh
#   claim    get the value, or the lease for a caller that computes and sets it
#   peek     get the value if it is there
#   alone    load it for this caller only
Purpose = Literal["read", "warm", "refresh", "claim", "peek", "alone"]


class Source(NamedTuple):
    """A function, view or key rule under one policy."""

    name: str
    policy: Policy
    codec: Codec
    missing: tuple[type[Exception], ...]  # exceptions that mean "not found"
    counts: Counts
    breaker: Breaker | None
    limit_group: str  # sources in one group share their rate, max_loads and miss_budget
    live: bool = False  # its policy says so, and the site's queries are followed


class Load:
    """How to compute a value. Pages and long lists subclass it."""

    may_be_unshared = False  # if its last result was for one caller only, nobody waits for the next
    patience = math.inf  # seconds for which its caller waits for another's load, before it loads beside that
    for_page = False
    asks_source = True  # so it counts against the cap in an outage
    is_query = False  # it reads nothing but rows, and nobody knows its key: see rows/sharing.py

    def __init__(
        self, function: Callable[..., object], args: Sequence[object] = (), kwargs: Arguments = NO_ARGUMENTS
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def run(self, read: Any, lease: Any) -> Awaitable[tuple[object, bool]]:
        """Have the read `call` it, within the policy's limits. A batch does so once for all its keys."""
        return read.call_source(lease)

    def call(self, io: IO, request: Request) -> Awaitable[Any]:
        return io.result(self.function(*self.args, **self.kwargs))

    def is_missing(self, value: Any) -> bool:
        return value is None

    def longest_life(self, value: Any) -> float:
        """For a value that has a lifetime of its own."""
        return math.inf

    def detached(self, io: IO, old_value: Any) -> tuple[Load, IO] | None:
        """The same load without its caller, and the IO that it needs. None if only the caller can run it."""
        return copy.copy(self), io

    def not_found(self, source: Source) -> object:
        """The answer when a check or a filter says that there is no such thing."""
        if source.policy.missing:
            raise source.policy.missing[0]()
        return None

    def fallback(self, source: Source) -> object:
        given = source.policy.fallback
        return given(*self.args, **self.kwargs) if callable(given) else source.codec.loads(source.codec.dumps(given))


class Request(NamedTuple):
    """Made by `Resolver.request`."""

    key: str  # in the store
    source: Source
    load: Load
    ttl: float | None
    audience: str  # callers with the same audience ask the same of this key's entry, so one local copy serves them
    purpose: Purpose
    may_vary: bool  # by user or language. Not where the caller chose the exact key
    tags: tuple[str, ...]  # as keys in the store
    checks: tuple[tuple[Policy, Arguments], ...]  # for `validate` and `filters`
    url: str | None = None
    lead: float | None = None  # for a warm-up: refresh if the value would fall due within this many seconds
    max_life: float = math.inf
    patience: float = CLAIM_PATIENCE  # of a claim: how long it waits for another's load
    user: str | None = None
    origin: str = ""  # of a variant: the key that its caller asked for
    agreed: tuple[str, ...] = ()  # of a variant: which of user and locale its key already includes


class Result(NamedTuple):
    value: Any
    outcome: Outcome
    raises: bool = False  # `value` is a "not found" exception
    fresh_for: float = 0.0
    stored: bool = False
    replaced: bool = False  # the load was for an entry that had grown old
    error: Exception | None = None  # why an old value or the fallback is given
    in_outage: bool = False
    verifies_denial: bool = False  # a filter denied it, and the source was asked all the same
    age: float | None = None  # of a stored value that has an expiry

    def get(self) -> Any:
        if self.raises:
            raise self.value
        return self.value


class Unshared(Exception):
    """Raised by a load whose result is for its own caller alone."""

    def __init__(self, ending: Ending, failed: bool = False) -> None:
        self.ending, self.failed = ending, failed
