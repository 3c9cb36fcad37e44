"""Code that gets, computes and sets: the `get` that misses claims the lease, and the `set` stores under it."""

import contextlib
import math
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from cacheguard.errors import Unavailable
from cacheguard.read.batch import MAX_KEYS, Batch
from cacheguard.read.encoding import encode
from cacheguard.read.engine import Engine
from cacheguard.read.leases import Lease, enter_load
from cacheguard.read.path import Unloaded
from cacheguard.read.request import MISS, VERBATIM, Load, Request, Result
from cacheguard.read.resolver import FROM_POLICY
from cacheguard.read.transactions import uncommitted
from cacheguard.runtime.io import IO, SYNC, run
from cacheguard.stores.base import LINGER_MS, Ending

_MAX_CLAIMS = 1000
_SLOT = "cacheguard.slot"


class KeyRules(NamedTuple):
    """What a framework knows of its own keys, by their prefixes."""

    renders: Mapping[str, str] = {}  # protected without a rule in KEYS, under these names
    sessions: tuple[str, ...] = ()  # always plain
    pointers: tuple[str, ...] = ()  # such a value points at a second one, and is stored only after it


class _ComputedByCaller(Load):
    may_be_unshared = True  # the `set` may never come


class _ByFramework(_ComputedByCaller):
    def is_missing(self, value: Any) -> bool:
        return False  # it stores None only where the site has asked for that


_BY_CALLER, _BY_FRAMEWORK = _ComputedByCaller(list), _ByFramework(list)


def _let_go(results: Iterable[Any]) -> None:
    for result in results:
        if type(result) is Result and type(result.value) is Unloaded:
            result.value.read.clean_up()


class _Claim:
    value: object = MISS  # of a pointer that has been set, and is held back
    watcher: Lease | None = None  # notes what the caller reads, where `lease` is borrowed

    def __init__(self, miss: Unloaded) -> None:
        self.read, self.lease, self.ttl = miss.read, miss.lease, miss.read.request.ttl

    async def store(self, io: IO, value: object) -> bool:
        if self.watcher:
            self._end_watch(self.watcher)
            self.lease.context, self.lease.made_from = self.watcher.context, self.watcher.made_from
        return await self.read.finish(io, self.lease, value, self.ttl)

    async def end(self, io: IO, how: Ending) -> None:
        if self.watcher:  # the lease is its holder's to end
            self._end_watch(self.watcher)
        elif self.lease.claimed:
            # Where a `set` is sure to come, its absence is a failure, which says little of the next load.
            is_brief = how == "cool" or self.read.request.patience == math.inf
            await self.read.reader.leases.end(io, self.lease, how, ms=1000 if is_brief else None)

    def _end_watch(self, watcher: Lease) -> None:
        watcher.ended = True
        self.read.reader.leases.free_slots(watcher)


class _Lapse:
    """Frees the slot of a claim whose request outlasts `load_timeout`, as a stream may."""

    def __init__(self, lease: Lease, free: Callable[[Lease], None]) -> None:
        self._lease, self._free, self.renewed_at = lease, free, monotonic()

    async def renew(self, io: IO) -> bool:
        if is_over := self._lease.ended or monotonic() > self._lease.ends:
            self._free(self._lease)
        return not is_over


async def _together(io: IO, steps: Sequence[Callable[[IO], Coroutine[Any, Any, object]]]) -> None:
    if len(steps) == 1 or io.is_batch:
        for step in steps:
            await step(io)
    elif steps:
        batch = Batch(io)
        await batch.run([step(batch) for step in steps])


class OpenClaims:
    """The claims of one request, or of a thread or task outside any."""

    def __init__(self, in_request: bool) -> None:
        self.in_request = in_request
        self.by_key: dict[str, _Claim] = {}

    def end(self) -> None:
        if self.by_key:
            run(self.end_some(SYNC, list(self.by_key)))

    async def end_some(self, io: IO, keys: Sequence[str]) -> None:
        claims = list(map(self.by_key.pop, keys))
        unset = [claim for claim in claims if claim.value is MISS]
        await _together(io, [partial(claim.end, how="cool" if claim.read.old else "uncacheable") for claim in unset])
        for claim in claims:
            if claim.value is not MISS:
                await claim.store(io, claim.value)


class Claims:
    def __init__(self, engine: Engine, current: Callable[[], OpenClaims], rules: KeyRules) -> None:
        self._engine, self._current, self._rules = engine, current, rules
        patterns = [f"{re.escape(prefix)}.*" for prefix in rules.renders]
        patterns += [re.sub(r"\(\?P<\w+>", "(?:", rule.regex.pattern) for rule in engine.policies.keys]
        self.may_be_named = re.compile("|".join(patterns) or "(?!)", re.DOTALL).fullmatch

    def request(
        self, key: str, full: str, ttl: float | None = FROM_POLICY, default_ttl: float | None = None, name: str = ""
    ) -> Request | None:
        """None for a key that holds a plain value. With a `name`, a framework is caching that function or fragment."""
        engine, rules = self._engine, self._rules
        if not (name or self.may_be_named(key)) or key.startswith(rules.sessions):
            return None
        if (found := engine.policies.for_key(key)) and not found[0].policy:
            return None
        name = "" if found else name or next(name for prefix, name in rules.renders.items() if key.startswith(prefix))
        ttl = default_ttl if name and ttl is FROM_POLICY else ttl
        default = engine.policies.default
        request = engine.request(
            key,
            full,
            _BY_FRAMEWORK if name else _BY_CALLER,
            default,
            VERBATIM,
            name=name,
            purpose="claim",
            may_vary=False,
            ttl=ttl,
        )
        if not request.may_vary:
            # A denial would only send the caller to its source, each time.
            return request._replace(checks=()) if request.checks else request
        message = 'KEYS gives %s the scope "user", so get and set do not cache it. Use get_or_set, or a plain ttl.'
        engine.reader.log.warn(f"scope {request.source.name}", message, request.source.name)
        return request._replace(purpose="alone")

    async def peek(self, io: IO, request: Request) -> Any:
        if request.purpose == "alone":
            return MISS
        result = await self._engine.read(io, request._replace(purpose="peek"))
        return MISS if result.outcome == "miss" or result.raises else result.value

    async def get(self, io: IO, request: Request) -> Any:
        """MISS if the caller is to compute it."""
        found = self._look(request)
        if type(found) is not Request:
            return found
        return (await self._take(io, [request], [await self._engine.read(io, found)]))[0]

    async def wait_for_slot(self, io: IO, full: str, environ: dict[str, Any]) -> None:
        """In an outage, a claim counts against the cap until its `set` or its request's end.

        A request takes one slot, whichever of its threads asks. A `get` must not fail, so it goes on if it gets none.
        """
        claim, held, engine = self._current().by_key.get(full), environ.get(_SLOT), self._engine
        if not claim or claim.lease.store is engine.store or (held and not held.ended):
            return
        if (lease := claim.watcher or claim.lease).claimed:
            environ[_SLOT], timeout = lease, claim.read.request.source.policy.load_timeout
            with contextlib.suppress(Unavailable):
                await engine.outage.wait_for_slot(io, lease, timeout)
            if claim.watcher:  # a lease of its own would free the slot as it lapses
                engine.leases.watchdog.keep(_Lapse(lease, engine.leases.free_slots))

    async def get_many(self, io: IO, requests: Sequence[Request]) -> list[Any]:
        """It waits for another's claims only if it has got none itself, so two callers never wait for each other."""
        if len(requests) > MAX_KEYS:
            raise ValueError(f"get_many takes {MAX_KEYS:,} keys that KEYS names at most, not {len(requests):,}.")
        batch, found = Batch(io), list(map(self._look, requests))
        places = [place for place, each in enumerate(found) if type(each) is Request]
        try:
            results = await batch.run([self._engine.read(batch, found[place]) for place in places])
        except BaseException:
            _let_go(batch.results)
            raise
        for place, value in zip(places, await self._take(io, [requests[n] for n in places], results), strict=True):
            found[place] = value
        return found

    async def set_many(self, io: IO, items: Sequence[tuple[str, Request, object]]) -> None:
        await _together(
            io, [partial(self._set, key=key, request=request, value=value) for key, request, value in items]
        )
        await self._store_pointers(io)

    def _look(self, request: Request) -> Any:
        """The value, MISS, or else the Request that asks the store."""
        claims, full = self._current(), request.key
        if request.purpose == "alone":
            return MISS
        if (earlier := claims.by_key.get(full)) and earlier.value is not MISS:
            return earlier.value
        try:
            if (value := self._engine.local.get(full, VERBATIM)) is not MISS:
                return value
        except request.source.missing:
            return MISS
        return request._replace(patience=0) if earlier else request

    async def _take(self, io: IO, requests: Sequence[Request], results: Sequence[Result]) -> list[Any]:
        """Each one's value, or MISS. Each miss becomes an open claim."""
        pairs = zip(requests, results, strict=True)
        misses = [(request, result.value) for request, result in pairs if type(result.value) is Unloaded]
        try:
            if misses:
                claims = self._current()
                await self.forget(io, [request.key for request, _ in misses])
                if (over := len(claims.by_key) + len(misses) - _MAX_CLAIMS) > 0:
                    await claims.end_some(io, list(claims.by_key)[:over])
                enter_load(*filter(None, (self._open(io, claims, request, miss) for request, miss in misses)))
        except BaseException:
            _let_go(results)
            raise
        return [MISS if type(result.value) is Unloaded or result.raises else result.value for result in results]

    def _open(self, io: IO, claims: OpenClaims, request: Request, miss: Unloaded) -> Lease | None:
        """Returns the lease that is to note what the caller reads."""
        lease = miss.lease
        claims.by_key[request.key] = claim = _Claim(miss)
        if lease.flight:
            lease.claimed, lease.renders = True, isinstance(request.load, _ByFramework)
            if not io.is_async:  # a claim can outlive its thread, whose id is then given to another
                lease.leave_thread()
            return lease
        if lease.token:
            claim.watcher = Lease(lease.store, request, None)
            claim.watcher.claimed = True
        return claim.watcher

    def is_claimed_while_absent(self, full: str) -> bool:
        claim = self._current().by_key.get(full)
        return bool(claim and claim.lease.claimed and not claim.read.old)

    def is_open(self, full: str) -> bool:
        return full in self._current().by_key

    async def set(self, io: IO, key: str, request: Request, value: object) -> bool:
        stored = await self._set(io, key, request, value)
        if not key.startswith(self._rules.pointers):
            await self._store_pointers(io)
        return stored

    async def _store_pointers(self, io: IO) -> None:
        claims = self._current()
        if pointers := [full for full, each in claims.by_key.items() if each.value is not MISS]:
            await claims.end_some(io, pointers)

    async def _set(self, io: IO, key: str, request: Request, value: object) -> bool:
        claims, counts = self._current(), request.source.counts
        claim = claims.by_key.get(request.key)
        if not claim or claim.lease.ended or monotonic() > claim.lease.ends + LINGER_MS / 1000:  # no `get` led to this
            await self.forget(io, [request.key])
            writer = self._engine.writer
            stored = await (writer.put if uncommitted() else writer.put_now)(io, request, value)
        else:
            counts.loads += 1
            counts.load_seconds += monotonic() - claim.lease.began
            claim.ttl = request.ttl
            if claims.in_request and key.startswith(self._rules.pointers):
                claim.value = encode(request.source, value)[1]
                return True
            stored = await claims.by_key.pop(request.key).store(io, value)
        return stored

    async def forget(self, io: IO, keys: Iterable[str]) -> None:
        """The caller has written these keys itself, so its next `set` does not rest on an earlier `get`."""
        claims = self._current().by_key
        if claims and (ending := [claims.pop(key) for key in list(keys) if key in claims]):
            await _together(io, [partial(claim.end, how="release") for claim in ending])

    def open_keys(self) -> list[str]:
        return list(self._current().by_key)
