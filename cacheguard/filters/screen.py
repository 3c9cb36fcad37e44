"""The read path's first step: a request's arguments go through their checks and filters."""

from collections.abc import Sequence

from cacheguard.config import settings
from cacheguard.filters.filter import Filter
from cacheguard.read.request import Request, Result
from cacheguard.runtime.io import IO

Denial = tuple[Filter, object]  # one that the source is to verify


class Filters:
    def __init__(self) -> None:
        self.by_name: dict[str, Filter] = {}

    def named(self, name: str) -> Filter:
        if name not in self.by_name:
            raise settings.unknown("filter", name, self.by_name)
        return self.by_name[name]

    async def check(self, io: IO, request: Request) -> list[Denial] | None:
        counts, denials = request.source.counts, []
        for policy, arguments in request.checks:
            for name, check in policy.validate.items():
                if name in arguments and not check(arguments[name]):
                    counts.invalid += 1
                    return None
            for name, filter_name in policy.filters.items():
                known, member = self.by_name.get(filter_name) or self.named(filter_name), arguments.get(name)
                if member is not None and not await (known := known.for_caller()).may_contain(io, member):
                    if known.is_flooded() or not await known.may_check(io):
                        counts.denied += 1
                        return None
                    denials.append((known, member))
        return denials

    async def correct(self, io: IO, request: Request, denials: Sequence[Denial], result: Result) -> None:
        """Teach the filters what the source had after all. An empty list or a False is no proof that a thing exists."""
        empty = isinstance(result.value, bool | int | str | list | tuple | dict | set) and not result.value
        if result.outcome == "miss" and not (empty or result.raises or request.load.is_missing(result.value)):
            for known, member in denials:
                request.source.counts.filter_errors += 1
                await known.found_unknown(io, member)
