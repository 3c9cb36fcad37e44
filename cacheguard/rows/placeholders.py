"""Takes the parameters out of SQL, so that statements which differ only in the length of a list are parsed once."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cacheguard.rows.statements import QUOTED

SLOT = "cg_slot_"  # and a number: what stands in a placeholder's place, as if it were a column

Params = Sequence[Any] | Mapping[str, Any]

_PERCENT = re.compile(r"%%|%(?:\((?P<key>[^)]+)\))?[sbt]")
_OTHERS = re.compile(rf""""[^"]*+"|{QUOTED}|(?P<mark>\?\d*|\$\d+|(?<![:\w]):\w+)""", re.S)
_CAST = re.compile(r"\0::(?:INTEGER|BIGINT|SMALLINT|UUID|VARCHAR|TEXT)\b(?!\s*[\[(])", re.I)
_UNNEST = re.compile(r"SELECT \* FROM UNNEST\((?:\(\0\)::[\w ]+\[\](?:, )?)+\)")  # Django's bulk_create on PostgreSQL
_RUNS = re.compile(r"\bIN \(\0(?:, ?\0)*+\)|\bVALUES (?P<row>\([^()]*\))(?:, ?(?P=row))*+|\0", re.I)


class Shape(NamedTuple):
    text: str
    slots: list[Sequence[int | str]]  # for each, the indexes or names of its parameters
    in_lists: bool  # each parameter is a list of values

    def values(self, slot: int, params: Any) -> list[Any]:
        found = [params[key] for key in self.slots[slot]]
        return [value for each in found for value in each] if self.in_lists else found


def shape_of(sql: str, style: str) -> Shape:
    """`style` is a paramstyle of PEP 249, or "" for SQL without parameters."""
    keys: list[int | str] = []

    def percent(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        keys.append(found["key"] or len(keys))
        return "\0"

    def other(found: re.Match[str]) -> str:
        if not (mark := found["mark"]):
            return found[0]
        keys.append(len(keys) if mark == "?" else int(mark[1:]) - 1 if mark[1:].isdigit() else mark[1:])
        return "\0"

    if "\0" in sql or SLOT in sql:
        raise ValueError("The statement holds our own marks.")
    text = _PERCENT.sub(percent, sql) if "format" in style else _OTHERS.sub(other, sql) if style else sql
    text, in_lists = _CAST.sub("\0", text), False
    if (lists := _UNNEST.search(text)) and (count := lists[0].count("\0")) == len(keys) and text.startswith("INSERT"):
        text, in_lists = text.replace(lists[0], f"VALUES ({', '.join(chr(0) * count)})"), True
    slots: list[Sequence[int | str]] = []
    used = 0

    def collapse(found: re.Match[str]) -> str:
        nonlocal used
        kept = f"VALUES {found['row']}" if found["row"] else "\0" if found[0] == "\0" else "IN (\0)"
        own = keys[used : (used := used + found[0].count("\0"))]
        for column in range(width := kept.count("\0")):
            kept = kept.replace("\0", f" {SLOT}{len(slots)} ", 1)
            slots.append(own[column::width])
        return kept

    return Shape(_RUNS.sub(collapse, text), slots, in_lists)
