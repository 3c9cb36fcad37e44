"""The get and set API that both adapters offer.

Most keys hold plain values, and go straight to the store. A key that KEYS names holds a loaded value, which its callers
get, compute and set. There the `get` that misses takes the lease, as a claim, and the `set` stores under it.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from redis.exceptions import ClusterDownError, OutOfMemoryError, RedisError, ResponseError

from .codecs import Codec
from .entry import Entry
from .errors import SerializationError
from .keys import glob_regex
from .local import MISS
from .lookups import Lookups
from .policies import Policies
from .reading import writes
from .reading.job import Job, NoValue
from .reading.leases import PATIENCE, Lease, holding, inside_load
from .stores.base import LINGER_MS
from .waiting import IO, SYNC, run

DEFAULT_TTL: Any = object()
_MAX_CLAIMS = 1000


class Claims:
    """The claims of one request, or of a thread or task outside any."""

    def __init__(self, in_request: bool) -> None:
        self.in_request = in_request
        self.open: dict[str, tuple[KeyValues, Job, Lease]] = {}
        self.held_back: dict[str, tuple[Entry, Any]] = {}

    def end(self) -> None:
        if self.open:
            run(self.end_some(SYNC, list(self.open)))

    async def end_some(self, io: IO, keys: Sequence[str]) -> None:
        for key in keys:
            cache, job, lease = self.open.pop(key)
            if lease.ended:  # it was taken before a fork
                self.held_back.pop(key, None)
            elif key in self.held_back:
                await cache.reader.results.store(io, job, lease, self.held_back.pop(key)[0], missing=False)
            elif not lease.claimed:
                continue  # borrowed: ending it is up to its holder
            elif job.old:
                await cache.reader.results.end(io, lease, "cool", ms=1000)
            else:
                await cache.reader.results.end(io, lease, "uncacheable")


class KeyValues:
    """`key` is the caller's own, which KEYS is matched against; `full` is its name in the store."""

    def __init__(
        self,
        lookups: Lookups,
        policies: Policies,
        codec: Codec,
        claims: Callable[[], Claims],
        always: Mapping[str, str],
        never: str | None,
        hold_back: str | None,
    ) -> None:
        """`always` maps key prefixes that are protected without a rule to their names. Keys that start with `never`
        are plain. A key that starts with `hold_back` points at a second one, and is stored only after it."""
        self.reader, self._lookups, self._policies, self._claims = lookups.reader, lookups, policies, claims
        self.store, self._codec = lookups.reader.store, codec
        self._always, self._never, self._hold_back = always, never, hold_back
        patterns = [f"{re.escape(prefix)}.*" for prefix in always]
        patterns += [re.sub(r"\(\?P<\w+>", "(?:", rule.regex.pattern) for rule in policies.keys]
        self.may_be_named = re.compile("|".join(patterns) or "(?!)", re.DOTALL).fullmatch

    def named(self, key: str, full: str) -> Job | None:
        """The guarded read of a key that holds a loaded value."""
        if not self.may_be_named(key) or (self._never and key.startswith(self._never)):
            return None
        arguments: dict[str, str] = {}
        if found := self._policies.for_key(key):
            (name, _, policy), arguments = found
        else:
            name = next(name for prefix, name in self._always.items() if key.startswith(prefix))
            policy = self._policies.default
        if policy is None:
            return None
        job = Job(full, _no_loader, self.reader.source(name, policy, self._codec), policy.ttl)
        job.patience, job.may_defer = PATIENCE if policy.wait is None else min(policy.wait, PATIENCE), False
        job.may_be_unshared = True
        self._lookups.tag(job, arguments)
        return job

    def forgives(self, error: Exception, keys: Iterable[Any]) -> bool:
        """Inside a load, code that caches for itself must not turn an outage into an error. Sessions are state."""
        away = not isinstance(error, ResponseError) or isinstance(error, OutOfMemoryError | ClusterDownError)
        if not (inside_load() and (away or not all(self.store.servers().values()))):
            return False
        return not (self._never and any(str(key).startswith(self._never) for key in keys))

    async def get(self, io: IO, key: str, full: str, default: Any) -> Any:
        if self.may_be_named(key) and (job := self.named(key, full)):
            try:
                return await self._get_or_claim(io, job, default)
            except BaseException:
                self.reader.clean_up(job)
                raise
        try:
            data = await self.store.get(io, full)
        except RedisError as error:
            if not self.forgives(error, [key]):
                raise
            return default
        return default if data is None else self._codec.loads(data)

    async def get_many(self, io: IO, keys: Mapping[str, Any]) -> dict[Any, Any]:
        """`keys` maps full keys to the caller's. Nothing is claimed: many leases at once invite deadlock."""
        found, plain, loads = {}, keys, self._codec.loads
        if any(map(self.may_be_named, map(str, keys.values()))):
            plain = {}
            for full, key in keys.items():
                if not (job := self.named(str(key), full)):
                    plain[full] = key
                elif (value := await self.peek(io, job)) is not MISS:
                    found[key] = value
        try:
            stored = await self.store.get_many(io, list(plain))
        except RedisError as error:
            if not self.forgives(error, plain.values()):
                raise
            return found
        for key, data in zip(plain.values(), stored, strict=True):
            if data is not None:
                found[key] = loads(data)
        return found

    async def peek(self, io: IO, job: Job) -> Any:
        job.mode = "peek"
        try:
            value = await self.reader.find(io, job)
        except job.source.missing:
            return MISS
        finally:
            self.reader.clean_up(job)
        return MISS if type(value) is Lease else value

    async def set(self, io: IO, key: str, full: str, value: Any, ttl: Any, default_ttl: Any, only: str = "") -> bool:
        """A ttl of None is for ever, and one that is not above 0 deletes."""
        job = self.named(key, full) if self.may_be_named(key) else None
        if ttl is DEFAULT_TTL:
            ttl = job.ttl if job and job.source.name not in self._always.values() else default_ttl
        ms = None if ttl is None else int(ttl * 1000)
        if ms is not None and ms <= 0:
            return await self.store.ttl(io, full) == -2 if only == "NX" else bool(await self.delete(io, [full]))
        if job and (not only or (only == "NX" and self._claimed_while_absent(full))):
            job.ttl, claim = ttl, self._claims().open.get(full)
            try:
                return await self._set_loaded(io, key, job, value)
            except BaseException:
                if claim:
                    self.reader.clean_up(claim[1])
                raise
        try:
            return await self.store.set(io, full, self._codec.dumps(value), ms, only)
        except RedisError as error:
            if only or not self.forgives(error, [key]):
                raise
            return False
        finally:
            if job or self.reader.spare.is_in_use:
                await self.forget(io, [full])

    async def set_many(self, io: IO, items: Sequence[tuple[str, str, Any]], ttl: Any, default_ttl: Any) -> None:
        """`items` are (key, full, value)."""
        plain = {full: self._codec.dumps(value) for key, full, value in items if not self.named(key, full)}
        seconds = default_ttl if ttl is DEFAULT_TTL else ttl
        ms = None if seconds is None else int(seconds * 1000)
        for key, full, value in items:
            if full not in plain:
                await self.set(io, key, full, value, ttl, default_ttl)
        if ms is not None and ms <= 0:
            await self.delete(io, list(plain))
            return
        try:
            await self.store.set_many(io, plain, ms)
        except RedisError as error:
            if not self.forgives(error, (key for key, _, _ in items)):
                raise
        finally:
            await writes.forget_spare(self.reader, io, list(plain))

    async def delete(self, io: IO, keys: Sequence[str]) -> int:
        try:
            return await self.store.delete(io, keys)
        finally:
            await self.forget(io, keys)

    async def delete_matching(self, io: IO, glob: str, accept: Callable[[str], Any] | None = None) -> int:
        try:
            return await self.store.delete_matching(io, glob, accept)
        finally:
            matches = glob_regex(glob).fullmatch
            await self.forget(io, [key for key in self._claims().open if matches(key) and (not accept or accept(key))])
            await self.reader.spare.delete_matching(io, glob, accept)

    async def forget(self, io: IO, keys: Sequence[str]) -> None:
        """The caller has written these keys itself, so its next `set` does not rest on an earlier `get`."""
        await writes.forget_spare(self.reader, io, keys)
        claims = self._claims()
        for key in keys if claims.open else ():
            claims.held_back.pop(key, None)
            if (claim := claims.open.pop(key, None)) and claim[2].claimed:
                await self.reader.results.end(io, claim[2], "release")

    def _claimed_while_absent(self, full: str) -> bool:
        claim = self._claims().open.get(full)
        return bool(claim and claim[2].claimed and not claim[1].old)

    async def _get_or_claim(self, io: IO, job: Job, default: Any) -> Any:
        claims, full = self._claims(), job.key
        if full in claims.held_back:
            return claims.held_back[full][1]
        try:
            trusted = job.source.policy.local and not (job.tags and self.reader.host.uncommitted())
            value = self.reader.local.get(full) if trusted else MISS
            if value is MISS:
                if full in claims.open:
                    job.patience = 0  # it has waited once already
                value = await self.reader.find(io, job)
        except NoValue:  # what a loader of the same key met is no concern of a `get`
            return default
        except job.source.missing:
            return default
        if type(value) is not Lease:
            return value
        if (earlier := claims.open.pop(full, None)) and earlier[2].claimed:
            await self.reader.results.end(io, earlier[2], "release")
        if len(claims.open) >= _MAX_CLAIMS:
            await claims.end_some(io, [next(iter(claims.open))])
        claims.open[full] = (self, job, value)
        if value.flight:
            if not io.is_async:  # a claim can outlive its thread, whose id is then given to another
                value.flight.thread = None
            value.claimed, value.renders = True, job.source.name in self._always.values()
            holding.set((*(lease for lease in holding.get()[-_MAX_CLAIMS:] if not lease.ended), value))
        return default

    async def _set_loaded(self, io: IO, key: str, job: Job, value: Any) -> bool:
        claims, results, counts = self._claims(), self.reader.results, job.source.counts
        _, asked, lease = claims.open.get(job.key, (None, None, None))
        if not asked or not lease or lease.ended or monotonic() > lease.ends + LINGER_MS / 1000:  # no `get` led to this
            await self.forget(io, [job.key])
            stored = await writes.put(self.reader, io, job, value)
        else:
            try:
                entry, copy = results.encode(job, value)
            except SerializationError:
                await self.forget(io, [job.key])
                raise
            counts.loads += 1
            counts.load_seconds += monotonic() - lease.began
            job.outage = asked.outage
            if claims.in_request and self._hold_back and key.startswith(self._hold_back):
                claims.open[job.key], claims.held_back[job.key] = (self, job, lease), (entry, copy)
                return True
            del claims.open[job.key]
            stored = await results.store(io, job, lease, entry, job.is_missing(value))
        await claims.end_some(io, list(claims.held_back))
        return stored


def _no_loader() -> Any:
    raise AssertionError("a claim is loaded by its caller")
