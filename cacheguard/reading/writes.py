"""Invalidation and write-through. Both beat any running load, and neither fails while Redis is away."""

from collections.abc import Sequence
from typing import Any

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
        # Under a lease, or a packet that arrived after we gave up on it could land on a newer value. If another write
        # takes the lease from us, the old value may still be there. The second try deletes that first.
        for mode in ("steal", "clear"):
            lease = await Search(reader, io, job, reader.store).steal(mode)
            reader.flights.wake(job.key)
            await forget_spare(reader, io, [job.key])
            stored = await reader.results.store(io, job, lease, entry, job.is_missing(value))
            reader.clean_up(job)
            if stored:
                break
    except BaseException as error:
        reader.clean_up(job)
        await invalidate_now(reader, io, [job.key])
        if isinstance(error, StoreDown):
            return False
        raise
    return stored
