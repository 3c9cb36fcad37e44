"""Turns settings as people type them into checked values. Every error names the setting."""

import difflib
import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cacheguard.errors import ConfigurationError

_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigurationError:
    choices = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    if str(name).lower() in ("timeout", "default_timeout", "expire", "expires", "max_age") and "ttl" in choices:
        nearest = ["ttl"]  # what other caches call it
    if nearest:
        return ConfigurationError(f"Unknown {kind} {name!r}. Did you mean {choices[nearest[0]]!r}?")
    return ConfigurationError(f"Unknown {kind} {name!r}. Known: {', '.join(sorted(choices.values())) or 'none'}.")


def mapping(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"{name} must be a dict, not {type(value).__name__}.")
    return dict(value)


def fields(kind: str, given: object, known: Iterable[str]) -> dict[str, Any]:
    """Check the names in a dict of settings. Case is ignored, since environment variables are upper case."""
    names = {name.lower(): name for name in known}
    checked = {}
    for name, value in mapping(f"A set of {kind}s", given).items():
        if str(name).lower() not in names:
            raise unknown(kind, name, names.values())
        checked[names[name.lower()]] = value
    return checked


def number(name: str, value: Any, *, positive: bool = False, most: float = 1e11) -> float:
    """A number that is not negative. Text and timedelta are accepted."""
    try:
        result = value.total_seconds() if hasattr(value, "total_seconds") else float(value)
    except TypeError, ValueError:
        result = math.nan
    if isinstance(value, bool) or math.isnan(result):
        raise ConfigurationError(f"{name} must be a number, not {value!r}.")
    if result < 0 or (positive and result == 0):
        raise ConfigurationError(f"{name} must be {'above 0' if positive else '0 or more'}, not {value!r}.")
    if result > most:
        raise ConfigurationError(f"{name} must be at most {most:g}, not {value!r}.")
    return result


def count(name: str, value: object, *, positive: bool = True) -> int:
    result = number(name, value, positive=positive)
    if result != int(result):
        raise ConfigurationError(f"{name} must be a whole number, not {value!r}.")
    return int(result)


def flag(name: str, value: object) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ConfigurationError(f"{name} must be true or false, not {value!r}.") from None


def names(name: str, value: object) -> tuple[str, ...]:
    """One name, or a list of them."""
    items: tuple[Any, ...] = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise ConfigurationError(f"{name} must be a name or a list of names, not {value!r}.")
    return tuple(item.strip() for item in items)


def function(name: str, value: object) -> Callable[..., Any]:
    """A callable, or the dotted path of one."""
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value.strip())
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigurationError(f"{name}: cannot import {value!r} ({error}).") from error
    if not callable(value):
        raise ConfigurationError(f"{name} must be a callable or its dotted path, not {value!r}.")
    return value
