"""The Guard wires the parts together and is what users call."""

import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Unpack, overload

from cacheguard.config import settings
from cacheguard.config.codecs import Codec, Pickle
from cacheguard.config.policies import Policies, PolicySpec, compile_glob
from cacheguard.config.policy import PolicyFields, Seconds
from cacheguard.config.warm_settings import WarmSettings
from cacheguard.errors import ConfigurationError
from cacheguard.filters.build import Members
from cacheguard.filters.filter import FILTER_FIELDS, Filter
from cacheguard.filters.screen import Filters
from cacheguard.ops.alerts import Alert
from cacheguard.ops.fleet import Monitor
from cacheguard.ops.parts import Parts
from cacheguard.ops.warm import Report, WarmUp
from cacheguard.pages.serve import Pages
from cacheguard.read.engine import Engine
from cacheguard.read.request import MISS, Load, Request
from cacheguard.rows.follower import Follower
from cacheguard.runtime.host import Host
from cacheguard.runtime.io import ASYNC, IO, SYNC, run
from cacheguard.runtime.threads import Clock
from cacheguard.stores.base import Store
from cacheguard.stores.keys import digest
from cacheguard.stores.memory import MemoryStore
from cacheguard.stores.redis.client.topology import Topology, from_url
from cacheguard.stores.redis.store import RedisStore
from cacheguard.values.batches import AUDIENCE, read_many
from cacheguard.values.etcd import EtcdRevisions
from cacheguard.values.functions import Functions
from cacheguard.values.strong import StoreRevisions

_DEFAULT_MEMORY = 64 * 2**20


class Guard:
    """Guards the loads of one cache. Without a URL it keeps everything in this process.

    Making one opens no socket and starts no thread. docs/settings.md explains the arguments.
    """

    def __init__(
        self,
        url: str | Topology | None = None,
        *,
        prefix: str = "",
        codec: Codec | None = None,
        policies: Mapping[str, object] | None = None,
        keys: Mapping[str, object] | None = None,
        views: Mapping[str, object] | None = None,
        filters: Mapping[str, Mapping[str, object]] | None = None,
        hot_keys: Iterable[str] = (),
        local_memory: int = _DEFAULT_MEMORY,
        outage_loads: int = 10,
        etcd: str | Sequence[str] | None = None,
        alerts: Mapping[str, float] | None = None,
        on_alert: Callable[[Alert], object] | str | None = None,
        trusted_proxies: int = 0,
        warm: Mapping[str, object] | None = None,
        release: object = None,
        replica_lag: Seconds = 10,
        enabled: bool | str = True,
        host: Host | None = None,
        make_key: Callable[[str], str] | None = None,
    ) -> None:
        rules, codec = Policies(policies or {}, keys or {}, views or {}), codec or Pickle()
        if not (hasattr(codec, "dumps") and hasattr(codec, "loads")):
            raise ConfigurationError("codec must have dumps and loads, as Pickle(), Json() and Signed(secret) do.")
        self.trusted_proxies = settings.count("TRUSTED_PROXIES", trusted_proxies, positive=False)
        memory, clock = settings.count("LOCAL_MEMORY", local_memory, positive=False), Clock()
        store: Store
        if url is None or url == "":  # there is no local tier to turn off, so 0 means nothing here
            store = MemoryStore(memory or _DEFAULT_MEMORY, clock)
        else:
            store = RedisStore(url if isinstance(url, Topology) else from_url(url))
        namespace = prefix if re.fullmatch(r"[\w:.-]{0,40}", prefix) else digest(prefix)
        revisions = partial(EtcdRevisions, etcd, namespace) if etcd else partial(StoreRevisions, store)
        loads, make_key = settings.count("OUTAGE_LOADS", outage_loads), make_key or prefix.__add__
        host = host or Host()
        host.caches &= settings.flag("ENABLED", enabled)
        self.engine = engine = Engine(
            store, host, clock, rules, codec, namespace, make_key, memory, loads, revisions,
            "" if release is None else str(release).strip(), settings.number("REPLICA_LAG", replica_lag),
        )  # fmt: skip
        engine.reader.screen = known = Filters()
        named_hot = [compile_glob(make_key(glob)) for glob in settings.names("HOT_KEYS", hot_keys)]
        monitor = Monitor(
            engine, known, named_hot, alerts or {}, settings.function("ON_ALERT", on_alert) if on_alert else None
        )
        functions = Functions(lambda: engine, eager=True)
        self.parts = Parts(
            engine, known, functions, Pages(engine), monitor, WarmSettings.parse(warm or {}), Follower(engine, known)
        )
        self.cached = functions.cached
        for name, options in settings.mapping("FILTERS", filters or {}).items():
            self.filter(name, **settings.fields("filter field", options, FILTER_FIELDS))

    def get_or_load[T](
        self, key: str, load: Callable[[], T], policy: PolicySpec = None, **fields: Unpack[PolicyFields]
    ) -> T:
        """The cached value, or else what `load()` returns. Keywords are Policy fields."""
        found = self._look(key, load, policy, fields)
        return run(self.engine.read(SYNC, found)).get() if type(found) is Request else found

    @overload
    async def aget_or_load[T](
        self, key: str, load: Callable[[], Awaitable[T]], policy: PolicySpec = None, **fields: Unpack[PolicyFields]
    ) -> T: ...
    @overload
    async def aget_or_load[T](
        self, key: str, load: Callable[[], T], policy: PolicySpec = None, **fields: Unpack[PolicyFields]
    ) -> T: ...
    async def aget_or_load(self, key: str, load: Callable[[], object], policy: PolicySpec = None, **fields: Any) -> Any:
        """`load` may be async or not. One that is not runs on the event loop."""
        found = self._look(key, load, policy, fields)
        return (await self.engine.read(ASYNC, found)).get() if type(found) is Request else found

    def get_or_load_many[T](
        self, keys: Iterable[str], load: Callable[[list[str]], Mapping[str, T]], policy: PolicySpec = None,
        **fields: Unpack[PolicyFields],
    ) -> dict[str, T]:  # fmt: skip
        """The values of the keys that have one. `load` is called once, with those that are not in the cache."""
        return run(self._read_many(SYNC, keys, load, policy, fields))

    async def aget_or_load_many[T](
        self, keys: Iterable[str], load: Callable[[list[str]], Awaitable[Mapping[str, T]] | Mapping[str, T]],
        policy: PolicySpec = None, **fields: Unpack[PolicyFields],
    ) -> dict[str, T]:  # fmt: skip
        return await self._read_many(ASYNC, keys, load, policy, fields)

    def _read_many(
        self, io: IO, keys: Iterable[str], load: Callable[..., object], spec: PolicySpec, fields: Mapping[str, object]
    ) -> Coroutine[Any, Any, dict[str, Any]]:
        engine, declared = self.engine, self.engine.policies.resolve(spec, fields)
        audience, single, drained = declared.audience + AUDIENCE, Load(load), set[object]()

        def look(key: str) -> object:
            value = engine.local.get(full := engine.full_key(key), audience, drained)
            return engine.request(key, full, single, declared, audience) if value is MISS else value

        return read_many(engine, io, keys, load, look, declared)

    def put(self, key: str, value: object, policy: PolicySpec = None, **fields: Unpack[PolicyFields]) -> None:
        """Write through: put a value in place, beating any running load. In a transaction, after its commit."""
        run(self.engine.writer.put(SYNC, self._look(key, list, policy, fields, local=False), value))

    async def aput(self, key: str, value: object, policy: PolicySpec = None, **fields: Unpack[PolicyFields]) -> None:
        await self.engine.writer.put(ASYNC, self._look(key, list, policy, fields, local=False), value)

    def invalidate(self, *keys: str, again_after: Seconds = 0, reload: Callable[[], object] | None = None) -> None:
        """Delete values and beat their running loads.

        With `again_after`, whatever is loaded in that many seconds is gone when they end, even if this process is.
        `reload` is then called in the background.
        """
        run(self._invalidate(SYNC, keys, again_after, reload))

    async def ainvalidate(
        self, *keys: str, again_after: Seconds = 0, reload: Callable[[], object] | None = None
    ) -> None:
        await self._invalidate(ASYNC, keys, again_after, reload)

    def invalidate_tags(self, *tags: str) -> None:
        run(self.engine.invalidate_tags(SYNC, tags))

    async def ainvalidate_tags(self, *tags: str) -> None:
        await self.engine.invalidate_tags(ASYNC, tags)

    def purge_url(self, *urls: str) -> None:
        """Drop the pages at these paths, for every host, query string, language and user."""
        self.parts.pages.purge(urls=urls)

    def purge_view(self, *names: str) -> None:
        """Drop every page of these URL names or endpoints. In a name, `*` is any text and `?` any letter."""
        self.parts.pages.purge(views=names)

    def updating(self, key: str) -> AbstractContextManager[None]:
        """Put this around the database write of a `strong` key: no read that starts afterwards gets the old value."""
        return self.engine.writer.updating(self.engine.full_key(key))

    def filter(self, name: str, members: Members | str | None = None, **options: object) -> Filter:
        """Define a filter over what `members()` yields, or with a name alone get one that is defined."""
        if members is not None or options:
            self.parts.filters.by_name[name] = Filter(self.engine, name, members, **options)
        return self.parts.filters.named(name)

    def warm(self, urls: Iterable[str] = (), **options: Any) -> Report:
        """One pass of the warm-up, as for cron or Celery. The options are WarmUp's."""
        return WarmUp(self.parts, urls=urls, **options).run()

    def hot_keys(self) -> list[dict[str, Any]]:
        """The fleet's most read keys, with their reads a second and hit rates."""
        return self.stats()["hot_keys"]

    def stats(self) -> dict[str, Any]:
        """Counts, rates and states, summed over all workers."""
        return self.parts.monitor.stats()

    def close(self) -> None:
        """End the guard's threads and close its connections. Exiting without this is fine."""
        self.parts.follower.is_closed = True
        self.parts.monitor.stop()
        self.engine.close()

    def _look(
        self, key: str, load: Callable[[], object], spec: PolicySpec, fields: Mapping[str, object], local: bool = True
    ) -> Any:
        """A local hit, or else the Request that gets the value."""
        engine = self.engine
        full, declared = engine.full_key(key), engine.policies.resolve(spec, fields)
        if local and (value := engine.local.get(full, declared.audience)) is not MISS:
            return value
        if not callable(load):
            raise TypeError(f"load must be a callable that returns the value, not {type(load).__name__}.")
        return engine.request(key, full, Load(load), declared, declared.audience)

    async def _invalidate(
        self, io: IO, keys: Sequence[str], again_after: Seconds, reload: Callable[[], object] | None
    ) -> None:
        delay = settings.number("again_after", again_after)
        await self.engine.writer.invalidate(io, list(map(self.engine.full_key, keys)), int(delay * 1000))
        if reload:
            self.engine.background.later(delay, settings.function("reload", reload))
