"""`{% uncached %}`, whatever the template language.

The tag prints a marker, and the blocks are rendered when the template ends. So a page never shows what a block has read
and kept, and the site's code never sees a marker. The order is the same without the cache, so the answer is too.
A block whose text is needed before the template ends is rendered in place, and its page is not stored.
"""

import functools
import pickle
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum
from types import FrameType
from typing import Any

from cacheguard.pages.callers import frames_from
from cacheguard.pages.gaps import AROUND_A_BLOCK, NOT_STORABLE, Block
from cacheguard.pages.output import follow
from cacheguard.pages.recorder import rendering
from cacheguard.read.leases import note_unshared, running_loads
from cacheguard.runtime.interruptions import reraise_interruption

_split_at_markers = re.compile("(uncached[0-9a-f]{32})").split
# What renders each block of the innermost template, by its marker.
_waiting: ContextVar[dict[str, Callable[[], str]]] = ContextVar("cacheguard.waiting_blocks")


def uncached(block: Block, render: Callable[[Block], str], obstacle: Callable[[list[FrameType]], str]) -> str:
    """`obstacle` is given the frames between here and the template's end, and names what would need the text sooner."""
    recorder, loads, frames = rendering.get(), running_loads(), _frames_in_template()
    who = obstacle(frames) if frames else "a template that is streamed, or rendered in part"
    values = None if who else _as_they_are_now(block.values)
    if values is not None and loads and not loads[-1].for_page:
        who = "a cached fragment or function"
    if recorder and who:
        recorder.refuse(AROUND_A_BLOCK, f"{who}, around {block.template}")
    elif recorder and values is None:
        recorder.refuse(NOT_STORABLE.format(block.template))
    if not recorder or who or values is None:
        note_unshared()
    if values is None:
        return render(block)
    marker, block = f"uncached{secrets.token_hex(16)}", block._replace(values=values)
    _waiting.get()[marker] = functools.partial(render, block)
    if recorder and not who:
        recorder.gaps.add_block(marker, block)
    return marker


def fill_blocks_after(render: Callable[..., str], *args: Any) -> str:
    """Call what renders a template, and put the blocks that have waited for its end in place of their markers."""
    waiting: dict[str, Callable[[], str]] = {}
    with _waiting.set(waiting):
        text = render(*args)
    return _filled(text, waiting) if waiting else text


def fill_blocks_in(text: str) -> str:
    """For a part of a template, whose text an expression is about to get."""
    return _filled(text, waiting) if (waiting := _waiting.get(None)) else text


def _filled(text: str, waiting: Mapping[str, Callable[[], str]]) -> str:
    pieces = _split_at_markers(text)
    if not (places := [place for place in range(1, len(pieces), 2) if pieces[place] in waiting]):
        return text
    renders, recorder = [waiting[pieces[place]] for place in places], rendering.get()
    if recorder and not any(pieces[place] in recorder.gaps.blocks for place in places):
        recorder = None
    texts = recorder.gaps.texts_of(renders) if recorder else [render() for render in renders]
    for place, each in zip(places, texts, strict=True):
        pieces[place] = each
    filled = type(text)("".join(pieces))
    if recorder:
        follow(recorder, text, filled)
    return filled


def _as_they_are_now(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """A copy, since a loop goes on to change its own. None if a copy would not pass for them.

    A lazy value, such as the user, is read here, for the page.
    """
    try:
        if not _is_a_value(dict(values)):  # pickling a paginator, for one, would load its whole table
            return None
        copy = pickle.loads(pickle.dumps(dict(values))) if values else {}
        return copy if copy == values else None
    except Exception as error:
        reraise_interruption(error)
        return None


def _is_a_value(thing: Any) -> bool:
    """As opposed to an object that only equals itself."""
    if isinstance(thing, dict | list | tuple | set):
        return all(map(_is_a_value, thing.values() if isinstance(thing, dict) else thing))
    return thing is None or isinstance(thing, Enum) or thing.__class__.__eq__ is not object.__eq__


def _frames_in_template() -> list[FrameType]:
    frames: list[FrameType] = []
    for frame in frames_from(sys._getframe(2)):
        if frame.f_code is fill_blocks_after.__code__:
            return frames
        frames.append(frame)
    return []
