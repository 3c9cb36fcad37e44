"""`get_or_load_many`: one load for all the keys that are missing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cacheguard.config.policy import Policy
from cacheguard.read.batch import MAX_KEYS, Batch, Loaded
from cacheguard.read.engine import Engine
from cacheguard.read.request import Load, Request, Source
from cacheguard.runtime.io import IO

AUDIENCE = " many"  # ends that of a batch, since a local copy of `LeftOut` must not reach a single read


class LeftOut(LookupError):
    """Remembers a key that a batch did not find. Its single loader may raise for it, so to that this is a miss."""


class _Part(Load):
    """One key's part in the load of a batch."""

    def __init__(self, function: Callable[..., object], name: Any, single: Load) -> None:
        super().__init__(function, single.args, single.kwargs)  # a fallback takes the arguments of the single call
        self._names = [name]

    def take_along(self, others: Sequence["_Part"]) -> None:
        self._names[1:] = [other._names[0] for other in others]

    async def call(self, io: IO, request: Request) -> Mapping[Any, Any]:
        found = await io.result(self.function(list(self._names)))
        if not isinstance(found, Mapping):
            raise TypeError(f"The load of a batch must return a dict by key, not {type(found).__name__}.")
        return found

    def own_part(self, loaded: Any, request: Request) -> Loaded:
        found, raised = loaded
        if raised:
            return loaded
        if self._names[0] in found:
            return found[self._names[0]], False
        return (request.source.policy.missing or [LeftOut])[0](), True

    def not_found(self, source: Source) -> object:
        return None

    def detached(self, io: IO, old_value: Any) -> None:
        """What is stale is refreshed with the rest, in one load, and not in the background key by key."""


def listed(keys: Iterable[Any], load: object) -> Iterable[Any]:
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
    for name in listed(keys, load):
        try:
            found[name] = value = look(name)
        except missing:
            continue
        if type(value) is Request:
            requests[name] = value
    if requests:
        batch, sources = Batch(io), {id(each.source): each.source for each in requests.values()}
        sources = {key: each._replace(missing=(*each.missing, LeftOut)) for key, each in sources.items()}
        reads = [
            engine.read(batch, each._replace(load=_Part(load, name, each.load), source=sources[id(each.source)]))
            for name, each in requests.items()
        ]
        for name, result in zip(requests, await batch.run(reads), strict=True):
            if isinstance(result, Exception):
                raise result
            found[name] = None if result.raises else result.value
    return {name: value for name, value in found.items() if value is not None}
