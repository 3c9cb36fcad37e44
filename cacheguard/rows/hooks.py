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

from cacheguard.runtime.code import MONITORS, reachable
from cacheguard.runtime.flow import instructions
from cacheguard.runtime.threads import log

_RUNS_SQL = {"execute", "executemany", "exec_driver_sql"}
_verdicts: dict[object, bool] = {}
_BUILDS_A_CALL = ("PUSH_NULL", "BUILD_LIST", "LIST_", "BUILD_MAP", "DICT_MERGE", "CALL_INTRINSIC")


def only_watches(hook: Any, is_harmless: Callable[[CodeType, int], bool] | None = None) -> bool:
    """It must run no SQL of its own. `is_harmless` takes its code, and the index of its first argument."""
    function, first, owners = hook, 0, []
    while not inspect.isfunction(function) and first < 10:
        if isinstance(function, functools.partial):
            first, function = first + len(function.args), function.func
        else:
            owners.append(getattr(function, "__self__", function))
            function, first = getattr(function, "__func__", type(function).__call__), first + 1
    if not inspect.isfunction(function):
        return False
    if (verdict := _verdicts.get(key := (function.__code__, first, is_harmless))) is None:
        verdict = str(function.__module__).startswith((*MONITORS, "cacheguard_")) or (
            not _runs_sql(function, owners) and (is_harmless is None or is_harmless(function.__code__, first))
        )
        if len(_verdicts) > 256:
            _verdicts.clear()
        _verdicts[key] = verdict
        if not verdict:
            name = f"{function.__module__}.{function.__qualname__}"
            log.warning("Queries are not shared while %s is installed, since it may change them.", name)
    return verdict


def _runs_sql(hook: Any, owners: list[Any]) -> bool:
    return any(not _RUNS_SQL.isdisjoint(function.__code__.co_names) for function in reachable(hook, owners))


def passes_arguments_on(code: CodeType, first: int) -> bool:
    """Whether a wrapper calls the function that it is given only with its own arguments, as they came."""
    count = code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    if code.co_argcount <= first or (names := code.co_varnames[first:count])[0] in code.co_cellvars:
        return False
    steps = list(map(_step, instructions(code)))
    if any(kind == "STORE" and name in names for kind, name in steps):
        return False
    for index in (index for index, step in enumerate(steps) if step == ("LOAD", names[0])):
        rest = itertools.takewhile(lambda step: step[0] not in ("CALL", "CALL_FUNCTION_EX"), steps[index + 1 :])
        if "PUSH_NULL" not in (steps[index - 1][0], steps[index + 1][0]):  # it hands the function to another
            return False
        if not all(name in names[1:] if kind == "LOAD" else kind.startswith(_BUILDS_A_CALL) for kind, name in rest):
            return False
    return True


def _step(instruction: dis.Instruction) -> tuple[str, object]:
    """("LOAD", "sql") for a variable, and otherwise only the instruction's name."""
    name = instruction.opname
    return (name.partition("_")[0], instruction.argval) if "_FAST" in name or "_DEREF" in name else (name, None)
