"""What a database says of its own tables: their keys, and which writes to other tables can change them."""

import contextlib
import re
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum
from time import monotonic
from typing import Any, NamedTuple

from cacheguard.rows.functions import NOT_BUILT_IN, Functions, Query
from cacheguard.rows.statements import table_name, written_tables
from cacheguard.stores.keys import digest
from cacheguard.stores.marks import deletion, table_of

_MAX_SOURCES = 200  # a table that more writes can change, as one with so many partitions, depends on every table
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
        self.sources: set[str] = set()  # marks of the writes that a cascade, trigger or rule passes on to this table
        self.parents: set[str] = set()  # a partition or an heir, and its parent, show each other's rows
        self.children: set[str] = set()


class Catalog:
    """That of a database which we cannot ask is empty, so its queries depend on every table."""

    def __init__(self, vendor: str, query: Query) -> None:
        self.read_at = monotonic()
        self.tables: dict[str, Table] = defaultdict(Table)
        self.functions = Functions(vendor, query)
        self.volatile: set[str] = set()  # functions whose result depends on the time, the connection or chance
        self.in_several_schemas: set[str] = set()
        if vendor == "sqlite":
            self._read_sqlite(query)
        elif vendor == "postgresql":
            self._read_postgresql(query)
        self.tables = dict(self.tables)
        self.passing_on = {mark for table in self.tables.values() for mark in table.sources}
        self._changed_by: dict[str, set[str]] = {}

    def can_follow(self, name: str) -> bool:
        return self.tables[name].is_plain and len(self.changed_by(name)) <= _MAX_SOURCES

    def changed_by(self, name: str) -> set[str]:
        """The marks of the writes to other tables that can change this one, at any remove."""
        if name not in self._changed_by:
            marks, seen, waiting = self._relatives(name), set[str](), [name]
            while waiting:
                for table in {(each := waiting.pop()), *self._relatives(each)} - seen:
                    seen.add(table)
                    for mark in self.tables[table].sources - marks if table in self.tables else ():
                        source = table_of(mark)
                        marks |= {mark, *(other + mark[len(source) :] for other in self._relatives(source))}
                        waiting.append(source)
            self._changed_by[name] = marks
        return self._changed_by[name]

    def _relatives(self, name: str) -> set[str]:
        found: set[str] = set()
        for way in ("parents", "children"):
            waiting = [name]
            while waiting:
                new: set[str] = getattr(self.tables.get(waiting.pop()), way, set()) - found
                waiting += new
                found |= new
        return found

    def _table(self, name: str) -> Table:
        return self.tables[_plain_name(name)]

    def _read_sqlite(self, query: Query) -> None:
        things = query("SELECT type, name, tbl_name, lower(coalesce(sql, '')) FROM sqlite_master WHERE type != 'index'")
        self._add_keys((table, column, _sqlite_kind(kind), rank) for table, column, kind, rank in query(_SQLITE_KEYS))
        for table, column, kind in query(_SQLITE_ROWIDS):
            self._table(table).has_rowid = kind.lower() == "integer" and self._table(table).primary == column.lower()
        self._add_foreign_keys(query(_SQLITE_CASCADES))
        self.volatile = {name.lower() for (name,) in query(_SQLITE_VOLATILE)}
        for kind, name, _, sql in things:
            if kind != "trigger":
                table = self._table(name)
                table.is_plain = kind == "table" and not re.match(r"create\s+virtual", sql)
                table.has_rowid &= not re.search(r"without\s+rowid", sql)
                if re.search(r"on\s+conflict\s+replace", sql):  # any write may delete other rows
                    table.sources.add(_plain_name(name))
        for kind, _, source, sql in things:
            if kind == "trigger":
                self._feed(source, written_tables(sql))

    def _read_postgresql(self, query: Query) -> None:
        """None of these queries locks a table of the site's."""
        self._add_keys(query(_POSTGRESQL_KEYS))
        self._add_foreign_keys(query(_POSTGRESQL_CASCADES))
        self.volatile = {name for (name,) in query(_POSTGRESQL_VOLATILE)}
        for name, is_plain, parent, has_namesakes in query(_POSTGRESQL_TABLES):
            self._table(name).is_plain &= is_plain
            self.in_several_schemas |= {_plain_name(name)} if has_namesakes else set()
            if parent:
                self._table(name).parents.add(_plain_name(parent))
                self._table(parent).children.add(_plain_name(name))
        for source, target in query(_POSTGRESQL_RULES):
            self._feed(source, [_plain_name(target)])
        for source, function in query(_POSTGRESQL_TRIGGERS):
            text, written = self.functions.source(function), self.functions.writes_of(function)
            self._feed(source, self.tables if written is None else written)
            table = self._table(source)
            assigned = re.findall(r'(?:\bnew(?:\."?(\w+)"?)?\s*:?=|\binto\s+(?:strict\s+)?new\b)', text)
            for column in list(table.keys) if "" in assigned else assigned:  # the writer cannot know such a value
                table.keys.pop(column, None)
                table.primary = None if table.primary == column else table.primary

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
            self._table(table).sources.add(_plain_name(referenced) if any_write else deletion(_plain_name(referenced)))

    def _feed(self, source: str, targets: Iterable[str]) -> None:
        for target in list(targets):
            if target in self.tables:
                self.tables[target].sources.add(_plain_name(source))


def _plain_name(name: str) -> str:
    return table_name('"' + name.replace('"', "_") + '"')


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
_SQLITE_VOLATILE = "SELECT DISTINCT name FROM pragma_function_list WHERE type = 's' AND NOT flags & 2048"

# A "stable" function may depend on settings such as the time zone, which are the same for all of the site.
_POSTGRESQL_VOLATILE = """
SELECT DISTINCT lower(proname) FROM pg_proc WHERE provolatile = 'v'
    OR provolatile = 's' AND (pronargs = 0 OR proname ~ '^(pg_|has_|txid_|current_|to_reg|age$)')
"""
_POSTGRESQL_TABLES = f"""
SELECT DISTINCT c.relname::text, c.relkind IN ('r', 'p') AND NOT c.relrowsecurity AND c.relpersistence != 't',
    parent.relname::text, count(*) OVER (PARTITION BY c.relname) > 1
FROM pg_class c LEFT JOIN pg_inherits i ON i.inhrelid = c.oid LEFT JOIN pg_class parent ON parent.oid = i.inhparent
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relnamespace {NOT_BUILT_IN}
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
WHERE c.relkind IN ('r', 'p') AND c.relnamespace {NOT_BUILT_IN}
"""
_POSTGRESQL_CASCADES = """
SELECT DISTINCT c.relname::text, r.relname::text, a.attname::text, k.confupdtype NOT IN ('a', 'r')
FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid JOIN pg_class r ON r.oid = k.confrelid
JOIN pg_attribute a ON a.attrelid = r.oid AND a.attnum = ANY(k.confkey)
WHERE k.contype = 'f' AND (k.confupdtype NOT IN ('a', 'r') OR k.confdeltype NOT IN ('a', 'r'))
"""
_POSTGRESQL_TRIGGERS = """
SELECT DISTINCT c.relname::text, lower(p.proname)
FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_proc p ON p.oid = t.tgfoid WHERE NOT t.tgisinternal
"""
# A view has a rule too, and a write to it goes to the tables that this names.
_POSTGRESQL_RULES = f"""
SELECT DISTINCT c.relname::text, t.relname::text
FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class
JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
JOIN pg_class t ON t.oid = d.refobjid WHERE c.relkind != 'm' AND c.relnamespace {NOT_BUILT_IN}
"""
