"""Follows a template's output that has `uncached` blocks, until the view returns.

What the site makes of one visitor's text may differ for the next, even if it changes nothing for this one. So the page
is stored only if the site's code hands that text to the framework, and leaves the response's body alone.
"""

import functools
import itertools
import sys
from types import FrameType
from typing import Any

from cacheguard.pages.callers import frames_from, place_of
from cacheguard.pages.gaps import AROUND_A_BLOCK, Output
from cacheguard.pages.mappings import ignore, watched
from cacheguard.pages.packages import FRAMEWORKS, PASS_TEMPLATES_ON
from cacheguard.pages.recorder import Recorder, rendering
from cacheguard.pages.watch import real_class, subclass_of, swap_class
from cacheguard.runtime.operands import is_in_a_loop, only_hands_on

_START_TASKS = ("asyncio.", "concurrent.", "threading.", "asgiref.")
_TELL_OF_A_BODY = ("content_length", "__reduce_ex__")

Stack = dict[FrameType, int]  # the offset at which each frame is


def follow(recorder: Recorder, marked: str, filled: str) -> None:
    recorder.gaps.outputs.append(Output(marked, filled, _stack()))


def note_body(response: Any, body: object) -> None:
    """The framework is making this the body of a response."""
    if (recorder := rendering.get()) and recorder.gaps.outputs:
        output = recorder.gaps.outputs[-1]
        if body is output.filled or (type(body) is bytes and body == output.filled.encode(errors="replace")):
            if who := _other_user(body, output.stack, _stack()):
                recorder.refuse(AROUND_A_BLOCK, who)
            recorder.gaps.body = output
            _watch(response, type(response))


def _other_user(text: object, made: Stack, now: Stack) -> str:
    """What may have read the text between the template's end and now, or may yet."""
    if made.keys().isdisjoint(now):
        return "another thread or task"
    for frame in filter(_is_the_sites, made | now):
        code, offset = frame.f_code, frame.f_lasti
        if frame not in made:
            names = tuple(name for name, value in frame.f_locals.items() if _holds(value, text))
            hands_on = bool(names) and only_hands_on(code, names, offset)
        elif made[frame] == now.get(frame):  # still in the call that makes both the text and the response
            hands_on = not is_in_a_loop(code, offset)
        else:
            hands_on = only_hands_on(code, made[frame], offset)
        if not hands_on:
            return place_of(frame) or "the view"
    return ""


def _watch(response: Any, kind: Any) -> None:
    """Until the first read of its body, which is the cache's own at the latest."""
    swap_class(response, _watched_class(kind))


@functools.lru_cache(256)
def _watched_class(kind: Any) -> type:
    def __getattribute__(response: Any, name: str) -> Any:
        value = kind.__getattribute__(response, name)
        # Both frameworks keep a body as a list of bytes.
        if name in _TELL_OF_A_BODY or (type(value) is list and any(type(each) is bytes for each in value)):
            swap_class(response, kind)
            _body_is_read()
        elif name == "headers" and _is_the_sites(sys._getframe(1)):
            return watched(value, _header_is_read, ignore)
        return value

    # Flask gives another kind of response its own class.
    return subclass_of(kind, {"__getattribute__": __getattribute__, "__class__": property(real_class, _watch)})


def _header_is_read(name: object) -> None:
    if str(name).lower() == "content-length":
        _body_is_read()


def _body_is_read() -> None:
    if (recorder := rendering.get()) and recorder.is_in_view:
        recorder.refuse(AROUND_A_BLOCK, place_of(sys._getframe()))


def _holds(value: Any, text: object) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    return any(part is text for part in parts)


def _stack() -> Stack:
    """Up to the cache's call of the view, or else to the start of this thread or task."""
    stack: Stack = {}
    frame = sys._getframe(0).f_back
    while frame:
        if (module := f"{frame.f_globals.get('__name__')}.").startswith(_START_TASKS):
            frame = _caller_in_another_thread(frame)
        else:
            stack[frame] = frame.f_lasti
            frame = None if module == "cacheguard.pages.render." else frame.f_back
    return stack


def _caller_in_another_thread(frame: FrameType) -> FrameType | None:
    """Flask runs an async view through `async_to_sync`, whose caller waits for just this result."""
    if frame.f_code.co_qualname == "AsyncToSync.main_wrap" and (result := frame.f_locals.get("call_result")):
        for each in itertools.chain(*map(frames_from, sys._current_frames().values())):
            if each.f_code.co_qualname == "AsyncToSync.__call__" and each.f_locals.get("call_result") is result:
                return each.f_back
    return None


def _is_the_sites(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__')}.".startswith((*FRAMEWORKS, *PASS_TEMPLATES_ON))
