"""Follows a template's output that has `uncached` blocks, until the view returns.

What the site makes of one visitor's text may differ for the next, even if it changes nothing for this one. So the page
is stored only if the site's code hands that text to the framework, and leaves the response's body alone.
"""

import functools
import sys
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

from cacheguard.pages.callers import frames_from, place_of
from cacheguard.pages.gaps import AROUND_A_BLOCK
from cacheguard.pages.packages import FRAMEWORKS, PASS_TEMPLATES_ON
from cacheguard.pages.recorder import Recorder, rendering
from cacheguard.pages.watch import real_class, subclass_of, swap_class
from cacheguard.runtime.operands import only_hands_on

_START_TASKS = ("asyncio.", "concurrent.", "threading.", "asgiref.")
_TELL_OF_A_BODY = ("content_length", "__reduce_ex__")

Stack = dict[FrameType, int]  # the offset at which each frame is


def followed(recorder: Recorder, marked: str, filled: str) -> str:
    text = _text_class(type(marked))(filled)
    text.cacheguard_on_encode = functools.partial(_becomes_a_body, recorder, marked, _stack())
    return text


async def awaiting_view(view: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """For a view that runs in a thread of its own. It shows that the view's result goes straight to the cache."""
    return await view(*args, **kwargs)


@functools.cache
def _text_class(kind: Any) -> Any:
    def encode(text: Any, *args: Any, **kwargs: Any) -> bytes:
        text.cacheguard_on_encode(text, sys._getframe(1))
        return kind.encode(text, *args, **kwargs)

    members = {"encode": encode, "__class__": kind, "__reduce_ex__": lambda text, protocol: (kind, (text[:],))}
    return type(kind.__name__, (kind,), members)


def _becomes_a_body(recorder: Recorder, marked: str, made: Stack, text: str, encoder: FrameType) -> None:
    if rendering.get() is not recorder:
        return
    now = _stack()
    if made.keys().isdisjoint(now) and not all(_is_the_caches([*stack][-1]) for stack in (made, now)):
        recorder.refuse(AROUND_A_BLOCK, "another thread or task")
    for frame in filter(_is_the_sites, made | now):
        if frame in made:
            is_waiting = made[frame] == now.get(frame)  # for the call that makes both the text and the response
            hands_on = is_waiting or only_hands_on(frame.f_code, made[frame], frame.f_lasti)
        else:
            names = tuple(name for name, value in frame.f_locals.items() if _holds(value, text))
            hands_on = bool(names) and only_hands_on(frame.f_code, names, frame.f_lasti)
        if not hands_on:
            recorder.refuse(AROUND_A_BLOCK, place_of(frame))
    if not _is_the_sites(encoder) and hasattr(response := encoder.f_locals.get("self"), "status_code"):
        recorder.gaps.note_body(marked, text[:])
        _watch_body(recorder, response)


def _watch_body(recorder: Recorder, response: Any) -> None:
    """Until the first read of it, which is the cache's own at the latest."""
    kind: Any = type(response)

    def __getattribute__(self: Any, name: str) -> Any:
        value = kind.__getattribute__(self, name)
        # Both frameworks keep a body as a list of bytes.
        if name in _TELL_OF_A_BODY or (type(value) is list and any(type(each) is bytes for each in value)):
            swap_class(self, kind)
            if recorder.is_in_view:
                recorder.refuse(AROUND_A_BLOCK, place_of(sys._getframe()))
        return real_class(self) if name == "__class__" else value

    swap_class(response, subclass_of(kind, {"__getattribute__": __getattribute__}))


def _holds(value: Any, text: str) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    return any(part is text for part in parts)


def _stack() -> Stack:
    """Up to the cache's call of the view, or else to the start of this thread or task."""
    stack: Stack = {}
    for frame in frames_from(sys._getframe(1)):
        if f"{frame.f_globals.get('__name__')}.".startswith(_START_TASKS):
            break
        stack[frame] = frame.f_lasti
        if _is_the_caches(frame):
            break
    return stack


def _is_the_caches(frame: FrameType) -> bool:
    return frame.f_code is awaiting_view.__code__ or frame.f_globals.get("__name__") == "cacheguard.pages.render"


def _is_the_sites(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__')}.".startswith((*FRAMEWORKS, *PASS_TEMPLATES_ON))
