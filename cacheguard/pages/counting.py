"""Whether a hook must see each request, since it may count them or decide by chance.

Its bytecode has to show that it does neither. So a method that we can neither find nor know by its name is a doubt.
"""

import contextvars
import datetime
import inspect
import re
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from cacheguard.pages.decorators import variables_of
from cacheguard.pages.hooks import AFTER, BEFORE, code_of
from cacheguard.pages.packages import COUNT_NOTHING, COUNTERS, FRAMEWORKS, HIDE_NOTHING
from cacheguard.runtime.code import by_identity, module_of, name_of
from cacheguard.runtime.flow import LOG_METHODS, lasting_changes, names_in
from cacheguard.runtime.operands import called_attributes

_AT_ANY_TIME = (*BEFORE, *AFTER, "allow_request")
_KNOWN = (*HIDE_NOTHING, *COUNT_NOTHING)
_OF_ONE_REQUEST = ("ContextVar", "_local", "local", "Local")  # of contextvars, threading, gevent, asgiref and Werkzeug
_CHANCE = frozenset({
    "random", "choice", "choices", "randint", "randrange", "uniform", "sample", "shuffle", "getrandbits", "randbelow",
    "randbits",
})  # fmt: skip
_PLAIN_TYPES = (str, bytes, dict, list, set, re.Pattern, re.Match, datetime.datetime, datetime.timedelta)
# Those that change a container are harmless only where `lasting_changes` finds that it does not last.
_HARMLESS = frozenset({
    *(name for kind in (*_PLAIN_TYPES, contextvars.ContextVar) for name in dir(kind)), *LOG_METHODS,
    "get_response", "ensure_sync", "bind", "isEnabledFor",
    "accepts", "best_match", "build_absolute_uri", "get_full_path", "get_full_path_info", "get_host", "get_port",
    "getlist", "is_secure", "has_perm", "get_username",
    "delete_cookie", "get_data", "getvalue", "has_header", "set_cookie", "set_data",
    "aget", "get_many", "get_or_load", "get_or_set", "get_current",
    "all", "exclude", "execute", "exists", "filter", "filter_by", "first", "one_or_none", "only", "order_by", "query",
    "scalar", "scalars", "select", "select_related", "values_list", "where",
})  # fmt: skip


def why_each_request_is_needed(hooks: Iterable[Any]) -> str:
    return next((f"{name_of(hook)} {reason}" for hook in hooks if (reason := _reason(hook))), "")


@by_identity
def _reason(hook: Any) -> str:
    functions = [function for function, _ in code_of(hook, _AT_ANY_TIME)]
    if any(module_of(each).startswith(COUNTERS) for each in functions):
        return "counts its requests"
    unknown = [each for each in functions if not module_of(each).startswith(_KNOWN)]
    if any(map(_changes_what_lasts, unknown)):
        return "may count its requests"
    if name_of(hook).startswith(_KNOWN):  # the libraries that it uses raise no doubt
        return ""
    if any(_CHANCE & names_in(each.__code__) for each in unknown):
        return "may decide by chance"
    doubts = {name for each in unknown for name in _unknown_methods(each, hook)} - {each.__name__ for each in functions}
    return f"calls {min(doubts)}(), which may count its requests" if doubts else ""


def _changes_what_lasts(function: FunctionType) -> bool:
    held = {**function.__globals__, **variables_of(function)}
    return any(type(held.get(name)).__name__ not in _OF_ONE_REQUEST for name in lasting_changes(function.__code__))


def _unknown_methods(function: FunctionType, hook: Any) -> set[str]:
    names, held = names_in(function.__code__), {**function.__globals__, **variables_of(function)}
    owners = [hook, *map(held.get, names)]
    owners += [vars(each).get(name) for each in owners if type(each) is ModuleType for name in names]  # `os.path`
    called = called_attributes(function.__code__) - _HARMLESS
    return {name for name in called if not any(_has_known(owner, name) for owner in owners)}


def _has_known(owner: object, name: str) -> bool:
    """Whether it is a module with that member, or a class that has that method from a framework."""
    member = inspect.getattr_static(owner, name, None)
    if type(owner) is ModuleType:
        return member is not None
    is_class = issubclass(type(owner), type)
    return is_class and type(member) is FunctionType and module_of(member).startswith(FRAMEWORKS)
