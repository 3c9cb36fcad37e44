"""One cache's side of following rows: it turns a change into the keys that end, and sends them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from cacheguard.filters.filter import Filter
from cacheguard.filters.screen import Filters
from cacheguard.read.engine import Engine
from cacheguard.read.outage import ANY_WRITE
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.changes import Change, Columns
from cacheguard.rows.database import MAX_ROWS, Database
from cacheguard.rows.models import ModelRules, Tag
from cacheguard.runtime.io import IO
from cacheguard.stores.marks import ANY_TABLE, EVERYTHING, deletion, named_by, table_of, with_value

_NO_CATALOG = Catalog("", lambda sql: [])


class Follower:
    def __init__(self, engine: Engine, filters: Filters) -> None:
        self.engine, self._filters = engine, filters
        self._followed, self._space = engine.followed, engine.followed.space
        self.rules: Callable[[], ModelRules] = ModelRules
        self.is_closed = False
        self.request_queries: Callable[[], Any] = lambda: None  # set by a web framework that has no ORM of its own

    def start(self, rules: Callable[[], ModelRules]) -> None:
        """From now on an ORM reports its statements to this cache."""
        self.rules, self.engine.host.follows_rows = rules, True
        self.engine.resolver.follow_models(lambda tag: self._tag_keys(rules().tags_of_reader(tag)))

    async def columns_of(self, io: IO, table: str) -> Columns | None:
        """None if nothing follows the table."""
        followed, ruled = (await self._followed.tables(io)).get(table), self.rules().columns_of(table)
        if followed is None:
            return ruled
        names = {name: name for name in followed if name}
        return ruled._replace(names={**names, **ruled.names}) if ruled else Columns(names)

    def keys(self, change: Change, database: Database, catalog: Catalog | None) -> set[str]:
        table, keys, catalog = change.table, set[str](), catalog or _NO_CATALOG
        if (rules := self.rules()).has_tags:
            keys.update(self._tag_keys(rules.tags(change, database, catalog)))
        if not change.is_named:
            return keys.union(self._followed.keys_of_table(table))
        marks, named = {table, ANY_TABLE, *([deletion(table)] if change.deletes else [])}, []
        known = catalog.tables[table].keys if table in catalog.tables else {}
        for column, values in change.values.items():
            if column in known and (texts := known[column].texts(values)) is not None and len(texts) <= 2 * MAX_ROWS:
                marks.update(with_value(table, column, text) for text in texts)
                named.append(column)
        return keys.union(self._space + mark for mark in (*marks, named_by(table, named)))

    def hidden(self, change: Change) -> list[str]:
        """Stamps of which every entry that has read the table has one."""
        return self._followed.keys_of_table(change.table)

    def keys_of_everything(self) -> set[str]:
        return {self._space + EVERYTHING, *self._tag_keys(self.rules().all_tags())}

    def new_members(self, change: Change) -> Iterator[tuple[Filter, list[object] | None]]:
        """The filters that must hear of a change. None where its members are unknown."""
        for name, members in self.rules().members(change):
            if name in self._filters.by_name:
                yield self._filters.by_name[name].for_caller(), members

    async def send(self, io: IO, keys: Collection[str]) -> None:
        """At a commit: one exchange with the store, or none."""
        tables = {key: self._table_of(key) for key in keys}
        skipped = {table for table in set(tables.values()) if table and self._followed.may_skip(table)}
        needed = [key for key, table in tables.items() if table not in skipped]
        if needed and needed != [self._space + ANY_TABLE]:
            await self.engine.writer.invalidate_now(io, needed)
        await self.engine.outage.forget(io, [ANY_WRITE])

    def _table_of(self, key: str) -> str:
        return table_of(key.removeprefix(self._space)) if key.startswith(self._space) else ""

    def _tag_keys(self, tags: Iterable[Tag]) -> list[str]:
        return [self.engine.resolver.tag_key(name, kind) for name, kind in tags]
