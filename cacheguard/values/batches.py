"""`get_or_load_many`: one load for all the keys that are missing."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from cacheguard.config.policy import Policy
from cacheguard.read.batch import MAX_KEYS, Batch
from cacheguard.read.engine import Engine
from cacheguard.read.leases import Lease, enter_load, note_unshared
from cacheguard.read.path import Read
from cacheguard.read.request import Load, Request, Source
from cacheguard.read.transactions import uncommitted
from cacheguard.runtime.io import IO

AUDIENCE = " many"  # ends that of a batch, since a local copy of `LeftOut` must not reach a single read
_MAX_LINKS = 50_000  # its keys, times the entries that its load has read


class LeftOut(LookupError):
    """Remembers a key that a batch did not find. Its single loader may raise for it, so to that this is a miss."""


class _Part(Load):
    """One key's part in the load of a batch."""

    group: object = None

    def __init__(self, function: Callable[..., object], name: Any, single: Load, batch: Batch) -> None:
        super().__init__(function, single.args, single.kwargs)  # a fallback takes the arguments of the single call
        self._name, self._batch = name, batch

    def run(self, read: Read, lease: Lease) -> Awaitable[tuple[object, bool]]:
        self._read, self._lease, source = read, lease, read.request.source
        self.group = source.limit_group if source.policy.has_limits else None
        return self._batch.load(self)

    async def load_with(self, others: Sequence[_Part], io: IO) -> list[tuple[object, bool]]:
        """It counts once against the limits, as this key's load."""
        self._parts, self._read.io = [self, *others], io
        for part in others:
            part._lease.loaded_with = self._lease
        try:
            found, raised = await self._read.call_source(self._lease)
        finally:
            self._read.io = self._batch
        if raised:  # "not found" cannot hold for all the keys, and nothing says for which
            raise cast(Exception, found)
        if len(self._parts) * len(self._lease.dependencies().entries if self._lease.made_from else ()) > _MAX_LINKS:
            for part in self._parts:  # each would have to list all those entries, so none is stored
                part._lease.dependencies().until = 0.0
        by_text = {str(name): value for name, value in cast(Any, found).items()}  # `in_bulk` turns "5" into 5
        return [part._answer(cast(Any, found), by_text) for part in self._parts]

    async def call(self, io: IO, request: Request) -> Mapping[Any, Any]:
        with enter_load(*(part._lease for part in self._parts[1:])):  # each key is made from all that it reads
            found = await io.result(self.function([part._name for part in self._parts]))
            if uncommitted():  # its reads each have a context of their own, which does not show what the load began
                note_unshared()
        if not isinstance(found, Mapping):
            raise TypeError(f"The load of a batch must return a dict by key, not {type(found).__name__}.")
        return found

    def _answer(self, found: Mapping[Any, Any], by_text: Mapping[str, Any]) -> tuple[object, bool]:
        if self._name in found:
            return found[self._name], False
        if type(self._name) is str and self._name in by_text:
            return by_text[self._name], False
        try:
            return (*self._read.request.source.policy.missing, LeftOut)[0](), True
        except TypeError:  # the policy's class needs arguments
            return LeftOut(), True

    def not_found(self, source: Source) -> object:
        return None

    def detached(self, io: IO, old_value: Any) -> None:
        """What is stale is refreshed with the rest, in one load, and not in the background key by key."""


def _listed(keys: Iterable[Any], load: object) -> Iterable[Any]:
    if isinstance(keys, str | bytes):
        raise TypeError("Give a list of keys, not one key.")
    if not callable(load):
        raise TypeError(f"load must be a callable that returns a dict by key, not {type(load).__name__}.")
    if len(unique := dict.fromkeys(keys)) > MAX_KEYS:
        raise ValueError(f"A batch takes {MAX_KEYS:,} keys at most, not {len(unique):,}.")
    return unique


async def read_many(
    engine: Engine, io: IO, keys: Iterable[Any], load: Callable[..., object], look: Callable[[Any], Any], policy: Policy
) -> dict[Any, Any]:
    """`look` gives a key's local copy, for the audience of batches, or else its Request."""
    named = (kind for rule in engine.policies.keys if rule.policy for kind in rule.policy.missing)
    missing: tuple[type[Exception], ...] = (LeftOut, *policy.missing, *engine.host.missing, *named)
    found, requests = {}, {}
    for name in _listed(keys, load):
        try:
            value = look(name)
        except missing:
            continue
        if value is not None:
            found[name] = value
            if type(value) is Request:
                requests[name] = value
    if requests:
        batch, sources = Batch(io), {id(each.source): each.source for each in requests.values()}
        sources = {key: each._replace(missing=(*each.missing, LeftOut)) for key, each in sources.items()}
        reads = [
            engine.read(batch, each._replace(load=_Part(load, name, each.load, batch), source=sources[id(each.source)]))
            for name, each in requests.items()
        ]
        for name, result in zip(requests, await batch.run(reads), strict=True):
            found[name] = result.value
            if result.raises or result.value is None:
                del found[name]
    return found
