"""A read inside a live load: its tables are followed, and its marks join the load's dependencies."""

import functools
import math
from collections.abc import Callable, Sequence

from cacheguard.read.dependencies import MAX_PINS
from cacheguard.read.leases import running_loads
from cacheguard.rows.catalog import Catalog
from cacheguard.rows.commits import Transactional
from cacheguard.rows.queries import Rows
from cacheguard.stores.marks import ANY_TABLE, EVERYTHING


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
    for lease, engine in loads:
        made_from, followed = lease.dependencies(), engine.followed
        marks, columns = (set(), set()) if rows is not None else ({ANY_TABLE}, {(ANY_TABLE, "")})
        for each in rows or ():
            made_from.pins[each.table] += sum(map(len, (each.pins or {}).values()))
            more = (each if made_from.pins[each.table] <= MAX_PINS else Rows(each.table, None)).marks(catalog)
            marks, columns = marks | more[0], columns | more[1]
        connection.wait(functools.partial(followed.follow, columns=columns))
        lag = engine.replica_lag if any(connection.may_lag(table) for table, _ in columns) else 0.0
        at = min(connection.snapshot_time(), since)
        made_from.add_rows(marks, columns, followed.moment(at, lag))
        # A migration since the catalog was read may have made these marks wrong.
        made_from.add_rows([EVERYTHING], (), followed.moment(at, max(at - catalog.read_at, lag)))
