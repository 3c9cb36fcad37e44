"""Invalidation and write-through. Both beat any running load, and neither fails while Redis is away."""

from collections.abc import Sequence
from typing import Any

from ..errors import StoreDown
from ..waiting import IO, SYNC, run
from .job import Job
from .leases import Lease
from .reader import Reader
from .stamps import take_stamps


async def invalidate(reader: Reader, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
    """Now, and inside a transaction again after the commit: until then, others can still load the old row."""
    await invalidate_now(reader, io, keys, fence_ms)
    if not io.is_async:
        reader.host.after_commit(lambda: run(invalidate_now(reader, SYNC, keys, fence_ms)))


async def invalidate_now(reader: Reader, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
    if keys:
        await reader.store.invalidate(io, keys, fence_ms)
        await forget_spare(reader, io, keys)


async def forget_spare(reader: Reader, io: IO, keys: Sequence[str]) -> None:
    if reader.spare.is_in_use:
        await reader.spare.invalidate(io, keys)


async def put(reader: Reader, io: IO, job: Job, value: Any) -> bool:
    """Store a value without a lease. If it cannot be stored, the key is invalidated."""
    entry, _ = reader.results.encode(job, value)
    lease = Lease(reader.store, job.key, b"", job.source.policy.load_timeout)
    try:
        if job.tags:
            lease.stamps = await take_stamps(io, reader.store, reader.revisions, job, job.source.policy.load_timeout)
        if await reader.results.store(io, job, lease, entry, job.is_missing(value)):
            await forget_spare(reader, io, [job.key])
            return True
    except StoreDown:
        pass
    await invalidate_now(reader, io, [job.key])
    return False
