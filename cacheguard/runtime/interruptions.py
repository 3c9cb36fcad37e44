"""Tells a signal handler's exception from a failure.

Celery's soft time limit, or a SIGALRM handler that raises TimeoutError, surfaces as an ordinary exception at any point
of the main thread. Code that treats an exception as "the codec, the source or the socket failed" asks here first.
"""

import inspect
import itertools
import signal
import traceback
from types import FrameType


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised this very exception."""
    return any(itertools.starmap(_is_handler, itertools.pairwise(_frames(error))))


def reraise_interruption(error: BaseException) -> None:
    """Around a library, which may have wrapped a handler's exception in one of its own: raise the handler's."""
    for _ in range(10):  # a chain can be a circle
        if is_interruption(error):
            raise error from None
        inner = error.__cause__ or error.__context__
        # A context that was caught in none of this error's frames was being handled before our call began.
        if inner is None or not (error.__cause__ or set(_frames(inner)[:1]) & set(_frames(error))):
            return
        error = inner


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_handler(interrupted: FrameType, frame: FrameType) -> bool:
    """A handler is called with the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    if all(name in values for name in names):
        extra = values.get(rest or "")
        given = [*(values[name] for name in names), *(extra if type(extra) is tuple else ())]
        return any(argument is interrupted for argument in given)
    # It has deleted its arguments, as some style guides ask for unused ones.
    return any(getattr(signal.getsignal(number), "__code__", None) is frame.f_code for number in signal.valid_signals())
