"""Serves the queries of a request under a live policy from the cache. Each is an entry on the usual read path."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Literal, NamedTuple

from cacheguard.config.codecs import Codec, signed_like
from cacheguard.config.policy import Policy
from cacheguard.read.engine import Engine
from cacheguard.read.leases import holding, running_loads
from cacheguard.read.request import MISS, Load, Request, Source, Unshared
from cacheguard.read.transactions import hidden
from cacheguard.rows.answers import MAX_SHARED_ROWS, Answer, AnswerCodec, pack
from cacheguard.rows.commits import Transactional
from cacheguard.rows.cursors import Call
from cacheguard.rows.queries import marks_of
from cacheguard.rows.repeats import Repeats
from cacheguard.rows.shareable import Plan, is_same_query, plan_of, rows_if_shareable, text_of
from cacheguard.runtime.counters import request_cost
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.stores.keys import digest
from cacheguard.stores.marks import EVERYTHING, PURGED

_LONGEST = 3600.0  # seconds. Nobody names a query, so one that is no longer asked must leave Redis by itself
_RULED_OUT_FOR, _PATIENCE_IN_TRANSACTION = 60.0, 3.0
_MAX_KEYS = 10_000
_TIMES = ("jitter", "stale", "stale_if_error", "load_timeout", "wait", "local")
_LIMITS = ("name", "breaker", "max_loads", "rate")
_OURS = re.compile(r"; spared=\d+; sent=\d+")


class _Sources(NamedTuple):
    first: Source  # a client's budget counts requests, not each of their queries
    later: Source
    unlimited: Source  # in a page's own load, which has passed them; and outside the view, where none can be answered


class QueryCache:
    """One guard's."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.repeats = engine, Repeats()
        self._codec: Codec = signed_like(engine.codec, AnswerCodec())
        self.ruled_out: dict[tuple[str, str], float] = {}  # queries that a load has found unshareable, and until when
        self.sources = functools.lru_cache(2000)(self._sources)

    def clear(self) -> None:
        self.repeats.clear()
        self.ruled_out.clear()

    def for_request(self, view: Source, arguments: Mapping[str, Any]) -> SharedQueries:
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

    in_view = False  # a refusal that is raised now becomes a 503 or the fallback

    def __init__(self, cache: QueryCache, view: Source, tags: tuple[str, ...]) -> None:
        self._cache, self._engine, self._tags = cache, cache.engine, tags
        self._sources = cache.sources(view.name, view.policy, view.limit_group)
        self._limited, policy = self._sources.first, self._sources.first.policy
        # Views share an entry if they agree on how old it may be, and on the tags that end it.
        self._kind = repr((policy.ttl, policy.stale, policy.stale_if_error, policy.local, tags))
        self._admitted: dict[str, bool] = {}
        self.spared = self.sent = 0

    def in_status(self, cache_status: str) -> str:
        counts = f"; spared={self.spared}; sent={self.sent}" if self.spared or self.sent else ""
        return _OURS.sub("", cache_status) + counts

    def note_sent(self, by_load: bool) -> None:
        self.sent += 1
        self._sources.first.counts.bypassed += not by_load

    def serve[T](
        self, connection: Transactional, sql: str, params: Any, run: Callable[[], T], give: Callable[[Answer], T]
    ) -> T:
        """`run` asks the database in the ORM's own way. `give` makes the same result of a stored answer."""
        plan, loads = plan_of(sql, connection.vendor), running_loads() if holding.get() else ()
        # Another load has a policy of its own. It may be a strong read, or a refresh after an outside write.
        if not plan or not all(lease.for_page for lease in loads) or not connection.accepts_shared_rows():
            return run()
        values, where = text_of(params), _where(connection)
        if values is None or where is None or not connection.hooks_only_watch():
            return run()
        if connection.transaction and connection.transaction.has_changes:
            connection.transaction.join()  # it may have written in another task's context
        key = self._engine.make_key(f"query:{digest(f'{plan.name} {where} {self._kind} {values}')}")
        is_first_use = key not in self._admitted
        if (answer := self._engine.local.get(key, "query")) is MISS:
            if not self._admits(plan, where, key):
                return run()
            load = QueryLoad(self._cache, connection, sql, params, where, run)
            answer = self._read(connection, key, load, in_render=bool(loads))
            if answer is MISS:
                self._note_miss(plan, where, key, load)
                return load.own_result()
        if is_first_use:
            self._cache.repeats.hit(plan.shape, key)
        self.spared += 1
        self._sources.first.counts.spared += 1
        if cost := request_cost.get():
            cost.spared += 1
        return give(answer)

    def _admits(self, plan: Plan, where: str, key: str) -> bool:
        if self._cache.ruled_out.get((plan.name, where), 0.0) > monotonic():
            return False
        if len(self._admitted) >= _MAX_KEYS:
            self._admitted.clear()
        if key not in self._admitted:
            self._admitted[key] = self._cache.repeats.admits(plan.shape, key)
        return self._admitted[key]

    def _read(self, connection: Transactional, key: str, load: QueryLoad, in_render: bool) -> Any:
        """Another's answer, or MISS if our own load has run."""
        source = self._limited if self.in_view and not in_render else self._sources.unlimited
        request = Request(
            key, source, load, source.policy.ttl, audience="query", purpose="read", may_vary=False, tags=self._tags,
            checks=(),
        )  # fmt: skip
        connection.reserve()
        with contextlib.suppress(Unshared):
            answer = connection.wait(lambda io: self._engine.read(io, request)).value
            return answer if load.result is MISS else MISS
        return MISS

    def _note_miss(self, plan: Plan, where: str, key: str, load: QueryLoad) -> None:
        self._limited = self._sources.later if self.in_view else self._limited
        self._cache.repeats.missed(key, load.refusal == "answer")
        self._admitted[key] = not load.refusal
        if load.refusal == "query":
            if len(ruled_out := self._cache.ruled_out) >= _MAX_KEYS:
                ruled_out.clear()
            ruled_out[plan.name, where] = monotonic() + _RULED_OUT_FOR


def _where(connection: Transactional) -> str | None:
    """All that a query means beyond its text. django-tenants sets the search path late, but names the tenant."""
    settings, address = connection.settings(), connection.address()
    if connection.transaction is None:
        settings.transaction_ended(None)  # a pool may have rolled one back
    text = settings.text(but="search_path" if connection.tenant() else "")
    return None if text is None or address is None else f"{address} {text}"


class QueryLoad(Load):
    is_query = may_be_unshared = True
    result: Any = MISS
    refusal: Literal["", "query", "answer"] = ""  # which of them cannot be shared
    _error: Exception | None = None
    _packed: bytes | None = None
    _was_sent = False

    def __init__(
        self, cache: QueryCache, connection: Transactional, sql: str, params: Any, where: str, run: Callable[[], object]
    ) -> None:
        super().__init__(run)
        self._cache, self._connection, self._sql, self._params, self._where = cache, connection, sql, params, where
        # The load that we wait for may be waiting for our locks, or for a migration that waits for them.
        if transaction := connection.transaction:
            self.patience = 0.0 if transaction.has_changes else _PATIENCE_IN_TRANSACTION

    async def call(self, io: IO, request: Request) -> bytes:
        return await self._connection.resume(io, self._run)

    def own_result(self) -> Any:
        if self._error:
            raise self._error
        return self.result

    def _capture(self, call: Call) -> None:
        """The connection has just run a query."""
        if self._was_sent or not is_same_query(self._sql, call.sql) or text_of(call.params) != text_of(self._params):
            return
        self._was_sent, description, rows = True, call.cursor.description, call.read_rows(MAX_SHARED_ROWS + 1)
        with contextlib.suppress(ValueError):
            self._packed = pack(description, rows, call.cursor.rowcount)

    def _run(self) -> bytes:
        connection, followed, lease = self._connection, self._cache.engine.followed, holding.get()[-1]
        try:
            connection.on_read = self._capture
            self.result = self.function()
        except Exception as error:  # it may be this connection's alone, so no waiter gets it
            reraise_interruption(error)
            self._error = error
            raise Unshared("release", failed=True) from error
        finally:
            connection.on_read = None
        catalog = connection.catalog(followed.migrated_at)
        has_tenant = bool(connection.tenant()) or not self._cache.engine.background.makes_same_keys()
        rows = rows_if_shareable(connection, catalog, self._sql, self._params, has_tenant)
        if not rows or not self._packed:
            self.refusal = "answer" if rows and self._was_sent else "query"
            raise Unshared("uncacheable")
        marks = {mark for each in rows for mark in (EVERYTHING, *marks_of(each.table, None, catalog))}
        # Our transaction has changed one of its tables; or the connection that we got has other settings.
        if hidden([followed.space + mark for mark in marks]) or _where(connection) != self._where:
            raise Unshared("release")
        lease.dependencies().add_rows([PURGED], (), followed.moment(lease.began, 0.0))
        return self._packed
