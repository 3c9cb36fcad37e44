"""The read path, top to bottom. Its callers have already tried the local tier.

    checks and filters -> the store -> a value that is good enough: serve it
                                    -> another's lease: wait, and look again
                                    -> our own lease: limits -> load -> store if the lease stands -> wake the waiters

A caller asks the store before it waits for anybody, and a result is stored only under a lease that no write has
revoked. That is why an invalidation always wins. While Redis is away, the same path runs on the outage's store.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple, Protocol

from cacheguard.config.policy import NO_FALLBACK
from cacheguard.errors import SerializationError, StoreDown, TooManyMisses, Unavailable
from cacheguard.read.background import Background
from cacheguard.read.batch import Batch
from cacheguard.read.encoding import Held, NotOurException, decode, encode
from cacheguard.read.flights import ReadBatcher
from cacheguard.read.leases import (
    Lease,
    Leases,
    enter_load,
    holding,
    lifetime,
    note_entry,
    note_unstored,
    running_loads,
    token_for,
)
from cacheguard.read.limits import Limits
from cacheguard.read.local import LocalTier
from cacheguard.read.outage import Outage
from cacheguard.read.request import MISS, RELEASE, USER, Outcome, Request, Result, Unshared
from cacheguard.read.shapes import as_text, as_they_are_now
from cacheguard.read.stamps import Stamps
from cacheguard.read.transactions import hidden, joined, uncommitted
from cacheguard.read.variants import (
    REDIRECTED,
    Redirect,
    accepts,
    beside,
    follow,
    for_redirect,
    for_user,
    plan_variant,
    users_redirect,
)
from cacheguard.read.waits import Next, instead_of_waiting, wait_for
from cacheguard.runtime import tracing
from cacheguard.runtime.counters import Counters, Tally
from cacheguard.runtime.host import Host
from cacheguard.runtime.interruptions import is_interruption, reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import PerProcess
from cacheguard.runtime.threads import ThrottledLog
from cacheguard.stores.base import Mode, Store
from cacheguard.stores.entry import COOLING, Entry, Found
from cacheguard.stores.keys import shown_key

_DENIED = Result(None, "denied")
_COOL_FOR = 1.0  # seconds after a failed refresh in which nobody tries again


class Screen(Protocol):
    """Checks a request's arguments: filters/screen.py."""

    async def check(self, io: IO, request: Request) -> Sequence[Any] | None:
        """None if there is no such thing. A few denials are returned instead, for the source to verify."""

    async def correct(self, io: IO, request: Request, denials: Sequence[Any], result: Result) -> None: ...


class Unloaded(NamedTuple):
    """The value of a miss whose caller computes it, and hands it to `Read.finish`."""

    read: Read
    lease: Lease


class Reader(PerProcess):
    """What all reads share."""

    screen: Screen

    def __init__(
        self, store: Store, host: Host, counters: Counters, local: LocalTier, leases: Leases, stamps: Stamps,
        limits: Limits, outage: Outage, background: Background, release: str,
    ) -> None:  # fmt: skip
        self.store, self.host, self.counters, self.local, self.leases = store, host, counters, local, leases
        self.stamps, self.limits, self.outage, self.background = stamps, limits, outage, background
        self.release, self.started = release, monotonic()
        self.batcher, self.log = ReadBatcher(), ThrottledLog()
        self.on_first_use: Callable[[], None] = lambda: None
        super().__init__()

    def _start_afresh(self) -> None:
        self.is_in_use = False

    def note_use(self) -> None:
        with contextlib.suppress(RuntimeError):  # the system has no thread to spare. The next use tries again
            self.on_first_use()
            self.is_in_use = True

    async def read(self, io: IO, request: Request) -> Result:
        """Check the arguments, read the key, and go on to the caller's variant if the key only points to those."""
        denials: Sequence[object] | None = ()
        if request.checks and (denials := await self.screen.check(io, request)) is None:
            return _DENIED if (value := request.load.not_found(request.source)) is None else Result(value, "denied")
        if request.source.policy.scope == "user":
            request = await for_user(io, self.host, request)
        while True:
            if request.key in self.local.copies and (known := self._local(request, REDIRECTED)) is not MISS:
                result = Result(known, "hit")
            else:
                read = Read(self, io, request)
                read.verifies_denial = bool(denials)
                try:
                    found = await read.find()
                    result = found if isinstance(found, Result) else await read.load(found)
                except BaseException:
                    read.clean_up()
                    raise
            if type(result.value) is not Redirect:
                if denials:
                    await self.screen.correct(io, request, denials, result)
                return result
            request = await follow(io, self.host, request, result.value)
            try:
                if (value := self._local(request)) is not MISS:
                    return Result(value, "hit")
            except request.source.missing as error:
                return Result(error, "hit", raises=True)

    def _local(self, request: Request, kind: str = "") -> object:
        return self.local.get(request.key, request.audience + kind) if request.purpose == "read" else MISS


class Read:
    """One caller's way through the path. Whoever starts it calls `clean_up` if it raises."""

    lease: Lease | None = None
    old: Held | None = None  # the entry that is due, to serve if there is no better
    tally: Tally | None = None
    waited = verifies_denial = False
    in_outage = False  # a breaker is open. A single failed call also leads to the outage's store, without this
    _before_us: tuple[bytes, ...] = ()  # the load that we first met, and the entry beside it. All others began after us
    _unsure = False  # the store may have granted a lease that is not yet recorded in `self.lease`

    def __init__(self, reader: Reader, io: IO, request: Request) -> None:
        self.reader, self.io, self.request, self.store = reader, io, request, reader.store
        self.token = token_for(request)
        self.began = self.asked_at = monotonic()

    # Finding a value, or the right to load it

    async def find(self) -> Result | Lease:
        reader, request = self.reader, self.request
        if not reader.is_in_use:
            reader.note_use()
        is_query = request.load.is_query
        self.tally = Tally() if is_query else reader.counters.keys.count(request.key, 1)
        # A transaction that has written may use what others stored, unless it has changed what that rests on.
        has_changes = uncommitted()
        if request.purpose == "alone" or (joined.get() and hidden((request.key, *request.tags))):
            return self._load_alone()
        only_peeks = request.purpose == "peek" or (has_changes and not is_query)
        mode: Mode = "peek" if only_peeks else "steal" if request.purpose == "refresh" else "need"  # see stores/base.py
        try:
            return await self._search(mode)
        except StoreDown as down:
            self._change_token()
            request.source.counts.outage_reads += 1
            self.store, self.in_outage, self.old = reader.outage.store, down.outage, None
            self.request = reader.outage.adapt(request, down)
            # The outage's store knows nothing of other processes' updates, so it cannot serve a strong key.
            return self._load_alone() if has_changes or request.source.policy.strong else await self._search(mode)

    async def _search(self, first_mode: Mode) -> Result | Lease:
        reader, request, policy = self.reader, self.request, self.request.source.policy
        batched = first_mode == "need" and self.store is reader.store and not self.io.is_batch
        found = await (reader.batcher.ask(self.io, request.key, self) if batched else self.ask(first_mode, b""))
        while not found.granted:
            mode: Mode = "need"
            self.old = held = await self._open(found)
            if held:
                entry = held.entry
                # A load around us would inherit what little life is left, so then it is refreshed as a hot key is.
                is_hot = reader.local.pinned(request.key) or bool(holding.get() and running_loads())
                margin = 0 if self.waited else entry.refresh_ahead(is_hot, request.lead)
                if entry.fresh_for > margin:  # a hit
                    reader.local.keep(self.store, request, held, found.lease)
                    return self._serve(held)
                if found.lease == COOLING and entry.fresh_for > -policy.grace:
                    return self._serve(held)  # a refresh has just failed
                if entry.suspect:
                    if first_mode != "peek" and not found.holder and reader.outage.excuses_suspect(request):
                        return self._serve(held)
                elif entry.fresh_for > -policy.stale:  # good enough while one caller refreshes it
                    if found.holder or first_mode == "peek":
                        return self._serve(held)
                    mode = "try"
            if first_mode == "peek":
                return self._load_alone()
            if found.holder:
                outcome = await self._meet(found)
                if isinstance(outcome, Found):
                    found = outcome
                    continue
                if isinstance(outcome, Exception):
                    self._count("collapsed")
                    return await self._without_load(outcome)
                if outcome is Next.LOAD_BESIDE:
                    return await self._borrow(found) if request.purpose == "claim" else self._load_alone()
                mode = "oust" if outcome is Next.OUST else mode
            found = await self.ask(mode, found.identity)
        return await self._use_lease(found)  # a miss

    async def ask(self, mode: Mode, over: bytes, again: bool = True) -> Found:
        self.asked_at, self._unsure, asking = monotonic(), mode != "peek", self.reader.leases.asking
        asking[self.token] = threading.get_ident()
        try:
            request = self.request
            found = await self.store.read(
                self.io, request.key, mode, self.token, request.source.policy.lease_ms, over, request.tags
            )
        except StoreDown as down:
            self._unsure &= down.sent
            if not (down.broken and again):
                raise
            self._change_token()
            return await self.ask(mode, over, again=False)
        if not found.granted:
            self._unsure = False
            del asking[self.token]
        return found

    async def _open(self, found: Found) -> Held | None:
        """The entry and its value, if it still counts and can be read."""
        request, policy, stamps = self.request, self.request.source.policy, self.reader.stamps
        # A value without meta may have lost it to eviction. It must not pass for fresh longer than `stale` allows.
        entry = Entry.parse(found, policy.grace - policy.stale)
        if entry is None or (entry.origin.one_locale and request.may_vary):
            return None
        if entry.stamps or request.tags or policy.strong or request.source.live:
            # A load that began after we arrived is as new as our own would be, whatever has been written since.
            is_ours = bool(self._before_us and entry.token) and entry.token not in self._before_us and not uncommitted()
            if not await stamps.stand(self.io, self.store, request, entry, is_ours, found.tags):
                return None
        if entry.stamps or entry.epoch != found.epoch:
            if await stamps.is_suspect(self.io, self.store, request, entry, found.epoch):
                entry.suspect, entry.fresh_for = True, min(entry.fresh_for, 0.0)
        if entry.origin.release != self.reader.release and entry.token:
            return self._beside(entry, self.reader.release)
        try:
            value = decode(request.source, entry)
        except NotOurException:
            return None
        except Exception as error:
            reraise_interruption(error)
            message = "A stored value of %s cannot be read, and is loaded again: %r"
            self.reader.log.warn(f"decode {request.source.name}", message, request.source.name, error)
            return None
        if entry.origin.classes and (classes := as_they_are_now(entry.origin.classes)) != entry.origin.classes:
            return self._beside(entry, classes)
        if (request.user or type(value) is Redirect) and not accepts(request, value):
            return None
        return Held(entry, value, self.asked_at)

    def _beside(self, entry: Entry, ours: str) -> Held | None:
        """Another release made it. If that one may still be running, the two must not keep replacing each other."""
        is_recent = entry.life - entry.fresh_for < monotonic() - self.reader.started
        if is_recent and entry.fresh_for > 0 and RELEASE not in self.request.agreed:
            return Held(entry, beside(entry, ours), self.asked_at)
        return None

    async def _meet(self, found: Found) -> Found | Exception | Next:
        """Another load holds the lease."""
        if isinstance(self.io, Batch):
            if not await self.io.may_wait(lambda: self.reader.leases.flights.abandon(self.request.key, self)):
                return Next.LOAD_BESIDE
        if step := await instead_of_waiting(self.io, self.reader.leases, self, found):
            return step
        self.request.source.counts.waits += not self.waited
        if not self.waited:
            self.waited, present = True, Entry.parse(found)
            self._before_us = (found.holder or b"", present.token if present else b"")
        with self._span("wait"):
            return await wait_for(self.io, self.reader.leases.flights, self, found)

    def _span(self, name: str) -> contextlib.AbstractContextManager[object]:
        if self.io.is_batch or not tracing.is_recording():
            return tracing.NO_SPAN
        request = self.request
        given = {
            "source": request.source.name,
            "policy": request.source.policy.name,
            "key": shown_key(request.key)[:200],
        }
        return tracing.span(f"cacheguard {name}", {f"cacheguard.{each}": text for each, text in given.items()})

    async def _use_lease(self, found: Found) -> Result | Lease:
        reader, request, policy = self.reader, self.request, self.request.source.policy
        request.source.counts.leases += 1
        lease = await self._hold(found)
        old = self.old = None if found.data is None else self.old  # it may have been deleted since we read it
        if lease.context and request.purpose != "refresh":  # a user's read: no user should wait for another's load
            standing = old.value if old and not old.entry.suspect and self.store is reader.store else None
            return await self._store_redirect(lease, users_redirect(lease, standing))
        if old and old.entry.suspect:
            if not reader.outage.take_slot(request, lease):
                await reader.leases.end(self.io, lease, "release")
                return self._serve(old)
        elif old and policy.background and request.purpose == "read" and old.entry.fresh_for > -policy.stale:
            if lease.token and self._load_in_background(lease, old):
                return self._serve(old)
        self._count("miss")
        return lease

    async def _hold(self, found: Found) -> Lease:
        """Take up the lease that was granted, and record what stands before the load begins."""
        leases, request = self.reader.leases, self.request
        self.lease = lease = Lease(self.store, request, self.token)
        self._unsure, lease.is_write = False, request.purpose == "refresh"
        lease.fence = self.asked_at + found.fence / 1000 if found.fence else None
        leases.hold(lease)
        if lease.watches:
            self.reader.host.watch_locale()
        try:
            if await self.reader.stamps.record(self.io, lease, request, found.epoch):
                return lease
        except StoreDown:
            leases.abandon(lease)
            raise
        await leases.end(self.io, lease, "release")  # a strong key is being updated
        self.lease = Lease(self.store, request, None)
        return self.lease

    async def _borrow(self, found: Found) -> Lease:
        """A claim that stops waiting stores under the holder's lease, so that an invalidation still wins."""
        lease = Lease(self.store, self.request, found.holder)
        await self.reader.stamps.record(self.io, lease, self.request, found.epoch)
        self._count("miss")
        return lease

    def _load_alone(self) -> Lease:
        if self.request.purpose != "peek":
            self._count("miss")
        self.lease = Lease(self.store, self.request, None)
        return self.lease

    def _load_in_background(self, lease: Lease, old: Held) -> bool:
        request = self.request
        # A background thread cannot be given the caller's user, and in some frameworks not their language.
        in_locale = self.reader.host.keep_locale() if request.agreed else contextlib.nullcontext
        if request.user or type(old.value) is Redirect or not in_locale:
            return False
        if not request.url and not self.reader.background.makes_same_keys():  # a page's replay checks its own key
            return False
        if not (detached := request.load.detached(self.io, old.value)):
            return False
        twin = Read(self.reader, detached[1], request._replace(load=detached[0], purpose="warm", checks=()))
        twin.old, twin.tally, twin.lease = old, self.tally, lease

        async def refresh() -> None:
            try:
                # The lease has ended if this runs a second time, after its task was cancelled.
                with in_locale():
                    await (self.reader.read(twin.io, twin.request) if lease.ended else twin.load(lease))
            except Exception as error:
                if not isinstance(error, Unshared | Unavailable):
                    self._log_failure(error)

        if not twin.io.is_async:
            lease.leave_thread()
        if started := self.reader.background.start(twin.io, refresh):
            self.lease = None
        return started

    def _serve(self, held: Held, error: Exception | None = None) -> Result:
        entry, value = held.entry, held.value
        fresh_for = entry.fresh_for - (monotonic() - held.read_at) if error else entry.fresh_for
        outcome: Outcome = "collapsed" if self.waited and not error else "hit" if fresh_for > 0 else "stale"
        if not error and type(value) is not Redirect:
            self._count(outcome)
            if entry.raises or self.request.load.is_missing(value):
                self.request.source.counts.missing += 1
        if holding.get():
            until = monotonic() + (fresh_for if fresh_for > 0 else _COOL_FOR)
            key = None if self.request.load.is_query else self.request.key
            note_entry(self.store, key, entry.identity, entry.stamps, until)
        age = entry.life - fresh_for if entry.life else None
        return Result(value, outcome, entry.raises, fresh_for, False, bool(error), error, self.in_outage, False, age)

    # Loading and storing

    async def load(self, lease: Lease) -> Result:
        if self.request.purpose in ("claim", "peek"):
            if isinstance(self.io, Batch) and lease.flight:
                self.io.holds_claims = True
            return Result(Unloaded(self, lease), "miss")
        try:
            try:
                value, raises = await self.request.load.run(self, lease)
            except Exception as error:
                if is_interruption(error):
                    raise
                return await self._failed(lease, error)
            return await self.store_result(lease, value, raises, keep_copy=True)
        finally:
            if not lease.ended:
                await self.reader.leases.end(self.io, lease, "release")

    async def finish(self, io: IO, lease: Lease, value: object, ttl: float | None) -> bool:
        """Store what the caller of a claim has computed."""
        self.io, self.request = io, self.request._replace(ttl=ttl)
        try:
            return (await self.store_result(lease, value)).stored
        except BaseException:
            self.clean_up()
            raise

    async def call_source(self, lease: Lease) -> tuple[object, bool]:
        """What the source gave, and whether that is a "not found" exception."""
        reader, request, source = self.reader, self.request, self.request.source
        capped = self.store is not reader.store or bool(self.old and self.old.entry.suspect)
        capped &= request.load.asks_source
        limited = capped or source.policy.has_limits
        trial = limited and await reader.limits.enter(self.io, request, lease, capped, refreshes=bool(self.old))
        began, failed, outer = monotonic(), None, enter_load(lease)
        try:
            with self._span("load"):
                try:
                    answer = await request.load.call(self.io, request), False
                except source.missing as error:
                    answer = error, True
            failed = False
            return answer
        except Exception as error:
            if not is_interruption(error):
                failed = error.failed if isinstance(error, Unshared) else not isinstance(error, TooManyMisses)
            if failed:
                cause = error.__cause__ if isinstance(error, Unshared) else error
                source.counts.note_reason(type(cause).__name__ if cause else "a status of 5xx")
            raise
        finally:
            holding.reset(outer)
            seconds = monotonic() - began
            reader.counters.note_load(source.counts, self.tally, seconds, bool(failed), source.name, request.key)
            if source.breaker and failed is not None:
                source.breaker.record(seconds, failed, trial)
            if limited:
                await reader.limits.leave(self.io, lease)

    async def store_result(self, lease: Lease, value: object, raises: bool = False, keep_copy: bool = False) -> Result:
        """A lost lease or a dead store never fails the caller."""
        reader, request = self.reader, self.request
        with enter_load(lease):  # a QuerySet runs its query, and reads the time zone, when it is pickled
            entry, value = encode(request.source, value, raises)
        # A query's load knows exactly which tables it has read, and has checked those itself.
        saw_uncommitted = (lease.made_from and lease.made_from.saw_uncommitted) or (joined.get() and uncommitted())
        if saw_uncommitted and not request.load.is_query:
            return await self._unshared(lease, value, raises)
        if lease.context and lease.token and type(value) is not Redirect:
            if request.may_vary or USER in lease.context:
                return await self._store_variant(lease, value, raises)
            entry.origin = entry.origin._replace(one_locale=True)  # its caller chose the exact key
        missing = raises or (type(value) is not Redirect and request.load.is_missing(value))
        request.source.counts.missing += missing and keep_copy
        if request.load.for_page:
            request = request._replace(max_life=min(request.max_life, max(request.load.longest_life(value), 0.001)))
        stored_at, (life, grace) = monotonic(), lifetime(request, lease, missing)
        made_from = lease.made_from
        overtaken = bool(made_from and made_from.until < stored_at + 0.002)
        if missing and (self.verifies_denial or not reader.leases.missing_quota.take(life)):
            life = 0.0
        if lease.token and (request.tags or made_from):
            if made_from:
                made_from.overtaken |= overtaken
            overtaken = not await reader.stamps.complete(self.io, lease, request, life + grace)
        if overtaken and made_from and any(moment.at < lease.began for moment in made_from.marks.values()):
            return await self._unshared(lease, value, raises)  # its snapshot is older than those who wait for it
        if made_from and made_from.classes:
            entry.origin = entry.origin._replace(classes=as_text(made_from.classes))
        if reader.release:
            entry.origin = entry.origin._replace(release=reader.release)
        stored = await reader.leases.store(self.io, lease, entry, life, grace, overtaken)
        if not stored and lease.token and life:
            request.source.counts.lost_leases += 1
        if stored and keep_copy and not raises:
            reader.local.keep(self.store, request, Held(entry, value, stored_at), None)
        if holding.get() and (keep_copy or not lease.is_write):
            self._pass_up(entry if stored else None, stored_at + life)
        return Result(value, "miss", raises, life, stored, bool(self.old), None, self.in_outage, self.verifies_denial)

    def _pass_up(self, entry: Entry | None, until: float) -> None:
        if self.request.load.is_query:  # the loads around it have seen the query itself
            return
        if entry:
            note_entry(self.store, self.request.key, entry.token, entry.stamps, until)
        elif self.reader.host.caches:
            note_unstored(self.request.key, 0)

    async def _unshared(self, lease: Lease, value: object, raises: bool) -> Result:
        """Waiters that are in transactions too will likely fare the same, so they are told not to queue."""
        await self.reader.leases.end(self.io, lease, "uncacheable")
        self._pass_up(None, 0)
        return Result(value, "miss", raises, in_outage=self.in_outage)

    async def _store_variant(self, lease: Lease, value: object, raises: bool) -> Result:
        """The load read who is asking. Nobody finds its variant unless the redirect is then stored under our lease."""
        result = Result(value, "miss", raises, in_outage=self.in_outage)
        if not self.request.may_vary:
            await self.reader.leases.end(self.io, lease, "drop")
            self._pass_up(None, 0)
            return result
        redirect, request = plan_variant(self.request, lease)
        if request:
            variant = Read(self.reader, self.io, request)
            variant.store, variant.verifies_denial, variant.in_outage = self.store, self.verifies_denial, self.in_outage
            with contextlib.suppress(StoreDown):
                result = await variant.put(value, raises=raises, loaded_under=lease)
        return result._replace(stored=(await self._store_redirect(lease, redirect)).stored and result.stored)

    async def _store_redirect(self, lease: Lease, redirect: Redirect) -> Result:
        request, self.request = self.request, for_redirect(self.request)
        lease.made_from, lease.live = None, False  # each variant ends with what it was made from, and no other
        result = await self.store_result(lease, redirect, keep_copy=True)
        self.request = request
        return result

    async def put(
        self, value: object, mode: Mode = "steal", raises: bool = False, loaded_under: Lease | None = None
    ) -> Result:
        """Store a value that the caller has, beating any running load."""
        try:
            found = await self.ask(mode, b"")
            self.reader.leases.flights.wake(self.request.key)
            lease = await self._hold(found)
            # The fence is for values that a replica gave. A user's redirect leads to those of other users too.
            lease.fence, lease.is_write = lease.fence if lease.context else None, True
            if loaded_under:
                lease.began, lease.made_from = loaded_under.began, loaded_under.made_from
            return await self.store_result(lease, value, raises, keep_copy=bool(loaded_under))
        except BaseException:
            self.clean_up()
            raise

    # When there is no new value

    async def _failed(self, lease: Lease, error: Exception) -> Result:
        ending = error.ending if isinstance(error, Unshared) else "release"
        if isinstance(error, Unshared) and not error.failed:
            await self.reader.leases.end(self.io, lease, ending)
            raise error
        left, personal = self._old_lasts(), lease.context or isinstance(error, Unshared | TooManyMisses)
        cool_ms = int(min(left, _COOL_FOR) * 1000)
        if lease.context and not left and self.request.may_vary and self.request.purpose == "read":
            # Those who wait go on to their own variants, and do not fail one after another.
            await self._store_redirect(lease, plan_variant(self.request, lease)[0])
        await self.reader.leases.end(
            self.io, lease, "cool" if cool_ms else ending, None if personal else error, ms=cool_ms
        )
        return await self._without_load(error)

    async def _without_load(self, error: Exception) -> Result:
        """The load failed or was refused: the old value, else the fallback, else an error."""
        source = self.request.source
        if self.request.purpose == "refresh" or isinstance(error, TooManyMisses | SerializationError):
            raise error
        if self.old and self._old_lasts():
            self._log_failure(error)
            return self._serve(self.old, error)
        if source.policy.fallback is not NO_FALLBACK:
            self._log_failure(error)
            source.counts.fallbacks += 1
            note_unstored(self.request.key, _COOL_FOR)
            return Result(await self.io.result(self.request.load.fallback(source)), "fallback", error=error)
        if source.policy.protects_source and not isinstance(error, Unavailable | Unshared):
            self._log_failure(error)
            raise Unavailable(f"The load of {source.name} failed.") from error
        raise error

    def _old_lasts(self) -> float:
        old, grace = self.old, self.request.source.policy.grace
        return max(old.entry.fresh_for + grace - (monotonic() - old.read_at), 0.0) if old else 0.0

    def _log_failure(self, error: Exception) -> None:
        name, trace = self.request.source.name, None if isinstance(error, Unavailable) else error.__cause__ or error
        self.reader.log.warn(f"load {name}", "A load of %s gave no value: %r", name, trace or error, exc_info=trace)

    def _count(self, outcome: Outcome) -> None:
        self.request.source.counts.note_read(outcome, self.tally)

    def _change_token(self) -> None:
        """A request that failed may still arrive, and grant the old token after an invalidation."""
        self._stop_asking()
        self.token = token_for(self.request)

    def _stop_asking(self) -> None:
        self.reader.leases.asking.pop(self.token, None)
        if self._unsure:
            self.reader.leases.release_later(self.store, self.request.key, self.token)
            self._unsure = False

    def clean_up(self) -> None:
        """Let go of whatever this read still holds. A signal handler can raise anywhere, so this may run twice."""
        self._stop_asking()
        self.reader.leases.flights.abandon(self.request.key, self)
        if self.lease:
            self.reader.leases.abandon(self.lease)
