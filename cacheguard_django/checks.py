"""System checks. None of them opens a connection."""

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from cacheguard import ConfigurationError

from .class_views import policy_of
from .host import url_patterns, walk_views
from .shared import configuration, default_site, our_aliases, site_of

_MIDDLEWARE = "cacheguard_django.middleware.CacheGuardMiddleware"


def check_settings(**kwargs: object) -> list[object]:
    try:
        for alias in our_aliases():
            site_of(alias)
        if not our_aliases() and not configuration():
            return []  # a site on another backend
        views = dict(walk_views(url_patterns()))  # imports the views, and so their decorators
        declared = {name: policy for name, view in views.items() if (policy := policy_of(view))}
        site = default_site()
        messages = [checks.Warning(text, id="cacheguard.W001") for text in site.check(declared.values())]
    except (ImproperlyConfigured, ConfigurationError) as error:
        return [checks.Error(str(error), id="cacheguard.E001")]
    bare = [name for name in sorted(views.keys() - declared.keys()) if site.pages.view(name)]
    if _MIDDLEWARE in settings.MIDDLEWARE[:-1]:
        messages.append(checks.Error(f"{_MIDDLEWARE} must be the last entry of MIDDLEWARE.", id="cacheguard.E002"))
    elif _MIDDLEWARE not in settings.MIDDLEWARE and bare:
        text = f"VIEWS names {bare[0]}, which has no @cached_view, so it is not cached."
        messages.append(checks.Warning(text, hint=f"Add {_MIDDLEWARE} at the end of MIDDLEWARE.", id="cacheguard.W002"))
    return messages


def check_store(**kwargs: object) -> list[object]:
    text = "CACHES[{!r}] has no LOCATION, so each process has a cache of its own and sees no other's invalidations."
    bare = [alias for alias in our_aliases() if not settings.CACHES[alias].get("LOCATION")]
    return [checks.Warning(text.format(alias), hint="Give it a Redis URL.", id="cacheguard.W003") for alias in bare]
