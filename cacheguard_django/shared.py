"""The state of one cache alias. Django makes a backend for each thread and ASGI request; they all share this."""

import contextlib
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from django.conf import settings as django_settings
from django.core.cache import caches
from django.core.cache.backends.base import BaseCache, default_key_func
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.utils.module_loading import import_string
from django_redis.client import DefaultClient

from cacheguard import ConfigurationError, Guard
from cacheguard.adapter import SETTINGS, Functions, KeyValues, escape_glob, settings

from . import connections, orm, scope
from .host import DjangoHost
from .serializers import codec_for

_PAGE_HEADERS = "views.decorators.cache.cache_header."
_ALWAYS = {
    _PAGE_HEADERS: "cache_page",
    "views.decorators.cache.cache_page.": "cache_page",
    "template.cache.": "{% cache %}",
}
_SESSIONS = "django.contrib.sessions."


def configuration() -> dict[str, Any]:
    given = getattr(django_settings, "CACHEGUARD", {})
    return settings.fields("CACHEGUARD setting", given, (*SETTINGS, "ALIAS", "MODELS"))


class Shared:
    def __init__(self, server: Any, params: dict[str, Any]) -> None:
        self.urls = connections.locations(server)
        connections.check_urls(self.urls)
        # As django-redis's clients take it: SentinelClient wants one URL as text, and ShardClient always a list.
        as_text = isinstance(server, str) and len(self.urls) == 1 and "," not in self.urls[0]
        self.server = self.urls[0] if as_text else self.urls or ["redis://unused"]
        self.params = params = connections.clean_options(params)
        options = params["OPTIONS"]
        self.pools: dict[Any, dict[str, Any]] = defaultdict(dict)
        self._raw: Any = None
        self.client_class: Any = connections.client_class_for(
            options.get("CLIENT_CLASS", "django_redis.client.DefaultClient")
        )
        self.inherits = self.client_class.plain_calls_inherited and bool(self.urls)

        # A backend and a client that only make keys and bytes.
        self.keys = keys = BaseCache(params)
        keys.shared = self
        self.naming = client = self.new_client(keys, params)
        self.prefix: str | None = None  # of keys in the default version, where that is all there is to them
        self.make_key: Callable[..., str] = lambda key, *rest: str(client.make_key(key, *rest))
        if keys.key_func is default_key_func and type(client).make_key is DefaultClient.make_key:
            self.prefix = f"{keys.key_prefix}:{keys.version}:"

        config = configuration()
        if config.get("MODELS") or any("model" in spec for spec in config.get("FILTERS", {}).values()):
            orm.require_app("MODELS and FILTERS")
        host, self.codec = DjangoHost(), codec_for(client)
        arguments = {name.lower(): value for name, value in config.items() if name in SETTINGS}
        arguments["filters"] = orm.filter_settings(config.get("FILTERS", {}))
        self.guard = guard = Guard(
            connections.topology_for(client, self.urls, options) if self.urls else None,
            prefix=str(keys.key_prefix),
            make_key=self.prefix.__add__ if self.prefix else self.make_key,
            codec=self.codec,
            host=host,
            **arguments,
        )
        host.trusted_proxies = guard.trusted_proxies
        guard.functions.warmable, guard.functions.all = functions.warmable, functions.all
        self.store: Any = guard.store
        self.values = KeyValues(
            guard.lookups, guard.policies, self.codec, scope.claims, _ALWAYS, _SESSIONS, _PAGE_HEADERS
        )

    def new_client(self, backend: Any, params: dict[str, Any]) -> Any:
        return self.client_class(self.server, params, backend)

    def raw_client(self) -> Any:
        if self._raw is None:
            self._raw = connections.raw_client(self.store.topology, self.params["OPTIONS"])
        return self._raw

    def own_keys(self) -> tuple[str, Callable[[str], Any]]:
        """A glob and a test for this cache's keys in all versions, found by trying out KEY_FUNCTION."""
        keys = self.keys
        samples = [
            [str(keys.key_func(key, keys.key_prefix, version)) for key in ("a", "b" * 300, "c:7", "d e")]
            for version in (1_234_567, 7_654_321)
        ]
        first, second = (os.path.commonprefix(each) for each in samples)
        head, versioned, tail = first.partition("1234567")
        if not versioned:
            head = os.path.commonprefix([first, second])
        if not (head + tail if versioned else head):
            raise ImproperlyConfigured(
                "clear() cannot tell this cache's keys from others, since KEY_FUNCTION starts them with nothing fixed. "
                "Make it start with the prefix and the version, or use delete_pattern(). If the database holds "
                "nothing else, get_redis_connection().flushdb() empties it."
            )
        if not versioned:
            return f"{escape_glob(head)}*", bool
        regex = f"{re.escape(head)}(-?\\d+|{re.escape(str(keys.version))}){re.escape(tail)}"
        return f"{escape_glob(head)}*{escape_glob(tail)}*", re.compile(regex).match


_lock = threading.RLock()
_all: list[tuple[Any, dict[str, Any], Shared]] = []
_default: list[Guard] = []


def shared_for(server: Any, params: dict[str, Any]) -> Shared:
    """Django tells a backend its settings but not its alias, so the settings are the identity."""
    with _lock:
        for known_server, known_params, shared in _all:
            if known_server == server and known_params == params:
                return shared
        try:
            shared = Shared(server, params)
        except ConfigurationError as error:
            raise ImproperlyConfigured(f"cacheguard: {error}") from None
        _all.append((server, {**params, **{name: dict(params[name]) for name in params.keys() & {"OPTIONS"}}}, shared))
        return shared


def guard_of(alias: str | None) -> Guard:
    alias = alias or configuration().get("ALIAS", "default")
    guard = getattr(caches[alias], "guard", None)
    if guard is None or not guard.policies:  # a misconfigured alias raises here
        raise ImproperlyConfigured(f"CACHES[{alias!r}] must use the BACKEND 'cacheguard_django.GuardedCache'.")
    return guard


def our_aliases() -> list[str]:
    from .backend import GuardedCache

    aliases = []
    for alias, params in django_settings.CACHES.items():
        with contextlib.suppress(ImportError, KeyError):  # another's mistake, which Django reports
            if issubclass(import_string(params["BACKEND"]), GuardedCache):
                aliases.append(alias)
    return aliases


def default_guard() -> Guard:
    """The guard of the alias that decorators, filters and commands use."""
    try:
        return _default[0]
    except IndexError:
        _default[:] = [guard := guard_of(None)]
        return guard


functions = Functions(default_guard)
ties = orm.Ties(default_guard, lambda: set(map(guard_of, our_aliases())))


def connect_models() -> None:
    try:
        ties.configure(configuration())
    except ConfigurationError as error:
        raise ImproperlyConfigured(f"cacheguard: {error}") from None


def _forget(setting: str, **kwargs: Any) -> None:
    if setting == "CACHES":
        _default.clear()
    if setting == "CACHEGUARD":
        with _lock:
            retired, _all[:], _default[:] = list(_all), [], []
        for _, _, shared in retired:
            shared.guard.close()
        for backend in caches.all(initialized_only=True):
            if hasattr(backend, "shared"):
                backend.attach()
        connect_models()


setting_changed.connect(_forget)
