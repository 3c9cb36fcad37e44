"""Turns a call into a Request. Keys, functions, claims and pages all get their policy, tags and limits here."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from cacheguard.config.arguments import NO_ARGUMENTS, fill, placeholders
from cacheguard.config.codecs import Codec
from cacheguard.config.policies import Policies, require_arguments
from cacheguard.config.policy import BreakerRule, Policy
from cacheguard.read.breaker import Breaker
from cacheguard.read.request import Arguments, Load, Purpose, Request, Source
from cacheguard.runtime.counters import Counters
from cacheguard.runtime.host import Host
from cacheguard.runtime.threads import Clock
from cacheguard.stores.keys import STAMP, digest

FROM_POLICY: Any = object()
_MAX_SOURCES, _MAX_BREAKERS = 2000, 200
_KIND_AND_ID = re.compile(r"([^\W\d][^\d:]{0,39}:)[^:\d]*\d")


def _family(key: str, load: Any) -> str:
    """Which keys share a breaker and limits. A visitor must not be able to make up families, as with "alice:cart"."""
    if found := _KIND_AND_ID.match(key):
        return f"{found[1]}*"
    while isinstance(load, partial):
        load = load.func
    code = getattr(load, "__code__", None)
    return f"{load.__module__}.{code.co_qualname}:{code.co_firstlineno}" if code else type(load).__qualname__


def _uncached(key: str, source: Source, load: Load, scopes: Iterable[tuple[Policy, Arguments]]) -> Request:
    """Only `validate` still applies, since the load may count on it."""
    checks = tuple((policy.replace(filters={}), arguments) for policy, arguments in scopes if policy.validate)
    return Request(key, source, load, None, "", "alone", False, (), checks)


class Resolver:
    def __init__(
        self, policies: Policies, codec: Codec, host: Host, counters: Counters, clock: Clock, namespace: str
    ) -> None:
        self._policies, self._codec, self._host, self._counters, self._clock = policies, codec, host, counters, clock
        self._namespace = namespace
        self._sources: dict[tuple[str, Policy, str], Source] = {}
        self._tag_keys: Callable[[str], Sequence[str]] = lambda tag: (self.tag_key(tag),)
        self.breakers: dict[tuple[str, BreakerRule], Breaker] = {}

    def request(
        self,
        key: str,
        full_key: str,
        load: Load,
        declared: Policy,
        audience: str,
        *,
        name: str = "",
        arguments: Arguments = NO_ARGUMENTS,
        purpose: Purpose = "read",
        may_vary: bool = True,
        ttl: float | None = FROM_POLICY,
        default_ttl: float | None = FROM_POLICY,
    ) -> Request:
        """`declared` is the caller's policy, which KEYS may add to. `name` and `arguments` are a function's."""
        policy, family = declared, ""
        scopes: tuple[tuple[Policy, Arguments], ...] = ((declared, arguments),)
        if self._policies.keys and (found := self._policies.for_key(key)) and (ruled := found[0].policy):
            policy, name = self._policies.combine(ruled, declared), name or found[0].glob
            may_vary |= policy.scope == "user"
            scopes = ((ruled, found[1]), (declared, arguments := {**found[1], **arguments}))
        elif not name and declared.has_limits:
            family = _family(key, load.function)
        if declared.arguments and not declared.arguments <= arguments.keys():
            require_arguments(declared, arguments, f"The key {key!r}")
        if ttl is FROM_POLICY:
            ttl = policy.ttl if default_ttl is FROM_POLICY or policy.sets("ttl") else default_ttl
        source = self._sources.get((name or policy.name, policy, family)) or self.source(
            name or policy.name, policy, family
        )
        if not self._host.caches:
            return _uncached(full_key, source, load, scopes)
        tags, checks = self.tags(scopes) if policy.tags else (), scopes if policy.validate or policy.filters else ()
        return Request(full_key, source, load, ttl, audience, purpose, may_vary, tags, checks)

    def page_request(
        self, key: str, source: Source, load: Load, arguments: Arguments, tags: Sequence[str], url: str | None
    ) -> Request:
        """VIEWS has given the page its policy, and its own key says what it varies by."""
        policy, scopes = source.policy, ((source.policy, arguments),)
        if not self._host.caches:
            return _uncached(key, source, load, scopes)
        tags = (*tags, *self.tags(scopes))
        return Request(key, source, load, policy.ttl, policy.audience, "read", False, tags, scopes, url)

    def source(self, name: str, policy: Policy, family: str = "") -> Source:
        source = self._sources.get((name, policy, family))
        if source is None:
            if len(self._sources) >= _MAX_SOURCES:
                self._sources.clear()
            # Limits that an operator gave a named policy hold for all that use it together.
            group = f"{self._namespace}:{(family or name) if policy.name == 'default' else policy.name}"
            missing, counts = (*policy.missing, *self._host.missing), self._counters.of(policy.name, name)
            breaker = self._breaker(family or name, policy.breaker) if policy.breaker else None
            if policy.live and policy.sets("live") and self._host.caches:
                self._host.require_rows()
            source = self._sources[name, policy, family] = Source(
                family or name,
                policy,
                self._codec,
                missing,
                counts,
                breaker,
                group,
                policy.live and self._host.follows_rows,
            )
        return source

    def tags(self, scopes: Iterable[tuple[Policy, Arguments]]) -> tuple[str, ...]:
        # A glob in VIEWS can give one policy to views with different arguments.
        return tuple({
            key: None
            for policy, arguments in scopes
            for tag in policy.tags
            if policy.arguments <= arguments.keys() or placeholders(tag) <= arguments.keys()
            for key in self._tag_keys(fill(tag, arguments))
        })  # fmt: skip

    def follow_models(self, tag_keys: Callable[[str], Sequence[str]]) -> None:
        """`tag_keys` gives a reader's tag with those that MODELS adds to it."""
        self._tag_keys = tag_keys
        self._sources.clear()  # they say whether they are live

    def tag_key(self, name: str, kind: str = "tag") -> str:
        return f"{STAMP}{self._namespace}:{kind}:{name if len(name) <= 200 else digest(name)}"

    def _breaker(self, name: str, rule: BreakerRule) -> Breaker:
        if (name, rule) not in self.breakers and len(self.breakers) >= _MAX_BREAKERS:
            name = "other"
        return self.breakers.get((name, rule)) or self.breakers.setdefault((name, rule), Breaker(rule, self._clock))
