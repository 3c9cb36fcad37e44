"""Gives each caller of a hot value an object of its own, faster than decoding would.

Only the containers are made anew. What they hold cannot be changed, so all callers may share it.
"""

import datetime
import decimal
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None), decimal.Decimal, datetime.date, datetime.timedelta})
_FIXED_ZONES = frozenset({type(None), datetime.timezone, zoneinfo.ZoneInfo})
_MAX_DEPTH = 12
_OVERHEAD = 160  # bytes, for a container's `copy` and its place in its parent's list
_NESTED_OVERHEAD, _ZONE_SIZE = 400, 100

Copy = Callable[[], Any]


class _NotPlain(Exception):
    pass


def copier_of(value: object) -> tuple[Copy, int] | None:
    """What copies a value that nobody else holds, and the bytes that this keeps. None unless it is plain data."""
    walk = _Walk()
    try:
        return walk.copier(value, 0) or (lambda: value), walk.size
    except _NotPlain:
        return None


class _Walk:
    def __init__(self) -> None:
        self.size, self._seen = 0, set[int]()

    def copier(self, value: Any, depth: int) -> Copy | None:
        """None for what needs no copy."""
        kind, is_new = type(value), id(value) not in self._seen
        self._seen.add(id(value))
        self.size += sys.getsizeof(value) if is_new else 0
        if kind in IMMUTABLE:
            return None
        if kind in (datetime.datetime, datetime.time) and type(zone := value.tzinfo) in _FIXED_ZONES:
            self.size += _ZONE_SIZE * (id(zone) not in self._seen)
            self._seen.add(id(zone))
            return None
        if kind is uuid.UUID:
            return self.copier(value.int, depth)
        if kind in (tuple, frozenset) and not is_new:
            return None
        if kind not in (dict, list, tuple, frozenset) or depth > _MAX_DEPTH:  # a set's copy may have another order
            raise _NotPlain
        # A dict's keys, and the members of a tuple, are not replaced in a copy.
        if kind is not list and any(self.copier(each, depth + 1) for each in value):
            raise _NotPlain
        if kind in (tuple, frozenset):
            return None
        if not is_new:  # decoding gives one object in both places, and copying would give two
            raise _NotPlain
        items = value.items() if kind is dict else enumerate(value)
        nested = [(place, copy) for place, each in items if (copy := self.copier(each, depth + 1))]
        self.size += _NESTED_OVERHEAD if nested else _OVERHEAD
        return _copying(value, nested) if nested else value.copy


def _copying(container: Any, nested: list[tuple[Any, Copy]]) -> Copy:
    def copy() -> Any:
        made = container.copy()
        for place, inner in nested:
            made[place] = inner()
        return made

    return copy
