"""The Lua scripts, by SHA. A server that lacks one is sent its text with the same call."""

import hashlib
from importlib import resources

from ..base import LINGER_MS

TEXTS: dict[str, str] = {}


def _load(name: str) -> str:
    text = (resources.files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")
    text = f"local LINGER = {LINGER_MS}\n{text}"
    sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
    TEXTS[sha] = text
    return sha


ADMIT = _load("admit")
AGE = _load("age")
DROP_LOADED = _load("drop_loaded")
END = _load("end")
FILTER = _load("filter")
INCR = _load("incr")
READ = _load("read")
RENEW = _load("renew")
STAMP = _load("stamp")
WAKE = _load("wake")
