"""What the code around a view may do unseen. A hook is a middleware, a request hook, a decorator or a check."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from cacheguard.pages.decorators import layers_of
from cacheguard.pages.packages import FRAMEWORKS, HIDE_NOTHING
from cacheguard.runtime.code import by_identity, globals_of, module_of, reachable
from cacheguard.runtime.flow import attributes_read, attributes_stored, uses_of_user
from cacheguard.runtime.threads import log

BEFORE = ("__call__", "__acall__", "process_request", "process_view", "authenticate", "has_permission")
_USES_THE_USER = (
    "Members share no public page, since %s%s uses the user before the view. If no page depends on that, give the "
    'policy vary={"ignore_in_middleware": ["user"]}.'
)
AFTER = ("__call__", "__acall__", "process_response")


def needed_by(hooks: Iterable[Any]) -> set[str]:
    """The names that they may read of the request or of `g`, after the view."""
    return {name for hook in hooks for name in _needed_by(hook)}


def uses_of_user_by(hooks: Iterable[Any]) -> set[str]:
    """The attributes of the user from which they may work out something for the view. "" stands for all."""
    return {name for hook in hooks for name in _uses_of_user_by(hook)}


def is_memo(code: CodeType, name: str) -> bool:
    """Whether this is a helper that works the attribute out for itself where it is absent."""
    has_response = not {"response", "resp", "get_response"}.isdisjoint((*code.co_varnames, *code.co_names))
    return name in attributes_stored(code) and not has_response


@by_identity
def _needed_by(hook: Any) -> frozenset[str]:
    names = set[str]()
    for function, is_helper in code_of(hook, AFTER):
        code = function.__code__
        names.update(name for name in attributes_read(code) if not (is_helper and is_memo(code, name)))
        names.update(each for each in globals_of(function).values() if type(each) is str)
    return frozenset(names)


@by_identity
def _uses_of_user_by(hook: Any) -> frozenset[str]:
    names = set[str]()
    for function, _ in code_of(hook, BEFORE):
        if not module_of(function).startswith(HIDE_NOTHING) and (uses := uses_of_user(function.__code__)):
            names |= uses
            if any(not use.startswith("is_") for use in uses):
                log.warning(_USES_THE_USER, module_of(function), function.__code__.co_qualname)
    return frozenset(names)


def code_of(hook: Any, methods: tuple[str, ...]) -> Iterator[tuple[FunctionType, bool]]:
    """Each function that it may run, and whether that is only a helper of it."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    starts = [getattr(hook, "__func__", hook), *(inspect.getattr_static(hook, name, None) for name in methods)]
    wrapped = list(layers_of(hook))[1:]  # for a decorator, that is the view

    def follows(function: FunctionType) -> bool:
        return function not in wrapped and not module_of(function).startswith(FRAMEWORKS)

    for start in (each for each in starts if type(each) is FunctionType):
        for function in reachable(start, [getattr(hook, "__self__", hook)], follows, methods):
            yield function, function is not start and function.__name__ not in methods
