"""Tells the site's hooks that only watch a query from those that may change it.

A hit runs no hook. That is right for one that counts or times queries, and a leak for one that adds a tenant's
condition or sets a role. Such a hook may act for some requests only, so it is judged by its code. In doubt, nothing is
shared.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CodeType
from typing import Any

from cacheguard.runtime.threads import log

_MONITORS = ("sentry_sdk.", "opentelemetry.", "ddtrace.", "newrelic.", "google.cloud.sqlcommenter.", "cacheguard_")
_RUNS_SQL = {"execute", "executemany", "exec_driver_sql"}
_BUILDS_A_CALL = ("PUSH_NULL", "PRECALL", "BUILD_LIST", "LIST_", "BUILD_MAP", "DICT_MERGE", "CALL_INTRINSIC")


def only_watches(hook: Any, is_harmless: Callable[[CodeType, int], bool] | None = None) -> bool:
    """It must run no SQL of its own. `is_harmless` takes its code, and the index of its first argument."""
    function, first = hook, 0
    while not inspect.isfunction(function) and first < 10:
        if isinstance(function, functools.partial):
            first, function = first + len(function.args), function.func
        else:
            function, first = getattr(function, "__func__", type(function).__call__), first + 1
    return inspect.isfunction(function) and _judge(function.__code__, function.__module__, first, is_harmless)


@functools.lru_cache(256)
def _judge(code: CodeType, module: str, first: int, is_harmless: Callable[[CodeType, int], bool] | None) -> bool:
    if str(module).startswith(_MONITORS):
        return True
    if _RUNS_SQL.isdisjoint(code.co_names) and (is_harmless is None or is_harmless(code, first)):
        return True
    log.warning("Queries are not shared while %s.%s is installed, since it may change them.", module, code.co_qualname)
    return False


def passes_arguments_on(code: CodeType, first: int) -> bool:
    """Whether a wrapper calls the function that it is given only with its own arguments, as they came."""
    count = code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    if code.co_argcount <= first or (names := code.co_varnames[first:count])[0] in code.co_cellvars:
        return False
    steps = list(itertools.chain.from_iterable(map(_single_steps, dis.get_instructions(code))))
    if any(kind == "STORE" and name in names for kind, name in steps):
        return False
    for index in (index for index, step in enumerate(steps) if step == ("LOAD", names[0])):
        rest = itertools.takewhile(lambda step: step[0] not in ("CALL", "CALL_FUNCTION_EX"), steps[index + 1 :])
        if "PUSH_NULL" not in (steps[index - 1][0], steps[index + 1][0]):  # it hands the function to another
            return False
        if not all(name in names[1:] if kind == "LOAD" else kind.startswith(_BUILDS_A_CALL) for kind, name in rest):
            return False
    return True


def _single_steps(instruction: dis.Instruction) -> list[tuple[str, object]]:
    """Newer Pythons load or store two variables in one instruction."""
    name, given = instruction.opname, instruction.argval
    if "_FAST" not in name and "_DEREF" not in name:
        return [(name, None)]
    kinds = [word for word in name.split("_") if word in ("LOAD", "STORE")]
    return list(zip(kinds, given if isinstance(given, tuple) else [given], strict=False))
