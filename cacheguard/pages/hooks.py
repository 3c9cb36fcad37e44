"""What the code around a view may do unseen. A hook is a middleware, a request hook, a decorator or a check."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from cacheguard.pages.decorators import layers_of
from cacheguard.runtime.code import MONITORS, attributes_used, has_outlet, module_of, reachable, uses_of_user

# All that these hand to a view is on the request, where the render's watch sees it, or in the key.
KNOWN = (
    *MONITORS, "cacheguard", "django.", "rest_framework.", "rest_framework_simplejwt.", "ninja.", "flask.",
    "flask_babel.", "flask_jwt_extended.", "flask_limiter.", "flask_login.", "flask_principal.", "flask_smorest.",
    "flask_wtf.", "allauth.", "axes.", "corsheaders.", "crum.", "debug_toolbar.", "django_guid.", "django_prometheus.",
    "django_ratelimit.", "django_structlog.", "log_request_id.", "ipware.", "python_ipware.", "whitenoise.",
)  # fmt: skip
_FRAMEWORKS = ("cacheguard", "django.", "rest_framework.", "flask.", "werkzeug.", "jinja2.", "sqlalchemy.", *MONITORS)
_BEFORE = ("__call__", "__acall__", "process_request", "process_view", "authenticate", "has_permission")
_AFTER = ("__call__", "__acall__", "process_response")


def needed_by(hooks: Iterable[Any]) -> set[str]:
    """The names that they may read of the request or of `g`, after the view."""
    return {name for hook in hooks for name in _needed_by(hook)}


def handed_on_by(hooks: Iterable[Any]) -> set[str]:
    """The attributes of the user from which they may work out something for a thread-local. "" is the user itself."""
    return {name for hook in hooks for name in _handed_on_by(hook)}


@functools.lru_cache(1024)
def _needed_by(hook: Any) -> frozenset[str]:
    names = set[str]()
    for function in _code_of(hook, _AFTER):
        constants = (function.__globals__.get(name) for name in function.__code__.co_names)
        names |= attributes_used(function.__code__)[0] | {each for each in constants if type(each) is str}
    return frozenset(names)


@functools.lru_cache(1024)
def _handed_on_by(hook: Any) -> frozenset[str]:
    codes = [function.__code__ for function in _code_of(hook, _BEFORE) if not module_of(function).startswith(KNOWN)]
    return frozenset[str]().union(*map(uses_of_user, codes if any(map(has_outlet, codes)) else ()))


def _code_of(hook: Any, methods: tuple[str, ...]) -> Iterator[FunctionType]:
    hook = hook.func if isinstance(hook, functools.partial) else hook
    starts = [getattr(hook, "__func__", hook), *(inspect.getattr_static(hook, name, None) for name in methods)]
    wrapped = list(layers_of(hook))[1:]  # for a decorator, that is the view

    def follows(function: FunctionType) -> bool:
        return function not in wrapped and not module_of(function).startswith(_FRAMEWORKS)

    for start in (each for each in starts if type(each) is FunctionType):
        yield from reachable(start, [getattr(hook, "__self__", hook)], follows, methods)
