"""cacheguard for Flask: an extension, `@cached`, `@cached_view`, a Jinja tag, commands and a dashboard."""

from .dashboard import dashboard_blueprint
from .extension import CacheGuard
from .host import alert, cached
from .views import cached_view

__all__ = ["CacheGuard", "alert", "cached", "cached_view", "dashboard_blueprint"]
