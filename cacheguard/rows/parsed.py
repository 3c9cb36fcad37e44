"""What pins.py finds in a statement. That module is slow to import, so it is imported when it is first needed."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from cacheguard.rows.placeholders import Params, Shape, shape_of

MAX_TEXT, MAX_SLOTS = 60_000, 600  # after lists have been collapsed. A larger statement is not parsed


class Given(NamedTuple):
    """Values in the statement itself, and in its parameters."""

    literals: tuple[object, ...] = ()
    slots: tuple[int, ...] = ()

    def values(self, shape: Shape, params: Params) -> list[Any]:
        return [*self.literals, *(value for slot in self.slots for value in shape.values(slot, params))]


class Step(NamedTuple):
    """A join passes a pin on from this table: from the rows with those values in `pinned`, by their `joined`."""

    table: str
    written: str  # its name in SQL
    pinned: str
    joined: str


class Pin(NamedTuple):
    column: str
    given: Given
    steps: tuple[Step, ...] = ()

    @property
    def lookups(self) -> int:
        """How many queries it takes to learn its values."""
        return sum(step.pinned != step.joined for step in self.steps)


Choice = tuple[Pin, ...]  # each row that matters has one of these pins


class Reading(NamedTuple):
    """One place where a query reads a table."""

    table: str
    choices: tuple[Choice, ...]  # each of them holds


class Query(NamedTuple):
    readings: tuple[Reading, ...]
    own_names: frozenset[str]  # of its common table expressions
    unqualified: frozenset[str]  # the tables that it names without their schema


class Write(NamedTuple):
    where: Mapping[str, Given]
    only_pins: bool  # it changes exactly the rows that have all those pins
    assigned: Mapping[str, Given | None]  # None: an expression


def parse_query(sql: str, style: str, vendor: str) -> tuple[Shape, Query | None]:
    return _shaped(sql, style, vendor, False)


def parse_write(sql: str, style: str, vendor: str) -> tuple[Shape, Write | None]:
    return _shaped(sql, style, vendor, True)


def _shaped(sql: str, style: str, vendor: str, is_write: bool) -> tuple[Shape, Any]:
    shape = _remembered_shape(sql, style) if len(sql) < 10_000 else shape_of(sql, style)
    too_large = len(shape.text) > MAX_TEXT or len(shape.slots) > MAX_SLOTS
    return shape, None if too_large else _parsed(shape.text, vendor, is_write)


_remembered_shape = functools.lru_cache(2048)(shape_of)


@functools.lru_cache(1024)
def _parsed(text: str, vendor: str, is_write: bool) -> object:
    return importlib.import_module("cacheguard.rows.pins").parse(text, vendor, is_write)
