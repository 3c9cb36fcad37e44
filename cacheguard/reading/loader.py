"""The second half of a guarded read: call the source under a lease, and deal with its failure."""

from time import monotonic
from typing import Any

from ..counters import Counters
from ..errors import SerializationError, TooManyMisses, Unavailable
from ..interruptions import is_interruption
from ..local import LocalTier
from ..policy import NO_FALLBACK
from ..stores.base import Ending, Store
from ..threads import Quiet
from ..waiting import IO
from .copies import keep_copy
from .gate import Gate
from .job import Job, Unshared
from .leases import Lease, holding
from .results import Results

_COOL_FOR = 1.0  # seconds after a failed refresh in which nobody tries again


class Loader:
    def __init__(
        self, store: Store, spare: Store, gate: Gate, results: Results, local: LocalTier, counters: Counters
    ) -> None:
        self._store, self._spare, self._gate, self._results = store, spare, gate, results
        self._local, self._counters, self._quiet = local, counters, Quiet()

    async def load(self, io: IO, job: Job, lease: Lease) -> Any:
        source = job.source
        try:
            try:
                value, raises = await self._call(io, job, lease)
            except Exception as error:
                if is_interruption(error):
                    raise
                return await self._failed(io, job, lease, error)
            entry, value = self._results.encode(job, value, raises)
            stored_at, missing = monotonic(), raises or job.is_missing(value)
            stored = await self._results.store(io, job, lease, entry, missing)
        finally:
            if not lease.ended:
                await self._results.end(io, lease, "release")
        if missing:
            source.counts.missing += 1
        if raises:
            raise value
        if stored and source.policy.local and lease.store is self._store:
            keep_copy(self._local, self._store, job, entry, value, stored_at)
        return value

    async def _call(self, io: IO, job: Job, lease: Lease) -> tuple[Any, bool]:
        """What the source gave, and whether that is a "not found" exception."""
        source, permit = job.source, None
        capped = lease.store is self._spare or (job.suspect and not lease.slots)
        if capped or source.policy.protects_source or source.policy.miss_budget:
            try:
                permit = await self._gate.enter(io, job, capped)
            except Unavailable:
                source.counts.refused += 1
                raise
        began, failed, held = monotonic(), None, holding.get()
        outer = holding.set((*(each for each in held if not each.ended), lease) if held else (lease,))
        try:
            value = await job.call(io)
            failed = False
            return value, False
        except source.missing as error:
            failed = False
            return error, True
        except Exception as error:
            if is_interruption(error):
                raise
            failed = error.failed if isinstance(error, Unshared) else not isinstance(error, TooManyMisses)
            raise
        finally:
            holding.reset(outer)
            seconds = monotonic() - began
            source.counts.loads += 1
            source.counts.load_seconds += seconds
            source.counts.load_errors += bool(failed)
            self._counters.note_load(seconds, source.name, job.key)
            job.tally.load_seconds += seconds
            if permit:
                if failed is not None:
                    permit.report(failed)
                await permit.give_back(io)

    async def _failed(self, io: IO, job: Job, lease: Lease, error: Exception) -> Any:
        if isinstance(error, Unshared) and not error.failed:
            await self._results.end(io, lease, error.ending)
            raise error
        left = self._old_lasts(job)
        how: Ending = "cool" if left > 0.001 else error.ending if isinstance(error, Unshared) else "release"
        personal = isinstance(error, Unshared | TooManyMisses)
        await self._results.end(io, lease, how, None if personal else error, ms=int(min(left, _COOL_FOR) * 1000))
        return await self.without_load(io, job, error)

    async def without_load(self, io: IO, job: Job, error: Exception) -> Any:
        """The load failed or was refused: the old value, else the fallback, else an error."""
        policy = job.source.policy
        job.error = error
        if job.mode == "steal" or isinstance(error, TooManyMisses | SerializationError):
            raise error
        if job.old and self._old_lasts(job) > 0:
            self.log_failure(job, error)
            entry, value, read_at = job.old
            job.fresh_for = entry.fresh_for - (monotonic() - read_at)
            job.outcome = "stale" if job.fresh_for <= 0 else "hit"
            if entry.raises:
                raise value
            return value
        if policy.fallback is not NO_FALLBACK:
            self.log_failure(job, error)
            job.outcome = "fallback"
            job.source.counts.fallbacks += 1
            return await io.result(job.fallback())
        if policy.protects_source and not isinstance(error, Unavailable | Unshared):
            self.log_failure(job, error)
            raise Unavailable(f"The load of {job.source.name} failed.") from error
        raise error

    @staticmethod
    def _old_lasts(job: Job) -> float:
        if not job.old:
            return 0.0
        entry, _, read_at = job.old
        return max(entry.fresh_for + job.source.policy.grace - (monotonic() - read_at), 0.0)

    def log_failure(self, job: Job, error: Exception) -> None:
        name, trace = job.source.name, None if isinstance(error, Unavailable) else error.__cause__ or error
        self._quiet.warn(f"load {name}", "A load of %s gave no value: %r", name, trace or error, exc_info=trace)
