"""Finds the site's code, to judge it where watching it run would tell too late or not at all."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, LazyImportType, MethodType
from typing import Any, cast

from cacheguard.runtime.flow import names_in

# They watch a site, and change nothing that it answers.
MONITORS = ("sentry_sdk.", "opentelemetry.", "ddtrace.", "newrelic.", "elasticapm.", "google.cloud.sqlcommenter.")


def module_of(function: Any) -> str:
    """Where its code was written, with a dot at the end. `wraps` changes `__module__`, but not this."""
    return f"{function.__globals__.get('__name__') if type(function) is FunctionType else type(function).__module__}."


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def name_of(hook: Any) -> str:
    """Of a function, a class or a callable object. A decorator's wrapper goes by the decorator's name."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    hook = getattr(hook, "__func__", hook)
    if type(hook) is FunctionType:
        return module_of(hook) + hook.__code__.co_qualname.partition(".<locals>")[0]
    kind = hook if isinstance(hook, type) else type(hook)
    return f"{kind.__module__}.{kind.__qualname__}"


def contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None


def globals_of(function: FunctionType) -> dict[str, Any]:
    """Those that it names. A `lazy import` is carried out, as it would be when that line runs."""
    found = {name: function.__globals__[name] for name in names_in(function.__code__) & function.__globals__.keys()}
    for name in [name for name, value in found.items() if type(value) is LazyImportType]:
        with contextlib.suppress(ImportError):
            found[name] = found[name].resolve()
    return found


def reachable(
    start: FunctionType, owners: Sequence[object], follows: Callable[[FunctionType], bool] = bool,
    implied: tuple[str, ...] = (),
) -> Iterator[FunctionType]:  # fmt: skip
    """A function, and the functions and methods that it names, outside the standard library.

    `owners` may be its `self`. The `implied` methods of what it names count as named too.
    """
    pending, seen = [(start, owners)], {start}
    for function, selves in pending:
        yield function
        names = names_in(function.__code__)
        named = [*selves, *globals_of(function).values(), *map(contents, function.__closure__ or ())]
        members = [(inspect.getattr_static(each, name, None), [each]) for each in named for name in (*names, *implied)]
        for each, its_owners in [*((each, []) for each in named), *members]:
            each = each.func if type(each) is functools.partial else each
            its_owners = [each.__self__] if type(each) is MethodType else its_owners
            each = cast(Any, each).__func__ if type(each) in (MethodType, staticmethod, classmethod) else each
            if type(each) is FunctionType and each not in seen and len(seen) < 200:
                if not is_standard(module_of(each)) and follows(each):
                    seen.add(each)
                    pending.append((each, its_owners))


def by_identity[T](judge: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers the verdict on each view or hook. `lru_cache` would fail for a callable object that has no hash."""
    verdicts: dict[int, tuple[object, T]] = {}

    def remembered(subject: object) -> T:
        if (known := verdicts.get(id(subject))) is None:
            if len(verdicts) >= 4096:
                verdicts.clear()
            known = verdicts[id(subject)] = (subject, judge(subject))
        return known[1]

    return remembered
