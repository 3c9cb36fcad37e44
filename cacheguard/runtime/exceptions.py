"""Makes exceptions anew."""

from typing import Any

from cacheguard.runtime.interruptions import reraise_interruption


def copy_exception(error: Exception) -> Exception:
    """A twin for another caller to raise: raising one object in many threads tangles its traceback."""
    try:
        twin = rebuild(type(error), error.args, vars(error))
    except Exception as failure:
        reraise_interruption(failure)
        return error
    twin.__cause__ = error.__cause__
    return twin.with_traceback(error.__traceback__)


def rebuild(kind: type[Exception], args: Any, state: dict[str, Any]) -> Exception:
    # The class's own __init__ may take other arguments than it left in `args`. Its built-in base takes those.
    error = kind.__new__(kind, *args)
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    builtin.__init__(error, *args)
    vars(error).update(state)
    return error
