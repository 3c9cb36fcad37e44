"""The declared fields of the classes in a stored value. Once one has changed, its old objects must not be served."""

import annotationlib
import functools
import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from cacheguard.runtime.code import is_standard
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.stores.keys import digest

_WITHOUT_FIELDS = frozenset({str, bytes, int, float, bool, type(None)})


class _Finder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 5)
        self.classes: set[type] = set()

    def reducer_override(self, thing: object) -> Any:
        self.classes.add(thing if isinstance(thing, type) else type(thing))
        return NotImplemented


def shapes_in(value: object, data: bytes) -> set[str]:
    """`data` is its stored form. A pickle that names no class, and JSON, need no search."""
    if type(value) in _WITHOUT_FIELDS or data[:1] in b"[{":
        return set()
    if data[:2] in (b"\x80\x04", b"\x80\x05") and pickle.STACK_GLOBAL + pickle.MEMOIZE not in data:
        return set()
    finder = _Finder()
    try:
        finder.dump(value)
    except Exception as error:  # another codec may store what pickle cannot
        reraise_interruption(error)
    return {shape for kind in finder.classes if (shape := _shape(kind)) and _current(shape) == shape}


def as_text(shapes: Iterable[str]) -> str:
    return ",".join(sorted(shapes))


def as_they_are_now(text: str) -> str:
    return ",".join(map(_current, text.split(",")))


def _current(shape: str) -> str:
    module, _, name = shape.partition("=")[0].partition(":")
    found: object = sys.modules.get(module)
    if found is None:  # as for the items of a long list, of which this process has decoded none yet
        return shape
    for part in name.split("."):
        found = getattr(found, part, None)
    return _shape(found) if isinstance(found, type) else ""


@functools.lru_cache(4096)
def _shape(kind: Any) -> str:
    try:
        if is_standard(kind.__module__) or not (fields := _fields(kind)):
            return ""
    except Exception as error:  # a class that is written in C can have anything under those names
        reraise_interruption(error)
        return ""
    name = f"{kind.__module__}:{kind.__qualname__}"
    return "" if set(name) & set(" ,;=") else f"{name}={digest(repr(fields))[:8]}"


def _fields(kind: Any) -> list[str]:
    if hasattr(kind, "_meta") and hasattr(kind._meta, "concrete_fields"):  # Django's
        return sorted(field.attname for field in kind._meta.concrete_fields)
    if hasattr(kind, "__mapper__"):  # SQLAlchemy's
        return sorted(kind.__mapper__.columns.keys())
    if issubclass(kind, tuple):  # by position
        return list(getattr(kind, "_fields", ()))
    for attribute in ("__dataclass_fields__", "__pydantic_fields__", "__struct_fields__"):
        if hasattr(kind, attribute):
            return sorted(getattr(kind, attribute))
    if hasattr(kind, "__attrs_attrs__"):
        return sorted(field.name for field in kind.__attrs_attrs__)
    names: set[str] = set()
    for base in kind.__mro__:
        slots = vars(base).get("__slots__", ())
        names.update([slots] if isinstance(slots, str) else slots)
        names.update(annotationlib.get_annotations(base, format=annotationlib.Format.FORWARDREF))
    return sorted(names)
