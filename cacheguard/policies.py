"""Finds the policy that applies: by name, by key, by view, and with keywords on top."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from . import settings
from .errors import ConfigurationError
from .policy import BUILT_IN, Policy

PolicySpec = Policy | str | float | Mapping[str, Any] | None

_REMEMBERED = 2000


class Rule(NamedTuple):
    """One line of KEYS or VIEWS. A policy of None switches the protection off."""

    glob: str
    regex: re.Pattern[str]
    policy: Policy | None


class Policies:
    def __init__(self, named: Any, keys: Any, views: Any) -> None:
        given = {name: self._fields(name, spec) for name, spec in settings.mapping("POLICIES", named).items()}
        base = given.get("default", {})
        self.named: dict[str, Policy] = {}
        for name in {**BUILT_IN, **given}:
            self.named[name] = Policy(**{**base, **BUILT_IN.get(name, {}), **given.get(name, {}), "name": name})
        self.default = self.named["default"]
        self._resolved: dict[Any, Policy] = {}
        self.keys: list[Rule] = []
        self.keys = self._rules("KEYS", keys)
        self.views = self._rules("VIEWS", views)
        for rule in self.keys:
            if rule.policy:
                require_arguments(rule.policy, rule.regex.groupindex, f"KEYS[{rule.glob!r}]")

    def resolve(self, spec: PolicySpec = None, fields: Mapping[str, Any] | None = None) -> Policy:
        """`spec` is a name, a ttl, a dict of fields or a Policy. What it leaves unset comes from "default"."""
        if spec is None and not fields:
            return self.default
        try:
            memo: Any = (spec, *fields.items()) if fields else spec
            return self._resolved[memo]
        except KeyError:
            pass
        except TypeError:  # a list or dict among the fields
            memo = _frozen((spec, fields))
            if memo in self._resolved:
                return self._resolved[memo]
        policy = self._base({"policy": spec, **fields} if fields else spec)
        if len(self._resolved) >= _REMEMBERED:
            self._resolved.clear()
        self._resolved[memo] = policy
        return policy

    def for_key(self, key: str) -> tuple[Rule, dict[str, str]] | None:
        """The KEYS rule for this key, and the text that its {placeholders} matched."""
        for rule in self.keys:
            if found := rule.regex.fullmatch(key):
                return rule, found.groupdict()
        return None

    def for_view(self, name: str) -> Rule | None:
        return next((rule for rule in self.views if rule.regex.fullmatch(name)), None)

    def _base(self, spec: PolicySpec) -> Policy:
        if spec is None:
            return self.default
        if isinstance(spec, Policy):
            if any(spec is rule.policy for rule in self.keys):
                return spec
            return self.named.get(spec.name, self.default).replace(**spec.given)
        if isinstance(spec, Mapping):
            fields = dict(spec)
            return self._base(fields.pop("policy", None)).replace(**fields)
        if isinstance(spec, str) and spec.strip() in self.named:
            return self.named[spec.strip()]
        if isinstance(spec, str) and not re.fullmatch(r"\s*-?[\d.]+\s*", spec):
            raise settings.unknown("policy", spec, self.named)
        return self.default.replace(ttl=spec)

    @staticmethod
    def _fields(name: str, spec: Any) -> dict[str, Any]:
        try:
            return (spec if isinstance(spec, Policy) else Policy(**settings.mapping("A policy", spec))).given
        except ConfigurationError as error:
            raise ConfigurationError(f"POLICIES[{name!r}]: {error}") from None

    def _rules(self, setting: str, given: Any) -> list[Rule]:
        rules = []
        for glob, spec in settings.mapping(setting, given).items():
            try:
                off = spec is None or spec is False or spec == "off"
                rules.append(Rule(glob, compile_glob(glob), None if off else self.resolve(spec)))
            except (ConfigurationError, re.error, TypeError) as error:
                raise ConfigurationError(f"{setting}[{glob!r}]: {error}") from None
        # An exact name beats every glob; globs count in the order given.
        return sorted(rules, key=lambda rule: bool(re.search(r"[*?{]", rule.glob)))


def require_arguments(policy: Policy, available: Any, where: str) -> None:
    for name in sorted(policy.arguments):
        if name not in available:
            error = settings.unknown("argument", name, available)
            raise ConfigurationError(f"{where}, in the policy's tags, validate or filters: {error}")


def compile_glob(glob: str) -> re.Pattern[str]:
    """`*` is any text, `?` any letter, and `{name}` any text that becomes an argument."""
    parts = re.split(r"(\*+|\?|\{[A-Za-z_]\w*\})", glob)
    regex = re.escape(parts[0])
    for wildcard, literal in zip(parts[1::2], parts[2::2], strict=True):
        piece = {"*": ".*?", "?": "."}.get(wildcard[0]) or f"(?P<{wildcard[1:-1]}>.+?)"
        piece += re.escape(literal)
        # Atomic groups keep the match linear in the key's length, however many wildcards there are.
        regex += f"(?>{piece})" if literal and wildcard != "?" else piece
    if len(parts) > 1 and parts[-1] and parts[-2] != "?":
        regex = regex[:-1] + r"\Z)"
    return re.compile(regex, re.DOTALL)


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return (dict, *((name, _frozen(item)) for name, item in value.items()))
    if isinstance(value, list | tuple | set):
        return (type(value), *map(_frozen, value))
    # An unhashable object stays alive inside the remembered policy, so its id is not reused.
    return (type(value), value if isinstance(value, Hashable) else id(value))
