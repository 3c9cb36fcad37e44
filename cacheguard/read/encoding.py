"""Turns what a load gave into an entry, and back. Every caller decodes an object of its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cacheguard.config.codecs import Codec
from cacheguard.errors import SerializationError
from cacheguard.read.request import Source
from cacheguard.read.shapes import as_text, shapes_in
from cacheguard.read.variants import Redirect
from cacheguard.runtime.exceptions import rebuild
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.stores.entry import REDIRECT, Entry, Origin

MAX_VALUE = 64 * 2**20


class NotOurException(LookupError):
    """A remembered exception is not among those that mean "not found" to this reader, for whom it is a miss."""


class Held(NamedTuple):
    """An entry in a caller's hands."""

    entry: Entry
    value: Any
    read_at: float


def encode(source: Source, value: Any, raises: bool = False) -> tuple[Entry, Any]:
    """The stored form, and the value as every later caller will get it."""
    if type(value) is Redirect:
        return Entry(value.to_bytes(), 0.0), value
    try:
        data = _dump_exception(value, source.codec) if raises else source.codec.dumps(value)
        if len(data) <= MAX_VALUE:
            entry, value = Entry(data, 0.0, raises=raises), value if raises else source.codec.loads(data)
            if not raises and (shapes := shapes_in(value, data)):
                entry.origin = Origin(classes=as_text(shapes))
            return entry, value
    except Exception as error:
        reraise_interruption(error)
        raise SerializationError(f"The {type(value).__name__} from {source.name} cannot be stored: {error}") from error
    raise SerializationError(
        f"The value from {source.name} is {len(data):,} bytes, over the limit of {MAX_VALUE:,}. "
        "A long list can be stored with page_size."
    )


def decode(source: Source, entry: Entry) -> Any:
    if entry.raises:
        return load_exception(source, entry.data)
    return Redirect.parse(entry.data) if entry.data.startswith(REDIRECT) else source.codec.loads(entry.data)


def load_exception(source: Source, data: bytes) -> Exception:
    """Only a class that the policy names, or a subclass, can come out of the store."""
    name, args, state = source.codec.loads(data)
    for kind in _with_subclasses(source.missing):
        if _class_name(kind) == name:
            return rebuild(kind, args, state)
    raise NotOurException(name)


def _dump_exception(error: Exception, codec: Codec) -> bytes:
    name = _class_name(type(error))
    try:
        return codec.dumps([name, list(error.args), vars(error)])
    except Exception as failure:
        reraise_interruption(failure)
        return codec.dumps([name, [str(error)], {}])


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _with_subclasses(kinds: Any) -> Iterator[type[Exception]]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(kind.__subclasses__())
