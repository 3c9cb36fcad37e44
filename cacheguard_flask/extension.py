"""The extension: settings, the get and set API, and the hooks into the app."""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click
from flask import Flask
from flask.cli import with_appcontext

from cacheguard import Guard, Unavailable
from cacheguard.adapter import DEFAULT_TTL, SYNC, commands, escape_glob, refusal_page, run, settings

from .fragments import CacheTag
from .state import State, cached, claims, current_state
from .views import cache_named_views, cached_view
from .visit import to_response


class CacheGuard:
    """A `ttl` is seconds, None for ever. Without one, a key lives as long as its policy says."""

    cached = staticmethod(cached)
    cached_view = staticmethod(cached_view)

    def __init__(self, app: Flask | None = None) -> None:
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if "cacheguard" in app.extensions:
            raise RuntimeError("This app already has a CacheGuard.")
        app.extensions["cacheguard"] = state = State(app)
        app.teardown_appcontext(lambda error: claims().end())
        app.register_error_handler(Unavailable, lambda error: to_response(app, refusal_page(error)))
        app.jinja_env.add_extension(CacheTag)
        app.cli.add_command(_command)
        if state.guard.policies.views:
            cache_named_views(app, state.guard)

    @property
    def guard(self) -> Guard:
        """The current app's."""
        return current_state().guard

    def get(self, key: str, default: Any = None) -> Any:
        state = current_state()
        return run(state.values.get(SYNC, key, state.guard.full_key(key), default))

    def set(self, key: str, value: Any, ttl: Any = DEFAULT_TTL) -> bool:
        return self._set(key, value, ttl, "")

    def add(self, key: str, value: Any, ttl: Any = DEFAULT_TTL) -> bool:
        """Set the key only if it has no value."""
        return self._set(key, value, ttl, "NX")

    def delete(self, key: str) -> bool:
        return bool(self.delete_many([key]))

    def get_many(self, keys: Any) -> dict[str, Any]:
        """The keys that have values, with them."""
        state = current_state()
        return run(state.values.get_many(SYNC, {state.guard.full_key(key): key for key in _listed(keys)}))

    def set_many(self, values: Mapping[str, Any], ttl: Any = DEFAULT_TTL) -> None:
        state = current_state()
        items = [(key, state.guard.full_key(key), value) for key, value in values.items()]
        run(state.values.set_many(SYNC, items, _checked(ttl), state.guard.policies.default.ttl))

    def delete_many(self, keys: Any) -> int:
        state = current_state()
        return run(state.values.delete(SYNC, [state.guard.full_key(key) for key in _listed(keys)]))

    def clear(self) -> None:
        """Remove every key under this app's prefix."""
        state = current_state()
        prefix = state.guard.make_key("")
        if not prefix:
            raise RuntimeError("clear() cannot tell this app's keys from others: set CACHEGUARD_PREFIX.")
        run(state.values.delete_matching(SYNC, f"{escape_glob(prefix)}*"))

    def get_or_load(self, key: str, load: Callable[[], Any], policy: Any = None, **fields: Any) -> Any:
        return current_state().guard.get_or_load(key, load, policy, **fields)

    async def aget_or_load(self, key: str, load: Callable[[], Any], policy: Any = None, **fields: Any) -> Any:
        return await current_state().guard.aget_or_load(key, load, policy, **fields)

    def _set(self, key: str, value: Any, ttl: Any, only: str) -> bool:
        state = current_state()
        full, default = state.guard.full_key(key), state.guard.policies.default.ttl
        return run(state.values.set(SYNC, key, full, value, _checked(ttl), default, only))


def _checked(ttl: Any) -> Any:
    if ttl == 0:  # for ever in Flask-Caching, and at once in Django: neither reading is safe to assume
        raise ValueError("A ttl must be above 0. Use None to keep a value for ever, or delete() to remove it.")
    return ttl if ttl is None or ttl is DEFAULT_TTL else settings.number("ttl", ttl)


def _listed(keys: Any) -> Any:
    if isinstance(keys, str):
        raise TypeError("Give a list of keys, not one key.")
    return keys


@click.command("cacheguard", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@with_appcontext
def _command(arguments: tuple[str, ...]) -> None:
    """Warm, purge and inspect the cache."""
    parser, guard = argparse.ArgumentParser("flask cacheguard"), current_state().guard
    commands().add_commands(parser)
    sys.exit(commands().run_command(guard, vars(parser.parse_args(arguments)), sys.stdout))
