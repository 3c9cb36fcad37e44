"""Runs a write, and finds out which values its rows had and have in the columns that somebody follows.

The statement itself usually says. Where it does not, the rows are read: before the write, under the lock that the write
will take anyway, and after it for values that the database has computed.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cacheguard.rows.catalog import Catalog, Key, Table
from cacheguard.rows.database import Database, log
from cacheguard.rows.placeholders import Params
from cacheguard.rows.statements import Statement
from cacheguard.runtime.interruptions import reraise_interruption

Values = dict[str, list[Any]]  # by column. One that is absent is unknown


class Change(NamedTuple):
    table: str
    values: Mapping[str, list[Any]] = {}  # old and new
    new: Mapping[str, list[Any]] = {}
    is_named: bool = False  # False: nothing is known of its rows
    deletes: bool = True
    adds: bool = True


class Wanted(NamedTuple):
    columns: Mapping[str, str]  # in lower case, and as the database spells them
    counter: str | None = None  # the column that the database numbers, if a model says so


def pins() -> Any:
    return importlib.import_module("cacheguard.rows.pins")


class Observation:
    """Call `before`, run the write, and call `after`."""

    def __init__(
        self, database: Database, catalog: Catalog, statement: Statement, sql: str, each: Sequence[Params | None],
        wanted: Wanted,
    ) -> None:  # fmt: skip
        self._database, self._statement, self._wanted, self._many = database, statement, wanted, len(each) != 1
        self._table = catalog.tables.get(statement.tables[0]) or Table()
        self._may_have_triggers = statement.tables[0] in catalog.passing_on
        self._old: Values = {}
        self._new: Values = {}
        self._assigned: set[str] = set()
        self._only_pins = self._is_named = False
        self._unconfirmed: tuple[int, list[str]] | None = None  # how many rows were read, and which columns
        if statement.verb:
            try:
                self._read_statement(sql, each)
            except Exception as error:  # the parameters may be wrong, which is the driver's to report
                reraise_interruption(error)
                log.warn("write", "A write to %s was not understood: %s", statement.tables[0], type(error).__name__)
                self._is_named = False

    def _read_statement(self, sql: str, each: Sequence[Params | None]) -> None:
        shape, write = pins().parse_write(sql, "" if each[0] is None else self._database.style, self._database.vendor)
        if write is None:
            self._is_named = self._statement.verb == "insert"
            return

        def values(given: Any) -> list[Any]:
            return [value for params in each for value in given.values(shape, params)]

        self._old = {column: values(given) for column, given in write.where.items()}
        self._new = {column: values(given) for column, given in write.assigned.items() if given}
        self._assigned, primary = set(write.assigned), self._table.primary or self._wanted.counter
        self._only_pins = write.only_pins and not self._many and self._old.keys() <= self._table.keys.keys()
        self._is_named = self._statement.verb == "insert" or primary not in self._assigned
        if self._statement.verb == "insert" and None in self._new.get(primary or "", ()):
            del self._new[primary or ""]

    @property
    def must_read_first(self) -> bool:
        can = self._is_named and self._table.keys and (self._only_pins or self._table.primary in self._old)
        return bool(can and self._statement.verb != "insert" and self._lacks_old())

    def before(self) -> None:
        columns, primary = self._lacks_old(), self._table.primary
        columns += [primary] if primary and primary not in (*columns, *self._old) else []
        where = [(self._table.keys[name], values) for name, values in self._old.items() if name in self._table.keys]
        # A pin of the primary key alone, so that a row which starts to match the rest meanwhile is locked too.
        where = [(self._table.keys[primary], self._old[primary])] if primary and primary in self._old else where
        lock = "FOR UPDATE" if self._statement.verb == "delete" else "FOR NO KEY UPDATE"
        if (rows := self._select(where, columns, lock)) is not None:
            if not (primary and primary in self._old and len(rows) == len(set(self._old[primary]))):
                is_exact = self._only_pins and (len(self._old) == 1 or primary not in self._old)
                self._unconfirmed = (len(rows) if is_exact else 0, columns)
            self._old.update(_by_column(columns, rows))

    def after(self, cursor: Any, returned: Callable[[], Sequence[Sequence[Any]]]) -> Change | None:
        """None if it changed no row."""
        table, verb = self._statement.tables[0], self._statement.verb
        if not self._is_named:
            return Change(table)
        if verb == "insert":
            self._find_new_keys(cursor, returned)
        elif cursor.rowcount == 0 and self._table.keys and not self._may_have_triggers:
            return None
        if self._unconfirmed and cursor.rowcount != self._unconfirmed[0]:  # a row has arrived since we read them
            self._old = {name: values for name, values in self._old.items() if name not in self._unconfirmed[1]}
        changed = [name for name in self._wanted.columns if verb == "insert" or name in self._assigned]
        self._read_new([name for name in changed if name not in self._new])
        new = {
            name: self._new.get(name, []) for name in self._wanted.columns if name in self._new or name not in changed
        }
        values = {name: [*self._old.get(name, ()), *new[name]] for name in new if verb == "insert" or name in self._old}
        return Change(table, values, new, True, verb == "delete", verb != "delete")

    def _lacks_old(self) -> list[str]:
        lacking = [name for name in self._wanted.columns if name not in self._old]
        computed = self._assigned & self._wanted.columns.keys() - self._new.keys()
        primary = self._table.primary
        return lacking or ([primary] if computed and primary and primary not in self._old else [])

    def _find_new_keys(self, cursor: Any, returned: Callable[[], Sequence[Sequence[Any]]]) -> None:
        primary = self._table.primary or self._wanted.counter
        if not primary or primary in self._new or self._many or self._wanted.columns.keys() <= self._new.keys():
            return
        names = [column[0].lower().rpartition(".")[2].strip('"') for column in cursor.description or ()]
        if primary in names:
            self._new[primary] = [row[names.index(primary)] for row in returned()]
        elif primary not in self._assigned and not names and cursor.rowcount >= 0:
            last, count = getattr(cursor, "lastrowid", None), cursor.rowcount
            if type(last) is int and (self._table.has_rowid or (self._database.vendor == "mysql" and count == 1)):
                self._new[primary] = list(range(last - count + 1, last + 1))

    def _read_new(self, columns: list[str]) -> None:
        primary = self._table.primary
        rows_keys = (self._new if self._statement.verb == "insert" else self._old).get(primary or "")
        if columns and primary and rows_keys is not None:
            if (rows := self._select([(self._table.keys[primary], rows_keys)], columns)) is not None:
                self._new.update(_by_column(columns, rows))

    def _select(
        self, where: list[tuple[Key, list[Any]]], columns: list[str], lock: str = ""
    ) -> list[Sequence[Any]] | None:
        keys = self._table.keys
        names = [keys[name].name if name in keys else self._wanted.columns[name] for name in columns]
        return self._database.select(self._statement.name, where, names, lock)


def _by_column(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Values:
    return {name: [row[index] for row in rows] for index, name in enumerate(columns)}
