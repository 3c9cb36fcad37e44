"""Reads a function's bytecode for what it does with a value: a view's result, a header, the user."""

import builtins
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Literal

Statement = tuple[dis.Instruction, ...]
Use = Literal["logged", "returned", "decided by", "kept"]

LOG_METHODS = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log"})
_NAMES_A_LOGGER = re.compile(r"(?:^|_|get)(?:log|logger|logging)$", re.I).search
_NAMES_A_REQUEST = re.compile(r"(?:^|_)(?:request|req|g)$").search
_NAMES_A_RESPONSE = re.compile(r"(?:^|_)(?:response|resp|res|rv|session)$").search
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK")
_NAMES_A_USER = frozenset({"user", "current_user", "auth", "get_current_user", "get_jwt", "get_jwt_identity"})
_TESTS = frozenset({"startswith", "endswith", "find", "index", "count"})
# Calls that neither refuse a request nor decide anything.
_PLAIN_CALLS = {*dir(str), *dir(dict), "str", "dict", "list", "map", "getattr", "setattr", "uuid4"} - _TESTS
_PLAIN_CALLS |= {"time", "monotonic", "perf_counter", "ensure_sync"}
_AWAITS = (
    "GET_AWAITABLE", "LOAD_CONST", "SEND", "YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT", "END_SEND",
    "CLEANUP_THROW",
)  # fmt: skip
_RECORD = frozenset({
    "incr", "aincr", "inc", "increment", "decr", "observe", "timing", "gauge", "hit", "track", "record", "capture",
    "save", "asave", "create", "acreate", "commit", "send", "publish", "put", "write", "delay", "apply_async", "next",
    "call_on_close", "after_this_request", "hincrby", "zincrby", "pfadd", "sadd", "lpush", "rpush", "post",
    "urlopen",
})  # fmt: skip
_CHANGE = frozenset({
    "add", "append", "appendleft", "aset", "clear", "count", "discard", "extend", "insert", "pop", "popitem", "popleft",
    "remove", "set", "setdefault", "update",
})  # fmt: skip
_STARRED = "CALL_FUNCTION_EX"
_CALLS = ("CALL", "CALL_KW", _STARRED)
_GETS = ("LOAD_ATTR", "LOAD_SUPER_ATTR")


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With one variable to an instruction, and one way to load a constant."""
    for step in dis.get_instructions(code):
        if step.opname.count("FAST") == 2:
            kinds = [f"{word}_FAST" for word in step.opname.split("_") if word in ("LOAD", "STORE")]
            for kind, name in zip(kinds, step.argval, strict=True):
                yield step._replace(opname=kind, opcode=dis.opmap[kind], argval=name)
        else:
            yield step._replace(opname="LOAD_CONST") if step.opname == "LOAD_COMMON_CONSTANT" else step


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """With none that only prepares another, and no POP_TOP within an `or`."""
    before = ""
    for step in instructions(code):
        if step.opname in ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"):
            continue
        if step.opname != "POP_TOP" or not before.startswith(("POP_JUMP", "RETURN_GENERATOR")):
            yield step
        before = step.opname


@functools.lru_cache(4096)
def _statements(code: CodeType) -> tuple[Statement, ...]:
    """Roughly: a condition belongs to the first statement under it."""
    statements: list[list[dis.Instruction]] = [[]]
    for step in _steps(code):
        statements[-1].append(step)
        if step.opname.startswith(("POP_TOP", "STORE", "RETURN_VALUE", "RAISE")):
            statements.append([])
    return tuple(map(tuple, filter(None, statements)))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from nested(each)


def names_in(code: CodeType) -> set[str]:
    return {name for each in nested(code) for name in each.co_names}


def _loads(step: dis.Instruction, name: str) -> bool:
    return step.opname.startswith("LOAD") and step.opname != "LOAD_CONST" and step.argval == name


def _other_calls(steps: Statement) -> int:
    plain = sum(step.opname in (*_GETS, "LOAD_GLOBAL") and step.argval in _PLAIN_CALLS for step in steps)
    return sum(step.opname in _CALLS for step in steps) - plain


def _is_logged(statement: Statement, offset: int) -> bool:
    """Whether that offset is within the arguments of a call such as `logger.info(…)`."""
    for index, step in enumerate(statement):
        if step.offset < offset and step.opname in _GETS and step.argval in LOG_METHODS and index:
            receiver = (
                statement[max(index - 5, 0) : index]
                if statement[index - 1].opname == "CALL"
                else [statement[index - 1]]
            )
            if any(_NAMES_A_LOGGER(str(each.argval)) for each in receiver):
                return True
    return False


@functools.lru_cache(4096)
def uses_of_result(code: CodeType, offset: int, own_calls: int = 0) -> frozenset[Use]:
    """What becomes of the value that the instruction at this offset gives, also through local variables.

    `own_calls` is 1 where that instruction calls a function that has been judged already.
    """
    statements, uses, followed = _statements(code), set[Use](), set[str]()
    places = [(next(each for each in reversed(statements) if each[0].offset <= offset), offset, own_calls)]
    for statement, at, judged in places:
        rest, last = [step for step in statement if step.offset > at], statement[-1]
        if _is_logged(statement, at):
            uses.add("logged")
            continue
        is_tested = any(
            step.opname in ("CONTAINS_OP", "COMPARE_OP") or step.opname in _GETS and step.argval in _TESTS
            for step in rest
        )
        is_passed = any(step.opname in _CALLS for step in rest) and _other_calls(statement) > judged
        if is_tested or (is_passed and last.opname != "POP_TOP"):
            uses.add("decided by")
        elif last.opname != "STORE_FAST" or any("JUMP_IF" in step.opname for step in rest):
            uses.add("returned" if last.opname == "RETURN_VALUE" else "kept")
        if last.opname == "STORE_FAST" and last.argval not in followed:
            followed.add(last.argval)
            places += [(each, step.offset, 0) for each in statements for step in each if _loads(step, last.argval)]
    return frozenset(uses)


@functools.lru_cache(1024)
def is_yielded_after_one_call(code: CodeType, offset: int) -> bool:
    """As in `yield escape(result)`, for the result of the call at this offset."""
    return [step.opname for step in _steps(code) if step.offset > offset][:2] == ["CALL", "YIELD_VALUE"]


@functools.lru_cache(1024)
def returns_result_of(code: CodeType, name: str) -> bool:
    """Whether it calls `name`, and always returns what that gave at once, untouched."""
    at = {step.offset: step.opname for step in _steps(code)}
    uses = [each[index:] for each in _statements(code) for index, step in enumerate(each) if _loads(step, name)]
    for use in uses:
        calls = [index for index, step in enumerate(use) if step.opname in _CALLS]
        starred = [index for index in calls if use[index].opname == _STARRED]  # as in `ensure_sync(view)(*args)`
        if not starred and use is not uses[-1] and use[-1].opname != "RETURN_VALUE":
            continue  # it only asks for the view's name, or hands the view to a helper
        after = use[(starred or calls or [len(use)])[0] + 1 :]
        following = next((step for step in after if step.opname not in _AWAITS), use[0])
        if (at[following.argval] if following.opname == "JUMP_FORWARD" else following.opname) != "RETURN_VALUE":
            return False
    return bool(uses)


@functools.lru_cache(1024)
def forwards_to(code: CodeType, name: str) -> bool:
    """Whether it calls `name` with its own `*args`, or returns what that makes of its own first argument."""
    uses = [each[index + 1 :] for each in _statements(code) for index, step in enumerate(each) if _loads(step, name)]
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        if any(step.opname == _STARRED for use in uses for step in use):
            return True
    passes_first = code.co_argcount and any(
        _loads(use[0], code.co_varnames[0]) and use[1].opname not in _GETS for use in uses if len(use) > 1
    )
    return bool(passes_first) and returns_result_of(code, name)


@functools.lru_cache(1024)
def may_refuse(code: CodeType, name: str) -> bool:
    """Whether it may do anything but call `name` and make something of the result."""
    steps = tuple(_steps(code))
    last = max((index for index, step in enumerate(steps) if _loads(step, name)), default=len(steps) - 1)
    before = steps[:last]
    return (
        _other_calls(before) > 0
        or "abort" in code.co_names
        or any(step.opname == "RAISE_VARARGS" for step in steps)
        or any(step.opname in ("RETURN_VALUE", "LOAD_SPECIAL") for step in before)
        or any("JUMP" in step.opname and step.argval > steps[last].offset for step in before)
    )


@functools.lru_cache(4096)
def attributes_read(code: CodeType) -> frozenset[str]:
    """The names that it may read of a request or of `g`."""
    names = set[str]()
    for each in nested(code):
        steps = list(_steps(each))
        for before, step in zip(steps, steps[1:], strict=False):
            if step.opname == "LOAD_CONST":
                given = step.argval if type(step.argval) in (tuple, frozenset) else [step.argval]
                names.update(text for text in given if type(text) is str)
            elif step.opname in _GETS and _NAMES_A_REQUEST(str(before.argval)):
                names.add(step.argval)
    return frozenset(names)


def lasting_changes(code: CodeType) -> Iterator[str]:
    """The names of what it may change or record in, other than a request, a response or what it has made itself."""
    for each in nested(code):
        # Local variables that may hold something lasting: what it is given, and what it imports.
        aliases = set(each.co_varnames[: each.co_argcount + each.co_kwonlyargcount])
        for statement in _statements(each):
            last, receiver = statement[-1], ""
            lasting = [step for step in statement if _outlasts_a_request(step, aliases)]
            if last.opname == "STORE_GLOBAL" or (last.opname == "STORE_DEREF" and last.argval in each.co_freevars):
                yield last.argval
            elif last.opname == "STORE_FAST" and (lasting or any("IMPORT" in step.opname for step in statement)):
                aliases.add(last.argval)
            elif last.opname.startswith(("STORE_ATTR", "STORE_SUBSCR")):
                # Its target starts where the store does. Python gives two loads in one instruction one position.
                targets = [step for step in statement if step.opname in _VARIABLES and _start(step) == _start(last)]
                yield from (step.argval for step in lasting if step in targets or not targets)
            for step in statement:
                if step.opname in (*_GETS, "LOAD_GLOBAL") and step.argval in _RECORD:
                    yield step.argval
                if step.opname in _GETS and step.argval in _CHANGE and receiver:
                    yield receiver
                if step.opname in _VARIABLES:
                    receiver = step.argval if step in lasting else receiver if _is_key(step, statement) else ""


def _is_key(step: dis.Instruction, statement: Statement) -> bool:
    """Whether a subscript follows, as in `hits[address].append(now)`."""
    return any(each.argrepr == "[]" for each in statement if each.offset > step.offset)


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _outlasts_a_request(step: dis.Instruction, aliases: set[str]) -> bool:
    if step.opname not in _VARIABLES or _NAMES_A_REQUEST(step.argval) or _NAMES_A_RESPONSE(step.argval):
        return False
    return step.argval in aliases if "FAST" in step.opname else step.argval not in vars(builtins)


@functools.lru_cache(4096)
def attributes_stored(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in _steps(code) if step.opname == "STORE_ATTR")


@functools.lru_cache(4096)
def uses_of_user(code: CodeType) -> frozenset[str]:
    """The attributes that it reads of the user or of their token, other than for a log. "" stands for all of them."""
    uses = set[str]()
    for each in nested(code):
        for statement in _statements(each):
            for step, following in zip(statement, statement[1:], strict=False):
                if (
                    not step.opname.startswith("LOAD")
                    or type(step.argval) is not str
                    or step.argval not in _NAMES_A_USER
                ):
                    continue
                if _is_logged(statement, step.offset) or statement[-1].argval == "user" and not _other_calls(statement):
                    continue  # or it is only given another name, under which its uses are seen
                if step.opname == "LOAD_CONST":
                    uses.update([""] if any(_loads(one, "getattr") or _loads(one, "get") for one in statement) else ())
                elif following.opname in _GETS:
                    uses.add(following.argval)
                elif not following.opname.startswith(("POP_JUMP", "TO_BOOL", "STORE_ATTR")):
                    uses.add("")
    return frozenset(uses)
