"""The get and set API that both adapters offer.

Most keys hold plain values, and go straight to the store. A key that KEYS names holds a loaded value: see claims.py.
`key` is the caller's own, which KEYS is matched against; `full` is its name in the store.
"""

import contextlib
import math
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from redis.exceptions import RedisError

from cacheguard.errors import StoreDown
from cacheguard.read.engine import Engine
from cacheguard.read.request import MISS, VERBATIM, Load, Result
from cacheguard.read.resolver import FROM_POLICY
from cacheguard.read.transactions import joined
from cacheguard.runtime.io import IO
from cacheguard.stores.entry import REDIRECT
from cacheguard.stores.keys import OURS, digest, glob_regex
from cacheguard.values.batches import AUDIENCE, read_many
from cacheguard.values.claims import Claims, KeyRules, OpenClaims

_ENDED = f"{OURS}ended:"


class KeyValues:
    def __init__(self, engine: Engine, current_claims: Callable[[], OpenClaims], rules: KeyRules) -> None:
        self._engine, self._claims, self._sessions = engine, Claims(engine, current_claims, rules), rules.sessions
        self.store, self._codec, self._outage = engine.store, engine.codec, engine.outage
        self._may_be_named = self._claims.may_be_named
        self.local = engine.local.get

    def get_or_set(
        self, io: IO, key: str, full: str, load: Callable[[], object], ttl: Any, default_ttl: float | None
    ) -> Coroutine[Any, Any, Result]:
        """For a caller that has tried `local(full, VERBATIM)`."""
        engine = self._engine
        policy = engine.policies.default
        request = engine.request(
            key, full, Load(load), policy, VERBATIM, may_vary=False, ttl=ttl, default_ttl=default_ttl
        )
        return engine.read(io, request)

    def get_or_set_many(
        self, io: IO, keys: Iterable[Any], full_key: Callable[[Any], str], load: Callable[..., object], ttl: Any,
        default_ttl: float | None,
    ) -> Coroutine[Any, Any, dict[Any, Any]]:  # fmt: skip
        engine, policy, single, audience = self._engine, self._engine.policies.default, Load(load), VERBATIM + AUDIENCE
        local, drained = self.local, set[object]()

        def look(key: object) -> object:
            if (value := local(full := full_key(key), audience, drained)) is not MISS:
                return value
            request = engine.request(
                str(key), full, single, policy, VERBATIM, may_vary=False, ttl=ttl, default_ttl=default_ttl
            )
            return request._replace(audience=audience)

        return read_many(engine, io, keys, load, look, policy)

    def forgives(self, error: Exception, keys: Iterable[object]) -> bool:
        """Whether a plain get is to be a miss, or a plain set to be skipped. Sessions are state, and never are."""
        return self._outage.forgives(error) and not any(str(key).startswith(self._sessions) for key in keys)

    async def get(self, io: IO, key: str, full: str, default: object) -> Any:
        if self._may_be_named(key) and (request := self._claims.request(key, full)):
            value = await self._claims.get(io, request)
            return default if value is MISS else value
        try:
            data = await self.store.get(io, full)
        except RedisError as error:
            return self._forgiven(error, [key], default)
        return default if data is None or data.startswith(REDIRECT) else self._codec.loads(data)

    async def claim(self, io: IO, key: str, full: str, name: str, environ: dict[str, Any] | None) -> Any:
        """The `get` of a framework that caches a function's result. MISS if it is to call the function, and `fill`.

        A request's claims end with it, even if the function fails. So there callers wait for as long as a load takes.
        """
        if not (request := self._claims.request(key, full, name=name)):
            return await self.get(io, key, full, MISS)
        value = await self._claims.get(io, request._replace(patience=math.inf) if environ else request)
        if value is MISS and environ:
            await self._claims.wait_for_slot(io, full, environ)
        return value

    async def fill(self, io: IO, key: str, full: str, name: str, value: object, ttl: float | None) -> bool:
        if (ttl is not None and ttl <= 0) or not (request := self._claims.request(key, full, ttl, name=name)):
            return await self.set(io, key, full, value, ttl, None)
        if self._claims.is_open(full):
            return await self._claims.set(io, key, request, value)
        # It has computed the value without a miss, as when it is forced to. So no lease tells of an `end` meanwhile.
        if not await self._has_ended_lately(io, full):
            if await self._claims.set(io, key, request, value) and not await self._has_ended_lately(io, full):
                return True
        await self._engine.writer.invalidate(io, [full])
        return False

    async def end(self, io: IO, full: str, others: Sequence[str]) -> None:
        """A framework's delete of what it has cached. Unlike a plain one, it never fails."""
        with contextlib.suppress(StoreDown):
            await self.store.remember(
                io, _ENDED + digest(full), b"1", int(self._engine.policies.default.load_timeout * 1000)
            )
        await self._engine.writer.invalidate(io, [full, *others])

    async def _has_ended_lately(self, io: IO, full: str) -> bool:
        try:
            return any(await self.store.recall(io, [_ENDED + digest(full)]))
        except StoreDown:
            return True

    async def has(self, io: IO, key: str, full: str) -> bool:
        if request := self._claims.request(key, full):
            return await self._claims.peek(io, request) is not MISS
        try:
            return await self.store.ttl(io, full) != -2
        except RedisError as error:
            return self._forgiven(error, [key], False)

    async def get_many(self, io: IO, keys: Mapping[str, Any]) -> dict[Any, Any]:
        """`keys` maps full keys to the caller's."""
        found, plain, loads = {}, keys, self._codec.loads
        if any(map(self._may_be_named, map(str, keys.values()))):
            requests = {full: self._claims.request(str(key), full) for full, key in keys.items()}
            plain, named = (
                {full: keys[full] for full in keys if not requests[full]},
                list(filter(None, requests.values())),
            )
            values = zip(named, await self._claims.get_many(io, named), strict=True)
            found = {keys[request.key]: value for request, value in values if value is not MISS}
        try:
            stored = await self.store.get_many(io, list(plain))
        except RedisError as error:
            return self._forgiven(error, plain.values(), found)
        for key, data in zip(plain.values(), stored, strict=True):
            if data is not None and not data.startswith(REDIRECT):
                found[key] = loads(data)
        return found

    async def set(
        self, io: IO, key: str, full: str, value: object, ttl: Any, default_ttl: float | None, only: str = ""
    ) -> bool:
        """A ttl of None is for ever, and one that is not above 0 deletes. `only` is "NX" or "XX"."""
        request = self._claims.request(key, full, ttl, default_ttl) if self._may_be_named(key) else None
        ttl = request.ttl if request else default_ttl if ttl is FROM_POLICY else ttl
        ms = None if ttl is None else int(ttl * 1000)
        if ms is not None and ms <= 0:
            return await self.store.ttl(io, full) == -2 if only == "NX" else bool(await self.delete(io, [full]))
        if request and (not only or (only == "NX" and self._claims.is_claimed_while_absent(full))):
            return await self._claims.set(io, key, request, value)
        try:
            return await self.store.set(io, full, self._codec.dumps(value), ms, only)
        except RedisError as error:
            if only:
                raise
            return self._forgiven(error, [key], False)
        finally:
            if request or self._outage.store.is_in_use:
                await self._forget(io, [full])

    async def set_many(
        self, io: IO, items: Sequence[tuple[str, str, object]], ttl: Any, default_ttl: float | None
    ) -> None:
        """`items` are (key, full, value)."""
        requests = [(key, self._claims.request(key, full, ttl, default_ttl), value) for key, full, value in items]
        named = [
            (key, request, value)
            for key, request, value in requests
            if request and (request.ttl is None or request.ttl >= 0.001)
        ]
        loaded = {request.key for _, request, _ in named}
        plain = {full: self._codec.dumps(value) for _, full, value in items if full not in loaded}
        if named:
            await self._claims.set_many(io, named)
        seconds = default_ttl if ttl is FROM_POLICY else ttl
        ms = None if seconds is None else int(seconds * 1000)
        try:
            await (self.store.set_many(io, plain, ms) if ms is None or ms > 0 else self.store.delete(io, list(plain)))
        except RedisError as error:
            self._forgiven(error, (key for key, _, _ in items), None)
        finally:
            await (self._forget if any(request for _, request, _ in requests) else self._outage.forget)(io, list(plain))

    async def delete(self, io: IO, keys: Sequence[str]) -> int:
        if joined.get():
            self._engine.writer.repeat_delete(keys)
        try:
            return await self.store.delete(io, keys)
        finally:
            await self._forget(io, keys)

    async def delete_matching(self, io: IO, glob: str, accept: Callable[[str], object] = bool) -> int:
        self._engine.writer.repeat_delete_matching(glob, accept)
        try:
            return await self.store.delete_matching(io, glob, accept)
        finally:
            await self._claims.forget(io, filter(accept, filter(glob_regex(glob).fullmatch, self._claims.open_keys())))
            await self._outage.store.delete_matching(io, glob, accept)

    async def _forget(self, io: IO, keys: Sequence[str]) -> None:
        await self._outage.forget(io, keys)
        await self._claims.forget(io, keys)

    def _forgiven[T](self, error: RedisError, keys: Iterable[object], result: T) -> T:
        if not self.forgives(error, keys):
            raise error
        return result
