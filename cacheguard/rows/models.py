"""MODELS and filters: the tags that a changed row ends, and the filters that must hear of a new one.

A writer cannot always name its rows. So a reader whose tag fits a template also gets that template's *family* tag,
which such a write ends in their place.
"""

import contextlib
import datetime
import itertools
import math
import re
import string
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cacheguard.config import settings
from cacheguard.config.arguments import placeholders
from cacheguard.config.policies import compile_glob
from cacheguard.errors import ConfigurationError
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.changes import Change, Columns
from cacheguard.rows.database import MAX_ROWS, Database
from cacheguard.rows.statements import table_name
from cacheguard.stores.marks import deletion

Tag = tuple[str, str]  # its name, and its kind: "tag" or "family"
_ROW = re.compile(r"[\w.<>]+\.\w+\((?:tuple\((?:'\w+',)?)?(?:UUID\()?'?(.*?)'?\)+")  # how `fill` writes a row


class Field(NamedTuple):
    table: str  # quoted, as in a statement
    column: str
    convert: Callable[[Any], object]  # to the model's value, from the driver's or from text
    is_primary: bool = False
    is_counter: bool = False  # the database numbers it


class Model(NamedTuple):
    """A model as its adapter describes it."""

    fields: Mapping[str, Field]
    # Each table whose writes change the model, with the column that holds the model's primary key, if one does.
    links: Sequence[tuple[str, str | None]]

    def field(self, setting: str, name: str) -> Field:
        if name not in self.fields:
            raise ConfigurationError(f"{setting}: {settings.unknown('field', name, self.fields)}")
        return self.fields[name]


class _Template:
    def __init__(self, setting: str, text: str, model: Model) -> None:
        self.text, self.fields = text, {name: model.field(setting, name) for name in placeholders(text)}
        parts = list(string.Formatter().parse(text))
        self._names = [name for _, name, _, _ in parts if name is not None]
        self.is_simple = all(name in (None, *self.fields) and not spec and not how for _, name, spec, how in parts)
        self._literals = [literal for literal, _, _, _ in parts]
        glob = "".join(
            re.sub(r"[*?{}]", "?", literal) + ("" if name is None else f"{{p{index}}}")
            for index, (literal, name, _, _) in enumerate(parts)
        )
        self._match = compile_glob(glob).fullmatch

    def others_for(self, tag: str) -> Iterator[Tag]:
        """What a reader with this tag depends on as well: the family, and the tag as writers spell it."""
        if self.fields and (found := self._match(tag)):
            yield self.text, "family"
            texts = [row[1] if (row := _ROW.fullmatch(text)) else text for text in found.groups()]
            yield from self.tags({name: [text] for name, text in zip(self._names, texts, strict=True)}) or ()

    def tags(self, values: Mapping[str, Iterable[Any] | None]) -> list[Tag] | None:
        """None if they cannot be named."""
        if self.is_simple and None not in values.values():
            with contextlib.suppress(Exception):  # each ORM has errors of its own for a value that does not fit
                each = [{self._spelled(name, value) for value in values[name] or ()} for name in self.fields]
                if math.prod(map(len, each)) <= MAX_ROWS:
                    rows = (dict(zip(self.fields, row, strict=True)) for row in itertools.product(*each))
                    return [(self.text.format_map(row), "tag") for row in rows]
        return None

    def _spelled(self, name: str, given: object) -> str:
        value = None if given is None else self.fields[name].convert(given)
        if type(value) not in (int, str, bool, uuid.UUID, datetime.date, type(None)):
            raise ValueError("It has more than one spelling.")
        return str(value)


class ModelRules:
    def __init__(self) -> None:
        self._templates: list[_Template] = []
        self._linked: dict[str, list[tuple[_Template, str | None]]] = defaultdict(list)  # by table
        self._filters: dict[str, list[tuple[str, Field]]] = defaultdict(list)
        self._columns: dict[str, dict[str, str]] = defaultdict(dict)
        self._counters: dict[str, str] = {}

    def add_tags(self, setting: str, model: Model, templates: object) -> None:
        for text in settings.names(setting, templates):
            self._templates.append(template := _Template(setting, text, model))
            for written, link in model.links:
                self._linked[table := table_name(written)].append((template, link and link.lower()))
                columns = self._columns[table]
                for field in template.fields.values() if template.is_simple else ():
                    if not field.is_primary and table_name(field.table) == table:
                        columns[field.column.lower()] = field.column
                    elif link:
                        columns[link.lower()] = link
        self._note_counters(model)

    def add_filter(self, setting: str, name: str, model: Model, field_name: str) -> None:
        field = model.field(setting, field_name)
        self._filters[table_name(field.table)].append((name, field))
        self._columns[table_name(field.table)][field.column.lower()] = field.column
        self._note_counters(model)

    def columns_of(self, table: str) -> Columns | None:
        """None for a table that no rule is about."""
        return Columns(self._columns[table], self._counters.get(table)) if table in self._columns else None

    def has_filters(self, table: str) -> bool:
        return table in self._filters

    @property
    def has_tags(self) -> bool:
        return bool(self._templates)

    def tags_of_reader(self, tag: str) -> list[Tag]:
        return [(tag, "tag"), *(other for template in self._templates for other in template.others_for(tag))]

    def all_tags(self, tables: Iterable[str] | None = None) -> set[Tag]:
        linked = self._linked.values() if tables is None else [self._linked.get(table, []) for table in tables]
        return {(each.text, "family" if each.fields else "tag") for links in linked for each, _ in links}

    def tags(self, change: Change, database: Database, catalog: Catalog) -> set[Tag]:
        marks = {change.table, deletion(change.table)} if change.deletes else {change.table}
        tags = self.all_tags(name for name in self._linked if marks & catalog.changed_by(name))
        for template, link in self._linked.get(change.table, ()):
            keys = change.values.get(link or "")
            values = {name: _values(field, change, keys, database, catalog) for name, field in template.fields.items()}
            named = template.tags(values)
            tags.update([(template.text, "family")] if named is None else named)
        return tags

    def members(self, change: Change) -> Iterator[tuple[str, list[object] | None]]:
        """Each filter with its new members. None if they are unknown, and the filter cannot find them by itself."""
        for name, field in self._filters.get(change.table, ()) if change.adds else ():
            members, values = None, change.new.get(field.column.lower())
            with contextlib.suppress(Exception):  # each ORM has errors of its own for a value that does not fit
                members = None if values is None else [field.convert(value) for value in values if value is not None]
            if members is not None or not field.is_counter:
                yield name, members

    def _note_counters(self, model: Model) -> None:
        self._counters |= {
            table_name(each.table): each.column.lower() for each in model.fields.values() if each.is_counter
        }


def _values(
    field: Field, change: Change, keys: list[Any] | None, database: Database, catalog: Catalog
) -> list[Any] | None:
    if field.is_primary:
        return keys
    if table_name(field.table) == change.table:
        return change.values.get(field.column.lower())
    table = catalog.tables.get(table_name(field.table))
    if keys is None or not table or not table.primary:
        return None
    found = database.select(field.table, [(table.keys[table.primary], keys)], [field.column])
    return None if found is None else found[0]
