"""Serves the queries of a request under a live policy from the cache. Each is an entry on the usual read path."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from cacheguard.config.codecs import Codec, signed_like
from cacheguard.config.policy import Policy
from cacheguard.read.engine import Engine
from cacheguard.read.leases import holding, running_loads
from cacheguard.read.request import MISS, Load, Request, Source, Unshared
from cacheguard.read.transactions import hidden
from cacheguard.rows.answers import MAX_ROWS, Answer, AnswerCodec, pack
from cacheguard.rows.commits import Transactional
from cacheguard.rows.cursors import Call
from cacheguard.rows.queries import marks_of
from cacheguard.rows.repeats import Repeats
from cacheguard.rows.shareable import is_same_query, plan_of, rows_if_shareable, text_of
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.stores.keys import digest
from cacheguard.stores.marks import EVERYTHING, PURGED

T = TypeVar("T")

_LONGEST = 3600.0  # seconds. Nobody names a query, so one that is no longer asked must leave Redis by itself
_TIMES = ("jitter", "stale", "stale_if_error", "load_timeout", "wait", "local")
_LIMITS = ("name", "breaker", "max_loads", "rate")
_OURS = re.compile(r"; spared=\d+; sent=\d+")


class _Sources(NamedTuple):
    first: Source  # a client's budget counts requests, not each of their queries
    later: Source
    in_render: Source  # the page's own load has passed the limits


class QueryCache:
    """One guard's."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.repeats = engine, Repeats()
        self._codec: Codec = signed_like(engine.codec, AnswerCodec())
        self.sources = functools.lru_cache(2000)(self._sources)

    def for_request(self, view: Source, arguments: Mapping[str, Any]) -> "SharedQueries":
        return SharedQueries(self, view, self.engine.resolver.tags([(view.policy, arguments)]))

    def _sources(self, name: str, policy: Policy, limit_group: str) -> _Sources:
        def source(*fields: str) -> Source:
            given = {field: value for field, value in policy.given.items() if field in fields}
            own = Policy(**given).replace(live=True, ttl=min(policy.ttl or _LONGEST, _LONGEST), name=policy.name)
            found = self.engine.resolver.source(f"{name} queries", own)
            return found._replace(codec=self._codec, missing=(), limit_group=limit_group)

        return _Sources(source(*_TIMES, *_LIMITS, "miss_budget", "client"), source(*_TIMES, *_LIMITS), source(*_TIMES))


class SharedQueries:
    """One request's."""

    def __init__(self, cache: QueryCache, view: Source, tags: tuple[str, ...]) -> None:
        self._engine, self._repeats, self._tags = cache.engine, cache.repeats, tags
        self._sources = cache.sources(view.name, view.policy, view.limit_group)
        self._source, policy = self._sources.first, self._sources.first.policy
        # Views share an entry if they agree on how old it may be, and on the tags that end it.
        self._kind = repr((policy.ttl, policy.stale, policy.stale_if_error, policy.local, tags))
        self.spared = self.sent = 0

    def in_status(self, cache_status: str) -> str:
        counts = f"; spared={self.spared}; sent={self.sent}" if self.spared or self.sent else ""
        return _OURS.sub("", cache_status) + counts

    def note_sent(self, by_load: bool) -> None:
        self.sent += 1
        self._source.counts.bypassed += not by_load

    def serve(
        self, connection: Transactional, sql: str, params: Any, run: Callable[[], T], give: Callable[[Answer], T]
    ) -> T:
        """`run` asks the database in the ORM's own way. `give` makes the same result of a stored answer."""
        engine, plan, loads = self._engine, plan_of(sql, connection.vendor), running_loads() if holding.get() else ()
        # Another load has a policy of its own. It may be a strong read, or a refresh after an outside write.
        if not plan or not all(lease.for_page for lease in loads) or not connection.sees_what_others_see():
            return run()
        if (values := text_of(params)) is None:
            return run()
        key = engine.make_key(f"query:{digest(f'{plan.name} {connection.address()} {self._kind} {values}')}")
        if (answer := engine.local.get(key, "query")) is MISS:
            if not self._repeats.admits(plan.shape, key):
                return run()
            load, source = (
                QueryLoad(engine, connection, sql, params, run),
                self._sources.in_render if loads else self._source,
            )
            request = Request(key, source, load, source.policy.ttl, "query", "read", False, self._tags, ())
            with contextlib.suppress(Unshared):
                answer = connection.wait(lambda io: engine.read(io, request)).value
            if load.result is not MISS or answer is MISS:
                self._source = self._sources.later
                self._repeats.missed(key, load.is_hopeless)
                return load.own_result()
        self._repeats.hit(plan.shape, key)
        self.spared += 1
        self._source.counts.spared += 1
        return give(answer)


class QueryLoad(Load):
    is_query = may_be_unshared = True
    result: Any = MISS
    is_hopeless = False  # no later answer will be shareable either
    _error: Exception | None = None
    _packed: bytes | None = None

    def __init__(self, engine: Engine, connection: Transactional, sql: str, params: Any, run: Callable[[], object]):
        super().__init__(run)
        self._engine, self._connection, self._sql, self._params = engine, connection, sql, params

    async def call(self, io: IO, request: Request) -> bytes:
        return await self._connection.resume(io, self._run)

    def own_result(self) -> Any:
        if self._error:
            raise self._error
        return self.result

    def capture(self, call: Call) -> None:
        """The connection has just run a query."""
        if is_same_query(self._sql, call.sql) and text_of(call.params) == text_of(self._params):
            description, rows = call.cursor.description, call.read_rows(MAX_ROWS + 1)
            try:
                self._packed = pack(description, rows, call.cursor.rowcount)
            except ValueError:
                self._packed = None

    def _run(self) -> bytes:
        connection, followed, lease = self._connection, self._engine.followed, holding.get()[-1]
        try:
            connection.on_read = self.capture
            self.result = self.function()
        except Exception as error:  # it may be this connection's alone, so no waiter gets it
            reraise_interruption(error)
            self._error = error
            raise Unshared("release", failed=True) from error
        finally:
            connection.on_read = None
        catalog = connection.catalog(followed.migrated_at)
        has_tenant = bool(connection.tenant()) or not self._engine.background.makes_same_keys()
        rows = rows_if_shareable(connection, catalog, self._sql, self._params, has_tenant) if self._packed else None
        if not rows or not self._packed:
            self.is_hopeless = True
            raise Unshared("uncacheable")
        marks = {mark for each in rows for mark in (EVERYTHING, *marks_of(each.table, None, catalog))}
        if hidden([followed.space + mark for mark in marks]):
            raise Unshared("release")  # our transaction has changed one of its tables
        lease.dependencies().add_rows([PURGED], (), followed.moment(lease.began, 0.0))
        return self._packed
