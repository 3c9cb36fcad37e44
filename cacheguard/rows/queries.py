"""The rows that a query reads, and their marks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cacheguard.read.dependencies import MAX_PINS
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.database import Database, log
from cacheguard.rows.parsed import Choice, Pin, parse_query
from cacheguard.rows.placeholders import Params
from cacheguard.rows.statements import Statement
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.stores.marks import unnamed, with_value

Pins = Mapping[str, set[str]] | None  # the texts of the values in each column. None: any row
_MAX_LOOKUPS = 2  # for one table


class Rows(NamedTuple):
    """Some rows of one table."""

    table: str
    pins: Pins
    # Without pins: one that a join passes on, with the values that it starts from. Its own have to be looked up.
    lookup: tuple[Pin, list[Any]] | None = None


def marks_of(table: str, pins: Pins, catalog: Catalog) -> set[str]:
    own = [table] if pins is None else [with_value(table, name, text) for name in pins for text in pins[name]]
    return {*own, unnamed(table), *catalog.changed_by(table)}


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
            if name in catalog.tables and catalog.can_follow(name):
                # A common table expression may hide the table of its name.
                usable = [] if query.own_names & catalog.tables.keys() else _usable(name, choices, catalog)
                found.append(
                    _best(
                        name,
                        [[(pin, pin.given.values(shape, params or ())) for pin in each] for each in usable],
                        catalog,
                    )
                )
            elif name in catalog.tables or name not in query.own_names:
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


class Lookups:
    """Those of one query. Each of its tables is asked once for each pin."""

    def __init__(self, database: Database, catalog: Catalog, rows: Iterable[Rows]) -> None:
        self._database, self._catalog = database, catalog
        self._steps = {step for each in rows if each.lookup for step in each.lookup[0].steps}
        self._found: dict[object, dict[str, list[Any]] | None] = {}

    def pins(self, rows: Rows) -> Pins:
        if not rows.lookup:
            return rows.pins
        pin, values = rows.lookup
        for table, written, pinned, joined in pin.steps:
            if pinned != joined:
                if (asked := (written, pinned, repr(values))) not in self._found:
                    self._found[asked] = self._ask(table, written, pinned, values)
                if (found := self._found[asked]) is None:
                    return None
                values = found[joined]
        return _texts(rows.table, [(pin, values)], self._catalog)

    def _ask(self, table: str, written: str, pinned: str, values: list[Any]) -> dict[str, list[Any]] | None:
        keys, joined = (
            self._catalog.tables[table].keys,
            list({step.joined for step in self._steps if step.table == table}),
        )
        found = self._database.select(written, [(keys[pinned], values)], [keys[name].name for name in joined])
        return None if found is None else dict(zip(joined, found, strict=True))


def _usable(table: str, choices: Iterable[Choice], catalog: Catalog) -> list[Choice]:
    """Those that are on keys, and are passed on between keys of one kind. The one with the fewest rows comes first."""

    def kind(table: str, column: str) -> str | None:
        key = catalog.tables[table].keys.get(column) if table in catalog.tables else None
        return key.kind if key else None

    def is_usable(pin: Pin) -> bool:
        sides = [
            *((step.table, name) for step in pin.steps for name in (step.pinned, step.joined)),
            (table, pin.column),
        ]
        kinds = [kind(*side) for side in sides]
        return all(kinds) and kinds[1::2] == kinds[2::2] and pin.lookups <= _MAX_LOOKUPS

    keys = catalog.tables[table].keys
    usable = [choice for choice in choices if all(map(is_usable, choice))]
    return sorted(usable, key=lambda choice: max((pin.lookups, keys[pin.column].rank) for pin in choice))


def _best(table: str, choices: Iterable[list[tuple[Pin, list[Any]]]], catalog: Catalog) -> Rows:
    for choice in choices:
        if any(pin.lookups for pin, _ in choice):
            return Rows(table, None, choice[0] if len(choice) == 1 else None)
        if (pins := _texts(table, choice, catalog)) is not None:
            return Rows(table, pins)
    return Rows(table, None)


def _texts(table: str, choice: Iterable[tuple[Pin, list[Any]]], catalog: Catalog) -> Pins:
    pins: dict[str, set[str]] = {}
    for pin, values in choice:
        if (texts := catalog.tables[table].keys[pin.column].texts(values)) is None or len(texts) > MAX_PINS:
            return None
        pins.setdefault(pin.column, set()).update(texts)
    return pins
