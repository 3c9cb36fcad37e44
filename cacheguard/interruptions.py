"""Tells a signal handler's exception from a failure.

Celery's soft time limit, or a SIGALRM handler that raises TimeoutError, surfaces as an ordinary exception at any point
of the main thread. Code that treats an exception as "the codec, the source or the socket failed" asks here first.
"""

import inspect
import itertools
import signal
import traceback
from types import FrameType


def reraise_interruption(error: BaseException) -> None:
    """If a signal handler raised this error, or one that a library then wrapped in it, raise the handler's."""
    current: BaseException | None = error
    passed: list[FrameType] = []
    is_context = False
    while current is not None:
        frames = [frame for frame, _ in traceback.walk_tb(current.__traceback__)]
        if is_context and not (frames and frames[0] in passed):
            return  # it was being handled before our call began
        if any(itertools.starmap(_is_handler, itertools.pairwise(frames))):
            raise current from None
        passed += frames
        is_context = current.__cause__ is None
        current = current.__cause__ or current.__context__


def _is_handler(interrupted: FrameType, frame: FrameType) -> bool:
    """A handler is called with the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    if all(name in values for name in names):
        extra = values.get(rest or "")
        given = [*(values[name] for name in names), *(extra if type(extra) is tuple else ())]
        return any(argument is interrupted for argument in given)
    # It has deleted its arguments, as some style guides ask for unused ones.
    return any(getattr(signal.getsignal(number), "__code__", None) is frame.f_code for number in signal.valid_signals())
