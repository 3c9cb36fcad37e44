"""Follows one value through a function's bytecode, to the instructions that take it.

No stand-in sees what C code, such as a compiled pattern, does with a text. This sees that it was given the text.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType

from cacheguard.runtime.flow import instructions, nested

_TAKE_NOTHING = (
    "LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_SMALL_INT", "PUSH_NULL", "NOP", "NOT_TAKEN",
    "EXTENDED_ARG", "JUMP_FORWARD", "JUMP_BACKWARD",
)  # fmt: skip
_GIVE_NOTHING = ("POP_", "STORE_", "RETURN_", "RAISE_")
_NEVER_GO_ON = ("RETURN_VALUE", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_LEARN_NOTHING = ("POP_TOP", "IS_OP")

Place = int | str  # of the value: its depth in the stack, from 1, or a local variable


@functools.lru_cache(1024)
def only_hands_on(code: CodeType, source: int | tuple[str, ...], now: int) -> bool:
    """Whether a function that is at the offset `now`, or has returned there, does nothing else with a value.

    The value is the result of the instruction at the offset `source`, or in those parameters.
    """
    steps = _Steps(code)
    if is_in_a_loop(code, now) or not {"locals", "vars"}.isdisjoint(code.co_names):
        return False
    here = steps.at(now)
    starts: list[tuple[int, Place]]
    if isinstance(source, int):
        starts = [(steps.after_result_of(steps.at(source)), 1)]
    elif any(here in steps.reached_from(index) for index in steps.assigning(source)):
        return False  # it got there by a way that we have not followed
    else:
        starts = [(0, name) for name in source]
    later = steps.reached_from(here)
    return not any(
        taker != here and (taker in later or here in steps.reached_from(taker)) for taker, _ in steps.takers(starts)
    )


@functools.lru_cache(1024)
def is_in_a_loop(code: CodeType, offset: int) -> bool:
    """Whether the instruction at this offset can run again once it has given its result."""
    steps = _Steps(code)
    index = steps.at(offset)
    return not steps.returns(index) and index in steps.reached_from(steps.after_result_of(index))


def called_paths(code: CodeType) -> set[tuple[str, ...]]:
    """What it calls after a dot, as ("os", "path", "exists"). "" stands for what is not in a variable.

    A `with` calls `__enter__`.
    """
    return {path for each in nested(code) for path in _Steps(each).called_paths()}


class _Steps:
    """A function's instructions, by their index."""

    def __init__(self, code: CodeType) -> None:
        self._steps = list(instructions(code))
        self._index = {step.offset: index for index, step in reversed(list(enumerate(self._steps)))}
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def at(self, offset: int) -> int:
        return self._index[max(each for each in self._index if each <= offset)]

    def after_result_of(self, index: int) -> int:
        if self._steps[index].opname != "SEND":  # of an `await`
            return index + 1
        return self._index[self._steps[index].argval] + 1  # past its END_SEND

    def returns(self, index: int) -> bool:
        return self._steps[index].opname.startswith(_NEVER_GO_ON)

    def assigning(self, names: tuple[str, ...]) -> list[int]:
        return [index for index, step in enumerate(self._steps) if step.opname[:6] == "STORE_" and step.argval in names]

    def reached_from(self, index: int) -> set[int]:
        found, queue = set[int](), [index]
        for each in queue:
            new = {*(following for following, _ in self._following(each)), *self._handling(each)} - found
            found |= new
            queue += new
        return found

    def called_paths(self) -> Iterator[tuple[str, ...]]:
        for index, step in enumerate(self._steps):
            if step.opname == "LOAD_SPECIAL" and "exit" in step.argrepr:  # it follows a COPY
                yield *self._path(index - 2), "__enter__"
            elif step.opname == "LOAD_ATTR":
                for taker, depth in self.takers([(index + 1, 1)]):
                    call = self._steps[taker]  # its arguments lie above what it calls
                    if call.opname.startswith("CALL") and int(depth) > _arguments(call):
                        yield self._path(index)

    def _path(self, index: int) -> tuple[str, ...]:
        step = self._steps[index]
        if step.opname == "LOAD_ATTR":
            return *self._path(index - 1), step.argval
        return (step.argval if step.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")) else "",)

    def takers(self, starts: list[tuple[int, Place]]) -> Iterator[tuple[int, Place]]:
        """Those that may learn something of the value, and where it is then."""
        queue, seen = list(starts), set(starts)
        for index, place in queue:
            moves = self._in_variable(index, place) if isinstance(place, str) else self._on_stack(index, place)
            if moves is None:
                yield index, place
            else:
                queue += (move for move in moves if move not in seen)
                seen.update(moves)

    def _in_variable(self, index: int, name: str) -> list[tuple[int, Place]]:
        step = self._steps[index]
        if step.opname in ("STORE_FAST", "DELETE_FAST") and step.argval == name:
            return []
        moves: list[tuple[int, Place]] = [(each, name) for each in self._handling(index)]
        moves += [(each, name) for each, _ in self._following(index)]
        is_loaded = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval == name
        return [*moves, (index + 1, 1)] if is_loaded and not self._is_asked_its_type(index) else moves

    def _on_stack(self, index: int, depth: int) -> list[tuple[int, Place]] | None:
        """None if this instruction takes the value."""
        step = self._steps[index]
        if step.opname == "SWAP":
            return [(index + 1, {1: step.argval, step.argval: 1}.get(depth, depth))]
        moves = [
            (each, depth + dis.stack_effect(step.opcode, step.arg, jump=jumps))
            for each, jumps in self._following(index)
        ]
        if step.opname == "COPY":
            return [*moves, (index + 1, 1)] if step.argval == depth else [*moves]
        above = 1 if step.opname.startswith(_GIVE_NOTHING) else 2  # its own result would lie above the value
        is_taken = depth == 1 or any(deep < above for _, deep in moves)
        if not is_taken or step.opname.startswith(_TAKE_NOTHING) or (step.opname[:6] == "BUILD_" and not step.arg):
            return [*moves]
        if step.opname == "STORE_FAST":
            return [(index + 1, step.argval)]
        if step.opname == "BUILD_TUPLE":
            return [(index + 1, 1)]
        return [] if step.opname in _LEARN_NOTHING or step.opname.endswith("_NONE") else None

    def _is_asked_its_type(self, index: int) -> bool:
        before, after = self._steps[index - 1], self._steps[index + 1]
        return before.opname == after.opname == "LOAD_GLOBAL" and before.argval == "isinstance"

    def _following(self, index: int) -> Iterator[tuple[int, bool]]:
        """With whether it jumps to get there."""
        step = self._steps[index]
        if not step.opname.startswith(_NEVER_GO_ON) and index + 1 < len(self._steps):
            yield index + 1, False
        if step.opcode in dis.hasjump:
            yield self._index[step.argval], True

    def _handling(self, index: int) -> Iterator[int]:
        offset = self._steps[index].offset
        return (self._index[each.target] for each in self._handlers if each.start <= offset < each.end)


def _arguments(call: dis.Instruction) -> int:
    """The places in the stack that they take, at least."""
    return {"CALL": call.argval, "CALL_KW": (call.arg or 0) + 1}.get(call.opname, 1)
