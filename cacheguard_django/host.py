"""What Django does for the guard."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.core.exceptions import ObjectDoesNotExist
from django.db import connections
from django.dispatch import Signal
from django.http import Http404

from cacheguard.adapter import Host, client_address

from .scope import current_request

alert = Signal()  # sent with alert=cacheguard.Alert, by one worker of the fleet


# Of all threads. It is nearly always empty, and hits then need not look at the connections.
uncommitted_changes: set[int] = set()


class PendingInvalidation:
    """An on_commit callback that invalidates. Django drops it on a rollback, so it marks uncommitted changes."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self._action = action
        self.done = False
        uncommitted_changes.add(id(self))

    def __call__(self) -> None:
        self.done = True
        self._action()

    def __del__(self) -> None:
        uncommitted_changes.discard(id(self))


class DjangoHost(Host):
    missing = (ObjectDoesNotExist, Http404)
    trusted_proxies = 0

    def __init__(self) -> None:
        self._handler: tuple[Any, Any] = (None, None)

    @contextlib.contextmanager
    def background(self) -> Iterator[None]:
        try:
            yield
        finally:
            connections.close_all()

    @contextlib.asynccontextmanager
    async def background_task(self) -> Any:
        async with ThreadSensitiveContext():  # a thread of its own for the ORM, as a request has
            try:
                yield
            finally:
                await sync_to_async(connections.close_all)()

    def client(self, kind: str | Callable[..., Any]) -> Any:
        request = current_request.get()
        address = request and client_address(request.META, self.trusted_proxies)
        if not address:
            return None
        if callable(kind):
            return kind(request)
        user = getattr(request, "user", None) if kind == "user" else None
        return f"user {user.pk}" if user is not None and user.is_authenticated else address

    def uncommitted(self) -> bool:
        if not uncommitted_changes:
            return False
        return any(
            type(callback) is PendingInvalidation and not callback.done
            for connection in connections.all(initialized_only=True)
            for _, callback, _ in reversed(connection.run_on_commit)
        )

    def after_commit(self, action: Callable[[], Any]) -> bool:
        # TestCase's own atomic blocks never commit.
        open_transactions = [
            connection
            for connection in connections.all(initialized_only=True)
            if any(not block._from_testcase for block in connection.atomic_blocks)
        ]
        for connection in open_transactions:
            connection.on_commit(PendingInvalidation(action))
        return bool(open_transactions)

    def wsgi_app(self) -> Any:
        from django.core.handlers.wsgi import WSGIHandler

        if self._handler[0] is not settings.MIDDLEWARE:
            self._handler = (settings.MIDDLEWARE, WSGIHandler())
        return self._handler[1]

    def script_name(self) -> str:
        return settings.FORCE_SCRIPT_NAME or ""

    def view_names(self) -> set[str]:
        from django.urls import get_resolver

        has_urls = getattr(settings, "ROOT_URLCONF", None)
        return {name for name, _ in walk_views(get_resolver().url_patterns)} if has_urls else set()

    def in_production(self) -> bool:
        return not settings.DEBUG

    def alert(self, incident: Any) -> None:
        alert.send_robust(sender=None, alert=incident)


def walk_views(patterns: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each view, with its name as resolver_match.view_name gives it."""
    for pattern in patterns:
        if hasattr(pattern, "url_patterns"):
            yield from walk_views(
                pattern.url_patterns, f"{prefix}{pattern.namespace}:" if pattern.namespace else prefix
            )
        else:
            yield prefix + (pattern.name or pattern.lookup_str), pattern.callback
