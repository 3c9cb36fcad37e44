"""One Policy serves functions, keys and views. Its defaults stand here and nowhere else."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from cacheguard.config import checks, settings
from cacheguard.config.arguments import placeholders
from cacheguard.errors import ConfigurationError


class _NoFallback:
    def __repr__(self) -> str:
        return "no fallback"


NO_FALLBACK = _NoFallback()
LEASE_SECONDS = 2.4  # for which a dead holder keeps a lease


class BreakerRule(NamedTuple):
    error_rate: float = 0.05
    slow: float = 0.2  # average seconds a load
    window: float = 10.0
    min_calls: float = 20
    open_for: float = 10.0


class Rate(NamedTuple):
    amount: int
    seconds: float


class Vary(NamedTuple):
    headers: tuple[str, ...] = ()
    cookies: tuple[str, ...] = ()
    query: tuple[str, ...] | None = None  # parameters to keep; None keeps all
    ignore_query: tuple[str, ...] = ()
    ignore_attributes: tuple[str, ...] = ()
    ignore_in_middleware: tuple[str, ...] = ()  # headers, cookies, parameters and session keys

    @property
    def trims_query(self) -> bool:
        return self.query is not None or bool(self.ignore_query)


Seconds = float | str | timedelta  # as text too, from an environment variable
Flag = bool | str


class PolicyFields(TypedDict, total=False):
    """A Policy's fields as they may be given, for type checkers."""

    ttl: Seconds | None
    jitter: float | str
    missing_ttl: Seconds
    missing: type[Exception] | str | Sequence[type[Exception] | str]
    stale: Seconds
    stale_if_error: Seconds
    background: Flag
    load_timeout: Seconds
    wait: Seconds | None
    local: Flag
    refresh_every: Seconds | None
    fallback: object
    breaker: Flag | Mapping[str, Seconds] | None
    max_loads: int | str | None
    rate: float | str | None
    miss_budget: float | str | None
    client: str | Callable[..., object]
    validate: Mapping[str, object]
    filters: Mapping[str, str]
    tags: str | Iterable[str]
    scope: Literal["anonymous", "public", "user"]
    vary: str | Sequence[str] | Mapping[str, str | Sequence[str]]
    strong: Flag
    live: Flag
    name: str


@dataclass(frozen=True, eq=False, init=False)
class Policy:
    """How a loaded value is kept, refreshed and protected. Times are seconds. docs/policies.md explains each field."""

    ttl: float | None = 300.0
    jitter: float = 0.1
    missing_ttl: float = 30.0
    missing: tuple[type[Exception], ...] = ()
    stale: float = 0.0
    stale_if_error: float = 0.0
    background: bool = False
    load_timeout: float = 30.0
    wait: float | None = None
    local: bool = True
    refresh_every: float | None = None
    fallback: Any = NO_FALLBACK
    breaker: BreakerRule | None = None
    max_loads: int | None = None
    rate: Rate | None = None
    miss_budget: Rate | None = None
    client: str | Callable[..., Any] = "address"
    validate: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    filters: Mapping[str, str] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    scope: str = "anonymous"
    vary: Vary = Vary()
    strong: bool = False
    live: bool = False
    name: str = "default"

    def __init__(self, **given: Unpack[PolicyFields]) -> None:
        checked = settings.fields("policy field", given, _PARSERS)
        parsed = {name: _PARSERS[name](name, value) for name, value in checked.items()}
        values = {"validate": {}, "filters": {}, "live": parsed.get("scope") == "user", **parsed}
        if values.get("strong"):
            values.update(local=False, stale=0.0, stale_if_error=0.0)
        vars(self).update(values, _given=parsed)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were set, as opposed to left at their defaults."""
        return dict(vars(self)["_given"])

    def sets(self, name: str) -> bool:
        return name in vars(self)["_given"]

    def replace(self, **changes: object) -> Policy:
        policy = Policy(**{**self.given, **(changes := settings.fields("policy field", changes, _PARSERS))})
        vars(policy)["inherited"] = self.inherited - changes.keys()
        return policy

    def as_base(self) -> Policy:
        vars(self)["inherited"] = frozenset(self.given)
        return self

    @cached_property
    def inherited(self) -> frozenset[str]:
        """The given fields that it only has from the "default" policy."""
        return frozenset()

    @cached_property
    def grace(self) -> float:
        """How long a value is kept after its `ttl`."""
        return max(self.stale, self.stale_if_error)

    @cached_property
    def protects_source(self) -> bool:
        return bool(self.breaker or self.max_loads or self.rate)

    @cached_property
    def has_limits(self) -> bool:
        return self.protects_source or bool(self.miss_budget)

    @cached_property
    def lease_ms(self) -> int:
        return int(min(self.load_timeout, LEASE_SECONDS) * 1000) or 1

    @cached_property
    def audience(self) -> str:
        """Policies that agree on this ask the same of a local copy."""
        return sys.intern(repr((self.local, self.scope == "user", self.tags, self.live)))

    @cached_property
    def arguments(self) -> frozenset[str]:
        """The arguments that it refers to by name."""
        return frozenset({*self.validate, *self.filters}.union(*map(placeholders, self.tags)))

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in self.given.items())})"


_Parser = Callable[[str, Any], object]


def _optional(parse: _Parser) -> _Parser:
    return lambda name, value: None if str(value).strip().lower() in ("none", "null") else parse(name, value)


def _exceptions(name: str, value: object) -> tuple[object, ...]:
    kinds = tuple(settings.function(name, kind) for kind in (value if isinstance(value, list | tuple) else [value]))
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ConfigurationError(f"{name} must name exception classes, not {value!r}.")
    return kinds


def _breaker(name: str, value: object) -> BreakerRule | None:
    if isinstance(value, BreakerRule):
        return value
    if not isinstance(value, Mapping):
        return BreakerRule() if settings.flag(name, value) else None
    rule = {}
    for part, amount in settings.fields("breaker field", value, BreakerRule._fields).items():
        rule[part] = settings.number(f"{name}.{part}", amount, positive=True, most=1 if part == "error_rate" else 1e9)
    return BreakerRule(**rule)


def _rate(name: str, value: object) -> Rate:
    if isinstance(value, Rate):
        return value
    if isinstance(value, str) and any(letter.isalpha() for letter in value):
        import limits  # slow to import, and most sites set no rate

        try:
            item = limits.parse(value)
        except ValueError:
            raise ConfigurationError(f"{name} must be a number a second or like '100/minute', not {value!r}.") from None
        return Rate(settings.count(name, item.amount), item.get_expiry())
    per_second = settings.number(name, value, positive=True)
    amount = max(1, int(per_second))
    return Rate(amount, amount / per_second)


def _vary(name: str, value: object) -> Vary:
    if isinstance(value, Vary):
        return value
    parts = settings.fields("vary field", value, Vary._fields) if isinstance(value, Mapping) else {"headers": value}
    return Vary(**{part: settings.names(f"{name}.{part}", listed) for part, listed in parts.items()})


def _scope(name: str, value: object) -> object:
    if value not in (scopes := ("anonymous", "public", "user")):
        raise settings.unknown(name, value, scopes)
    return value


def _client(name: str, value: object) -> object:
    if isinstance(value, str) and "." not in value:
        if value not in (kinds := ("address", "user")):
            raise settings.unknown(name, value, kinds)
        return value
    return settings.function(name, value)


def _tags(name: str, value: object) -> tuple[str, ...]:
    tags = settings.names(name, value)
    for tag in tags:
        placeholders(tag)
    return tags


def _by_argument(parse: _Parser) -> _Parser:
    return lambda name, value: {
        argument: parse(f"{name}[{argument!r}]", spec) for argument, spec in settings.mapping(name, value).items()
    }


_positive = partial(settings.number, positive=True)
_PARSERS: dict[str, _Parser] = {
    "ttl": _optional(settings.number),
    "jitter": partial(settings.number, most=1),
    "missing_ttl": settings.number,
    "missing": _exceptions,
    "stale": settings.number,
    "stale_if_error": settings.number,
    "background": settings.flag,
    "load_timeout": _positive,
    "wait": _optional(settings.number),
    "local": settings.flag,
    "refresh_every": _optional(_positive),
    "fallback": lambda name, value: value,
    "breaker": _optional(_breaker),
    "max_loads": _optional(settings.count),
    "rate": _optional(_rate),
    "miss_budget": _optional(_rate),
    "client": _client,
    "validate": _by_argument(checks.from_setting),
    "filters": _by_argument(lambda name, value: settings.names(name, [value])[0]),
    "tags": _tags,
    "scope": _scope,
    "vary": _vary,
    "strong": settings.flag,
    "live": settings.flag,
    "name": lambda name, value: str(value),
}

BUILT_IN: dict[str, dict[str, Any]] = {
    "default": {},
    "hot": {"ttl": 60, "stale": 60, "stale_if_error": 300, "background": True, "breaker": True},
    "reference": {"ttl": None, "refresh_every": 3600},
    "per_user": {"ttl": 30, "scope": "user"},
    "strong": {"ttl": 60, "strong": True},
    "live": {"live": True},
}
