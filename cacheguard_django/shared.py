"""The state of one cache alias. Django makes a backend for each thread and ASGI request; they all share this."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from django.conf import settings as django_settings
from django.core.cache import caches
from django.core.cache.backends.base import BaseCache, default_key_func
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.locmem import LocMemCache
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.utils.module_loading import import_string
from django_redis.client import DefaultClient

from cacheguard import ConfigurationError
from cacheguard.adapter import (
    SETTINGS,
    Follower,
    Functions,
    KeyRules,
    Site,
    common_start,
    escape_glob,
    follower_of,
    settings,
)

from . import connections, orm, private, scope
from .host import DjangoHost
from .serializers import codec_for

_PAGE_HEADERS = "views.decorators.cache.cache_header."
_KEY_RULES = KeyRules(
    renders={
        _PAGE_HEADERS: "cache_page",
        "views.decorators.cache.cache_page.": "cache_page",
        "template.cache.": "{% cache %}",
    },
    sessions=("django.contrib.sessions.",),
    pointers=(_PAGE_HEADERS,),
)
# So many that their hashes do not start alike by chance.
_SAMPLE_KEYS = ("a", "b" * 300, "c:7", "d e", *(f"e{number}" for number in range(60)))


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

        self.codec = codec_for(client)
        self.site = _make_site(
            DjangoHost(),
            url=connections.topology_for(client, self.urls, options) if self.urls else None,
            prefix=str(keys.key_prefix),
            make_key=self.prefix.__add__ if self.prefix else self.make_key,
            codec=self.codec,
        )
        self.site.engine.own_keys = self.own_keys
        self.store: Any = self.site.values.store

    def new_client(self, backend: Any, params: dict[str, Any]) -> Any:
        return self.client_class(self.server, params, backend)

    def raw_client(self) -> Any:
        if self._raw is None:
            self._raw = connections.raw_client(self.store.topology, self.params["OPTIONS"])
        return self._raw

    def own_keys(self) -> tuple[str, Callable[[str], object]]:
        """A glob and a test for this cache's keys in all versions, found by trying out KEY_FUNCTION."""
        keys = self.keys
        samples = [
            [str(keys.key_func(key, keys.key_prefix, version)) for key in _SAMPLE_KEYS]
            for version in (1_234_567, 7_654_321)
        ]
        first, second = (common_start(*each) for each in samples)
        head, versioned, tail = first.partition("1234567")
        if not versioned:
            head = common_start(first, second)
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


def _make_site(host: DjangoHost, **arguments: object) -> Site:
    config = configuration()
    if config.get("MODELS") or any("model" in spec for spec in config.get("FILTERS", {}).values()):
        orm.require_app("MODELS and FILTERS")
    config["FILTERS"] = orm.filter_settings(config.get("FILTERS", {}))
    site = Site(host, config, functions, scope.claims, _KEY_RULES, **arguments)
    follower_of(site.guard).start(rules)
    return site


_all: list[tuple[object, dict[str, Any], Shared]] = []
_default: list[Site] = []


def shared_for(server: object, params: dict[str, Any]) -> Shared:
    """Django tells a backend its settings but not its alias, so the settings are the identity."""
    while True:  # no lock, which a fork could leave held. If two threads make one, both then find the first
        for known_server, known_params, shared in _all:
            if known_server == server and known_params == params:
                return shared
        copied = {**params, **{name: dict(params[name]) for name in params.keys() & {"OPTIONS"}}}
        with _as_django_error():
            _all.append((server, copied, Shared(server, params)))


@contextlib.contextmanager
def _as_django_error() -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ImproperlyConfigured(f"cacheguard: {error}") from None


@functools.cache
def _uncached_site() -> Site:
    with _as_django_error():
        return _make_site(DjangoHost(caches=False))


private.give_guard([DummyCache, LocMemCache], lambda: _uncached_site().guard)


def site_of(alias: str | None) -> Site:
    alias = alias or configuration().get("ALIAS", "default")
    if isinstance(backend := caches[alias], DummyCache | LocMemCache):  # development settings: the site runs uncached
        return _uncached_site()
    if not hasattr(backend, "shared"):
        raise ImproperlyConfigured(f"CACHES[{alias!r}] must use the BACKEND 'cacheguard_django.GuardedCache'.")
    return backend.shared.site  # a misconfigured alias raises here


def our_aliases() -> list[str]:
    aliases = []
    for alias, params in django_settings.CACHES.items():
        with contextlib.suppress(ImportError, KeyError):  # another's mistake, which Django reports
            if issubclass(import_string(params["BACKEND"]), private.BackendInternals):
                aliases.append(alias)
    return aliases


def default_site() -> Site:
    """That of the alias which decorators, filters and commands use."""
    try:
        return _default[0]
    except IndexError:
        _default[:] = [site := site_of(None)]
        return site


@functools.cache
def site_if_ours() -> Site | None:
    """The default one, unless the site is on another backend, or its settings are wrong: its start-up reports that."""
    with contextlib.suppress(ImproperlyConfigured, ConfigurationError):
        return default_site()
    return None


functions = Functions(lambda: (_default[0] if _default else default_site()).engine)
rules = orm.Rules(configuration)


@functools.cache
def followers() -> list[Follower]:
    found: dict[Follower, None] = {}
    for alias in our_aliases():
        with contextlib.suppress(ImproperlyConfigured):  # the app's start-up reports it, and a write must not fail
            found[follower_of(site_of(alias).guard)] = None
    return list(found)


def connect_models() -> None:
    with _as_django_error():
        rules.configure()


def _forget(setting: str, **kwargs: object) -> None:
    if setting in ("CACHES", "CACHEGUARD"):
        _default.clear()
        followers.cache_clear()
        site_if_ours.cache_clear()
    if setting == "CACHEGUARD":
        _uncached_site.cache_clear()
        retired, _all[:] = list(_all), []
        for _, _, shared in retired:
            shared.site.guard.close()
        for backend in caches.all(initialized_only=True):
            if hasattr(backend, "shared"):
                backend.attach()
        connect_models()


setting_changed.connect(_forget)
