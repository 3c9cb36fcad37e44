"""A long list, stored in pages under keys of their own.

The guarded entry is only an index: the load's random name, and the list's length. Pages are stored under that name
before the index is, so a page can never come from another load than the index that led to it.
"""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .errors import SerializationError, StoreDown
from .interruptions import reraise_interruption
from .keys import OURS, digest
from .process import new_token
from .reading.job import Job
from .reading.reader import Reader
from .stores.base import Store
from .waiting import IO

_LONGEST = 86_400  # seconds for which the pages of a list without expiry are kept; the list is then loaded again
_LINGER_MS = 10_000  # for readers that hold the index of a superseded load


class ListPage(NamedTuple):
    items: list[Any]
    number: int  # from 1
    pages: int
    total: int


def _page_key(load: str, number: int) -> str:
    return f"{OURS}page:{load}:{number}"


async def store_pages(reader: Reader, io: IO, job: Job, items: Sequence[Any], size: int) -> list[Any]:
    """Returns the index."""
    if not isinstance(items, list | tuple):
        raise SerializationError(f"{job.source.name} has a page_size, so it must return a list.")
    policy, load = job.source.policy, new_token().decode()
    starts = range(0, len(items), size)
    pages = [reader.results.encode(job, list(items[start : start + size]))[0].data for start in starts]
    ms = int(((_LONGEST if job.ttl is None else job.ttl + policy.grace) + policy.load_timeout) * 1000)

    async def write(store: Store) -> None:
        latest = f"{OURS}pages:{digest(job.key)}"
        (before,) = await store.recall(io, [latest])
        for number, data in enumerate(pages, 1):
            await store.remember(io, _page_key(load, number), data, ms)
        await store.remember(io, latest, f"{load} {len(pages)}".encode(), ms)
        if old := re.fullmatch(rb"([0-9a-f]+) (\d{1,7})", before or b""):
            await store.shorten(io, [_page_key(old[1].decode(), n + 1) for n in range(int(old[2]))], _LINGER_MS)

    try:
        await write(reader.store)
    except StoreDown:
        await write(reader.spare)
    return [load, len(items), size]


async def fetch_pages(reader: Reader, io: IO, job: Job, index: Sequence[Any], number: int | None) -> Any:
    """One ListPage, or without a number the whole list. None if a page is gone."""
    load, total, size = index
    count = math.ceil(total / size)
    keys = [_page_key(load, each) for each in (range(1, count + 1) if number is None else [number]) if each <= count]
    for store in (reader.store, reader.spare):
        try:
            found = await store.recall(io, keys)
            if None not in found:
                items = [item for data in found if data for item in job.source.codec.loads(data)]
                return items if number is None else ListPage(items, number, count, total)
        except Exception as error:  # the store is down, or a page cannot be decoded
            reraise_interruption(error)
    return None


def page_of(items: Sequence[Any], size: int, number: int | None) -> Any:
    if number is None:
        return list(items)
    return ListPage(list(items[(number - 1) * size : number * size]), number, math.ceil(len(items) / size), len(items))


async def drop_index(reader: Reader, io: IO, job: Job, index: Sequence[Any]) -> None:
    for store in (reader.store, reader.spare):
        with contextlib.suppress(StoreDown):
            if await store.remember(io, f"{OURS}page:{index[0]}:lost", b"1", _LINGER_MS, only_new=True):
                await store.invalidate(io, [job.key])
