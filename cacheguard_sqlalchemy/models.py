"""Describes mapped classes to the core, for MODELS and filters."""

import datetime
import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy
from sqlalchemy.orm import Session

from cacheguard import ConfigurationError
from cacheguard.adapter import FILTER_FIELDS, Field, Model, settings

FIELDS = ("model", "field", *FILTER_FIELDS)
_PARSERS: dict[type, Callable[[str], object]] = {
    int: int,
    str: str,
    uuid.UUID: uuid.UUID,
    datetime.date: datetime.date.fromisoformat,
    bool: lambda text: settings.flag("A flag", text),
}


def describe(setting: str, given: object) -> Model:
    mapper = _mapper(setting, given)
    keys = _key_columns(mapper)
    fields = {}
    for name, column in mapper.columns.items():
        if isinstance(column, sqlalchemy.Column):
            counts = column.table.autoincrement_column is column
            fields[name] = Field(
                _name(column.table), column.name, functools.partial(_convert, column.type), column in keys, counts
            )
    for relation in mapper.relationships:  # "category" for "category_id"
        names = [name for name, column in mapper.columns.items() if {column} == relation.local_columns]
        if relation.direction.name == "MANYTOONE" and names:
            fields[relation.key] = fields[names[0]]
    primary = fields[mapper.get_property_by_column(mapper.primary_key[0]).key]
    fields.setdefault("pk", primary if keys else primary._replace(column="", is_primary=True, is_counter=False))
    tables = {table for each in mapper.self_and_descendants for table in each.tables}
    links = {(_name(table), next((each.name for each in table.c if each in keys), None)) for table in tables}
    for relation in (each for other in mapper.registry.mappers for each in other.relationships):
        for foreign in getattr(relation.secondary, "foreign_keys", ()):
            if foreign.column.table in tables:
                links.add((_name(foreign.parent.table), foreign.parent.name if foreign.column in keys else None))
    return Model(fields, list(links))


def members(setting: str, given: object, field: str, new_session: Callable[[], Session]) -> dict[str, Any]:
    """A filter's `members` and `newer`."""
    mapper, described = _mapper(setting, given), describe(setting, given).field(setting, field)
    column = next(each for each in mapper.columns if each.name == described.column)

    def values(above: int | None = None) -> Iterator[object]:
        query = sqlalchemy.select(column).select_from(mapper)
        query = query if above is None else query.where(column > above).order_by(column).limit(10_000)
        with new_session() as session:
            yield from session.scalars(query.execution_options(yield_per=10_000))

    return {"members": values, "newer": values if described.is_counter else None}


def _mapper(setting: str, given: object) -> Any:
    mapper: Any = sqlalchemy.inspect(settings.function(setting, given), raiseerr=False)
    if not hasattr(mapper, "self_and_descendants"):
        raise ConfigurationError(f"{setting} must name a mapped class, not {given!r}.")
    return mapper


def _key_columns(mapper: Any) -> set[Any]:
    """Those that hold its primary key, in its own table and in its parents' and heirs'."""
    if len(mapper.primary_key) != 1:
        return set()
    tables = {table for each in mapper.self_and_descendants for table in each.tables}
    keys = {mapper.primary_key[0]}
    for _ in tables:
        keys |= {each for table in tables for each in table.primary_key if any(map(each.references, keys))}
    return keys


def _convert(kind: Any, value: object) -> object:
    if isinstance(kind, sqlalchemy.TypeDecorator | sqlalchemy.Enum):
        raise ValueError("Only the type itself knows what the database's value stands for.")
    return _PARSERS[uuid.UUID if isinstance(kind, sqlalchemy.Uuid) else kind.python_type](str(value))


def _name(table: Any) -> str:
    return ".".join(f'"{part}"' for part in (table.schema, table.name) if part)
