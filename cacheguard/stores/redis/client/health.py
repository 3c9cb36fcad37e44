"""Tells a failing server from a bad item.

Redis has many error replies for "not now": BUSY, LOADING, MISCONF, NOREPLICAS, READONLY, and each proxy adds its own.
We keep no list of them. A server is failing if it also refuses to delete a key that does not exist.
"""

from typing import Any

from redis.exceptions import AskError, NoPermissionError, TryAgainError

from cacheguard.stores.keys import OURS, companion_suffix
from cacheguard.stores.redis.client.connection import Command

REDIRECTS = (AskError, TryAgainError)  # MovedError is an AskError


def absent_key(near: str) -> str:
    """A key that never exists. A Cluster or a proxy sends it to the server that holds `near`."""
    return f"{OURS}p{companion_suffix(near or 'probe')}"


def health_check(near: str, writable: bool = True) -> Command:
    return ("DEL" if writable else "EXISTS", absent_key(near))


def is_failure(health_reply: Any) -> bool:
    return isinstance(health_reply, Exception) and not isinstance(health_reply, (*REDIRECTS, NoPermissionError))


def key_of(command: Command) -> str:
    position = 3 if command[0] in ("EVAL", "EVALSHA") else 1
    key = command[position] if len(command) > position else ""
    return key if isinstance(key, str) else ""
