"""The store's Lua scripts."""

from cacheguard.stores.base import LINGER_MS
from cacheguard.stores.redis.client import scripts as client_scripts

EPOCH = client_scripts.EPOCH
_PREAMBLE = f"local LINGER, NOT_A_STRING = {LINGER_MS}, '~cg:not a string'\n"

ADMIT, DROP_LOADED, END, FILTER, INCR, READ, RENEW, STAMP, WAKE = (
    client_scripts.register(__package__, name, _PREAMBLE)
    for name in ("admit", "drop_loaded", "end", "filter", "incr", "read", "renew", "stamp", "wake")
)
