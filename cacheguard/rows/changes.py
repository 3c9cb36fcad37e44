"""Finds out which values a write's rows had and have, in the columns that somebody follows.

    what the statement says            its WHERE pins, and the values that it assigns
    old values that the write removes  are read before it, if that takes the very locks that the write will take
    all others                         are read after it

A column that none of these names makes the write count as one to the whole table. So does an upsert.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cacheguard.rows.catalog import Catalog, Table
from cacheguard.rows.cursors import Call, Row
from cacheguard.rows.database import Database, log
from cacheguard.rows.parsed import Given, parse_write
from cacheguard.rows.statements import Statement
from cacheguard.runtime.interruptions import reraise_interruption

Values = dict[str, list[Any]]  # by column. One that is absent is unknown

_SKIPS_ROWS = re.compile(r"\b(?:ignore|nothing)\b", re.I)


class Change(NamedTuple):
    table: str
    values: Mapping[str, list[Any]] = {}  # old and new
    new: Mapping[str, list[Any]] = {}
    is_named: bool = False  # False: nothing is known of its rows
    deletes: bool = True
    adds: bool = True


class Columns(NamedTuple):
    """Those of one table whose values a write should name."""

    names: Mapping[str, str]  # in lower case, and as the database spells them
    counter: str | None = None  # the column that the database numbers, if a model says so


class Observation:
    """Of a plain INSERT, UPDATE or DELETE. Call `before` if it must read first, run the write, and call `after`."""

    def __init__(self, database: Database, catalog: Catalog, statement: Statement, call: Call, columns: Columns):
        self._database, self._statement, self._call, self._columns = database, statement, call, columns
        self._table = catalog.tables.get(statement.tables[0]) or Table()
        self._primary = self._table.primary or columns.counter or ""
        self._sets_off_others = statement.tables[0] in catalog.passing_on
        self._pins: Values = {}
        self._old: Values = {}
        self._new: Values = {}
        self._assigned: set[str] = set()
        self._only_pins = self._is_named = False
        self._locked: int | None = None  # how many rows `before` has read
        try:
            self._read_statement(call.params if call.many else [call.params])
        except Exception as error:  # the parameters may be wrong, which is the driver's to report
            reraise_interruption(error)
            log.warn("write", "A write to %s was not understood: %s", statement.tables[0], type(error).__name__)
            self._is_named = False

    def _read_statement(self, each: Sequence[Any]) -> None:
        style = self._database.style if each and each[0] is not None else ""
        shape, write = parse_write(self._call.sql, style, self._database.vendor)
        self._is_named = self._statement.verb == "insert"
        if write is None:
            return

        def values(given: Given) -> list[Any]:
            return [value for params in each for value in given.values(shape, params)]

        self._pins = {column: values(given) for column, given in write.where.items()}
        self._new = {column: values(given) for column, given in write.assigned.items() if given}
        self._old, self._assigned = dict(self._pins), set(write.assigned)
        self._only_pins = write.only_pins and self._pins.keys() <= self._table.keys.keys() and bool(self._table.keys)
        self._only_pins &= len(each) == 1 or len(self._pins) == 1
        self._is_named |= self._primary not in self._assigned
        if None in self._new.get(self._primary, ()):  # the database numbers those rows
            del self._new[self._primary]

    @property
    def must_read_first(self) -> bool:
        if not (self._is_named and self._only_pins) or self._statement.verb == "insert":
            return False
        lacking = self._lacking_old()
        if self._statement.verb == "delete" or self._assigned.intersection(lacking):
            return bool(lacking)
        return bool(lacking or self._lacking_new()) and not self._locator()

    def before(self) -> None:
        self._database.lock_for_writing(self._statement.name)
        columns = list({*self._lacking_old(), *filter(None, [self._table.primary])} - self._pins.keys())
        lock = "FOR UPDATE" if self._statement.verb == "delete" else "FOR NO KEY UPDATE"
        if found := self._read(self._pins, columns, lock):
            self._old |= found
            self._locked = len(found[columns[0]])

    def after(self, returned: Callable[[], Sequence[Row]]) -> list[Change]:
        table, verb, count = self._statement.tables[0], self._statement.verb, self._call.cursor.rowcount
        if not self._is_named:
            return [Change(table)]
        if verb == "insert":
            self._find_new_keys(returned)
        elif count == 0 and self._table.keys and not self._sets_off_others:
            return []
        if self._locked not in (None, count):  # a row has arrived since we read them
            self._old = dict(self._pins)
        if verb != "delete" and (locator := self._locator()):
            kept = [name for name in self._lacking_old() if name not in self._assigned] if verb == "update" else []
            for name, found in self._read(locator, [*kept, *self._lacking_new()]).items():
                (self._old if name in kept else self._new)[name] = found
        unknown = self._lacking_new()
        new = {name: self._new.get(name, []) for name in self._columns.names if name not in unknown}
        values = {name: [*self._old.get(name, ()), *new[name]] for name in new if verb == "insert" or name in self._old}
        return [Change(table, values, new, True, verb == "delete", verb != "delete")]

    def _lacking_old(self) -> list[str]:
        return [name for name in self._columns.names if name not in self._old]

    def _lacking_new(self) -> list[str]:
        is_insert = self._statement.verb == "insert"
        return [name for name in self._columns.names if name not in self._new and (is_insert or name in self._assigned)]

    def _locator(self) -> Values:
        """Keys by which the rows, and perhaps some more, can be found after the write."""
        known = self._new if self._statement.verb == "insert" else self._old
        if self._table.primary in known:
            return {self._primary: known[self._primary]}
        return {name: self._pins[name] for name in self._pins.keys() & self._table.keys.keys() - self._assigned}

    def _find_new_keys(self, returned: Callable[[], Sequence[Row]]) -> None:
        primary, cursor = self._primary, self._call.cursor
        if not primary or primary in self._new or self._call.many or not self._lacking_new():
            return
        names = [column[0].lower().rpartition(".")[2].strip('"') for column in cursor.description or ()]
        if primary in names and not re.search(rf'\bas\s+"?{re.escape(primary)}\b', self._call.sql, re.I):
            self._new[primary] = [row[names.index(primary)] for row in returned()]
        elif primary not in self._assigned and not names and type(last := getattr(cursor, "lastrowid", None)) is int:
            count = cursor.rowcount
            # SQLite numbers the rows of one statement in a run, unless it leaves some out.
            in_a_run = self._table.has_rowid and (count == 0 or (count > 0 and not _SKIPS_ROWS.search(self._call.sql)))
            if in_a_run or (count == 1 and (self._table.has_rowid or self._database.vendor == "mysql")):
                self._new[primary] = list(range(last - count + 1, last + 1))

    def _read(self, where: Values, columns: list[str], lock: str = "") -> Values:
        keys = self._table.keys
        names = [keys[name].name if name in keys else self._columns.names[name] for name in columns]
        pins = [(keys[name], values) for name, values in where.items()]
        found = self._database.select(self._statement.name, pins, names, lock) if columns else None
        return {} if found is None else dict(zip(columns, found, strict=True))
