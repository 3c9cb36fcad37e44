"""Turns arguments into text for keys and tags. Equal arguments give equal text in every process."""

import dataclasses
import datetime
import decimal
import enum
import inspect
import pathlib
import string
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from .errors import ConfigurationError

_PLAIN = frozenset({int, str, bool, float, bytes, type(None)})
_VALUES = (int, float, bytes, decimal.Decimal, uuid.UUID, datetime.date, datetime.time, datetime.timedelta, range)


def key_text(value: Any) -> str:
    """Text that tells this value from every other, or a TypeError where there is none."""
    if type(value) in _PLAIN:
        return repr(value)
    kind = value.__class__  # not type(): a lazy proxy, such as Django's request.user, reports what it wraps
    name = f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(value, type):
        return f"<{value.__module__}.{value.__qualname__}>"
    if hasattr(kind, "__cache_key__"):
        return f"{name}({key_text(value.__cache_key__())})"
    if isinstance(value, enum.Enum):
        return f"{name}({key_text(value.value)})"
    if isinstance(value, str):
        return repr(value[:])
    if isinstance(value, (*_VALUES, pathlib.PurePath)):
        return f"{kind.__name__}({value!s})"
    if isinstance(value, list | tuple):
        return f"{kind.__name__}({','.join(map(key_text, value))})"
    if isinstance(value, set | frozenset):
        return f"set({','.join(sorted(map(key_text, value)))})"
    if isinstance(value, Mapping):
        items = value.lists() if hasattr(value, "lists") else value.items()  # a query string can repeat a name
        return f"dict({','.join(sorted(f'{key_text(k)}:{key_text(v)}' for k, v in items))})"
    if getattr(value, "is_anonymous", None) is True:
        return "anonymous"
    if (row := _row_identity(value, name)) is not None:
        return f"{name}({key_text(row)})"
    if dataclasses.is_dataclass(value):
        return f"{name}({','.join(key_text(getattr(value, field.name)) for field in dataclasses.fields(value))})"
    raise TypeError(
        f"A {name} cannot be part of a cache key: nothing says which of them are the same. "
        "Give the class a __cache_key__() method, or name what matters with key=."
    )


def _row_identity(value: Any, name: str) -> Any:
    if hasattr(value, "_meta") and hasattr(value, "pk"):  # Django
        identity, database = value.pk, value._state.db
        if identity is not None and database not in (None, "default"):
            identity = (database, identity)
    elif hasattr(value, "_sa_instance_state"):  # SQLAlchemy
        identity = value._sa_instance_state.identity
    else:
        return None
    if identity is None:
        raise TypeError(f"An unsaved {name} cannot be part of a cache key: it has no primary key yet.")
    return identity


class _Filler(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        # str() of an arbitrary object may hold its address, or be shared by two rows.
        if format_spec or type(value) in _PLAIN or isinstance(value, (str, *_VALUES)):
            return format(value, format_spec)
        return key_text(value)


_filler = _Filler()


def fill(template: str, arguments: Mapping[str, Any]) -> str:
    """Put arguments into a key or tag such as "product:{pk}"."""
    for value in arguments.values():
        if type(value) not in _PLAIN:
            return _filler.vformat(template, (), arguments)
    return template.format_map(arguments)


def placeholders(template: str) -> set[str]:
    try:
        parts = list(_filler.parse(template))
    except ValueError as error:
        raise ConfigurationError(f"{template!r} is no template: {error}.") from None
    return {field.partition(".")[0].partition("[")[0] for _, field, _, _ in parts if field is not None}


def binder(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """A function from a call's (args, kwargs) to its arguments by name, in the signature's order, with defaults."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    names = tuple(signature.parameters)
    simple = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    defaults = {parameter.name: parameter.default for parameter in parameters}
    required = sum(parameter.default is parameter.empty for parameter in parameters)

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        # Signature.bind costs more than a whole local hit, so it only gets the calls that need it.
        if simple and len(args) <= len(names):
            if not kwargs and len(args) == len(names) == 1:
                return {names[0]: args[0]}
            if not kwargs or (
                kwargs.keys() <= set(names[len(args) :]) and kwargs.keys() >= set(names[len(args) : required])
            ):
                arguments = defaults.copy()
                arguments.update(zip(names, args, strict=False), **kwargs)
                if kwargs or len(args) >= required:
                    return arguments
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    return bind
