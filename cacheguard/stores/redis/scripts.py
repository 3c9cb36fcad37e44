"""The Lua scripts, by SHA. A server that lacks one is sent its text with the same call."""

import hashlib
from importlib import resources

from ..base import LINGER_MS
from .line import Command

TEXTS: dict[str, str] = {}


def _load(name: str) -> str:
    text = (resources.files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")
    text = f"local LINGER, NOT_A_STRING = {LINGER_MS}, '~cg:not a string'\n{text}"
    sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
    TEXTS[sha] = text
    return sha


def with_text(evalsha: Command) -> Command:
    return ("EVAL", TEXTS[str(evalsha[1])], *evalsha[2:])


ADMIT = _load("admit")
AGE = _load("age")
DIGEST = _load("digest")
DROP_LOADED = _load("drop_loaded")
END = _load("end")
EPOCH = _load("epoch")
FILTER = _load("filter")
INCR = _load("incr")
READ = _load("read")
RENEW = _load("renew")
SCAN = _load("scan")
STAMP = _load("stamp")
WAKE = _load("wake")
