"""Wires the read path together. Functions, keys and pages all use it in the same three steps:

value = engine.local.get(full_key, audience)
if value is MISS:
    value = (await engine.read(io, engine.request(...))).get()
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import partial

from cacheguard.config.codecs import Codec
from cacheguard.config.policies import Policies
from cacheguard.errors import StoreDown
from cacheguard.read.background import Background
from cacheguard.read.followed import FollowedTables
from cacheguard.read.leases import Leases
from cacheguard.read.limits import Limits
from cacheguard.read.local import LocalTier
from cacheguard.read.outage import Outage
from cacheguard.read.path import Reader
from cacheguard.read.request import Request, Result
from cacheguard.read.resolver import Resolver
from cacheguard.read.stamps import Revisions, Stamps
from cacheguard.read.watchdog import Watchdog
from cacheguard.read.writes import Writer
from cacheguard.runtime.counters import Counters
from cacheguard.runtime.host import Host
from cacheguard.runtime.io import IO
from cacheguard.runtime.threads import Clock
from cacheguard.stores.base import Store
from cacheguard.stores.keys import OURS, digest, escape_glob


class Engine:
    def __init__(
        self, store: Store, host: Host, clock: Clock, policies: Policies, codec: Codec, namespace: str,
        make_key: Callable[[str], str], local_bytes: int, outage_loads: int, revisions: Callable[[Watchdog], Revisions],
        release: str, replica_lag: float,
    ) -> None:  # fmt: skip
        self.store, self.host, self.clock, self.policies, self.codec = store, host, clock, policies, codec
        self.namespace, self.make_key, self.replica_lag = namespace, make_key, replica_lag
        self.own_keys: Callable[[], tuple[str, Callable[[str], object]]] = lambda: (
            f"{escape_glob(make_key(''))}*",
            bool,
        )
        self.release = digest(release)[:12] if release else ""
        # Anything but a fixed prefix may put the caller's tenant into a key.
        self.tenant = None if isinstance(getattr(make_key, "__self__", None), str) else partial(make_key, "tenant")
        self.counters, self.leases, self.background = Counters(), Leases(clock), Background(host, self.tenant)
        self.local, self.outage = LocalTier(local_bytes, self.counters, store), Outage(store, clock, outage_loads)
        self.limits, self.followed = Limits(self.outage, self.leases, host), FollowedTables(store, namespace)
        self.stamps = Stamps(store, revisions(self.leases.watchdog), self.followed)
        self.resolver = Resolver(policies, codec, host, self.counters, clock, namespace)
        self.reader = Reader(
            store, host, self.counters, self.local, self.leases, self.stamps, self.limits, self.outage, self.background,
            self.release,
        )  # fmt: skip
        self.writer, self.request, self.read = Writer(self.reader), self.resolver.request, self.reader.read
        store.events.on_wake = self.outage.store.events.on_wake = self.leases.flights.wake
        store.events.has_waiters = self.leases.flights.has_waiters
        store.events.on_flush, store.events.on_recovery = self.local.clear, self.outage.store.clear

    def full_key(self, key: str) -> str:
        full = self.make_key(key if type(key) is str else as_text(key))
        if full.startswith(OURS):
            raise ValueError(f"Keys that start with {OURS} are cacheguard's own.")
        return full

    async def invalidate_tags(self, io: IO, tags: Iterable[str], kind: str = "tag") -> None:
        await self.writer.invalidate(io, [self.resolver.tag_key(as_text(tag), kind) for tag in tags])

    async def warm(self, io: IO, request: Request, lead: float | None) -> Result:
        """Read on behalf of a warm-up. With a `lead`, also refresh what is nearly due, or whose period has come."""
        every, turn, result = request.source.policy.refresh_every, f"{OURS}refreshed:{digest(request.key)}", None
        our_turn = False
        with contextlib.suppress(StoreDown):
            if every and await self.store.remember(io, turn, b"1", int(every * 1000) + 1, only_new=True):
                our_turn = lead is not None
        try:
            result = await self.read(io, request._replace(purpose="warm", lead=math.inf if our_turn else lead))
            return result
        finally:
            if our_turn and not (result and result.stored):  # the next pass tries again
                await self.store.invalidate(io, [turn])

    def close(self) -> None:
        self.followed.close()
        self.leases.watchdog.stop()
        self.background.stop()
        self.local.clear()
        self.store.close()


def as_text(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A key or tag must be text, not {type(key).__name__}.")
    return key
