"""Turns arguments into text for keys and tags. Equal arguments give equal text in every process."""

import annotationlib
import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import inspect
import itertools
import pathlib
import re
import string
import sys
import traceback
import types
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from cacheguard.errors import ConfigurationError

_PLAIN = frozenset({int, str, bool, float, bytes, type(None)})
_VALUES = (int, float, bytes, decimal.Decimal, uuid.UUID, datetime.date, datetime.time, datetime.timedelta, range)

NO_ARGUMENTS: Mapping[str, Any] = {}

# What an adapter knows of its framework's classes, by their dotted names.
DESCRIBERS: dict[str, Callable[[Any], str]] = {}
_as_if_from: ContextVar[Iterator[str]] = ContextVar("cacheguard.as_if_from", default=iter(()))  # noqa: B039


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
    for base in kind.__mro__:
        if describe := DESCRIBERS.get(f"{base.__module__}.{base.__name__}"):
            return describe(value)
    if hasattr(value, "_meta") and hasattr(value, "pk"):  # Django's
        return _row_text(value, value.pk, value._state.db and next(_as_if_from.get(), value._state.db))
    if hasattr(value, "_sa_instance_state"):  # SQLAlchemy's
        return _row_text(value, value._sa_instance_state.identity)
    if dataclasses.is_dataclass(value):
        return f"{name}({','.join(key_text(getattr(value, field.name)) for field in dataclasses.fields(value))})"
    raise TypeError(
        f"A {name} cannot be part of a cache key: nothing says which of them are the same. "
        "Give the class a __cache_key__() method, or name what matters with key=."
    )


def _row_text(row: object, identity: object, database: str | None = None) -> str:
    name = f"{row.__class__.__module__}.{row.__class__.__qualname__}"
    if identity is None:
        raise TypeError(f"An unsaved {name} cannot be part of a cache key: it has no primary key yet.")
    return f"{name}({key_text(identity if database in (None, 'default') else (database, identity))})"


def in_every_database(make_key: Callable[[], str], databases: Collection[str]) -> list[str]:
    """The key, as it would be for each database that its rows could come from. Nothing says which are replicas."""

    def with_rows_from(names: Iterator[str]) -> str:
        with _as_if_from.set(names):
            return make_key()

    keys, counter = {make_key()}, itertools.count()
    if len(databases) > 1:
        with_rows_from(map(str, counter))
        rows = next(counter)
        mixes = itertools.product(databases, repeat=rows) if len(databases) ** rows <= 256 else ()
        keys.update(map(with_rows_from, [*map(iter, mixes), *map(itertools.repeat, databases)]))
    return list(keys)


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


def key_template(template: str) -> Callable[[Mapping[str, Any]], str]:
    """Like `fill`, but an argument that holds the text that follows it is escaped, so no two calls share a key."""
    parts = list(_filler.parse(template))
    indexes = [index for index, part in enumerate(parts) if part[1] is not None]
    if len(indexes) < 2:
        return functools.partial(fill, template)
    fields = [f"{{{name}{f'!{how}' if how else ''}:{spec}}}" for _, name, spec, how in map(parts.__getitem__, indexes)]
    texts = [
        "".join(part[0] for part in parts[start + 1 : end + 1])
        for start, end in itertools.pairwise([-1, *indexes, len(parts)])
    ]

    def filled(arguments: Mapping[str, Any]) -> str:
        key = texts[0]
        for field, following in zip(fields[:-1], texts[1:], strict=False):
            text, following = fill(field, arguments), following or "\\;"
            if "\\" in text or (text + following).find(following) < len(text):
                text = "".join(f"\\{ord(letter):06x}" if letter in ("\\", following[0]) else letter for letter in text)
            key += text + following
        return key + fill(fields[-1], arguments) + texts[-1]

    return filled


def unescape(text: str) -> str:
    """The argument that a key template made this part of a key from."""
    return re.sub(r"\\(0[0-9a-f]{5})", lambda found: chr(int(found[1], 16)), text) if "\\" in text else text


def placeholders(template: str) -> set[str]:
    try:
        parts = list(_filler.parse(template))
    except ValueError as error:
        raise ConfigurationError(f"{template!r} is no template: {error}.") from None
    return {field.partition(".")[0].partition("[")[0] for _, field, _, _ in parts if field is not None}


def whole_placeholders(template: str) -> set[str]:
    """The arguments that it holds whole, and not just an attribute or some digits of."""
    return {field for _, field, spec, _ in _filler.parse(template) if field and not spec}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)


def binder(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """A function from a call's (args, kwargs) to its arguments by name, in the signature's order, with defaults."""
    signature = signature_of(function)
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


def function_identity(
    function: Callable[..., object], describe: Callable[[Any], str] = key_text
) -> tuple[str, str, list[object]]:
    """A function's name; that name with what tells it from others of the name; and what does so but has no text.

    Closures from one factory, one method of two objects, partials and `wraps` wrappers all share a name.
    """
    *wrappers, inner = _layers(function)
    name = f"{inner.__module__}.{getattr(inner, '__qualname__', type(inner).__qualname__)}"
    things = _captured(inner) if inspect.isroutine(inner) or isinstance(inner, type) else [inner]
    # Decorators that stand above the function's own `def` are part of it. Only then is its name still unbound.
    above_its_def = "<" not in name and not _is_bound(name, inner)
    for wrapper in wrappers:
        if isinstance(wrapper, functools.partial):
            things += [*wrapper.args, *(each for pair in sorted(wrapper.keywords.items()) for each in pair)]
        elif not above_its_def:
            code = getattr(wrapper, "__code__", None)
            defaults = [
                *(getattr(wrapper, "__defaults__", None) or ()),
                *(getattr(wrapper, "__kwdefaults__", None) or {}).values(),
            ]
            things += [code.co_qualname, *defaults] if code else [wrapper]
            things += [thing for thing in _captured(wrapper) if thing is not wrapper.__wrapped__]
    texts, opaque = [], []
    for thing in things:
        try:
            named = type(thing) is types.FunctionType and "<" not in thing.__qualname__
            texts.append(f"{thing.__module__}.{thing.__qualname__}" if named else describe(thing))
        except TypeError, RuntimeError:  # such as a proxy outside its request
            opaque.append(thing)
    return (
        name,
        f"{name}[{hashlib.blake2b(repr(texts).encode(), digest_size=16).hexdigest()[:16]}]" if texts else name,
        opaque,
    )


def _layers(function: Any) -> list[Any]:
    inner = function.func if isinstance(function, functools.partial) else getattr(function, "__wrapped__", None)
    if inner is not None and inspect.ismethod(function):
        return [functools.partial(function.__func__, function.__self__), *_layers(function.__func__)]
    return [function] if inner is None else [function, *_layers(inner)]


def _captured(function: Any) -> list[Any]:
    things = [function.__self__] if inspect.ismethod(function) else []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            things.append(cell.cell_contents)
    return things


def _is_bound(name: str, function: Any) -> bool:
    scope, _, short = getattr(function, "__qualname__", "").rpartition(".")
    for frame, _ in traceback.walk_stack(None) if scope else ():
        if frame.f_code.co_qualname == scope and short in frame.f_locals:  # the body of its class is still running
            return _layers(frame.f_locals[short])[-1] is function
    found: Any = sys.modules.get(function.__module__)
    for part in name.removeprefix(f"{function.__module__}.").split("."):
        found = getattr(found, part, None)
    return callable(found) and getattr(_layers(found)[-1], "__code__", found) is getattr(function, "__code__", function)
