"""A shared filter of the things that exist.

The store holds the bitmap and a log of added members. Each process answers from a copy, and says "no" only when it
knows the copy to be current. In every other state, and on every error, the answer is "maybe".
"""

import contextlib
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from copy import copy as copy_object
from time import monotonic
from typing import Any

from cacheguard.config import settings
from cacheguard.config.policy import Rate
from cacheguard.errors import StoreDown, Unavailable
from cacheguard.filters.bloom import Bloom, canonical
from cacheguard.filters.build import build
from cacheguard.read.engine import Engine
from cacheguard.read.stamps import has_changed, provisional
from cacheguard.read.transactions import hidden, joined, uncommitted
from cacheguard.read.watchdog import FleetSlot
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import ASYNC, IO, SYNC, run
from cacheguard.runtime.process import PerProcess, check_fork, unforked
from cacheguard.runtime.threads import ThrottledLog, log
from cacheguard.stores.base import FilterState
from cacheguard.stores.keys import OURS, digest
from cacheguard.stores.watch import Watch

FILTER_FIELDS = ("members", "newer", "error_rate", "capacity")
CHECKED_DENIALS = Rate(10, 1.0)
_CATCH_UP = Rate(1, 1.0)
_CATCH_UP_ROWS = 10_000
_FULL = 0.8  # of its capacity
_FETCH_INLINE = 1 << 20  # bytes; a larger bitmap is fetched in the background
_REBUILD_PAUSE = 10.0
_BATCH = 500
_MAX_TENANTS = 200  # whose filters a process keeps copies of


class _Copy:
    def __init__(self, header: dict[str, Any], bloom: Bloom, position: int) -> None:
        self.header, self.bloom, self.position = header, bloom, position
        self.watch: Watch | None = None


class Filter(PerProcess):
    """Made by `guard.filter`."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        members: object,
        newer: object = None,
        error_rate: object = 0.001,
        capacity: object = 10_000,
    ) -> None:
        self.name, self._engine, self._store = name, engine, engine.store
        self._members = settings.function(f"members of the filter {name!r}", members)
        self._newer: Any = newer and settings.function(f"newer of the filter {name!r}", newer)
        self._error_rate = settings.number("error_rate", error_rate, positive=True, most=0.5)
        self._capacity = settings.count("capacity", capacity)
        self._log = ThrottledLog()
        self._by_tenant: OrderedDict[str, Filter] | None = OrderedDict() if engine.tenant else None
        self._name_keys("")
        super().__init__()

    def _name_keys(self, tenant: str) -> None:
        self._tenant, self._id = tenant, digest(f"{self._engine.namespace} {self.name}{tenant and f' {tenant}'}")
        self.key = f"{OURS}filter:{{{self._id}}}"

    def for_caller(self) -> Filter:
        """Each tenant has a filter of its own, where keys name one."""
        if self._by_tenant is None or not self._engine.tenant:
            return self
        found = self._by_tenant.pop(tenant := self._engine.tenant(), None)
        if found is None:
            found = copy_object(self)
            found._by_tenant = None
            found._name_keys(tenant)
            PerProcess.__init__(found)
        self._by_tenant[tenant] = found
        if len(self._by_tenant) > _MAX_TENANTS:
            self._by_tenant.popitem(last=False)
        return found

    def _start_afresh(self) -> None:
        self._copy: _Copy | None = None
        self._shape: tuple[str, Bloom] | None = None  # the generation that adds are hashed for
        self._not_before: dict[str, float] = {}
        self._spent: dict[str, list[float]] = defaultdict(list)
        self._spent_until: dict[str, float] = defaultdict(float)
        self._added = 0
        self.outdated_at: float | None = None  # when a row was last found that the filter did not know

    def clear(self) -> None:
        for each in (self, *(self._by_tenant or {}).values()):
            each._start_afresh()

    def add(self, *members: object) -> None:
        """Once this returns, no process denies these members."""
        run(self.for_caller().learn(SYNC, members))

    async def aadd(self, *members: object) -> None:
        await self.for_caller().learn(ASYNC, members)

    def __contains__(self, member: object) -> bool:
        """False means "certainly not". True means "maybe"."""
        return run(self.for_caller().may_contain(SYNC, member))

    def rebuild(self, progress: Callable[[int], None] | None = None, wait: bool = True) -> bool:
        """Build it anew from `members` and swap it in. A rebuild that is running may have passed the newest rows, so
        this waits for it and then builds again. Without `wait` it returns False instead."""
        if (own := self.for_caller()) is not self:
            return own.rebuild(progress, wait)
        slot, watchdog = FleetSlot(self._store, f"{OURS}rebuilding:{self._id}", 1), self._engine.leases.watchdog
        try:
            while not run(slot.take(SYNC)):
                if not wait:
                    return False
                time.sleep(0.1)
            try:
                with watchdog.keeping(slot):
                    run(self._rebuild(progress or (lambda count: None)))
            finally:
                run(slot.leave(SYNC))
        except StoreDown as error:
            raise Unavailable(f"The filter {self.name!r} cannot be rebuilt: {error}") from None
        return True

    def info(self) -> dict[str, Any]:
        """Its state, and if it is ready its size in bytes, members, capacity, fill and age in seconds."""
        if (own := self.for_caller()) is not self:
            return own.info()
        try:
            header = run(self._state(SYNC, None)).header
        except StoreDown:
            return {"name": self.name, "state": "unreachable"}
        bloom = _bloom_for(header)
        if not header or not bloom:
            return {"name": self.name, "state": "hashed differently" if header else "not built"}
        members = bloom.members_for(header["bits_set"])
        return {
            "name": self.name,
            "state": "ready",
            "bytes": bloom.size,
            "members": members,
            "capacity": header["capacity"],
            "fill": members / header["capacity"],
            "age": max(time.time() - header["built"], 0),  # only shown, so another host's clock can do no harm
        }

    async def may_contain(self, io: IO, member: object) -> bool:
        if not unforked[0]:
            check_fork()
        text, copy = canonical(member), self._copy
        # The watch is read before the bits: a sync sets bits first, and only then replaces the watch.
        current = copy and copy.watch and copy.watch.holds()
        if copy and text in copy.bloom:
            return True
        if not current:
            copy = await self._sync(io)
            if not copy or text in copy.bloom:
                return True
        assert copy
        rising = self._newer and text.isdecimal() and int(text) > copy.header["highest"]
        if rising and await self._afford(io, "catch-up", _CATCH_UP):
            return await self._catch_up(io, copy.header["highest"], text)
        return bool(joined.get()) and hidden((self.key,))  # our transaction has rows that it has yet to hear of

    async def may_check(self, io: IO) -> bool:
        """Whether a denial may go to the source all the same, to find rows that arrived behind our back."""
        return await self._afford(io, "checks", CHECKED_DENIALS)

    def is_flooded(self) -> bool:
        """This process has used up its checks. It is `may_check`'s usual answer, without a coroutine."""
        return self._spent_until["checks"] > self._engine.clock.now()

    async def found_unknown(self, io: IO, member: object) -> None:
        self.outdated_at = self._engine.clock.now()
        self._log.warn(self.key, "The filter %r did not know a real member, and is rebuilt.", self.name)
        await self.learn(io, [member])
        self._rebuild_soon()

    async def _afford(self, io: IO, what: str, rate: Rate) -> bool:
        # This process's own count comes first, so that a flood causes no I/O.
        now, spent = self._engine.clock.now(), self._spent[what]
        if self._spent_until[what] > now:
            return False
        spent[:] = [*spent, now][-rate.amount :]
        self._spent_until[what] = spent[0] + rate.seconds if len(spent) == rate.amount else 0.0
        return not await self._engine.limits.spend(io, f"{OURS}{what}:{self._id}", rate)

    async def _catch_up(self, io: IO, highest: int, wanted: str) -> bool:
        def fetch() -> list[Any]:
            with self._engine.host.background() if io.is_async else contextlib.nullcontext():
                self._require_tenant()
                return list(itertools.islice(self._newer(highest), _CATCH_UP_ROWS))

        try:
            rows = await io.blocking(fetch)
        except Exception as error:
            reraise_interruption(error)
            self._log.warn(f"newer {self.key}", "The filter %r could not catch up: %r", self.name, error)
            return True
        # Rows that only our transaction can see must not move the mark past rows that others have yet to commit.
        await self.learn(io, rows, None if uncommitted() or not rows else max(map(int, rows)))
        return len(rows) == _CATCH_UP_ROWS or wanted in map(canonical, rows)

    async def learn(self, io: IO, members: Iterable[object], highest: int | None = None) -> None:
        check_fork()
        texts = [canonical(member) for member in members]
        try:
            for start in range(0, len(texts), _BATCH):
                await self._add_batch(
                    io, texts[start : start + _BATCH], highest if start + _BATCH >= len(texts) else None
                )
        except BaseException as error:
            # The filter must not outlive a member that it missed. This is sent as soon as Redis answers.
            self._copy = None
            await self._store.invalidate(io, [self.key])
            if isinstance(error, StoreDown):
                return
            raise
        self._added += len(texts)
        if self._added >= 200:  # look at its fill now and then, even if nothing is ever denied here
            self._added = 0
            with contextlib.suppress(StoreDown):
                if (state := await self._state(io, None)).header:
                    self._judge(state)

    async def _add_batch(self, io: IO, texts: list[str], highest: int | None) -> None:
        for _ in range(5):
            generation, bloom = self._shape or ("", None)
            bits = [bit for text in texts for bit in bloom.positions(text)] if bloom else []
            if await self._store.filter_add(io, self.key, generation, texts, bits, highest):
                return
            header = (await self._store.filter_state(io, self.key, None)).header
            if header and (bloom := _bloom_for(header)):
                self._shape = (header["generation"], bloom)
        raise StoreDown("the filter was hashed differently")

    async def _state(self, io: IO, position: int | None) -> FilterState:
        """A filter from before its server changed may lack members, so it counts as absent."""
        state = await self._store.filter_state(io, self.key, position)
        if state.header:
            epoch = provisional(self._store, *await self._store.epochs(io, [self.key]))
            if has_changed(str(state.header.get("epoch", "")).encode(), epoch):
                return state._replace(header=None)
        return state

    async def _sync(self, io: IO) -> _Copy | None:
        """A current copy, if there can be one now."""
        copy, now = self._copy, self._engine.clock.now()
        if not copy and now < self._not_before.get("sync", 0):
            return None
        try:
            state = await self._state(io, copy.position if copy else None)
            if copy and self._advance(copy, state):
                self._judge(state, copy.bloom)
                return copy
            self._copy, self._not_before["sync"] = None, now + 0.5
            if bloom := self._judge(state):
                if bloom.size <= _FETCH_INLINE:
                    return await self._fetch(io, state, bloom)
                self._not_before["sync"] = now + 5
                self._engine.background.call(lambda: run(self._fetch(SYNC, state, bloom)))
        except StoreDown:
            pass
        return None

    async def _fetch(self, io: IO, state: FilterState, bloom: Bloom) -> _Copy | None:
        assert state.header
        copy = _Copy(state.header, bloom, state.position)
        with contextlib.suppress(StoreDown):
            bloom.bits.frombytes(await self._store.filter_bitmap(io, self.key, bloom.size))
            # Asking again shows a swap or an eviction that happened meanwhile, and brings what was added.
            latest = await self._state(io, state.position)
            if len(bloom.bits) == bloom.size * 8 and self._advance(copy, latest):
                self._copy, self._not_before["sync"] = copy, 0
                return copy
        return None

    def _advance(self, copy: _Copy, state: FilterState) -> bool:
        if not state.header or state.header["generation"] != copy.header["generation"] or state.added is None:
            return False
        for member in state.added:
            copy.bloom.add(member)
        copy.header, copy.position = state.header, max(copy.position, state.position)
        copy.watch = self._store.watch(f"{self.key}:stamp", state.stamp, shared=True)
        return True

    def _judge(self, state: FilterState, bloom: Bloom | None = None) -> Bloom | None:
        """The stored filter's shape, if we can use it. Starts a rebuild if we cannot, or if it is getting full."""
        header = state.header
        bloom = bloom or _bloom_for(header)
        # Without an epoch it is from 0.1.0, and a restart that lost members would go unnoticed.
        if (
            not header
            or not bloom
            or "epoch" not in header
            or bloom.members_for(header["bits_set"]) > _FULL * header["capacity"]
        ):
            self._rebuild_soon()
        return bloom

    def _rebuild_soon(self) -> None:
        now = self._engine.clock.now()
        if now < self._not_before.get("rebuild", 0):
            return
        self._not_before["rebuild"] = now + 1

        def rebuild() -> None:
            resting, began, ran = f"{OURS}rebuilt:{self._id}", monotonic(), True
            try:
                self._require_tenant()
                epoch = provisional(self._store, *run(self._store.epochs(SYNC, [self.key])))
                resting += epoch.decode()  # a rest that was earned on another server does not count
                if run(self._store.recall(SYNC, [resting]))[0]:
                    return
                try:
                    ran = self.rebuild(wait=False)
                finally:
                    if ran:  # a long scan of the source earns a long rest, and so does one that failed
                        pause = _REBUILD_PAUSE + 10 * (monotonic() - began)
                        run(self._store.remember(SYNC, resting, b"1", int(pause * 1000)))
            except (StoreDown, Unavailable) as error:
                log.warning("The filter %r was not rebuilt: %s", self.name, error)

        self._engine.background.call(rebuild)

    def _require_tenant(self) -> None:
        """Another thread would read another tenant's rows."""
        with contextlib.suppress(Exception):  # a key function may refuse to work without a tenant
            if not self._engine.tenant or self._engine.tenant() == self._tenant:
                return
        self._not_before["rebuild"] = self._engine.clock.now() + 600
        raise Unavailable("Only the tenant's own code can read its rows: run `cacheguard filters --rebuild` for it.")

    async def _rebuild(self, progress: Callable[[int], None]) -> None:
        capacity = max(self._capacity, 2 * self.info().get("members", 0))
        built = await build(self._store, self.key, self._members, capacity, self._error_rate, progress)
        self._copy, self._not_before["sync"] = _Copy(*built), 0


def _bloom_for(header: dict[str, Any] | None) -> Bloom | None:
    """An empty Bloom of the stored shape, if this process hashes as its builder did."""
    try:
        bloom = header and Bloom(header["slices"], header["slice_bits"])
        sound = header and bloom and {"generation", "capacity", "built"} <= header.keys()
        return bloom if sound and header and bloom and bloom.scheme == header["scheme"] else None
    except KeyError, TypeError, ValueError, ArithmeticError:
        return None
