"""What is stored for a loaded value, and how it is read back.

The value's own bytes carry nothing of ours. Beside them, with the same expiry, stands its meta:

    1 <token>@<epoch>;<origin> <life ms> <grace ms> <cost ms> <stamps as JSON, if any>

The first field is the format version. The value is fresh until `grace` before its key expires, so freshness is
measured by the store's clock alone. A value without meta is bare: something else wrote it.

The epoch, if there is one, names the servers that held the key and its tags when the load began: see read/stamps.py.
Most entries have no origin. 0.1.0 skips that whole field.
"""

import hashlib
import json
import math
from typing import NamedTuple

from cacheguard.runtime.process import TOKEN_LENGTH

FORMAT = b"1"
# Starts the value of a key that only points to its variants: see read/variants.py. A reader that knows nothing of them
# unpickles it as None, or takes the version in its meta for a miss.
REDIRECT, _REDIRECT_FORMAT = b"N.~cg:varies ", b"1r"
META_SLACK_MS = 20  # if the expiries of a value and its meta differ by more, another client has written the value
BARE = b"-"  # stands for "no meta" where the store is told which entry to replace

# The first byte of what a key's lease companion holds.
LEASED = b"L"  # the owner's token follows
COOLING = b"F"  # a refresh has just failed: serve the old value for now
MISSING = b"M"  # the meta follows, and a line with an exception
CLAIM = b"x"  # starts the token of a lease that a `get` took, for a `set` that may never come

UNCACHEABLE = b"P"  # in place of meta: the last load could not be shared, so waiting for the next is pointless


class Found(NamedTuple):
    """The store's answer to a guarded read."""

    data: bytes | None
    ttl: int  # ms; -1 without expiry
    meta: bytes | None
    lease: bytes | None
    lease_ttl: int
    granted: bool = False  # the reader now holds the lease
    fence: int = 0  # ms until a delayed delete falls due
    epoch: bytes = b""  # of the server that answered
    tags: dict[str, bytes | None] | None = None  # their stamps, if those could be read with it

    @property
    def identity(self) -> bytes:
        """Names this entry to the store, as the one that a lease is wanted over."""
        return (self.lease or b"") if self.data is None else (self.meta or BARE)

    @property
    def holder(self) -> bytes | None:
        """The token of the load that is running."""
        lease = self.lease
        return lease[1 : 1 + TOKEN_LENGTH] if lease and lease[:1] == LEASED else None


class Origin(NamedTuple):
    """What made a value, where that says which readers it suits."""

    one_locale: bool = False  # it was made in one language or time zone, and stored under an exact key all the same
    release: str = ""  # a digest of RELEASE
    classes: str = ""  # the classes of its objects, with digests of their fields: see read/shapes.py

    @classmethod
    def parse(cls, text: bytes) -> Origin:
        one_locale, release, classes = text.decode().split(";")
        return cls(one_locale == "1", release, classes)


NO_ORIGIN = Origin()


class Entry:
    """A result in its stored form. Each caller decodes an object of its own from it."""

    __slots__ = ("data", "raises", "fresh_for", "life", "cost", "stamps", "epoch", "suspect", "origin", "token")

    def __init__(
        self,
        data: bytes,
        fresh_for: float,
        life: float = 0.0,
        cost: float = 0.0,
        stamps: dict[str, str] | None = None,
        raises: bool = False,
        epoch: bytes = b"",
    ) -> None:
        self.data, self.origin = data, NO_ORIGIN
        self.token = b""  # of the lease under which it was stored
        self.fresh_for = fresh_for  # seconds from when it was read; negative once stale
        self.life = life
        self.cost = cost
        self.stamps = stamps
        self.raises = raises  # `data` is no value, but a remembered exception
        self.epoch = epoch
        self.suspect = False  # a server has changed since, and may have lost its invalidation

    @classmethod
    def parse(cls, found: Found, bare_grace: float = 0.0) -> Entry | None:
        """None if nothing is stored, or nothing that this version can read."""
        data, ttl, meta, lease, lease_ttl, _, _, _, _ = found
        raises = data is None
        if data is None:
            if not lease or lease[:1] != MISSING:
                return None
            meta, _, data = lease[1:].partition(b"\n")
            ttl = lease_ttl
        left = math.inf if ttl == -1 else ttl / 1000
        if meta is None:
            return cls(data, left - bare_grace)
        try:
            version, token, life, grace, cost, stamps = meta.split(b" ", 5)
            if version != FORMAT and version != _REDIRECT_FORMAT:
                return None
            left -= int(grace) / 1000
            tags = json.loads(stamps) if stamps else None
            if tags is not None and not (type(tags) is dict and all(type(stamp) is str for stamp in tags.values())):
                return None
            token, _, origin = token.partition(b";")
            entry = cls(data, left, int(life) / 1000, int(cost) / 1000, tags, raises, token[TOKEN_LENGTH + 1 :])
            entry.token = token[:TOKEN_LENGTH]
            if origin:
                entry.origin = Origin.parse(origin)
            return entry
        except ValueError, OverflowError, RecursionError:
            return None

    @property
    def identity(self) -> bytes:
        """Tells it from every other entry that its key may hold."""
        return self.token or hashlib.sha1(self.data, usedforsecurity=False).hexdigest().encode()

    def meta(self, token: bytes, grace: float) -> bytes:
        stamps = json.dumps(self.stamps).encode() if self.stamps else b""
        token = b"%b@%b" % (token, self.epoch) if self.epoch else token
        if self.origin is not NO_ORIGIN:
            token += f";{self.origin.one_locale:d};{self.origin.release};{self.origin.classes}".encode()
        version = _REDIRECT_FORMAT if self.data.startswith(REDIRECT) else FORMAT
        return b"%b %b %d %d %d %b" % (version, token, self.life * 1000, grace * 1000, self.cost * 1000, stamps)

    def as_found(self, meta: bytes, ms: int | None, epoch: bytes) -> Found:
        """What the store answers once this is in it."""
        if self.raises:
            return Found(None, -2, None, MISSING + meta + b"\n" + self.data, ms or -1, epoch=epoch)
        return Found(self.data, ms or -1, meta, None, 0, epoch=epoch)

    def refresh_ahead(self, hot: bool, lead: float | None = None) -> float:
        """How long before it goes stale one caller should load it again: time enough for three loads."""
        if lead == math.inf:
            return lead
        if self.raises:
            return 0.0
        ahead = 3 * self.cost + min(self.life / 50, 1.0)
        if lead is not None:  # ahead of every visitor, but not so far that each keeper would refresh it in turn
            return min(ahead + lead + self.life / 5, max(0.8 * self.life, lead))
        return min(max(ahead, self.life / 10) if hot else ahead, 0.75 * self.life)
