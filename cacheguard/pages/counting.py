"""Whether a hook must see each request, since it may count them or decide by chance.

Its bytecode has to show that it does neither. So a method that we can neither find nor know by its name is a doubt.
"""

import contextvars
import inspect
import re
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from cacheguard.pages.decorators import variables_of
from cacheguard.pages.hooks import AFTER, BEFORE, code_of
from cacheguard.pages.packages import COUNT_NOTHING, COUNTERS, HIDE_NOTHING
from cacheguard.runtime.code import by_identity, globals_of, is_standard, module_of, name_of
from cacheguard.runtime.flow import LOG_METHODS, lasting_changes, names_in
from cacheguard.runtime.operands import called_paths

_AT_ANY_TIME = (*BEFORE, *AFTER, "allow_request", "__enter__")
_KNOWN = (*HIDE_NOTHING, *COUNT_NOTHING)
_OF_ONE_REQUEST = ("ContextVar", "_local", "local", "Local")  # of contextvars, threading, gevent, asgiref and Werkzeug
_CHANCE = frozenset({
    "random", "choice", "choices", "randint", "randrange", "uniform", "sample", "shuffle", "getrandbits", "randbelow",
    "randbits",
})  # fmt: skip
_PLAIN_TYPES = (str, bytes, dict, list, set, re.Pattern, re.Match, contextvars.ContextVar)
# Those that change a container are harmless only where `lasting_changes` finds that it does not last.
_HARMLESS = frozenset({
    *(name for kind in _PLAIN_TYPES for name in dir(kind)), *LOG_METHODS,
    "get_response", "ensure_sync", "bind", "isEnabledFor",
    "astimezone", "date", "isoformat", "now", "strftime", "timestamp", "today", "total_seconds",
    "accepts", "best_match", "build_absolute_uri", "get_full_path", "get_full_path_info", "get_host", "get_port",
    "getlist", "is_secure", "has_perm", "get_username",
    "delete_cookie", "get_data", "getvalue", "has_header", "set_cookie", "set_data",
    "aget", "get_many", "get_or_load", "get_or_set", "get_current",
    "all", "exclude", "execute", "exists", "filter", "filter_by", "first", "one_or_none", "only", "order_by", "query",
    "scalar", "scalars", "select", "select_related", "values_list", "where",
})  # fmt: skip
_MAY_ASK_A_SERVER = frozenset({"get", "aget", "execute", "query"})
_OF_THE_EXCHANGE = frozenset({"request", "req", "response", "resp"})


def why_each_request_is_needed(hooks: Iterable[Any]) -> str:
    return next((f"{name_of(hook)} {reason}" for hook in hooks if (reason := _reason(hook))), "")


@by_identity
def _reason(hook: Any) -> str:
    functions = [function for function, _ in code_of(hook, _AT_ANY_TIME)]
    if any(module_of(each).startswith(COUNTERS) for each in functions):
        return "counts its requests"
    unknown = [each for each in functions if not module_of(each).startswith(_KNOWN)]
    if counter := next(filter(_changes_what_lasts, unknown), None):
        return f"may count its requests, in {name_of(counter)}"
    if name_of(hook).startswith(_KNOWN):  # the libraries that it uses raise no doubt
        return ""
    found = {each.__name__ for each in functions}
    for function in unknown:
        if _CHANCE & names_in(function.__code__):
            return f"may decide by chance, in {name_of(function)}"
        if doubts := _unknown_methods(function, found):
            return f"calls {min(doubts)}(), which may count its requests, in {name_of(function)}"
    return ""


def _changes_what_lasts(function: FunctionType) -> bool:
    held = _held_by(function)
    return any(type(held.get(name)).__name__ not in _OF_ONE_REQUEST for name in lasting_changes(function.__code__))


def _unknown_methods(function: FunctionType, found: set[str]) -> set[str]:
    """`found` has the names of the functions that are judged with it."""
    held = _held_by(function)

    def may_be_a_client(path: tuple[str, ...]) -> bool:
        if path[0] in held:
            return not _is_known_module(type(held[path[0]]).__module__)
        return _OF_THE_EXCHANGE.isdisjoint(path)

    def is_known(*path: str) -> bool:
        variable, *between, name = path
        if path == ("", "__enter__"):  # the call that gave it has been judged
            return True
        if name in _HARMLESS and not (name in _MAY_ASK_A_SERVER and may_be_a_client(path)):
            return True
        if variable in ("self", "cls"):
            return name in found and not between
        owner = held.get(variable)
        for each in between:
            owner = inspect.getattr_static(owner, each, None)
        if type(owner) is ModuleType and _is_known_module(owner.__name__):
            return True
        return name in found and not between and inspect.getattr_static(owner, name, None) is not None

    return {path[-1] for path in called_paths(function.__code__) if not is_known(*path)}


def _is_known_module(name: str) -> bool:
    return is_standard(name) or f"{name}.".startswith(_KNOWN)


def _held_by(function: FunctionType) -> dict[str, Any]:
    return {**globals_of(function), **variables_of(function)}
