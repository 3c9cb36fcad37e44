"""What Django does for the guard."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.core.exceptions import ObjectDoesNotExist
from django.db import connections
from django.dispatch import Signal
from django.http import Http404
from django.urls import get_resolver
from django.utils import timezone, translation
from django.utils.timezone import get_current_timezone_name
from django.utils.translation import get_language

from cacheguard.adapter import IO, LOCALE, WebHost, fingerprint, note_context

from . import private
from .orm import require_app
from .scope import current_request

alert = Signal()  # sent with alert=cacheguard.Alert, by one worker of the fleet


def current_locale() -> str:
    return f"{get_language()} {get_current_timezone_name()}"


_note_locale = functools.partial(note_context, LOCALE, current_locale)


@contextlib.contextmanager
def in_locale(language: str | None, zone: Any) -> Iterator[None]:
    with translation.override(language), timezone.override(zone):
        yield


def _user() -> object:
    user = getattr(current_request.get(), "user", None)
    return user if user is not None and getattr(user, "is_authenticated", True) else None


class DjangoHost(WebHost):
    missing = (ObjectDoesNotExist, Http404)
    views_setting = 'CACHEGUARD["VIEWS"]'

    def __init__(self, caches: bool = True) -> None:
        self.caches = caches
        self._handler: tuple[object, Any] = (None, None)

    @contextlib.contextmanager
    def background(self) -> Iterator[None]:
        try:
            yield
        finally:
            connections.close_all()

    @contextlib.asynccontextmanager
    async def background_task(self) -> AsyncIterator[None]:
        async with ThreadSensitiveContext():  # a thread of its own for the ORM, as a request has
            try:
                yield
            finally:
                await sync_to_async(connections.close_all)()

    def current_request(self) -> tuple[object, Mapping[str, Any]] | None:
        request = current_request.get()
        return request and (request, request.META)

    def user_id(self) -> object:
        return getattr(_user(), "pk", None)

    async def describe_user(self, io: IO) -> str | None:
        user = await sync_to_async(_user)() if io.is_async else _user()
        return None if user is None else fingerprint(private.unwrapped(user))

    def locale(self) -> str:
        return current_locale()

    def keep_locale(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return functools.partial(in_locale, get_language(), timezone.get_current_timezone())

    def databases(self) -> list[str]:
        return list(settings.DATABASES)

    def watch_locale(self) -> None:
        private.watch_locale(_note_locale)

    def require_rows(self) -> None:
        require_app("Live policies")

    def wsgi_app(self) -> Any:
        from django.core.handlers.wsgi import WSGIHandler

        if self._handler[0] is not settings.MIDDLEWARE:
            self._handler = (settings.MIDDLEWARE, WSGIHandler())
        return self._handler[1]

    def script_name(self) -> str:
        return settings.FORCE_SCRIPT_NAME or ""

    def view_names(self) -> set[str]:
        return {name for name, _ in walk_views(url_patterns())}

    def in_production(self) -> bool:
        return not settings.DEBUG

    def alert(self, incident: object) -> None:
        alert.send_robust(sender=None, alert=incident)


def url_patterns() -> list[Any]:
    return get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else []


def walk_views(patterns: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each view, with its name as resolver_match.view_name gives it."""
    for pattern in patterns:
        if hasattr(pattern, "url_patterns"):
            yield from walk_views(
                pattern.url_patterns, f"{prefix}{pattern.namespace}:" if pattern.namespace else prefix
            )
        else:
            yield prefix + (pattern.name or pattern.lookup_str), pattern.callback
