"""Runs a write, and ends its marks and tags at the commit, before any hook of the site's runs."""

import contextlib
import functools
from collections.abc import Sequence
from time import monotonic
from typing import Any

from cacheguard.rows.catalog import Catalog
from cacheguard.rows.changes import Change, Columns, Observation
from cacheguard.rows.commits import Transactional
from cacheguard.rows.cursors import Call, as_tuples
from cacheguard.rows.database import MAX_ROWS
from cacheguard.rows.statements import Statement

_MAX_KEYS = 10 * MAX_ROWS  # of one transaction. Further writes end their whole tables
_REFUSALS = {"IntegrityError", "DataError", "ProgrammingError"}  # after these of PEP 249, nothing has been written


def run_write(connection: Transactional, statement: Statement, call: Call) -> Any:
    table, followers = statement.tables[0], connection.followers()
    columns = _merged([connection.wait(functools.partial(each.columns_of, table=table)) for each in followers])
    is_alone = connection.autocommits() and not connection.in_transaction()
    catalog = observation = None
    if columns or any(each.rules().has_tags for each in followers):
        if not is_alone and not connection.knows_catalog():
            connection.lock_for_writing(statement.name or table)
        catalog = connection.catalog()
    connection.snapshot_at = connection.snapshot_at or monotonic()
    if columns and catalog and statement.verb:
        call = call._replace(params=list(call.params)) if call.many else call
        observation = Observation(connection, catalog, statement, call, columns)

    # A lock must last until the write, and a filter must hear of a row before its commit. But a batch that fails
    # halfway keeps its first rows, so it cannot be put in a transaction.
    reads_first = observation and observation.must_read_first and not (is_alone and call.many)
    needs_transaction = reads_first or any(each.rules().has_filters(table) for each in followers)
    wraps = needs_transaction and is_alone and observation and not call.many
    changes = [Change(name) for name in statement.tables]
    with connection.own_transaction() if wraps and connection.vendor != "oracle" else contextlib.nullcontext():
        try:
            if observation and reads_first:
                observation.before()
            result = call.run(call.params)
            returned = functools.cache(lambda: as_tuples(call.read_rows()))
            if connection.vendor == "sqlite" and call.cursor.description:  # it is done only after its last row
                returned()
            if observation:
                changes = observation.after(returned)
        except BaseException as error:
            if call.many or not _REFUSALS & {kind.__name__ for kind in type(error).__mro__}:
                report(connection, changes)
            raise
        report(connection, changes, catalog)
    return result


def report(connection: Transactional, changes: Sequence[Change], catalog: Catalog | None = None) -> None:
    for follower in connection.followers() if changes else ():
        transaction = None if connection.is_final() else connection.begin()
        is_full = transaction and len(transaction.keys_for(follower.send)) > _MAX_KEYS
        keys, hidden = set[str](), set[str]()
        for change in changes:
            keys |= follower.keys(Change(change.table) if is_full else change, connection, catalog)
            hidden.update(follower.hidden(change))
            for known, members in follower.new_members(change):
                if members is None:  # it ends with the commit, and rebuilds itself
                    keys.add(known.key)
                elif transaction and len(early := transaction.early[known.learn]) < _MAX_KEYS:
                    early += members
                    hidden.add(known.key)
                else:
                    connection.wait(functools.partial(known.learn, members=members))
        connection.end_keys(follower, keys, hidden | keys)


def end_everything(connection: Transactional) -> None:
    """After a statement that may have changed any row, and the schema."""
    connection.forget_schemas()
    if connection.transaction:
        connection.transaction.at_end.append(connection.forget_schemas)
    for follower in connection.followers():
        keys = follower.keys_of_everything()
        if connection.vendor == "mysql" and connection.transaction:  # its DDL commits at once
            connection.wait(functools.partial(follower.send, keys=keys))
        connection.end_keys(follower, keys, keys)


def _merged(wishes: Sequence[Columns | None]) -> Columns | None:
    given = [each for each in wishes if each]
    if len(given) < 2:
        return given[0] if given else None
    names = {name: spelled for each in given for name, spelled in each.names.items()}
    return Columns(names, next((each.counter for each in given if each.counter), None))
