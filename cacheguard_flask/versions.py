"""The key of a value that Flask-Caching memoizes ends with a random version of its function, which is cached too.

Flask-Caching makes up a version where it finds none, and writes it back after each load. So a crowd would get a key
each, and a slow load would undo a `delete_memoized`. Here a version is a loaded value, and is never written back.
"""

import contextlib
import secrets

from redis import RedisError

from cacheguard.adapter import MISS, SYNC, VERBATIM, Engine, Load, holding, run

_LIFE = 3600.0  # seconds, at least. A function that is in use keeps its version
_OF_AN_OUTAGE = "~"  # starts a version that Redis has not seen


class Versions:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._load = engine, Load(self._new)
        self._load.asks_source = False
        self._unseen: dict[str, str] = {}  # the keys of the last of those

    def get(self, key: str, full: str) -> str:
        engine = self._engine
        if (version := engine.local.get(full, VERBATIM)) is MISS:
            policy = engine.policies.resolve(_LIFE)
            request = engine.request("", full, self._load, policy, VERBATIM, name="memoize versions", may_vary=False)
            version = run(engine.read(SYNC, request)).get()
        if str(version).startswith(_OF_AN_OUTAGE):
            self._unseen = dict([*list(self._unseen.items())[-100:], (version, full)])
        return version

    def _new(self) -> str:
        lease = holding.get()[-1]
        return f"{'' if lease.token and lease.store is self._engine.store else _OF_AN_OUTAGE}{secrets.token_hex(3)}"

    def keep(self, full: str, ttl: float | None) -> None:
        """For as long as a value that has just been stored under it."""
        with contextlib.suppress(RedisError):
            left = run(self._engine.store.ttl(SYNC, full)) / 1000
            if left >= 0 and (ttl is None or left < max(ttl, _LIFE / 2)):
                run(self._engine.store.expire(SYNC, full, None if ttl is None else int(max(2 * ttl, _LIFE) * 1000)))

    def end(self, full: str) -> None:
        run(self._engine.writer.invalidate(SYNC, [full]))

    def unseen_in(self, key: str) -> list[str]:
        """While Redis is away, a value's real key is unknown. To end it, these versions must end."""
        return [full for version, full in self._unseen.items() if version in key]
