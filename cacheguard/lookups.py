"""What comes before a guarded read: the arguments' checks, the filters, the tags, and a warm-up's schedule."""

import contextlib
import math
from collections.abc import Coroutine, Mapping
from typing import Any

from . import settings
from .arguments import fill, placeholders
from .errors import StoreDown
from .filters import Filter
from .keys import OURS, digest
from .reading.job import Job
from .reading.reader import Reader
from .waiting import IO


class Lookups:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.filters: dict[str, Filter] = {}

    def filter(self, name: str) -> Filter:
        if name not in self.filters:
            raise settings.unknown("filter", name, self.filters)
        return self.filters[name]

    def tag(self, job: Job, arguments: Mapping[str, Any]) -> None:
        if tags := job.source.policy.tags:
            if not job.source.policy.arguments <= arguments.keys():
                # A glob in VIEWS can give one policy to views with different arguments.
                tags = tuple(tag for tag in tags if placeholders(tag) <= arguments.keys())
            job.tags = (*job.tags, *(self.reader.tag_key(fill(tag, arguments)) for tag in tags))

    def read(self, io: IO, job: Job, arguments: Mapping[str, Any]) -> Coroutine[Any, Any, Any]:
        policy = job.source.policy
        return self._screened(io, job, arguments) if policy.arguments or policy.tags else self.reader.read(io, job)

    async def _screened(self, io: IO, job: Job, arguments: Mapping[str, Any]) -> Any:
        policy, counts = job.source.policy, job.source.counts
        for name, check in policy.validate.items():
            if name in arguments and not check(arguments[name]):
                counts.invalid += 1
                job.outcome = "denied"
                return job.not_found()
        doubted = []
        for name, filter_name in policy.filters.items():
            known, member = self.filter(filter_name), arguments.get(name)
            if member is not None and not await known.may_contain(io, member):
                if not await known.may_check(io):
                    counts.denied += 1
                    job.outcome = "denied"
                    return job.not_found()
                doubted.append((known, member))
        job.remember_missing = not doubted
        self.tag(job, arguments)
        value = await self.reader.read(io, job)
        # An empty list or a False is no proof that the thing exists.
        empty = isinstance(value, bool | int | str | list | tuple | dict | set) and not value
        if doubted and job.outcome == "miss" and not job.is_missing(value) and not empty:
            for known, member in doubted:
                counts.filter_errors += 1
                await known.found_unknown(io, member)
        return value

    async def warm(self, io: IO, job: Job, arguments: Mapping[str, Any], lead: float | None) -> Any:
        """Read on behalf of a warm-up. With a `lead`, also refresh what is nearly due."""
        store, every, turn = self.reader.store, job.source.policy.refresh_every, None
        job.lead, job.may_defer = lead, False
        if every:
            with contextlib.suppress(StoreDown):
                name = f"{OURS}refreshed:{digest(job.key)}"
                if await store.remember(io, name, b"1", int(every * 1000) + 1, only_new=True) and lead is not None:
                    job.lead, turn = math.inf, name
        try:
            return await self.read(io, job, arguments)
        finally:
            if turn and not job.stored:  # the next pass tries again
                await store.invalidate(io, [turn])
