"""Has the app's guard follow SQLAlchemy: Flask-SQLAlchemy by itself, and otherwise as CACHEGUARD_SQLALCHEMY says."""

import functools
import importlib
import pkgutil
from typing import Any

from flask import Flask, appcontext_pushed, request_started

from cacheguard import ConfigurationError, Guard
from cacheguard.adapter import follower_of, settings

from .queries import request_queries


class Rows:
    def __init__(self, app: Flask, config: dict[str, Any]) -> None:
        """Takes the filters that name a model out of `config`."""
        self._app, self._source, self._models = app, config.get("SQLALCHEMY"), config.get("MODELS")
        filters = settings.mapping("FILTERS", config.get("FILTERS", {}))
        self._filters = {name: spec for name, spec in filters.items() if "model" in map(str.lower, spec)}
        config["FILTERS"] = {name: spec for name, spec in filters.items() if name not in self._filters}

    def follow(self, guard: Guard) -> None:
        self._guard = guard
        if isinstance(self._source, str):
            try:
                self._source = pkgutil.resolve_name(self._source.strip())
            except (ImportError, AttributeError, ValueError) as error:
                raise ConfigurationError(f"CACHEGUARD_SQLALCHEMY: cannot import {self._source!r} ({error}).") from error
        if self._source:
            self._start(self._source)
        else:  # Flask-SQLAlchemy may be added later, and the models be imported later still. It needs an app context
            self._app.extensions.setdefault("cacheguard.rows", []).append(self)  # signals hold it weakly
            appcontext_pushed.connect(self._look_for_extension, self._app)
            if self._models or self._filters:
                request_started.connect(self._require_extension, self._app)

    def _look_for_extension(self, app: Flask, **extra: object) -> None:
        if db := app.extensions.get("sqlalchemy"):
            appcontext_pushed.disconnect(self._look_for_extension, app)
            self._start(db)

    def _require_extension(self, app: Flask, **extra: object) -> None:
        if "sqlalchemy" not in app.extensions:
            raise ConfigurationError(
                "CACHEGUARD_MODELS, and a filter with a model, need Flask-SQLAlchemy or CACHEGUARD_SQLALCHEMY."
            )

    def _start(self, source: object) -> None:
        follower_of(self._guard).request_queries = functools.partial(request_queries, self._app, self._guard)
        importlib.import_module("cacheguard_sqlalchemy").follow(self._guard, source, self._models, self._filters)
