"""Judges the site's functions by their code, where watching them run would tell too late or not at all."""

import contextlib
import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, cast

# They watch a site, and change nothing that it answers.
MONITORS = ("sentry_sdk.", "opentelemetry.", "ddtrace.", "newrelic.", "elasticapm.", "google.cloud.sqlcommenter.")
LOG_METHODS = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log"})

_NAMES_A_LOGGER = re.compile(r"(?:^|_|get)(?:log|logger|logging)$", re.I).search
_REQUEST = re.compile(r"(?:^|_)(?:request|req|g)$").search
_SETS = re.compile(r"set|setattr|set_(?!cookie|signed_cookie|expiry).+").fullmatch
_AWAITS = (
    "GET_AWAITABLE",
    "LOAD_CONST",
    "SEND",
    "YIELD_VALUE",
    "RESUME",
    "JUMP_BACKWARD_NO_INTERRUPT",
    "END_SEND",
    "CLEANUP_THROW",
)
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def module_of(function: Any) -> str:
    """Where its code was written, with a dot at the end. `wraps` changes `__module__`, but not this."""
    return f"{function.__globals__.get('__name__') if type(function) is FunctionType else type(function).__module__}."


def contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None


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
        names = _names(function.__code__)
        named = [*selves, *map(function.__globals__.get, names), *map(contents, function.__closure__ or ())]
        members = [(inspect.getattr_static(each, name, None), [each]) for each in named for name in (*names, *implied)]
        for each, its_owners in [*((each, []) for each in named), *members]:
            each = cast(Any, each).__func__ if type(each) in (MethodType, staticmethod, classmethod) else each
            if type(each) is FunctionType and each not in seen and len(seen) < 200:
                if module_of(each).partition(".")[0] not in sys.stdlib_module_names and follows(each):
                    seen.add(each)
                    pending.append((each, its_owners))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if type(each) is CodeType))


def _steps(code: CodeType) -> list[dis.Instruction]:
    """Without those that only some Pythons have, such as the POP_TOP within an `or`."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN")]
    pairs = zip([steps[0], *steps], steps, strict=False)
    return [step for before, step in pairs if step.opname != "POP_TOP" or not before.opname.startswith("POP_JUMP")]


def _loads(steps: Sequence[dis.Instruction], name: str) -> list[int]:
    return [index for index, step in enumerate(steps) if step.opname.startswith("LOAD") and step.argval == name]


@functools.lru_cache(1024)
def logging_calls(code: CodeType) -> tuple[range, ...]:
    """The offsets at which it works out the arguments of a call such as `logger.info(…)`."""
    steps, found = _steps(code), []
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in LOG_METHODS:
            before = steps[max(index - 5, 0) : index] if steps[index - 1].opname == "CALL" else [steps[index - 1]]
            if any(_NAMES_A_LOGGER(str(each.argval)) for each in before):
                end = next(each for each in [*steps[index:], step] if each is steps[-1] or _ends_a_statement(each))
                found.append(range(step.offset, end.offset))
    return tuple(found)


def _ends_a_statement(step: dis.Instruction) -> bool:
    return step.opname.startswith(("POP_TOP", "STORE", "RETURN"))


@functools.lru_cache(1024)
def returns_result_of(code: CodeType, name: str) -> bool:
    """Whether it calls `name`, and always returns what that gave at once, untouched."""
    steps = _steps(code)
    kinds, at = [step.opname for step in steps], {step.offset: step.opname for step in steps}
    for index in (loads := _loads(steps, name)):
        end = next((n for n in range(index, len(steps)) if _ends_a_statement(steps[n])), index)
        calls = [n for n in range(index, end) if kinds[n] in _CALLS]
        # In `ensure_sync(view)(*args)` the view's own call is the one with the stars.
        starred = [n for n in calls if kinds[n] == _CALLS[-1]]
        if not starred and index != loads[-1] and kinds[end] != "RETURN_VALUE":
            continue  # it only asks for the view's name, or hands the view to a helper
        after = (step for step in steps[(starred or calls or [end])[0] + 1 :] if step.opname not in _AWAITS)
        following = next(after, steps[0])
        if (at[following.argval] if following.opname == "JUMP_FORWARD" else following.opname) != "RETURN_VALUE":
            return False
    return bool(loads)


@functools.lru_cache(1024)
def may_stop_before(code: CodeType, name: str) -> bool:
    """Whether it can end without calling `name`, or first makes a call whose only use can be to raise or count."""
    steps = _steps(code)
    last = max(_loads(steps, name), default=len(steps) - 1)
    for before, step in zip(steps, steps[1:last], strict=False):
        if step.opname.startswith(("RETURN_VALUE", "RETURN_CONST", "RAISE", "BEFORE_", "LOAD_SPECIAL")):
            return True
        if step.opname == "POP_TOP" and before.opname != "RETURN_GENERATOR":
            return True
        if "JUMP" in step.opname and step.argval > steps[last].offset:
            return True
    return False


@functools.lru_cache(4096)
def attributes_used(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that it may read of a request or of `g`: those that it needs, and those that it fills in if absent."""
    steps, read, filled = _steps(code), set[str](), set[str]()
    for before, step in zip(steps, steps[1:], strict=False):
        owner = before.argval[-1] if type(before.argval) is tuple and before.argval else before.argval
        if step.opname == "LOAD_CONST":
            given = step.argval if type(step.argval) in (tuple, frozenset) else [step.argval]
            read.update(each for each in given if type(each) is str)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _REQUEST(str(owner)):
            read.add(step.argval)
        elif step.opname == "STORE_ATTR" and step.argval in read:
            filled.add(step.argval)
    for inner in (each for each in code.co_consts if type(each) is CodeType):
        read |= attributes_used(inner)[0]
    return frozenset(read - filled), frozenset(filled)


@functools.lru_cache(4096)
def has_outlet(code: CodeType) -> bool:
    """Whether it may put something where a view finds it other than on the request, as into a thread-local."""
    steps = _steps(code)
    stores = ((before, step) for before, step in zip(steps, steps[1:], strict=False) if step.opname == "STORE_ATTR")
    return (
        any(
            before.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF")) and not _REQUEST(before.argval)
            for before, _ in stores
        )
        or any(step.opname == "STORE_GLOBAL" for step in steps)
        or any(map(_SETS, code.co_names))
        or any(has_outlet(each) for each in code.co_consts if type(each) is CodeType)
    )


@functools.lru_cache(4096)
def uses_of_user(code: CodeType) -> frozenset[str]:
    """The attributes that it reads of the user, other than for a log. "" if it hands on the user itself."""
    steps, logs = _steps(code), logging_calls(code)
    uses = {use for each in code.co_consts if type(each) is CodeType for use in uses_of_user(each)}
    for step, following in zip(steps, steps[1:], strict=False):
        name = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
        if (
            step.opname.startswith("LOAD")
            and name in ("user", "current_user")
            and not any(step.offset in each for each in logs)
        ):
            if step.opname == "LOAD_CONST":
                uses.update([""] if "getattr" in code.co_names and "user" not in code.co_varnames else ())
            elif following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                uses.add(following.argval)
            elif not following.opname.startswith(("POP_JUMP", "TO_BOOL")) and following.argval != "user":
                uses.add("")
    return frozenset(uses)
