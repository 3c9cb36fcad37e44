"""cacheguard for Flask: an extension, `@cached`, `@cached_view`, a Jinja tag, commands and a dashboard."""

from typing import TYPE_CHECKING, Any

from .dashboard import dashboard_blueprint
from .extension import CacheGuard
from .host import alert, cached
from .views import cached_view

if TYPE_CHECKING:
    from .backend import GuardedCache as GuardedCache

__all__ = ["CacheGuard", "alert", "cached", "cached_view", "dashboard_blueprint"]


def __getattr__(name: str) -> Any:
    if name != "GuardedCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .backend import GuardedCache  # only on demand, since it needs Flask-Caching

    return GuardedCache
