"""A query's rows, and their stored form.

They are pickled whatever the site's codec, since only pickle gives back a driver's exact types. But only the classes
that are listed here go in or come out, so that whoever can write to Redis still cannot run code.
"""

import datetime
import decimal
import io
import ipaddress
import pickle
import uuid
import zoneinfo
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cacheguard.rows.cursors import Row

MAX_SHARED_ROWS, MAX_SHARED_BYTES = 2000, 2**20  # of an answer that is shared
_HEADER = b"[1]"  # the format. As JSON, it also says that there are no classes of the site's to look for

_VALUES = (
    datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone, zoneinfo.ZoneInfo,
    decimal.Decimal, uuid.UUID, memoryview, ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Interface,
    ipaddress.IPv6Interface, ipaddress.IPv4Network, ipaddress.IPv6Network,
)  # fmt: skip


def _view(data: bytes, form: Any) -> memoryview:
    return memoryview(data).cast(form)  # psycopg2's binary values


_CLASSES: dict[tuple[str, str], Any] = {(kind.__module__, kind.__qualname__): kind for kind in (*_VALUES, _view)}
_IMMUTABLE = frozenset({int, str, float, bool, bytes, type(None), *_VALUES}) - {memoryview}


class Column(NamedTuple):
    """As in PEP 249."""

    name: str
    type_code: Any = None
    display_size: int | None = None
    internal_size: int | None = None
    precision: int | None = None
    scale: int | None = None
    null_ok: bool | None = None


class Answer:
    def __init__(self, description: Sequence[Column], rows: Sequence[Row], rowcount: int) -> None:
        self.description, self.rows, self.rowcount = description, rows, rowcount


class _FrozenAnswer(Answer):
    """No caller can change it, so the local tier gives all of them the same one."""

    cacheguard_immutable = True
    size = 0

    def __sizeof__(self) -> int:
        return self.size


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, uuid.UUID):  # asyncpg has a subclass
            return uuid.UUID, (str(value),)
        if type(value) is zoneinfo.ZoneInfo:
            return zoneinfo.ZoneInfo, (value.key,)
        if type(value) is memoryview:
            return _view, (bytes(value), value.format)
        if value is _view or type(value) in _VALUES or (isinstance(value, type) and value in _VALUES):
            return NotImplemented
        raise ValueError(f"a {type(value).__name__} cannot be stored")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CLASSES[module, name]


def pack(description: Iterable[Sequence[Any]], rows: Sequence[Any], rowcount: int) -> bytes:
    """ValueError for an answer that cannot be given back as it is."""
    if len(rows) > MAX_SHARED_ROWS:
        raise ValueError("it has too many rows")
    if rows and type(rows[0]) is not tuple and type(rows[0]).__name__ not in ("list", "Record"):  # pg8000, asyncpg
        raise ValueError("its rows are of the site's own class")
    columns = [tuple(column)[:7] for column in description]
    _Pickler(data := io.BytesIO(), 5).dump((columns, list(map(tuple, rows)), rowcount))
    if data.tell() > MAX_SHARED_BYTES:
        raise ValueError("it is too large")
    return _HEADER + data.getvalue()


class AnswerCodec:
    def dumps(self, packed: bytes) -> bytes:
        return packed

    def loads(self, data: bytes) -> Answer:
        if not data.startswith(_HEADER):
            raise ValueError("another format")
        columns, rows, rowcount = _Unpickler(io.BytesIO(data[len(_HEADER) :])).load()
        description = tuple(Column(*column) for column in columns)
        if not _IMMUTABLE.issuperset(type(value) for row in rows for value in row):
            return Answer(description, rows, rowcount)
        answer = _FrozenAnswer(description, tuple(rows), rowcount)
        answer.size = len(data) + 64 * (len(columns) + 1) * (len(rows) + 3)
        return answer
