"""Caches the views that VIEWS names, turns refusals into 503 and 429, and tells budgets who is asking."""

from collections.abc import Callable
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings

from cacheguard import Unavailable
from cacheguard.adapter import by_identity, refusal_page

from . import private
from .class_views import policy_of
from .scope import current_request
from .shared import default_site, site_if_ours
from .views import wrap
from .visit import is_cache


class CacheGuardMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[..., Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        if (site := site_if_ours()) and site.pages.names_live_views and site.engine.host.caches:
            site.engine.host.require_rows()  # at start-up: without the app, no system check runs
        self._around_transaction = by_identity(self._wrap)
        self._make_atomic = private.intercept_views(get_response, self._cached)

    def _cached(self, view: Any) -> Any:
        if is_cache(view):
            return self._around_transaction(view)
        # Without settings there is nothing to cache, and the site may be on another backend.
        if getattr(settings, "CACHEGUARD", None) and not policy_of(view):
            if default_site().pages.view(current_request.get().resolver_match.view_name):
                return self._around_transaction(view)
        return self._make_atomic(view)

    def _wrap(self, view: Any) -> Any:
        """ATOMIC_REQUESTS goes inside the cache, or a hit would need the database."""
        if is_cache(view):
            return view.cacheguard_rewrap[1](self._make_atomic)
        return wrap(self._make_atomic(view))

    def __call__(self, request: Any) -> Any:
        if self._is_async:
            return self._acall(request)
        with current_request.set(request):
            return _labelled(request, self.get_response(request))

    async def _acall(self, request: Any) -> Any:
        with current_request.set(request):
            return _labelled(request, await self.get_response(request))

    def process_exception(self, request: Any, error: Exception) -> Any:
        return private.to_response(refusal_page(error)) if isinstance(error, Unavailable) else None


def _labelled(request: Any, response: Any) -> Any:
    if status := vars(request).get("cacheguard_status"):
        response["Cache-Status"] = status
    return response
