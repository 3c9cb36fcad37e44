"""Every private name that we use, and every patch that we make, of Django and of the packages beside it.

A new release of one of them can break what is here, and nothing else in this package.
"""

import asyncio
import contextlib
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from asgiref.sync import SyncToAsync, iscoroutinefunction
from django.core.exceptions import EmptyResultSet, ImproperlyConfigured
from django.core.handlers.base import BaseHandler
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorDebugWrapper, CursorWrapper
from django.db.models import Model, QuerySet
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.constants import MULTI, SINGLE
from django.db.transaction import Atomic, get_connection
from django.http import HttpResponse, HttpResponseBase
from django.middleware import csrf
from django.template import NodeList
from django.utils import timezone
from django.utils.functional import LazyObject, SimpleLazyObject, empty
from django.utils.translation import trans_real
from django_redis.cache import RedisCache
from django_redis.compressors.identity import IdentityCompressor
from django_redis.serializers.pickle import PickleSerializer

from cacheguard.adapter import (
    DESCRIBERS,
    Answer,
    BufferedCursor,
    Call,
    Page,
    from_database,
    key_text,
    own_dict,
    swap_class,
)

# Requests and responses

# Attributes of a request that the key covers, that are watched in another way, or that say nothing of the visitor.
KNOWN_ATTRIBUTES = frozenset({
    "path", "path_info", "script_name", "method", "resolver_match", "GET", "POST", "FILES", "_post", "_files", "_body",
    "_stream", "_read_started", "_upload_handlers", "_encoding", "_cached_user", "_acached_user", "cacheguard_pending",
    "csrf_processing_done", "_dont_enforce_csrf_checks", "_cache_update_cache", "current_app", "META", "environ",
    "headers", "COOKIES", "session", "scope", "_current_scheme_host", "_ninja_csrf_exempt",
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


def raw_host(request: Any) -> str:
    return request._get_raw_host()


def django_request(request: Any) -> Any:
    """What REST framework's request wraps."""
    return getattr(request, "_request", request)


def to_response(page: Page, status: str = "", age: str = "") -> HttpResponse:
    response = HttpResponse(page.body, "text/html", page.status)
    # These headers came out of a response or from the core, so they need not be checked again.
    response.headers._store = stored = {header[0].lower(): header for header in page.headers}
    if status:
        stored["cache-status"] = ("Cache-Status", status)
    if age:
        stored["age"] = ("Age", age)
    if page.attributes:
        page.restore_attributes(response)
    return response


def on_close_of(response: Any) -> Callable[[Callable[[], None]], None]:
    return response._resource_closers.append


def is_from_session(user: Any, if_none: bool = False) -> bool:
    """Whether this is AuthenticationMiddleware's lazy user, who is a guest if there is no session."""
    if user is None or not issubclass(type(user), SimpleLazyObject):
        return if_none
    return own_dict(user)["_setupfunc"].__module__ == "django.contrib.auth.middleware"


def is_evaluated(lazy: object) -> bool:
    return getattr(lazy, "_wrapped", None) is not empty


def reporting(lazy: Any, on_use: Callable[[], object]) -> Any:
    """Make a lazy object report each use of it."""
    if "cacheguard_on_use" not in own_dict(lazy):
        swap_class(lazy, _reporting_class(cast(Any, type(lazy))))
    own_dict(lazy)["cacheguard_on_use"] = on_use
    return lazy


def stop_reporting(lazy: Any) -> None:
    if own_dict(lazy).pop("cacheguard_on_use", None):
        swap_class(lazy, type(lazy).__base__ or object)


@functools.cache
def _reporting_class(original: type) -> type:
    def wrapped(self: Any) -> object:
        own_dict(self).get("cacheguard_on_use", bool)()
        return own_dict(self)["_wrapped"]

    return type(original.__name__, (original,), {"_wrapped": property(wrapped)})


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


def during_requests(begin: Callable[[Any, Any], Callable[[Any], object]]) -> None:
    """`begin(request, handler)` returns what is called with the response, or with None if there is none.

    No middleware of ours is sure to be the outermost, and under ASGI the signals come in another context.
    """
    sync, awaited = BaseHandler.get_response, BaseHandler.get_response_async

    @functools.wraps(sync)
    def get_response(handler: Any, request: Any) -> object:
        end, response = begin(request, handler), None
        try:
            return (response := sync(handler, request))
        finally:
            end(response)

    @functools.wraps(awaited)
    async def get_response_async(handler: Any, request: Any) -> object:
        end, response = begin(request, handler), None
        try:
            return (response := await awaited(handler, request))
        finally:
            end(response)

    BaseHandler.get_response, BaseHandler.get_response_async = get_response, get_response_async


def receivers_of(*signals: Any) -> list[Any]:
    held = [entry[1] for signal in signals for entry in signal.receivers]
    return [receiver() if isinstance(receiver, weakref.ref) else receiver for receiver in held]


def when_routed(on_match: Callable[[Any], None]) -> None:
    original = BaseHandler.resolve_request

    @functools.wraps(original)
    def resolve_request(handler: Any, request: Any) -> object:
        on_match(match := original(handler, request))
        return match

    BaseHandler.resolve_request = resolve_request


def template_hooks(handler: Any, is_finished: Callable[[object], bool]) -> list[Any]:
    """Each `process_template_response`. From now on the handler leaves them out for a response that is finished."""

    def once(hook: Any) -> Any:
        def sync_hook(request: object, response: object) -> object:
            return response if is_finished(response) else hook(request, response)

        async def async_hook(request: object, response: object) -> object:
            return response if is_finished(response) else await hook(request, response)

        wrapper: Any = async_hook if iscoroutinefunction(hook) else sync_hook
        wrapper.__self__, wrapper.cacheguard_hook = hook.__self__, hook
        return wrapper

    hooks = handler._template_response_middleware
    hooks[:] = [hook if hasattr(hook, "cacheguard_hook") else once(hook) for hook in hooks]
    return [hook.cacheguard_hook for hook in hooks]


def watch_csrf_tokens(on_token: Callable[[str, bool], None]) -> None:
    """`get_token` is imported by name everywhere, but masks each token anew through this.

    `on_token` is also told whether `ensure_csrf_cookie` asked, which throws its token away.
    """
    original = csrf._mask_cipher_secret

    @functools.wraps(original)
    def mask(secret: str) -> str:
        on_token(
            token := original(secret), sys._getframe(2).f_globals.get("__name__") == "django.views.decorators.csrf"
        )
        return token

    csrf._mask_cipher_secret = mask


def around_templates(around: Callable[..., str]) -> None:
    """`around(render, nodes, context)` is called for each template or partial that is not a part of another.

    Django's tests, and several packages, replace the methods of Template itself.
    """
    original = NodeList.render

    @functools.wraps(original)
    def render(nodes: Any, context: Any) -> str:
        if getattr(getattr(context, "template", None), "nodelist", None) is nodes:
            return around(original, nodes, context)
        return original(nodes, context)

    NodeList.render = render


def watch_bodies(note: Callable[[Any, object], None]) -> None:
    """`note(response, value)` is called for whatever becomes a response's body, or a part of it."""
    original = HttpResponseBase.make_bytes

    @functools.wraps(original)
    def make_bytes(response: Any, value: object) -> bytes:
        note(response, value)
        return original(response, value)

    HttpResponseBase.make_bytes = make_bytes


def ninja_path(view: Any) -> Any:
    """The PathView behind a view function of django-ninja's."""
    is_ninjas = inspect.isfunction(view) and view.__code__.co_qualname.startswith("PathView.get_view.")
    return inspect.getclosurevars(view).nonlocals["self"] if is_ninjas else None


def run_ninja_checks(operation: Any, request: Any) -> Any:
    return operation._run_checks(request)


def handle_in_ninja(kind: type[Exception], answer: Callable[[Any, Any, Any], object]) -> None:
    """Unless the site has a handler for it."""

    @_patches(sys.modules["ninja.main"].NinjaAPI, "on_exception")
    def on_exception(original: Any, patched: str, api: Any, request: Any, error: Exception) -> object:
        is_ours = isinstance(error, kind) and not {kind, type(error)} & api._exception_handlers.keys()
        return (answer if is_ours else original)(api, request, error)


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


DESCRIBERS["rest_framework_simplejwt.tokens.Token"] = lambda token: key_text(token.payload)
DESCRIBERS["django.db.models.fields.files.FieldFile"] = lambda file: repr(file.name)
DESCRIBERS["django.utils.functional.Promise"] = _lazy_text


# Database connections

_DRIVERS_METHODS = {"copy", "copy_from", "copy_to", "copy_expert", "executescript", "stream"}


def is_in_test_case(db: Any) -> bool:
    return bool(db.atomic_blocks) and db.atomic_blocks[0]._from_testcase


def has_own_savepoint(db: Any) -> bool:
    return any(
        name and not block._from_testcase for block, name in zip(db.atomic_blocks[1:], db.savepoint_ids, strict=False)
    )


def follow_connections(connection_of: Callable[[Any], Any]) -> None:
    """Below `execute_wrapper`, so that we see statements as other packages have left them, in every thread."""

    @_patches(CursorWrapper, "_execute", "_executemany")
    def execute(original: Any, patched: str, wrapper: Any, sql: Any, params: Any, *rest: object) -> object:
        db, ours = wrapper.db, connection_of(wrapper.db)
        if type(wrapper.cursor) is BufferedCursor:
            wrapper.cursor = wrapper.cursor.cursor
        if db.needs_rollback or not ours.followers():
            return original(wrapper, sql, params, *rest)
        with db.wrap_database_errors:
            result = ours.execute(Call(
                sql if type(sql) is str else ours.text(sql), params, patched == "_executemany", wrapper.cursor,
                lambda given: original(wrapper, sql, given, *rest), functools.partial(setattr, wrapper, "cursor"),
            ))  # fmt: skip
        return wrapper.cursor if result is not None and type(wrapper.cursor) is BufferedCursor else result

    def followed(wrapper: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> object:
            with connection_of(wrapper.db).calling(name, *args, **kwargs):
                return method(*args, **kwargs)

        @contextlib.contextmanager
        def copy(*args: Any, **kwargs: Any) -> Iterator[object]:
            with connection_of(wrapper.db).calling(name, *args, **kwargs), method(*args, **kwargs) as copying:
                yield copying

        def stream(*args: Any, **kwargs: Any) -> Iterator[object]:
            with connection_of(wrapper.db).calling(name, *args, **kwargs):
                yield from method(*args, **kwargs)

        return copy if name == "copy" else stream if name == "stream" else call

    def other_method(original: Any, patched: str, wrapper: Any, *args: Any, **kwargs: Any) -> object:
        return followed(wrapper, patched, functools.partial(original, wrapper))(*args, **kwargs)

    _patches(CursorWrapper, "callproc")(other_method)

    @_patches(CursorWrapper, "__getattr__")
    def drivers_method(original: Any, patched: str, wrapper: Any, name: str) -> object:
        return followed(wrapper, name, original(wrapper, name)) if name in _DRIVERS_METHODS else original(wrapper, name)

    @_patches(BaseDatabaseWrapper, "_prepare_cursor")
    def prepare_cursor(original: Any, patched: str, db: Any, cursor: object) -> object:
        wrapper = original(db, cursor)
        if (kind := type(wrapper)) is not CursorWrapper and "cacheguard_patched" not in vars(kind):
            kind.cacheguard_patched = True  # PostgreSQL's debug cursor has some of the driver's methods itself
            _patches(kind, *_DRIVERS_METHODS & vars(kind).keys())(other_method)
        return wrapper

    @_patches(BaseDatabaseWrapper, "chunked_cursor")
    def chunked_cursor(original: Any, patched: str, db: Any) -> object:
        connection_of(db).note_stream(cursor := original(db))
        return cursor

    @_patches(BaseDatabaseWrapper, "commit")
    def commit(original: Any, patched: str, db: Any) -> None:
        with contextlib.nullcontext() if db.in_atomic_block else connection_of(db).committing():  # there it is refused
            original(db)

    @_patches(BaseDatabaseWrapper, "rollback", "close")
    def end(original: Any, patched: str, db: Any) -> None:
        ours, is_refused = connection_of(db), db.in_atomic_block and patched == "rollback"
        has_ended = db.connection is not None and db.autocommit and not ours.in_transaction()  # on the driver's own
        try:
            original(db)
        finally:
            if not is_refused:
                ours.end(None if has_ended else False)

    @_patches(BaseDatabaseWrapper, "set_autocommit")
    def set_autocommit(original: Any, patched: str, db: Any, autocommit: bool, *args: object, **kwargs: object) -> None:
        was_off = not db.autocommit
        original(db, autocommit, *args, **kwargs)
        if autocommit and was_off:  # SQLite and MySQL then commit
            connection_of(db).end(True)

    @_patches(Atomic, "__enter__")
    def enter(original: Any, patched: str, atomic: Any) -> None:
        original(atomic)
        connection_of(get_connection(atomic.using)).entered_atomic()

    @_patches(Atomic, "__exit__")
    def leave(original: Any, patched: str, atomic: Any, *error: object) -> None:
        original(atomic, *error)
        if atomic._from_testcase:
            connection_of(get_connection(atomic.using)).undone()


def intercept_queries(connection_of: Callable[[Any], Any]) -> None:
    """Above the cursor, so that a hit opens no connection, and nothing that logs or counts queries sees it."""

    @_patches(SQLCompiler, "execute_sql")
    def execute_sql(original: Any, patched: str, compiler: Any, *args: Any, **kwargs: Any) -> object:
        ours, ask = connection_of(compiler.connection), functools.partial(original, compiler, *args, **kwargs)
        if not ours.may_share():
            return ask()
        kind, streams = (*args, kwargs.get("result_type", MULTI))[0], (*args[1:], kwargs.get("chunked_fetch"))[0]
        if kind not in (MULTI, SINGLE) or streams or compiler.connection.needs_rollback:
            return from_database(ask)
        try:
            built = compiler.as_sql()
        except EmptyResultSet:
            return iter([]) if kind == MULTI else None

        def run() -> object:
            compiler.as_sql = lambda: built  # building it is most of a query's cost
            try:
                return ask()
            finally:
                del compiler.as_sql

        def give(answer: Answer) -> object:
            compiler.connection.validate_thread_sharing()
            rows, width = answer.rows, compiler.col_count
            if kind == SINGLE:
                return rows[0][:width] if rows else None
            return [[row[:width] for row in rows] if compiler.has_extra_select else list(rows)] if rows else []

        # On an event loop, Django must still refuse the query.
        return from_database(run) if asyncio._get_running_loop() else ours.share(*built, run, give)

    def execute(original: Any, patched: str, wrapper: Any, sql: Any, params: Any = None) -> object:
        ours = connection_of(wrapper.db)
        if (
            not ours.may_share()
            or type(sql) is not str
            or wrapper.db.needs_rollback
            or getattr(wrapper.cursor, "name", None)
        ):
            return original(wrapper, sql, params)

        def give(answer: Answer) -> object:
            wrapper.cursor = BufferedCursor(wrapper.cursor, answer.description, answer.rows, answer.rowcount)
            return wrapper.cursor

        return ours.share(sql, params, lambda: original(wrapper, sql, params), give)

    _patches(CursorWrapper, "execute")(execute)
    _patches(CursorDebugWrapper, "execute")(execute)

    def in_order_to_write(original: Any, patched: str, /, *args: Any, **kwargs: Any) -> object:
        return from_database(original, *args, **kwargs)

    _patches(QuerySet, "get_or_create", "update_or_create", "delete")(in_order_to_write)
    _patches(Model, "save_base", "delete")(in_order_to_write)


def _patches(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the place of these methods. It first gets the original, and its name."""

    def patch(replacement: Callable[..., Any], original: Callable[..., Any], name: str) -> None:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, name, *args, **kwargs)

        setattr(owner, name, method)

    def decorate(replacement: Callable[..., Any]) -> None:
        for name in names:
            patch(replacement, getattr(owner, name), name)

    return decorate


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


class _SentrysMark:
    """Sentry sets this once it has wrapped a cache's `get` and `set`, which our `get_or_set` does not call."""

    def __get__(self, cache: Any, owner: object = None) -> bool:
        if cache is None or "_sentry_patched" not in vars(cache):
            raise AttributeError("_sentry_patched")
        return True

    def __set__(self, cache: Any, value: bool) -> None:
        original, sentry = cache.get_or_set, sys.modules["sentry_sdk.integrations.django.caching"]

        def get_or_set(key: object, default: Any, *args: Any, **kwargs: Any) -> object:
            if not callable(default):
                return original(key, default, *args, **kwargs)
            seen: dict[str, object] = {}

            def get(key: object) -> object:  # None on a miss, as Sentry expects
                seen["value"] = original(key, lambda: seen.setdefault("loaded", True) and default(), *args, **kwargs)
                return None if "loaded" in seen else seen["value"]

            sentry._patch_cache_method(reader := types.SimpleNamespace(get=get), "get", None, None)
            reader.get(key)
            return seen["value"]

        vars(cache).update(get_or_set=get_or_set, _sentry_patched=value)


class BackendInternals(RedisCache):
    _sentry_patched = _SentrysMark()

    def use_client_class(self, client_class: object) -> None:
        self._client_cls = client_class

    def ignore(self, error: Exception, result: Any) -> Any:
        """What IGNORE_EXCEPTIONS makes of an error."""
        if not self._ignore_exceptions:
            raise error
        if self._log_ignored_exceptions:
            self.logger.exception("Exception ignored")
        return result
