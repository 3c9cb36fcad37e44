"""The Guard wires the parts together and is what users call."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from . import settings
from .codecs import Codec, Pickle, Signed
from .decorator import Functions
from .errors import ConfigurationError
from .etcd import EtcdRevisions
from .filters import Filter
from .http.pages import Pages
from .keys import OURS, digest
from .local import MISS
from .lookups import Lookups
from .monitor.alerts import Alert
from .monitor.fleet import Monitor
from .policies import Policies, PolicySpec, compile_glob, require_arguments
from .reading import writes
from .reading.host import Host
from .reading.job import Job
from .reading.reader import Reader
from .stores.base import Store
from .stores.memory import MemoryStore
from .stores.redis import RedisStore, Topology, from_url
from .threads import Clock
from .waiting import ASYNC, IO, SYNC, run
from .warm import Report, WarmSettings, WarmUp

# The names that both adapters take from settings, in upper case, and hand to Guard.
SETTINGS = (
    "POLICIES", "KEYS", "VIEWS", "FILTERS", "HOT_KEYS", "LOCAL_MEMORY", "OUTAGE_LOADS", "ETCD", "ALERTS", "ON_ALERT",
    "TRUSTED_PROXIES", "WARM",
)  # fmt: skip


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
        policies: Mapping[str, Any] | None = None,
        keys: Mapping[str, Any] | None = None,
        views: Mapping[str, Any] | None = None,
        filters: Mapping[str, Mapping[str, Any]] | None = None,
        hot_keys: Iterable[str] = (),
        local_memory: int = 64 * 2**20,
        outage_loads: int = 10,
        etcd: str | Sequence[str] | None = None,
        alerts: Mapping[str, float] | None = None,
        on_alert: Callable[[Alert], Any] | str | None = None,
        trusted_proxies: int = 0,
        warm: Mapping[str, Any] | None = None,
        host: Host | None = None,
        make_key: Callable[[str], str] | None = None,
    ) -> None:
        self.policies = Policies(policies or {}, keys or {}, views or {})
        self.codec: Any = codec or Pickle()
        if not (hasattr(self.codec, "dumps") and hasattr(self.codec, "loads")):
            raise ConfigurationError("codec must have dumps and loads, as Pickle(), Json() and Signed(secret) do.")
        self.make_key: Callable[[str], str] = make_key or prefix.__add__
        self.trusted_proxies = settings.count("TRUSTED_PROXIES", trusted_proxies, positive=False)
        self.clock = Clock()
        memory = settings.count("LOCAL_MEMORY", local_memory, positive=False)
        self.store: Store
        if url is None or url == "":
            self.store = MemoryStore(memory, self.clock)
        else:
            self.store = RedisStore(url if isinstance(url, Topology) else from_url(url))
        namespace = prefix if re.fullmatch(r"[\w:.-]{0,40}", prefix) else digest(prefix)
        revisions = partial(EtcdRevisions, etcd, namespace) if etcd else None
        loads = settings.count("OUTAGE_LOADS", outage_loads)
        self.reader = Reader(self.store, host or Host(), self.clock, namespace, memory, loads, revisions)
        self.lookups = Lookups(self.reader)
        for name, options in settings.mapping("FILTERS", filters or {}).items():
            self.filter(
                name, **settings.fields("filter field", options, ("members", "newer", "error_rate", "capacity"))
            )
        self.functions = Functions(lambda: self, eager=True)
        self.cached = self.functions.cached
        signed = getattr(self.codec, "signed", self.codec)
        self.pages = Pages(self.lookups, self.policies, self.make_key, signed if isinstance(signed, Signed) else None)
        named_hot = [compile_glob(self.make_key(glob)) for glob in settings.names("HOT_KEYS", hot_keys)]
        callback = settings.function("ON_ALERT", on_alert) if on_alert else None
        self.monitor = Monitor(self.lookups, named_hot, alerts or {}, callback)
        self.warm_settings = WarmSettings.parse(warm or {})

    def get_or_load(self, key: str, load: Callable[[], Any], policy: PolicySpec = None, **fields: Any) -> Any:
        """The cached value, or else what `load()` returns. Keywords are Policy fields."""
        found = self._look(key, load, policy, fields)
        return run(self.lookups.read(SYNC, found, found.arguments)) if type(found) is KeyJob else found

    async def aget_or_load(self, key: str, load: Callable[[], Any], policy: PolicySpec = None, **fields: Any) -> Any:
        """`load` may be async or not. One that is not runs on the event loop."""
        found = self._look(key, load, policy, fields)
        return await self.lookups.read(ASYNC, found, found.arguments) if type(found) is KeyJob else found

    def put(self, key: str, value: Any, policy: PolicySpec = None, **fields: Any) -> None:
        """Write through: put a value in place, beating any running load. In a transaction, after its commit."""
        job = self._tagged(key, policy, fields)
        _, value = self.reader.results.encode(job, value)
        if self.reader.host.after_commit(lambda: run(writes.put(self.reader, SYNC, job, value))):
            run(writes.invalidate_now(self.reader, SYNC, [job.key]))
        else:
            run(writes.put(self.reader, SYNC, job, value))

    async def aput(self, key: str, value: Any, policy: PolicySpec = None, **fields: Any) -> None:
        await writes.put(self.reader, ASYNC, self._tagged(key, policy, fields), value)

    def invalidate(self, *keys: str, again_after: float = 0, reload: Callable[[], Any] | None = None) -> None:
        """Delete values and beat their running loads.

        With `again_after`, whatever is loaded in that many seconds is gone when they end, even if this process is.
        `reload` is then called in the background.
        """
        run(self._invalidate(SYNC, keys, again_after, reload))

    async def ainvalidate(self, *keys: str, again_after: float = 0, reload: Callable[[], Any] | None = None) -> None:
        await self._invalidate(ASYNC, keys, again_after, reload)

    def invalidate_tags(self, *tags: str) -> None:
        run(writes.invalidate(self.reader, SYNC, [self.reader.tag_key(_text(tag)) for tag in tags]))

    async def ainvalidate_tags(self, *tags: str) -> None:
        await writes.invalidate(self.reader, ASYNC, [self.reader.tag_key(_text(tag)) for tag in tags])

    def purge_url(self, *urls: str) -> None:
        """Drop the pages at these paths, for every host, query string, language and user."""
        run(writes.invalidate(self.reader, SYNC, [self.pages.url_tag(url) for url in urls]))

    def purge_view(self, *names: str) -> None:
        """Drop every page of these URL names or endpoints."""
        run(writes.invalidate(self.reader, SYNC, [self.pages.view_tag(name) for name in names]))

    @contextlib.contextmanager
    def updating(self, key: str) -> Iterator[None]:
        """Put this around the database write of a `strong` key: no read that starts afterwards gets the old value."""
        with self.reader.revisions.update(self.full_key(key)) as update:
            try:
                yield
            finally:
                if not self.reader.host.after_commit(update.finish):
                    update.finish()

    def filter(self, name: str, members: Any = None, **options: Any) -> Filter:
        """Define a filter over what `members()` yields, or with a name alone get one that is defined."""
        if members is not None or options:
            self.lookups.filters[name] = Filter(self.reader, name, members, **options)
        return self.lookups.filter(name)

    def warm(self, urls: Iterable[str] = (), **options: Any) -> Report:
        """One pass of the warm-up, as for cron or Celery. The options are WarmUp's."""
        return WarmUp(self, urls=urls, **options).run()

    def hot_keys(self) -> list[dict[str, Any]]:
        """The fleet's most read keys, with their reads a second and hit rates."""
        return self.stats()["hot_keys"]

    def stats(self) -> dict[str, Any]:
        """Counts, rates and states, summed over all workers."""
        return self.monitor.stats()

    def close(self) -> None:
        """End the guard's threads and close its connections. Exiting without this is fine."""
        self.monitor.stop()
        self.reader.watchdog.stop()
        self.reader.background.stop()
        self.reader.local.clear()
        self.store.close()

    def key_job(self, key: str, full: str, load: Any, spec: PolicySpec = None, fields: Any = None) -> "KeyJob":
        """The read of a key under the caller's policy, or else under the one that KEYS gives it."""
        name, arguments = None, {}
        if self.policies.keys and (found := self.policies.for_key(key)) and found[0].policy:
            name, arguments = found[0].glob, found[1]
            if spec is None and not (fields and "policy" in fields):
                spec = found[0].policy
        policy = self.policies.resolve(spec, fields)
        if policy.arguments:
            require_arguments(policy, arguments, f"The key {key!r}")
        source = self.reader.source(name or policy.name, policy, self.codec)
        job = KeyJob(full, load, source, policy.ttl)
        job.arguments = arguments
        return job

    def _look(self, key: str, load: Any, spec: PolicySpec, fields: dict[str, Any]) -> Any:
        """A local hit, or else the job that gets the value."""
        full, policy = self.full_key(key), self.policies.resolve(spec, fields)
        if policy.local and not self.reader.host.uncommitted():
            value = self.reader.local.get(full)
            if value is not MISS:
                return value
        if not callable(load):
            raise TypeError(f"load must be a callable that returns the value, not {type(load).__name__}.")
        return self.key_job(key, full, load, spec, fields)

    def _tagged(self, key: str, spec: PolicySpec, fields: dict[str, Any]) -> Job:
        job = self.key_job(key, self.full_key(key), None, spec, fields)
        self.lookups.tag(job, job.arguments)
        return job

    def full_key(self, key: str) -> str:
        full = self.make_key(key if type(key) is str else _text(key))
        if full.startswith(OURS):
            raise ValueError(f"Keys that start with {OURS} are cacheguard's own.")
        return full

    async def _invalidate(self, io: IO, keys: tuple[str, ...], again_after: float, reload: Any) -> None:
        delay = settings.number("again_after", again_after)
        await writes.invalidate(self.reader, io, [self.full_key(key) for key in keys], int(delay * 1000))
        if reload:
            self.reader.background.later(delay, settings.function("reload", reload))


class KeyJob(Job):
    arguments: Mapping[str, str]


def _text(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A key or tag must be text, not {type(key).__name__}.")
    return key
