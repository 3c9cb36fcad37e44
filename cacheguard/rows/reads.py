"""A read inside a live load: its tables are followed, and its marks join the load's dependencies."""

import functools
import math
from collections.abc import Callable, Sequence

from cacheguard.read.dependencies import MAX_PINS
from cacheguard.read.leases import running_loads
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.commits import Transactional
from cacheguard.rows.queries import Lookups, Rows, marks_of
from cacheguard.stores.marks import ANY_TABLE, EVERYTHING, table_of


def note_rows(
    connection: Transactional, find: Callable[[Catalog], Sequence[Rows] | None], since: float = math.inf
) -> None:
    """`find` gives None for any rows at all. With `since`, they were read then, before the loads began.

    Even a load that is not live must not store such rows if they have changed.
    """
    leases = [lease for lease in running_loads() if lease.token and (lease.live or since < math.inf)]
    loads = [
        (lease, each.engine) for lease in leases for each in connection.followers() if lease.store is each.engine.store
    ]
    if not loads:
        return
    catalog = connection.catalog(max(engine.followed.migrated_at for _, engine in loads))
    rows = find(catalog)
    engines = {engine for _, engine in loads}
    # A lookup is a query of its own, so it pays only for a table whose writes would keep ending the entry.
    is_busy = [any(engine.followed.is_busy(each.table) for engine in engines) for each in rows or ()]
    known = [each if busy else each._replace(lookup=None) for each, busy in zip(rows or (), is_busy, strict=True)]
    columns = {(ANY_TABLE, "")} if rows is None else {column for each in known for column in _columns(each, catalog)}
    for engine in engines:
        connection.wait(functools.partial(engine.followed.follow, columns=columns))
    at = min(connection.snapshot_time(), since)
    connection.snapshot_at = connection.snapshot_at or at
    lookups = Lookups(connection, catalog, known)
    found = [(each.table, lookups.pins(each)) for each in known]
    may_lag = any(connection.may_lag(table) for table, _ in columns)
    for lease, engine in loads:
        made_from, marks = lease.dependencies(), {ANY_TABLE} if rows is None else set()
        for table, pins in found:
            made_from.pins[table] += sum(map(len, (pins or {}).values()))
            marks |= marks_of(table, pins if made_from.pins[table] <= MAX_PINS else None, catalog)
        lag = engine.replica_lag if may_lag else 0.0
        made_from.add_rows(marks, columns, engine.followed.moment(at, lag))
        # A migration since the catalog was read may have made these marks wrong.
        made_from.add_rows([EVERYTHING], (), engine.followed.moment(at, max(at - catalog.read_at, lag)))


def _columns(rows: Rows, catalog: Catalog) -> set[tuple[str, str]]:
    """The tables and columns that must be followed for them."""
    own = ["", *(rows.pins or ()), *([rows.lookup[0].column] if rows.lookup else ())]
    return {(rows.table, name) for name in own} | {(table_of(mark), "") for mark in catalog.changed_by(rows.table)}
