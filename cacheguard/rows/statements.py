"""What kind of statement some SQL is. Every statement of the site comes through here, so it needs no parser."""

import functools
import re
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    READ = auto()
    WRITE = auto()  # to `tables`
    UNKNOWN = auto()  # it may change anything: DDL, or a procedure
    HARMLESS = auto()
    BEGIN = auto()
    COMMIT = auto()
    ROLLBACK = auto()
    SAVEPOINT = auto()
    RELEASE = auto()
    ROLLBACK_TO = auto()


class Statement(NamedTuple):
    kind: Kind
    tables: tuple[str, ...] = ()
    name: str = ""  # of the savepoint; or of the table, as written, for a plain INSERT, UPDATE or DELETE
    verb: str = ""  # of such a write
    calls: frozenset[str] = frozenset()  # functions that may be the site's own
    is_several: bool = False
    locks: bool = False  # on purpose, and until its transaction ends


UNKNOWN = Statement(Kind.UNKNOWN)

QUOTED = r"""\b[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*+'|--[^\n]*|/\*.*?\*/|\$(?P<tag>(?:[A-Za-z_]\w*)?)\$.*?\$(?P=tag)\$"""
_PART = r"""(?:"(?:[^"]|"")+"|`[^`]+`|\[[^\]]+\]|[\w$]+)"""
_NAME = rf"{_PART}(?:\s*\.\s*{_PART})*"
_TEXT = re.compile(rf"""(?P<name>"[^"]*+"|`[^`]*+`)|{QUOTED}""", re.S)
_TARGET = re.compile(
    rf"""\b(?:(?P<insert>(?:insert(?:\s+or\s+\w+|\s+ignore)?|replace|merge)\s+into)\s+(?P<into>{_NAME})
    |update(?:\s+or\s+\w+)?(?:\s+only)?\s+(?P<updated>{_NAME})(?=(?:\s*\bas\b)?(?:\s*(?<!\w){_PART})?\s*\bset\b)
    |delete\s+from(?:\s+only)?\s+(?P<deleted>{_NAME})(?!\s*,)
    |refresh\s+materialized\s+view(?:\s+concurrently)?\s+(?P<refreshed>{_NAME})
    |copy\s+(?P<copied>{_NAME})(?=\s*(?:\([^()]*\)\s*)?from\b))""",
    re.I | re.X,
)
_REPLACES = re.compile(r"^(?:\w+\s+or\s+)?replace\b|^merge\b|\bdo\s+update\b|\bon\s+duplicate\b", re.I)
_WRITE_WORD = re.compile(r"""(?<!for )(?<!key )(?<!["\w])(?:insert|update|delete|merge|replace(?!\s*\())(?!\w)""", re.I)
_LOCKS = re.compile(
    r"\bfor\s+(?:no\s+key\s+|key\s+)?(?:update|share)\b|advisory_xact|^(?:lock|begin\s+(?:immediate|exclusive))\b", re.I
)
_CALL = re.compile(r"""\b(\w++)"?\s*+\(""")
_BUILT_IN = frozenset(
    "select from where and or not in on as by join exists values any all over filter when then else having using set "  # noqa: SIM905
    "union distinct conflict count sum min max avg coalesce nullif cast upper lower length unnest varchar".split()
)
_KINDS = [
    (Kind.READ, r"[\s(]*(?:select|values|table|with|declare|copy)\b"),
    (Kind.SAVEPOINT, rf"savepoint\s+(?P<name>{_PART})"),
    (Kind.RELEASE, rf"release\s+(?:savepoint\s+)?(?P<name>{_PART})"),
    (Kind.ROLLBACK_TO, rf"rollback\s+(?:transaction\s+|work\s+)?to\s+(?:savepoint\s+)?(?P<name>{_PART})"),
    (Kind.BEGIN, r"begin(?:\s+(?:deferred|immediate|exclusive|transaction|work|isolation|read)\b|$)"),
    (Kind.BEGIN, r"start\s+transaction"),
    (Kind.COMMIT, r"(?:commit|end)\b"),
    (Kind.ROLLBACK, r"(?:rollback|abort)\b"),
    (
        Kind.HARMLESS,
        r"(?:set|reset|show|pragma|vacuum|analyze|reindex|lock|unlock|listen|unlisten|notify|fetch|move|close|prepare"
        r"|deallocate|discard|describe|checkpoint|explain|create\s+(?:temp|temporary|index|unique\s+index))\b|$",
    ),
]  # fmt: skip
_MATCHERS = [(kind, re.compile(pattern, re.I).match) for kind, pattern in _KINDS]


def classify(sql: str) -> Statement:
    return _remembered(sql) if len(sql) < 10_000 else _classify(sql)


def table_name(written: str) -> str:
    """Without its schema, and in letters that are safe in a mark. Two tables that share a name only end more."""
    return re.sub(r"\W", "_", re.findall(_PART, written)[-1].strip('"`[]').lower(), flags=re.A)


def written_tables(text: str) -> set[str]:
    """Those that any statement in the text writes to."""
    return {table_name(_target(found)) for found in _TARGET.finditer(text)}


def _classify(sql: str) -> Statement:
    text = _TEXT.sub(_blank, sql).strip().rstrip("; \t\r\n")
    if "*/" in text:  # the end of a comment around a comment
        return UNKNOWN
    if ";" in text:
        parts = [_classify(part) for part in text.split(";")]
        return _combined(parts)._replace(is_several=True, locks=any(part.locks for part in parts))
    calls = frozenset(map(str.lower, _CALL.findall(text))) - _BUILT_IN
    if head := _TARGET.match(text):
        table = table_name(_target(head))
        verb = "insert" if head["insert"] else "update" if head["updated"] else "delete" if head["deleted"] else ""
        return Statement(Kind.WRITE, (table,), _target(head), "" if _REPLACES.search(text) else verb, calls - {table})
    for kind, match in _MATCHERS:
        if found := match(text):
            # WITH, EXPLAIN ANALYZE and COPY can each hold a write.
            if re.match(r"[\s(]*(?:with|explain|copy|create)\b", text, re.I) and _WRITE_WORD.search(text):
                tables = tuple(written_tables(text))
                return Statement(Kind.WRITE, tables, calls=calls) if tables else UNKNOWN
            name = found.groupdict().get("name") or ""
            calls, locks = calls if kind is Kind.READ else frozenset(), bool(_LOCKS.search(text))
            return Statement(kind, name=name.strip('"`').lower(), calls=calls, locks=locks)
    return UNKNOWN


def _combined(parts: list[Statement]) -> Statement:
    """Several statements in one text."""
    kinds = {part.kind for part in parts} - {Kind.HARMLESS}
    if kinds <= {Kind.READ, Kind.WRITE} and kinds:
        tables = tuple({table: None for part in parts for table in part.tables})
        calls = frozenset(name for part in parts for name in part.calls)
        return Statement(Kind.WRITE if tables else Kind.READ, tables, calls=calls)
    return Statement(next(iter(kinds), Kind.HARMLESS)) if kinds <= {Kind.BEGIN} else UNKNOWN


def _blank(found: re.Match[str]) -> str:
    return found["name"].replace(";", "_") if found["name"] else " " if found[0][0] in "-/" else "''"


def _target(found: re.Match[str]) -> str:
    return found["into"] or found["updated"] or found["deleted"] or found["refreshed"] or found["copied"]


_remembered = functools.lru_cache(4096)(_classify)
