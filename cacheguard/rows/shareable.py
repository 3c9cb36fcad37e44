"""Which queries may be shared, and under which name. A query's answer must depend on nothing but committed rows.

What needs the parser or the catalog is checked by the load alone, so a hit needs neither. That is sound only for what
the key decides. Anything in which two callers of one key may differ must be checked before the lookup, or be in it.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cacheguard.config.arguments import DESCRIBERS, key_text
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.commits import Transactional
from cacheguard.rows.parsed import parse_query
from cacheguard.rows.queries import Rows, rows_read
from cacheguard.rows.statements import QUOTED, Kind, classify
from cacheguard.stores.keys import digest

MAX_SQL = 60_000  # letters
_MOMENTS = frozenset({"now", "today", "tomorrow", "yesterday", "subsec", "subsecond"})
_PLAIN = frozenset({int, bool, float, type(None)})
_PLAIN_QUERY = re.compile(r"[\s(]*(?:/\*.*?\*/\s*)?(?:select|with)\b", re.I | re.S)
_NOT_ROWS_ALONE = re.compile(
    rf"""(?<!["\w.])(?:
        into\s
        | (?:current_(?:timestamp|date|time|user|role|schema|catalog) | localtime(?:stamp)? | (?:session|system)_user)\b
        | (?:date|time|datetime|julianday|unixepoch)\s*\(\s*\) | strftime\s*\(\s*(?:'[^']*'|[^,()']+)\s*\)
    ) | ['$]\s*(?:{"|".join(_MOMENTS)})\b""",
    re.I | re.X,
)
_BARE_USER = re.compile(r"""(?<!["\w.:(])user(?!["\w.])""", re.I)  # in PostgreSQL, the current one
_VALUES = re.compile(rf"{QUOTED}|\d+|(?:%s|\?|%\(\w+\)s|[$:]\w+|[, ])+", re.S)
_COMMENTS = re.compile(r"/\*.*?\*/|--[^\n]*|[\s;]+", re.S)


class Plan(NamedTuple):
    name: str
    shape: int  # the same for queries that differ only in their values


def plan_of(sql: str, vendor: str) -> Plan | None:
    """None if the text alone rules it out."""
    return _remembered_plan(sql, vendor) if len(sql) < 10_000 else _plan(sql, vendor)


def _plan(sql: str, vendor: str) -> Plan | None:
    if len(sql) > MAX_SQL or vendor not in ("postgresql", "sqlite"):
        return None
    if (statement := classify(sql)).kind is not Kind.READ or statement.locks or statement.is_several:
        return None
    if not _PLAIN_QUERY.match(sql) or _NOT_ROWS_ALONE.search(sql) or (vendor != "sqlite" and _BARE_USER.search(sql)):
        return None
    return Plan(digest(sql), hash(_VALUES.sub("", sql)))


_remembered_plan = functools.lru_cache(4096)(_plan)


DESCRIBERS["psycopg.types.json.Jsonb"] = lambda wrapper: f"jsonb({key_text(wrapper.obj)})"


def text_of(params: Any) -> str | None:
    """None if they cannot be told from others, or one of them stands for the present moment."""
    if type(params) is tuple and _PLAIN.issuperset(map(type, params)):
        return repr(params)
    values = params.values() if isinstance(params, Mapping) else params if isinstance(params, list | tuple) else ()
    if any(isinstance(value, str) and value.strip().lower() in _MOMENTS for value in values):
        return None
    try:
        return key_text(params)
    except TypeError:
        return None


def is_same_query(asked: str, sent: str) -> bool:
    """A hook of the site's may rewrite a query on its way. A comment for tracing does no harm."""
    return asked == sent or _COMMENTS.sub("", asked) == _COMMENTS.sub("", sent)


def rows_if_shareable(
    connection: Transactional, catalog: Catalog, sql: str, params: Any, has_tenant: bool
) -> list[Rows] | None:
    statement = classify(sql)
    rows = rows_read(connection, statement, sql, params, catalog)
    if not rows or statement.calls & catalog.volatile:  # a query without a table asks whether the database is up
        return None
    if any(connection.holds_sessions(each.table) for each in rows):
        return None
    query = parse_query(sql, "" if params is None else connection.style, connection.vendor)[1]
    # The search path decides which schema's table that is, and only the site's tenant can tell us of that.
    if query and not has_tenant and not catalog.in_several_schemas.isdisjoint(query.unqualified):
        return None
    return rows
