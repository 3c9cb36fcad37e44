"""System checks. None of them opens a connection."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.urls import get_resolver

from cacheguard import ConfigurationError, Guard
from cacheguard.adapter import check_views

from .class_views import policy_of
from .host import walk_views
from .shared import configuration, default_guard, functions, guard_of, our_aliases

_MIDDLEWARE = "cacheguard_django.middleware.CacheGuardMiddleware"


def check_settings(**kwargs: Any) -> list[Any]:
    try:
        for alias in our_aliases():
            guard_of(alias)
        if not our_aliases() and not configuration():
            return []  # a test or development site on another backend
        guard = default_guard()
        names = guard.reader.host.view_names()  # imports the views, and so their decorators
        patterns = get_resolver().url_patterns if names else []
        declared = {name: guard.policies.resolve(*policy) for name, policy in _decorated(patterns)}
        policies = [
            *guard.policies.named.values(),
            *declared.values(),
            *(each.source(guard).policy for each in functions.all),
        ]
        policies += [rule.policy for rule in (*guard.policies.views, *guard.policies.keys) if rule.policy]
        for name in {name for policy in policies for name in policy.filters.values()}:
            guard.filter(name)
    except (ImproperlyConfigured, ConfigurationError) as error:
        return [checks.Error(str(error), id="cacheguard.E001")]
    messages = [checks.Warning(text, id="cacheguard.W001") for text in check_views(guard.policies, names)]
    if _MIDDLEWARE in settings.MIDDLEWARE[:-1]:
        messages.append(checks.Error(f"{_MIDDLEWARE} must be the last entry of MIDDLEWARE.", id="cacheguard.E002"))
    elif _MIDDLEWARE not in settings.MIDDLEWARE and (bare := _undecorated(guard, names, declared)):
        text = f"VIEWS names {bare[0]}, which has no @cached_view, so it is not cached."
        messages.append(checks.Warning(text, hint=f"Add {_MIDDLEWARE} at the end of MIDDLEWARE.", id="cacheguard.W002"))
    return messages


def check_store(**kwargs: Any) -> list[Any]:
    text = "CACHES[{!r}] has no LOCATION, so each process has a cache of its own and sees no other's invalidations."
    bare = [alias for alias in our_aliases() if not settings.CACHES[alias].get("LOCATION")]
    return [checks.Warning(text.format(alias), hint="Give it a Redis URL.", id="cacheguard.W003") for alias in bare]


def _undecorated(guard: Guard, names: set[str], declared: dict[str, Any]) -> list[str]:
    return [name for name in sorted(names - declared.keys()) if guard.pages.view(name)]


def _decorated(patterns: Any) -> Iterator[tuple[str, Any]]:
    for name, view in walk_views(patterns):
        if policy := policy_of(view):
            yield name, policy
