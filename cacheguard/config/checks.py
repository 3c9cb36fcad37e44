"""Checks of arguments, for a policy's `validate`."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from cacheguard.config import settings
from cacheguard.errors import ConfigurationError

Check = Callable[[Any], bool]


def integer(least: int = 1, most: int = 2**63 - 1) -> Check:
    """An integer, or its digits, from `least` to `most`."""
    least, most = int(least), int(most)

    def check(value: object) -> bool:
        try:
            return isinstance(value, int | str) and not isinstance(value, bool) and least <= int(value) <= most
        except ValueError:
            return False

    return check


def pattern(regex: str, max_length: int = 1000) -> Check:
    """Text that matches `regex` from end to end."""
    matches = re.compile(regex).fullmatch
    return lambda value: isinstance(value, str) and len(value) <= max_length and matches(value) is not None


def uuid(value: object) -> bool:
    """A UUID, or its text in either letter case."""
    try:
        return isinstance(value, UUID) or (isinstance(value, str) and bool(UUID(value)))
    except ValueError:
        return False


def from_setting(name: str, spec: Any) -> Check:
    """Read "integer", "uuid", {"integer": [least, most]}, {"pattern": regex}, a callable or its dotted path."""
    if spec == "integer" or spec is integer:
        return integer()
    if spec == "uuid":
        return uuid
    if isinstance(spec, str) and "." not in spec:
        raise settings.unknown("check", spec, ["integer", "uuid"])
    if not isinstance(spec, Mapping):
        return settings.function(name, spec)
    try:
        ((kind, detail),) = settings.fields("check", spec, ["integer", "pattern"]).items()
        return integer(*detail) if kind == "integer" else pattern(detail)
    except (TypeError, ValueError, re.error) as error:
        raise ConfigurationError(f"{name}: {spec!r} is no check ({error}).") from error
