"""Finds the policy that applies: by name, by key, by view, and with keywords on top."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, cast

from cacheguard.config import settings
from cacheguard.config.arguments import unescape
from cacheguard.config.policy import BUILT_IN, Policy
from cacheguard.errors import ConfigurationError

PolicySpec = Policy | str | float | timedelta | Mapping[str, Any] | None

_REMEMBERED = 2000
_CODE_KNOWS = ("scope", "vary", "validate", "filters", "live")


class Declaration:
    """What a decorator says of its policy. `tags` come on top of those that the policy has."""

    def __init__(self, spec: PolicySpec, fields: Mapping[str, Any], tags: tuple[str, ...] = ()) -> None:
        self.spec, self.fields, self.tags = spec, fields, tags
        self.own = Policy(**fields)  # a wrong field fails at import


class Rule(NamedTuple):
    """One rule of KEYS or VIEWS. A policy of None switches the protection off."""

    glob: str
    regex: re.Pattern[str]
    policy: Policy | None


class Policies:
    def __init__(self, named: object, keys: object, views: object) -> None:
        given = {name: self._fields(name, spec) for name, spec in settings.mapping("POLICIES", named).items()}
        base = given.get("default", {})
        self.named: dict[str, Policy] = {}
        for name in {**BUILT_IN, **given}:
            own = {} if name == "default" else {**BUILT_IN.get(name, {}), **given.get(name, {})}
            self.named[name] = Policy(**base).as_base().replace(**{**own, "name": name})
        self.default = self.named["default"]
        self._resolved: dict[object, Policy] = {}
        self._kept: list[object] = []  # what the memos were made from, since they may hold its ids
        self.keys = self._rules("KEYS", keys)
        self.views = self._rules("VIEWS", views)
        for rule in self.keys:
            if rule.policy:
                require_arguments(rule.policy, rule.regex.groupindex, f"KEYS[{rule.glob!r}]")

    def resolve(self, spec: PolicySpec = None, fields: Mapping[str, object] | None = None) -> Policy:
        """`spec` is a name, a ttl, a dict of fields or a Policy. What it leaves unset comes from "default"."""
        if spec is None and not fields:
            return self.default
        try:
            # 0 == False, so a fallback needs a key with types. So do lists and dicts, which have no hash.
            memo: object = (
                (_frozen((spec, fields)) if "fallback" in fields else (spec, *fields.items())) if fields else spec
            )
            return self._resolved[memo]
        except KeyError:
            pass
        except TypeError:
            if (memo := _frozen((spec, fields))) in self._resolved:
                return self._resolved[memo]
        return self._remember(memo, self._base({"policy": spec, **fields} if fields else spec), keep=(spec, fields))

    def combine(self, ruled: Policy, declared: Policy) -> Policy:
        """A KEYS rule with the caller's own fields on top. What keeps the key's value right always stays."""
        if declared is self.default:
            return ruled
        if policy := self._resolved.get((ruled, declared)):
            return policy
        own = {name: value for name, value in declared.given.items() if name not in declared.inherited}
        own["tags"] = list(dict.fromkeys([*ruled.tags, *declared.tags]))
        own |= {"validate": {**ruled.validate, **declared.validate}, "filters": {**ruled.filters, **declared.filters}}
        own |= {"strong": ruled.strong or declared.strong, "local": ruled.local and declared.local}
        own |= {"scope": "user"} if ruled.scope == "user" else {}
        own |= {"live": True} if ruled.live and ruled.sets("live") else {}
        own["name"] = ruled.name if declared.name == "default" else declared.name
        return self._remember((ruled, declared), ruled.replace(**own))

    def declared(self, declaration: Declaration) -> Policy:
        policy = self.resolve(declaration.spec, declaration.fields)
        return policy.replace(tags=(*policy.tags, *declaration.tags)) if declaration.tags else policy

    def _remember(self, memo: object, policy: Policy, keep: object = None) -> Policy:
        if len(self._resolved) >= _REMEMBERED:
            self._resolved, self._kept = {}, []
        self._kept.append(keep)
        self._resolved[memo] = policy
        return policy

    def for_key(self, key: str) -> tuple[Rule, dict[str, str]] | None:
        """The KEYS rule for this key, and the text that its {placeholders} matched."""
        for rule in self.keys:
            if found := rule.regex.fullmatch(key):
                return rule, {name: unescape(text) for name, text in found.groupdict().items()}
        return None

    def for_view(self, name: str, declaration: Declaration | None) -> tuple[Policy | None, str]:
        """The view's policy and where that comes from: VIEWS, else its decorator."""
        rule = next((rule for rule in self.views if rule.regex.fullmatch(name)), None)
        declared = self.declared(declaration) if declaration else None
        if rule is None:
            return declared, "the decorator"
        policy = rule.policy
        if policy and declared:
            # An operator who tunes times must not make a page more widely shared than its code says, by accident.
            kept = {field: value for field, value in declared.given.items() if field in _CODE_KNOWS}
            policy = Policy(**{**kept, **policy.given}).replace(tags=sorted({*declared.tags, *policy.tags}))
        return policy, f"VIEWS[{rule.glob!r}]"

    def _base(self, spec: PolicySpec) -> Policy:
        if spec is None:
            return self.default
        if isinstance(spec, Policy):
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
    def _fields(name: str, spec: object) -> dict[str, Any]:
        try:
            return (spec if isinstance(spec, Policy) else Policy(**settings.mapping("A policy", spec))).given
        except ConfigurationError as error:
            raise ConfigurationError(f"POLICIES[{name!r}]: {error}") from None

    def _rules(self, setting: str, given: object) -> list[Rule]:
        rules = []
        for glob, spec in settings.mapping(setting, given).items():
            try:
                off = spec is None or spec is False or spec == "off"
                rules.append(Rule(glob, compile_glob(glob), None if off else self.resolve(spec)))
            except (ConfigurationError, re.error, TypeError) as error:
                raise ConfigurationError(f"{setting}[{glob!r}]: {error}") from None
        # An exact name beats every glob; globs count in the order given.
        return sorted(rules, key=lambda rule: bool(re.search(r"[*?{]", rule.glob)))


def require_arguments(policy: Policy, available: Collection[str], where: str) -> None:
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


def _frozen(value: object) -> object:
    if isinstance(value, Mapping):
        return (type(value), *((_frozen(name), _frozen(item)) for name, item in value.items()))
    if type(value) in (list, tuple, set):
        return (type(value), *map(_frozen, cast(Iterable[object], value)))
    return (type(value), value if isinstance(value, str | bytes | int | float | timedelta | None) else id(value))
