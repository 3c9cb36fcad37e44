"""Invalidation and write-through. Both beat any running load, and neither fails while Redis is away."""

from collections.abc import Sequence
from typing import Any

from ..entry import Entry
from ..errors import StoreDown
from ..waiting import IO, SYNC, run
from .job import Job
from .reader import Reader
from .search import Search


async def invalidate(reader: Reader, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
    """Now, and inside a transaction again after the commit: until then, others can still load the old row."""
    await invalidate_now(reader, io, keys, fence_ms)
    if not io.is_async:
        reader.host.after_commit(lambda: run(invalidate_now(reader, SYNC, keys, fence_ms)))


async def invalidate_now(reader: Reader, io: IO, keys: Sequence[str], fence_ms: int = 0) -> None:
    if keys:
        try:
            await reader.store.invalidate(io, keys, fence_ms)
        finally:
            await forget_spare(reader, io, keys)


async def forget_spare(reader: Reader, io: IO, keys: Sequence[str]) -> None:
    if reader.spare.is_in_use:
        await reader.spare.invalidate(io, keys)


async def put(reader: Reader, io: IO, job: Job, value: Any) -> bool:
    """Store a value, beating any running load. If it cannot be stored, the key is invalidated."""
    entry, _ = reader.results.encode(job, value)
    try:
        stored = await _put(reader, io, job, entry, job.is_missing(value))
        reader.clean_up(job)
        reader.flights.wake(job.key)
    except BaseException:
        reader.clean_up(job)
        await invalidate_now(reader, io, [job.key])
        raise
    await (forget_spare(reader, io, [job.key]) if stored else invalidate_now(reader, io, [job.key]))
    return stored


async def _put(reader: Reader, io: IO, job: Job, entry: Entry, missing: bool) -> bool:
    try:
        # Under a lease, or a packet that arrived after we gave up on it could land on a newer value.
        lease = await Search(reader, io, job, reader.store).steal()
    except StoreDown:
        return False
    return await reader.results.store(io, job, lease, entry, missing)
