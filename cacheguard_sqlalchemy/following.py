"""Which guards follow this process's engines. Every engine reports to all of them, since two may share a database."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Session, scoped_session

from cacheguard import ConfigurationError, Guard
from cacheguard.adapter import Follower, ModelRules, follower_of, settings

from . import database, sessions
from .models import FIELDS, describe, members


class Source:
    """What the site gets its sessions from."""

    def __init__(self, given: Any) -> None:
        if hasattr(given, "engines"):  # Flask-SQLAlchemy's
            self.current: Callable[[], Session] | None = given.session
            self._maker, self._engines = given.session.session_factory, lambda: _with_models(given)
            return
        self.current = given if isinstance(given, scoped_session) else None
        self._maker = maker = getattr(given, "session_factory", given)
        if isinstance(engine := getattr(given, "sync_engine", given), Engine):
            self._maker, self._engines = lambda: Session(engine), lambda: [engine]
        elif hasattr(maker, "kw"):
            self._engines = lambda: [maker.kw.get("bind"), *(maker.kw.get("binds") or {}).values()]
        else:
            raise ConfigurationError(
                f"SQLAlchemy is followed by a sessionmaker or an engine, not a {type(given).__name__}."
            )

    def new_session(self) -> Session:
        session = self._maker()
        return getattr(session, "sync_session", session)

    def primaries(self) -> Iterable[Engine]:
        return [getattr(engine, "sync_engine", engine) for engine in self._engines() if hasattr(engine, "url")]


def _with_models(db: Any) -> list[Engine]:
    """A bind that no model names is a replica, if it is anything."""
    return [engine for key, engine in db.engines.items() if key is None or db.metadatas[key].tables]


_sources: weakref.WeakKeyDictionary[Follower, Source] = weakref.WeakKeyDictionary()


def follow(
    guard: Guard, source: object, models: Mapping[Any, object] | None = None, filters: Mapping[str, Any] | None = None
) -> None:
    """Call it once, in every process that writes. `source` is a sessionmaker or an engine, sync or async.

    `models` gives mapped classes the tags that a change ends. `filters` gives each filter its "model" and "field".
    """
    follower, rules = follower_of(guard), ModelRules()
    found = Source(source)
    for model, templates in settings.mapping("MODELS", models or {}).items():
        rules.add_tags(f"MODELS[{model!r}]", describe("MODELS", model), templates)
    for name, spec in settings.mapping("FILTERS", filters or {}).items():
        setting, options = f"FILTERS[{name!r}]", settings.fields("filter field", spec, FIELDS)
        if "model" not in options:
            raise ConfigurationError(f"{setting} needs a model.")
        model, field = options.pop("model"), options.pop("field", "pk")
        rules.add_filter(setting, name, describe(setting, model), field)
        guard.filter(name, **{**members(setting, model, field, found.new_session), **options})
    follower.start(lambda: rules)
    _sources[follower] = found


def _open() -> dict[Follower, Source]:
    return {follower: source for follower, source in list(_sources.items()) if not follower.is_closed}


database.install(lambda: list(_open()), lambda: [source.primaries for source in _open().values()])
sessions.install(lambda: [(source.current, source.new_session) for source in _open().values()])
