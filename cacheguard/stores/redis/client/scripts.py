"""Lua scripts, by SHA. A server that lacks one is sent its text with the same call."""

import hashlib
from importlib import resources

from cacheguard.stores.redis.client.connection import Command

TEXTS: dict[str, str] = {}


def source(package: str, name: str) -> str:
    return (resources.files(package) / "lua" / f"{name}.lua").read_text("utf-8")


def register(package: str, name: str, preamble: str = "") -> str:
    text = preamble + source(package, name)
    sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
    TEXTS[sha] = text
    return sha


def with_text(evalsha: Command) -> Command:
    return ("EVAL", TEXTS[str(evalsha[1])], *evalsha[2:])


DIGEST, EPOCH, SCAN = (register(__package__, name) for name in ("digest", "epoch", "scan"))
