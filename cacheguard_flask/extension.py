"""The extension: settings, the get and set API, and the hooks into the app."""

import argparse
import logging
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Unpack, overload

import click
from flask import Flask
from flask.cli import with_appcontext

from cacheguard import Guard, Json, Pickle, Signed, Unavailable
from cacheguard.adapter import (
    FROM_POLICY,
    SETTINGS,
    SYNC,
    PolicyFields,
    PolicySpec,
    Seconds,
    Site,
    commands,
    escape_glob,
    run,
    settings,
)

from . import private
from .errors import answer
from .fragments import CacheTag, UncachedTag
from .front import put_in_front
from .host import FlaskHost, cached, current_site, functions, open_claims
from .orm import Rows
from .views import cached_view, intercept

_PREFIX = "CACHEGUARD_"
_BY_BACKEND = "cacheguard.by_backend"  # in the app's extensions, until its own `init_app` comes


class CacheGuard:
    """A `ttl` is seconds, None for ever. Without one, a key lives as long as its policy says."""

    cached = cached
    cached_view = staticmethod(cached_view)

    def __init__(self, app: Flask | None = None) -> None:
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if app.extensions.pop(_BY_BACKEND, False):
            return
        if "cacheguard" in app.extensions:
            raise RuntimeError("This app already has a CacheGuard.")
        _install(app, _own_site(app))

    @property
    def guard(self) -> Guard:
        """The current app's."""
        return current_site().guard

    def get(self, key: str, default: object = None) -> Any:
        site = current_site()
        return run(site.values.get(SYNC, key, site.full_key(key), default))

    def set(self, key: str, value: object, ttl: Seconds | None = FROM_POLICY) -> bool:
        return self._set(key, value, ttl, "")

    def add(self, key: str, value: object, ttl: Seconds | None = FROM_POLICY) -> bool:
        """Set the key only if it has no value."""
        return self._set(key, value, ttl, "NX")

    def delete(self, key: str) -> bool:
        return bool(self.delete_many([key]))

    def get_many(self, keys: Iterable[str]) -> dict[str, Any]:
        """The keys that have values, with them."""
        site = current_site()
        return run(site.values.get_many(SYNC, {site.full_key(key): key for key in _listed(keys)}))

    def set_many(self, values: Mapping[str, object], ttl: Seconds | None = FROM_POLICY) -> None:
        site = current_site()
        items = [(key, site.full_key(key), value) for key, value in values.items()]
        run(site.values.set_many(SYNC, items, _checked(ttl), site.default_ttl))

    def delete_many(self, keys: Iterable[str]) -> int:
        site = current_site()
        return run(site.values.delete(SYNC, list(map(site.full_key, _listed(keys)))))

    def clear(self) -> None:
        """Remove every key under this app's prefix."""
        site = current_site()
        if not (prefix := site.full_key("")):
            raise RuntimeError("clear() cannot tell this app's keys from others: set CACHEGUARD_PREFIX.")
        run(site.values.delete_matching(SYNC, f"{escape_glob(prefix)}*"))

    def get_or_load[T](
        self, key: str, load: Callable[[], T], policy: PolicySpec = None, **fields: Unpack[PolicyFields]
    ) -> T:
        return current_site().guard.get_or_load(key, load, policy, **fields)

    @overload
    async def aget_or_load[T](
        self, key: str, load: Callable[[], Awaitable[T]], policy: PolicySpec = None, **fields: Unpack[PolicyFields]
    ) -> T: ...
    @overload
    async def aget_or_load[T](
        self, key: str, load: Callable[[], T], policy: PolicySpec = None, **fields: Unpack[PolicyFields]
    ) -> T: ...
    async def aget_or_load(self, key: str, load: Callable[[], object], policy: PolicySpec = None, **fields: Any) -> Any:
        return await current_site().guard.aget_or_load(key, load, policy, **fields)

    def get_or_load_many[T](
        self, keys: Iterable[str], load: Callable[[list[str]], Mapping[str, T]], policy: PolicySpec = None,
        **fields: Unpack[PolicyFields],
    ) -> dict[str, T]:  # fmt: skip
        return current_site().guard.get_or_load_many(keys, load, policy, **fields)

    async def aget_or_load_many[T](
        self, keys: Iterable[str], load: Callable[[list[str]], Awaitable[Mapping[str, T]] | Mapping[str, T]],
        policy: PolicySpec = None, **fields: Unpack[PolicyFields],
    ) -> dict[str, T]:  # fmt: skip
        return await current_site().guard.aget_or_load_many(keys, load, policy, **fields)

    def _set(self, key: str, value: object, ttl: object, only: str) -> bool:
        site = current_site()
        return run(site.values.set(SYNC, key, site.full_key(key), value, _checked(ttl), site.default_ttl, only))


def add_cache(app: Flask, **arguments: Any) -> Site:
    """For a backend of Flask-Caching's. Unless the app has a cache of ours, the first such serves as that too."""
    is_first = "cacheguard" not in app.extensions and not private.has_served(app)
    config = _settings(app)
    if not (is_first and "URL" not in config):  # these belong to the app's own cache
        config = {name: value for name, value in config.items() if name not in ("VIEWS", "FILTERS", "MODELS", "WARM")}
    site = _make_site(app, config, **arguments)
    if is_first:
        _install(app, _own_site(app) if "URL" in config else site)
        app.extensions[_BY_BACKEND] = True
    return site


def _settings(app: Flask) -> dict[str, Any]:
    given = {name.removeprefix(_PREFIX): value for name, value in app.config.items() if name.startswith(_PREFIX)}
    return settings.fields(
        f"{_PREFIX} setting", given, (*SETTINGS, "URL", "PREFIX", "CODEC", "SQLALCHEMY", "MODELS", "IN_FRONT")
    )


def _own_site(app: Flask) -> Site:
    config = _settings(app)
    prefix, codec = str(config.get("PREFIX", f"cacheguard:{app.name}:")), _codec(app, config.get("CODEC", "pickle"))
    url = config.get("URL", app.config.get("CACHE_REDIS_URL"))
    if isinstance(url, str) and not (url := url.strip()):
        message = "The Redis URL is empty, so each process has a cache of its own and sees no other's invalidations."
        logging.getLogger("cacheguard").warning(message)
    return _make_site(app, config, url=url, prefix=prefix, codec=codec)


def _make_site(app: Flask, config: dict[str, Any], **arguments: Any) -> Site:
    rows = Rows(app, config)
    site = Site(FlaskHost(app), config, functions, open_claims, **arguments)
    rows.follow(site.guard)
    return site


def _install(app: Flask, site: Site) -> None:
    app.extensions["cacheguard"] = site
    app.teardown_appcontext(lambda error: open_claims().end())
    app.register_error_handler(Unavailable, lambda error: answer(app, error))
    app.jinja_env.add_extension(CacheTag)
    app.jinja_env.add_extension(UncachedTag)
    app.cli.add_command(_command)
    intercept(app, site)
    if settings.flag(f"{_PREFIX}IN_FRONT", app.config.get(f"{_PREFIX}IN_FRONT", False)):
        put_in_front(app, site)


def _codec(app: Flask, name: object) -> object:
    if not isinstance(name, str):
        return name
    makers: dict[str, Callable[[], object]] = {
        "pickle": Pickle,
        "json": Json,
        "signed": lambda: Signed(app.secret_key or ""),
    }
    if name.strip().lower() not in makers:
        raise settings.unknown(f"{_PREFIX}CODEC", name, makers)
    return makers[name.strip().lower()]()


def _checked(ttl: object) -> object:
    if ttl == 0:  # for ever in Flask-Caching, and at once in Django: neither reading is safe to assume
        raise ValueError("A ttl must be above 0. Use None to keep a value for ever, or delete() to remove it.")
    return ttl if ttl is None or ttl is FROM_POLICY else settings.number("ttl", ttl)


def _listed(keys: Iterable[str]) -> Iterable[str]:
    if isinstance(keys, str):
        raise TypeError("Give a list of keys, not one key.")
    return keys


@click.command("cacheguard", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@with_appcontext
def _command(arguments: tuple[str, ...]) -> None:
    """Warm, purge and inspect the cache."""
    parser = argparse.ArgumentParser("flask cacheguard")
    commands().add_commands(parser)
    sys.exit(current_site().run_command(vars(parser.parse_args(arguments)), sys.stdout))
