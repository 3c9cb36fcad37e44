"""What a database says of its own tables: their keys, and which writes to other tables can change them."""

import contextlib
import re
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from time import monotonic
from typing import Any, NamedTuple

from cacheguard.rows.statements import table_name, written_tables
from cacheguard.stores.keys import digest

Ask = Callable[[str], Sequence[Sequence[Any]]]
PRIMARY, UNIQUE, FOREIGN = range(3)  # in the order of how few rows a value usually has


class Key(NamedTuple):
    name: str  # as the database spells it
    kind: str  # "integer", "text" or "uuid"
    rank: int

    def normal(self, value: object) -> str:
        """Values that the database may take for equal have the same text. ValueError where that is unsure."""
        if isinstance(value, Enum):  # drivers disagree on whether to send its name or its value
            if str(value) != str(value.value):
                raise ValueError(value)
            value = value.value
        if isinstance(value, bool) or not isinstance(value, int | str | uuid.UUID):
            raise ValueError(value)
        if isinstance(value, uuid.UUID) and self.kind != "uuid":
            raise ValueError(value)
        text = value[:] if isinstance(value, str) else str(value) if isinstance(value, uuid.UUID) else f"{value:d}"
        if self.kind == "text":  # a digest, since it may be a secret such as a session key
            return digest(unicodedata.normalize("NFKD", text).casefold().rstrip())[:16]
        return str(int(text)) if self.kind == "integer" else uuid.UUID(text).hex

    def texts(self, values: Iterable[object]) -> set[str] | None:
        """NULL equals nothing, so it is left out."""
        with contextlib.suppress(ValueError):
            return {self.normal(value) for value in values if value is not None}
        return None


class Table:
    def __init__(self) -> None:
        self.keys: dict[str, Key] = {}
        self.primary: str | None = None  # if that is one column
        self.has_rowid = False  # SQLite's `lastrowid` is its primary key
        self.is_plain = True  # not a view or the like, which shows rows from elsewhere
        self.fed_by: set[str] = set()  # marks of the writes that the database passes on to this table


class Catalog:
    """That of a database which we cannot ask is empty, so its queries depend on every table."""

    def __init__(self, vendor: str, ask: Ask) -> None:
        self.read_at = monotonic()
        self.tables: dict[str, Table] = defaultdict(Table)
        self.reading_functions: set[str] = set()
        self.writing_functions: set[str] = set()
        if vendor == "sqlite":
            self._read_sqlite(ask)
        elif vendor == "postgresql":
            self._read_postgresql(ask)
        self.tables = dict(self.tables)
        self._pass_on_feeds()
        self.passing_on = {mark for table in self.tables.values() for mark in table.fed_by}

    def _table(self, name: str) -> Table:
        return self.tables[_plain_name(name)]

    def _read_sqlite(self, ask: Ask) -> None:
        things = ask("SELECT type, name, tbl_name, lower(coalesce(sql, '')) FROM sqlite_master WHERE type != 'index'")
        self._add_keys((table, column, _sqlite_kind(kind), rank) for table, column, kind, rank in ask(_SQLITE_KEYS))
        for table, column, kind in ask(_SQLITE_ROWIDS):
            self._table(table).has_rowid = kind.lower() == "integer" and self._table(table).primary == column.lower()
        self._add_foreign_keys(ask(_SQLITE_CASCADES))
        for kind, name, _, sql in things:
            if kind != "trigger":
                table = self._table(name)
                table.is_plain = kind == "table" and not re.match(r"create\s+virtual", sql)
                table.has_rowid &= not re.search(r"without\s+rowid", sql)
                if re.search(r"on\s+conflict\s+replace", sql):  # any write may delete other rows
                    table.fed_by.add(_plain_name(name))
        for kind, _, source, sql in things:
            if kind == "trigger":
                self._feed(source, written_tables(sql))

    def _read_postgresql(self, ask: Ask) -> None:
        self._add_keys(ask(_POSTGRESQL_KEYS))
        self._add_foreign_keys(ask(_POSTGRESQL_CASCADES))
        relations = ask(_POSTGRESQL_TABLES)
        for name, is_plain, _, _ in relations:
            self._table(name).is_plain &= is_plain
        for name, _, relative, view in relations:
            self._feed(name, _words(view or "") & self.tables.keys())
            if relative:  # a partition or an heir, and its parent, show each other's rows
                self._feed(name, [_plain_name(relative)])
                self._feed(relative, [_plain_name(name)])
        bodies: dict[str, str] = defaultdict(str)
        volatile = set()
        for name, volatility, body in ask(_POSTGRESQL_FUNCTIONS):
            bodies[name.lower()] += body.lower()
            volatile |= {name.lower()} if volatility == "v" else set()
        self.reading_functions = set(bodies)
        self.writing_functions = {name for name in volatile if self._written_by(_with_callees(name, bodies))}
        for source, definition, function in ask(_POSTGRESQL_TRIGGERS):
            text = _with_callees(function.lower(), bodies) if function else definition.lower()
            self._feed(source, self._written_by(text))
            table = self._table(source)
            assigned = re.findall(r'(?:\bnew(?:\."?(\w+)"?)?\s*:?=|\binto\s+(?:strict\s+)?new\b)', text)
            for column in list(table.keys) if "" in assigned else assigned:  # the writer cannot know such a value
                table.keys.pop(column, None)
                table.primary = None if table.primary == column else table.primary

    def _written_by(self, body: str) -> set[str]:
        return set(self.tables) if _words(body) & {"execute", "truncate"} else written_tables(body)

    def _add_keys(self, rows: Iterable[Sequence[Any]]) -> None:
        """Tables of one name in several schemas count as one, with the keys that they do not disagree on."""
        found: dict[tuple[str, str], list[Key]] = defaultdict(list)
        primaries: dict[str, set[str]] = defaultdict(set)
        for table, column, kind, rank in rows:
            found[table, column.lower()].append(Key(column, kind, rank))
            primaries[table] |= {column.lower()} if rank == PRIMARY else set()
        for (table, column), keys in found.items():
            if keys[0].kind and len({key[:2] for key in keys}) == 1 and re.fullmatch(r"\w+", column, re.A):
                is_primary = primaries[table] == {column}
                rank = PRIMARY if is_primary else FOREIGN if any(key.rank == FOREIGN for key in keys) else UNIQUE
                self._table(table).keys[column] = keys[0]._replace(rank=rank)
                self._table(table).primary = column if is_primary else self._table(table).primary

    def _add_foreign_keys(self, rows: Iterable[Sequence[Any]]) -> None:
        for table, referenced, column, on_update in rows:
            # A write that changes a primary key counts as a delete too.
            any_write = on_update and (column or "").lower() not in ("", self._table(referenced).primary)
            self._table(table).fed_by.add(_plain_name(referenced) + ("" if any_write else "-"))

    def _feed(self, source: str, targets: Iterable[str]) -> None:
        for target in list(targets):
            if target in self.tables:
                self.tables[target].fed_by.add(_plain_name(source))

    def _pass_on_feeds(self) -> None:
        for table in self.tables.values():
            waiting = list(table.fed_by)
            while waiting:
                if source := self.tables.get(waiting.pop().rstrip("-")):
                    waiting += (new := source.fed_by - table.fed_by)
                    table.fed_by |= new


def _plain_name(name: str) -> str:
    return table_name('"' + name.replace('"', "_") + '"')


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _with_callees(function: str, bodies: Mapping[str, str]) -> str:
    names, waiting = {function}, [function]
    while waiting:
        waiting += (new := _words(bodies.get(waiting.pop(), "")) & bodies.keys() - names)
        names |= new
    return " ".join(bodies.get(name, "") for name in names)


def _sqlite_kind(declared: str) -> str:
    return "integer" if "int" in declared.lower() else "text" if re.search("char|clob|text", declared, re.I) else ""


_SQLITE_TABLES = "(SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0) t"
_SQLITE_KEYS = f"""
SELECT t.name, c.name, c.type, {PRIMARY} FROM {_SQLITE_TABLES}, pragma_table_info(t.name) c WHERE c.pk
UNION SELECT t.name, c.name, c.type, {UNIQUE}
FROM {_SQLITE_TABLES}, pragma_index_list(t.name) i, pragma_index_info(i.name) k, pragma_table_info(t.name) c
WHERE i."unique" AND c.name = k.name
UNION SELECT t.name, c.name, c.type, {FOREIGN}
FROM {_SQLITE_TABLES}, pragma_foreign_key_list(t.name) f, pragma_table_info(t.name) c WHERE c.name = f."from"
"""
_SQLITE_ROWIDS = f"SELECT t.name, c.name, c.type FROM {_SQLITE_TABLES}, pragma_table_info(t.name) c WHERE c.pk"
_SQLITE_CASCADES = f"""
SELECT t.name, f."table", f."to", f.on_update NOT IN ('NO ACTION', 'RESTRICT')
FROM {_SQLITE_TABLES}, pragma_foreign_key_list(t.name) f
WHERE f.on_update NOT IN ('NO ACTION', 'RESTRICT') OR f.on_delete NOT IN ('NO ACTION', 'RESTRICT')
"""

_USERS = "NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)"
_POSTGRESQL_TABLES = f"""
SELECT DISTINCT c.relname::text, c.relkind IN ('r', 'p') AND NOT c.relrowsecurity, parent.relname::text,
    CASE c.relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END
FROM pg_class c LEFT JOIN pg_inherits i ON i.inhrelid = c.oid LEFT JOIN pg_class parent ON parent.oid = i.inhparent
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relnamespace {_USERS}
"""
# A table has no keys for us unless we may lock its rows, to see their values before a write.
_POSTGRESQL_KEYS = f"""
SELECT DISTINCT c.relname::text, a.attname::text,
    CASE WHEN a.attgenerated != '' OR l.collisdeterministic IS FALSE OR c.relrowsecurity
            OR NOT (has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'UPDATE')) THEN ''
        WHEN y.typname IN ('int2', 'int4', 'int8') THEN 'integer' WHEN y.typname = 'uuid' THEN 'uuid'
        WHEN y.typname IN ('text', 'varchar', 'bpchar', 'citext') THEN 'text' ELSE '' END,
    k.rank
FROM (
    SELECT indrelid AS rel, unnest(indkey) AS number, CASE WHEN indisprimary THEN {PRIMARY} ELSE {UNIQUE} END AS rank
    FROM pg_index WHERE indisunique
    UNION ALL SELECT conrelid, unnest(conkey), {FOREIGN} FROM pg_constraint WHERE contype = 'f'
) k
JOIN pg_class c ON c.oid = k.rel JOIN pg_attribute a ON a.attrelid = k.rel AND a.attnum = k.number
JOIN pg_type y ON y.oid = a.atttypid LEFT JOIN pg_collation l ON l.oid = a.attcollation
WHERE c.relkind IN ('r', 'p') AND c.relnamespace {_USERS}
"""
_POSTGRESQL_CASCADES = """
SELECT DISTINCT c.relname::text, r.relname::text, a.attname::text, k.confupdtype NOT IN ('a', 'r')
FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid JOIN pg_class r ON r.oid = k.confrelid
JOIN pg_attribute a ON a.attrelid = r.oid AND a.attnum = ANY(k.confkey)
WHERE k.contype = 'f' AND (k.confupdtype NOT IN ('a', 'r') OR k.confdeltype NOT IN ('a', 'r'))
"""
_POSTGRESQL_FUNCTIONS = f"""
SELECT DISTINCT p.proname::text, p.provolatile::text, pg_get_functiondef(p.oid)
FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
WHERE p.prokind IN ('f', 'p') AND p.provolatile != 'i' AND l.lanname NOT IN ('c', 'internal')
    AND p.pronamespace {_USERS}
"""
_POSTGRESQL_TRIGGERS = f"""
SELECT c.relname::text, '', p.proname::text
FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_proc p ON p.oid = t.tgfoid WHERE NOT t.tgisinternal
UNION SELECT c.relname::text, pg_get_ruledef(r.oid), '' FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class
WHERE r.rulename != '_RETURN' AND c.relnamespace {_USERS}
"""
