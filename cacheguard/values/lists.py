"""A long list, stored in pages under keys of their own.

The guarded entry is only an index: the load's random name, and the list's length. Pages are stored under that name
before the index is, so a page can never come from another load than the index that led to it.
"""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from cacheguard.errors import SerializationError, StoreDown
from cacheguard.read.encoding import encode
from cacheguard.read.engine import Engine
from cacheguard.read.leases import holding
from cacheguard.read.request import MISS, Arguments, Load, Request, Result
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import new_token
from cacheguard.stores.base import Store
from cacheguard.stores.keys import OURS, digest

_LONGEST = 86_400  # seconds for which the pages of a list without expiry are kept; the list is then loaded again
_LINGER_MS = 10_000  # for readers that hold the index of a superseded load


class ListPage(NamedTuple):
    items: list[Any]
    number: int  # from 1
    pages: int
    total: int


class ListLoad(Load):
    items: Any = None  # the whole list, if this caller loaded it

    def __init__(
        self, engine: Engine, size: int, function: Callable[..., object], args: Sequence[object], kwargs: Arguments
    ) -> None:
        super().__init__(function, args, kwargs)
        self._outage, self.size = engine.outage, size

    async def call(self, io: IO, request: Request) -> list[object] | None:
        """Stores the pages, and returns the index."""
        self.items = items = await super().call(io, request)
        if items is None:
            return None
        if not isinstance(items, list | tuple):
            raise SerializationError(f"{request.source.name} has a page_size, so it must return a list.")
        policy, name = request.source.policy, new_token().decode()
        starts = range(0, len(items), self.size)
        entries = [encode(request.source, list(items[start : start + self.size]))[0] for start in starts]
        pages = [entry.data for entry in entries]
        if classes := {shape for entry in entries for shape in entry.origin.classes.split(",") if shape}:
            holding.get()[-1].dependencies().classes |= classes
        ms = int(((_LONGEST if request.ttl is None else request.ttl + policy.grace) + policy.load_timeout) * 1000)

        async def write(store: Store) -> None:
            latest = f"{OURS}pages:{digest(request.key)}"
            (before,) = await store.recall(io, [latest])
            for number, data in enumerate(pages, 1):
                await store.remember(io, _page_key(name, number), data, ms)
            await store.remember(io, latest, f"{name} {len(pages)}".encode(), ms)
            if old := re.fullmatch(rb"([0-9a-f]+) (\d{1,7})", before or b""):
                await store.shorten(io, [_page_key(old[1].decode(), n + 1) for n in range(int(old[2]))], _LINGER_MS)

        await self._outage.on_either_store(write)
        return [name, len(items), self.size]


async def read_list(engine: Engine, io: IO, request: Request, number: int | None) -> ListPage | list[Any] | None:
    """One page, or without a number the whole list."""
    load = cast(ListLoad, request.load)
    for purpose in (request.purpose, request.purpose, "alone"):
        index = engine.local.get(request.key, request.audience) if purpose == "read" else MISS
        result = await engine.read(io, request._replace(purpose=purpose)) if index is MISS else Result(index, "hit")
        if (index := result.get()) is None:
            return None
        if result.outcome in ("fallback", "miss"):
            return _page_of(index if result.outcome == "fallback" else load.items, load.size, number)
        if (found := await _fetch(engine, io, request, index, number)) is not None:
            return found
        # A page was evicted. Only the first caller to notice drops the index; the others join its load.
        for store in (engine.store, engine.outage.store):
            with contextlib.suppress(StoreDown):
                if await store.remember(io, f"{OURS}page:{index[0]}:lost", b"1", _LINGER_MS, only_new=True):
                    await store.invalidate(io, [request.key])
    return None


async def _fetch(
    engine: Engine, io: IO, request: Request, index: Sequence[Any], number: int | None
) -> ListPage | list[Any] | None:
    name, total, size = index
    count = math.ceil(total / size)
    keys = [_page_key(name, each) for each in (range(1, count + 1) if number is None else [number]) if each <= count]
    for store in (engine.store, engine.outage.store):
        try:
            if None not in (found := await store.recall(io, keys)):
                items = [item for data in found if data for item in request.source.codec.loads(data)]
                return items if number is None else ListPage(items, number, count, total)
        except Exception as error:  # the store is down, or a page cannot be decoded
            reraise_interruption(error)
    return None


def _page_of(items: Sequence[Any], size: int, number: int | None) -> ListPage | list[Any]:
    if number is None:
        return list(items)
    return ListPage(list(items[(number - 1) * size : number * size]), number, math.ceil(len(items) / size), len(items))


def _page_key(name: str, number: int) -> str:
    return f"{OURS}page:{name}:{number}"
