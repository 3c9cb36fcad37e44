"""Every private name that we use, and every patch that we make, of Django, REST framework and django-redis.

A new release of one of them can break what is here, and nothing else in this package.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from asgiref.sync import SyncToAsync
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.base import BaseHandler
from django.db import connections as databases
from django.http import HttpResponse
from django.utils import timezone
from django.utils.functional import LazyObject, SimpleLazyObject, empty
from django.utils.translation import trans_real
from django_redis.cache import RedisCache
from django_redis.compressors.identity import IdentityCompressor
from django_redis.serializers.pickle import PickleSerializer

from cacheguard.adapter import DESCRIBERS, Page, key_text

# Requests and responses

# Attributes of a request that the key covers, that are watched in another way, or that say nothing of the visitor.
KNOWN_ATTRIBUTES = frozenset({
    "path", "path_info", "script_name", "method", "resolver_match", "GET", "POST", "FILES", "_post", "_files", "_body",
    "_stream", "_read_started", "_upload_handlers", "_encoding", "_cached_user", "_acached_user", "cacheguard_pending",
    "csrf_processing_done", "_dont_enforce_csrf_checks", "_cache_update_cache", "current_app",
})  # fmt: skip
# What Django's and REST framework's own responses hold. A hit needs none of it.
RESPONSE_OWN = frozenset({
    "headers", "cookies", "closed", "status_code", "text", "_charset", "_container", "_handler_class", "_reason_phrase",
    "_resource_closers", "template_name", "context_data", "using", "_request", "_post_render_callbacks", "_is_rendered",
    "data", "exception", "content_type", "accepted_renderer", "accepted_media_type", "renderer_context",
})  # fmt: skip
VIEW_OWN = frozenset({
    "args", "kwargs", "request", "headers", "format_kwarg", "action", "action_map", "_negotiator", "_paginator",
})  # fmt: skip
MESSAGES, QUEUED_MESSAGES, PERMISSIONS_CACHE = "_messages", "_queued_messages", "_perm_cache"
AUTH_DECORATORS, AUTH_TEST = "django.contrib.auth.decorators", "test_func"  # a variable in their closures
METHOD_DECORATORS = "decorators"  # a variable in method_decorator's closure


def raw_host(request: Any) -> str:
    return request._get_raw_host()


def django_request(request: Any) -> Any:
    """What REST framework's request wraps."""
    return getattr(request, "_request", request)


def to_response(page: Page, status: str = "") -> HttpResponse:
    response = HttpResponse(page.body, "text/html", page.status)
    # These headers came out of a response or from the core, so they need not be checked again.
    response.headers._store = stored = {header[0].lower(): header for header in page.headers}
    if status:
        stored["cache-status"] = ("Cache-Status", status)
    if page.attributes:
        page.restore_attributes(response)
    return response


def is_from_session(user: Any) -> bool:
    """Whether this is AuthenticationMiddleware's lazy user, who is a guest if there is no session."""
    return type(user) is SimpleLazyObject and vars(user)["_setupfunc"].__module__ == "django.contrib.auth.middleware"


def is_evaluated(lazy: object) -> bool:
    return getattr(lazy, "_wrapped", None) is not empty


def unwrapped(thing: Any) -> Any:
    while issubclass(type(thing), LazyObject):
        if thing._wrapped is empty:
            thing._setup()
        thing = thing._wrapped
    return thing


def asgi_request_context() -> Any:
    """Under ASGI the signals and the view run in different tasks, and this object is all that they share."""
    return SyncToAsync.thread_sensitive_context.get(None)


def current_task() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else None


def intercept_views(get_response: Callable[..., object], intercept: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The handler passes each view through make_view_atomic just before it calls it. Returns the original.

    A cache there stands where a decorator would: after every process_view check, and inside process_exception.
    """
    handler = getattr(inspect.unwrap(get_response), "__self__", None)
    if not isinstance(handler, BaseHandler):
        raise ImproperlyConfigured("CacheGuardMiddleware must be the last entry of MIDDLEWARE.")
    original, handler.make_view_atomic = handler.make_view_atomic, intercept
    return original


def hook_dispatch(cls: Any, wrap_handlers: Callable[[Any, Any], None]) -> None:
    """Make a view class wrap its handlers for each request that carries a pending policy. It is otherwise unchanged."""
    if "cacheguard_hooked" in vars(cls):
        return
    original = cls.dispatch

    @functools.wraps(original)
    def dispatch(self: object, request: object, *args: object, **kwargs: object) -> object:
        if pending := vars(request).pop("cacheguard_pending", None):
            wrap_handlers(self, pending)
        return original(self, request, *args, **kwargs)

    cls.dispatch, cls.cacheguard_hooked = dispatch, True


# The language and the time zone


class _WatchedLocal:
    """Stands in for the thread-local that holds one of them, and reports every use."""

    def __init__(self, local: object, on_use: Callable[[], None]) -> None:
        vars(self).update(local=local, on_use=on_use)

    def __getattr__(self, name: str) -> object:
        self.on_use()  # type: ignore[operator]
        return getattr(self.local, name)

    def __setattr__(self, name: str, value: object) -> None:
        self.on_use()  # type: ignore[operator]
        setattr(self.local, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.local, name)


def watch_locale(on_use: Callable[[], None]) -> None:
    for module in (trans_real, timezone):
        if type(module._active) is not _WatchedLocal:  # Django replaces it when tests change the settings
            module._active = _WatchedLocal(module._active, on_use)


def _lazy_text(text: Any) -> str:
    """A translation counts as its message, so that one `invalidate` reaches every language."""
    function, *given = text.__reduce__()[1] if hasattr(text, "_args") else (type,)
    is_translation = function.__module__.startswith("django.utils.translation")
    return key_text((function.__name__, *given) if is_translation else str(text))


DESCRIBERS["django.utils.functional.Promise"] = _lazy_text


# Models and transactions


def open_transactions(using: str | None = None) -> list[Any]:
    """Without TestCase's own atomic blocks, which never commit."""
    connected = [databases[using]] if using else databases.all(initialized_only=True)
    return [each for each in connected if any(not block._from_testcase for block in each.atomic_blocks)]


def commit_callbacks() -> Iterator[object]:
    return (
        callback for each in databases.all(initialized_only=True) for _, callback, _ in reversed(each.run_on_commit)
    )


def around_table_saves(model: Any, around: Callable[[Any, Any], AbstractContextManager[object]]) -> None:
    """No signal will do: under autocommit, post_save comes after the commit, and pre_save before there is an id."""
    if "_save_table" in vars(model):
        return
    save_table = model._save_table

    def _save_table(instance: object, raw: object = False, cls: object = None, *args: Any, **kwargs: Any) -> object:
        using = args[2] if len(args) > 2 else kwargs.get("using")
        with around(instance, using) if cls is model else contextlib.nullcontext():
            return save_table(instance, raw, cls, *args, **kwargs)

    model._save_table = _save_table


def give_guard(backends: list[Any], guard: Callable[[], object]) -> None:
    """So that `cache.guard.invalidate(…)` also runs under development settings."""
    for backend in backends:
        backend.guard = property(lambda self: guard())


# django-redis


def serializer_of(client: Any) -> Any:
    return client._serializer


def stock_pickle_version(client: Any) -> int | None:
    """None unless the client pickles as django-redis does by default, and compresses nothing."""
    is_stock = type(client._serializer) is PickleSerializer and type(client._compressor) is IdentityCompressor
    return client._serializer._pickle_version if is_stock else None


def without_herd_mark(client: Any, value: object) -> object:
    return client._unpack(value)[0]


class ClientInternals:
    """Mixed into django-redis's client."""

    _backend: Any
    connection_factory: Any

    @property
    def backend(self) -> Any:
        return self._backend

    def use_pools(self, by_timeout: Mapping[object, object]) -> None:
        """django-redis keeps one pool for each URL, so a second alias would get the first one's timeouts."""
        self.connection_factory._pools = by_timeout[getattr(self, "_options", {}).get("SOCKET_TIMEOUT")]


class BackendInternals(RedisCache):
    def use_client_class(self, client_class: object) -> None:
        self._client_cls = client_class

    def ignore(self, error: Exception, result: Any) -> Any:
        """What IGNORE_EXCEPTIONS makes of an error."""
        if not self._ignore_exceptions:
            raise error
        if self._log_ignored_exceptions:
            self.logger.exception("Exception ignored")
        return result
