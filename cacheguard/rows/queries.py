"""The marks of the rows that a query reads."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cacheguard.read.dependencies import MAX_PINS
from cacheguard.rows.catalog import Catalog, Table
from cacheguard.rows.database import Database, log
from cacheguard.rows.parsed import Choice, Given, parse_query
from cacheguard.rows.placeholders import Params
from cacheguard.rows.statements import Statement
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.stores.marks import table_of, unnamed, with_value


class Rows(NamedTuple):
    """Some rows of one table."""

    table: str
    pins: dict[str, set[str]] | None  # by column. None: any row

    def marks(self, catalog: Catalog) -> tuple[set[str], set[tuple[str, str]]]:
        """And the tables and columns that must be followed for them."""
        table, changed_by = self.table, catalog.changed_by(self.table)
        marks, columns = {unnamed(table), *changed_by}, {(table_of(mark), "") for mark in (table, *changed_by)}
        if self.pins is None:
            return marks | {table}, columns
        marks.update(with_value(table, column, text) for column, texts in self.pins.items() for text in texts)
        return marks, columns | {(table, column) for column in self.pins}


def rows_read(
    database: Database, statement: Statement, sql: str, params: Params | None, catalog: Catalog
) -> list[Rows] | None:
    """None for a query that cannot be followed."""
    if not catalog.tables or statement.calls & catalog.functions.reading:
        return None
    try:
        shape, query = parse_query(sql, "" if params is None else database.style, database.vendor)
        if query is None:
            return None
        found = []
        for name, choices in query.readings:
            if table := catalog.tables.get(name):
                if not catalog.can_follow(name):
                    return None
                usable = _usable(table, choices, catalog, lambda given: given.values(shape, params or ()))
                # A common table expression may hide the table of its name.
                best = None if query.own_names & catalog.tables.keys() else min(usable, key=_first, default=None)
                found.append(Rows(name, best[1] if best else None))
            elif name not in query.own_names:
                return None
        return found
    except Exception as error:  # the parameters may be wrong, which is the driver's to report
        reraise_interruption(error)
        log.warn("query", "A query was not understood, and depends on every table: %s", type(error).__name__)
        return None


def rows_with_keys(keys: Iterable[tuple[str, object]], catalog: Catalog) -> list[Rows] | None:
    found = []
    for name, value in keys:
        if not (table := catalog.tables.get(name)) or not catalog.can_follow(name):
            return None
        texts = table.keys[table.primary].texts([value]) if table.primary else None
        found.append(Rows(name, {table.primary: texts} if table.primary and texts else None))
    return found


def _usable(
    table: Table, choices: Iterable[Choice], catalog: Catalog, values: Callable[[Given], list[Any]]
) -> Iterator[tuple[int, dict[str, set[str]]]]:
    for choice in choices:
        pinned: dict[str, set[str]] = {}
        for pin in choice:
            key = table.keys.get(pin.column)
            origins = [
                catalog.tables[name].keys.get(column) if name in catalog.tables else None
                for name, column in pin.through
            ]
            if not key or any(not origin or origin.kind != key.kind for origin in origins):
                break
            if (texts := key.texts(values(pin.given))) is None or len(texts) > MAX_PINS:
                break
            pinned.setdefault(pin.column, set()).update(texts)
        else:
            yield max(table.keys[column].rank for column in pinned), pinned


def _first(pair: tuple[int, object]) -> int:
    return pair[0]
