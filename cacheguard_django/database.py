"""Django's database connections, as the core's."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections, router
from django.db.models.signals import post_migrate

from cacheguard.adapter import (
    Connection,
    Follower,
    Kind,
    Settings,
    SharedQueries,
    Statement,
    classify,
    only_watches,
    passes_arguments_on,
    reraise_interruption,
    table_name,
)

from . import private
from .queries import request_queries
from .shared import followers


class DjangoConnection(Connection):
    style = "pyformat"

    def __init__(self, db: Any) -> None:
        self._db, self.vendor = db, db.vendor
        self._settings: tuple[object, Settings] = (None, Settings())

    def identity(self) -> tuple[str, str]:
        return self._db.alias, str(self._db.settings_dict["NAME"])

    def cursor(self) -> Any:
        return self._db.create_cursor()

    def driver(self) -> Any:
        return self._db.connection

    def autocommits(self) -> bool:
        return self._db.autocommit if self._db.connection else self._db.settings_dict["AUTOCOMMIT"]

    def address(self) -> str:
        given = self._db.settings_dict
        return f"{self._db.alias} {given['HOST']} {given['PORT']} {given['NAME']} {given['USER']} {self.tenant()}"

    def settings(self) -> Settings:
        driver = self._db.connection
        if driver is not self._settings[0]:
            # Only psycopg's connections come from a pool, and only they take attributes.
            self._settings = (driver, getattr(driver, "__dict__", {}).setdefault("cacheguard", Settings()))
        return self._settings[1]

    def hooks_only_watch(self) -> bool:
        return all(only_watches(hook, passes_arguments_on) for hook in self._db.execute_wrappers)

    def reserve(self) -> None:
        if self._db.settings_dict["OPTIONS"].get("pool"):
            self._db.ensure_connection()

    def tenant(self) -> str | None:
        return getattr(self._db, "schema_name", None)  # django-tenants'

    def holds_sessions(self, table: str) -> bool:
        """Packages with a model of their own for them all give it Django's field."""
        return any(
            table_name(each._meta.db_table) == table for each in apps.get_models() if hasattr(each, "session_data")
        )

    def request_queries(self) -> SharedQueries | None:
        return request_queries()

    def commits_at_once(self) -> bool:
        if private.is_in_test_case(self._db):  # which never commits: only the test's own atomic blocks count
            return not private.has_own_savepoint(self._db)
        return super().commits_at_once()

    def followers(self) -> Sequence[Follower]:
        return followers()

    def may_lag(self, table: str) -> bool:
        return len(settings.DATABASES) > 1 and not _is_written_in(self._db.alias, table)

    def entered_atomic(self) -> None:
        if self.commits_at_once():
            self.end(False)
        else:
            self.begin().explicit = True

    def text(self, sql: Any) -> str:
        """psycopg also takes bytes, and objects that it composes."""
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        return sql.as_string(self._db.connection) if hasattr(sql, "as_string") else str(sql)

    def calling(self, method: str, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        """For a cursor's other methods. A procedure or a script may change anything."""
        statement = Statement(Kind.UNKNOWN)
        if method == "copy_from":
            statement = Statement(Kind.WRITE, (table_name(args[1] if len(args) > 1 else kwargs["table"]),))
        elif method == "copy_to":
            statement = Statement(Kind.READ)
        elif method.startswith(("copy", "stream")):
            statement = classify(self.text(next(iter((*args, *kwargs.values())))))
        return self.around(statement)


def connection_of(db: Any) -> DjangoConnection:
    return vars(db).get("cacheguard") or vars(db).setdefault("cacheguard", DjangoConnection(db))


@functools.lru_cache(10_000)
def _is_written_in(alias: str, table: str) -> bool:
    """Asked once, since a router may take the question for a write, and pin the request to the primary."""
    models = apps.get_models(include_auto_created=True)
    found = [each for each in models if table_name(each._meta.db_table) == table]
    try:
        return any(alias == router.db_for_write(each) for each in found or models)
    except Exception as error:  # a router may forbid writes in this request
        reraise_interruption(error)
        return False


def _migrated(using: str, **kwargs: object) -> None:
    connection_of(connections[using]).migrated()


def _forget_routes(**kwargs: object) -> None:
    _is_written_in.cache_clear()


private.follow_connections(connection_of)
private.intercept_queries(connection_of)
post_migrate.connect(_migrated)
setting_changed.connect(_forget_routes)
