"""Which server holds a key. redis-py parses the URLs, asks the sentinels and keeps the Cluster's slot map."""

import random
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.exceptions import MovedError, RedisClusterException
from redis.retry import Retry
from redis.sentinel import Sentinel

from cacheguard.errors import ConfigurationError
from cacheguard.runtime.process import PerProcess
from cacheguard.runtime.threads import log
from cacheguard.stores.keys import encode_key
from cacheguard.stores.redis.client import releases
from cacheguard.stores.redis.client.node import GUARDED_TIMEOUT, Node, not_sent
from cacheguard.stores.redis.client.tracker import Owner

Options = dict[str, Any]  # the arguments of a redis-py connection pool
Address = tuple[str, int]


class Topology:
    fails_over = False  # a primary can be replaced, and take acknowledged writes with it
    sharded = False
    events: Owner

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}

    def primary(self, key: str) -> Node:
        raise NotImplementedError

    def reader(self, key: str) -> Node:
        """Where a plain read goes."""
        return self.primary(key)

    def primaries(self) -> list[Node]:
        return [self.primary("")]

    @property
    def known(self) -> bool:
        """Whether `primary` can answer yet."""
        return True

    @property
    def may_rest(self) -> bool:
        """Whether `refresh` asks a server each time, and that has answered."""
        return False

    def refresh(self, troubled: bool) -> bool:
        """Look for changes, off the request path. True if a primary was replaced."""
        return False

    def _node(self, name: Any, options: Options, replica: bool = False) -> Node:
        return self.nodes.get(name) or self.nodes.setdefault(name, Node(options, self.events, replica, self.fails_over))


class Server(Topology):
    """One primary, and any replicas to send plain reads to."""

    def __init__(self, options: Options, replicas: Sequence[Options] = ()) -> None:
        super().__init__()
        self._options = [options, *replicas]
        for each in self._options:
            _check(each)

    def primary(self, key: str) -> Node:
        return self.nodes.get(0) or self._node(0, self._options[0])

    def reader(self, key: str) -> Node:
        if len(self._options) > 1:
            index = random.randrange(1, len(self._options))
            if not (replica := self._node(index, self._options[index], replica=True)).outage:
                return replica
        return self.nodes.get(0) or self.primary(key)


class Servers(Topology):
    """Independent servers, of which the caller's own function picks one by name."""

    sharded = True

    def __init__(self, options: dict[str, Options], pick: Callable[[str], str]) -> None:
        super().__init__()
        self._options, self._pick = options, pick

    def primary(self, key: str) -> Node:
        name = self._pick(key if key.isascii() else key.encode(errors="replace").decode())
        return self._node(name, self._options[name])

    def primaries(self) -> list[Node]:
        return [self._node(name, options) for name, options in self._options.items()]


class _Discovered(Topology, PerProcess):
    fails_over = True

    def __init__(self, options: Options) -> None:
        Topology.__init__(self)
        self._options = {name: value for name, value in options.items() if name not in ("host", "port")}
        self._error = "not asked yet"
        _check(self._options)
        PerProcess.__init__(self)

    def at(self, address: Address) -> Node:
        return self.nodes.get(address) or self._node(address, {**self._options, "host": address[0], "port": address[1]})

    def _unknown(self) -> redis.RedisError:
        return not_sent(redis.ConnectionError(f"No Redis primary is known for this key: {self._error}"))

    def _failed(self, error: Exception) -> None:
        if self._error != type(error).__name__:
            is_redis = isinstance(error, redis.RedisError | RedisClusterException)  # others' messages may hold a secret
            log.error("Cannot find the Redis primary: %s", error if is_redis else type(error).__name__)
        self._error = type(error).__name__

    def _retire(self, keep: set[Address]) -> None:
        for address in set(self.nodes) - keep:
            self.nodes.pop(address).close()


class SentinelService(_Discovered):
    def __init__(self, sentinels: Sequence[Address], service: str, options: Options, sentinel_options: Options) -> None:
        timeouts = {"socket_timeout": GUARDED_TIMEOUT, "socket_connect_timeout": GUARDED_TIMEOUT}
        self._sentinels, self._sentinel_options, self._service = sentinels, {**sentinel_options, **timeouts}, service
        super().__init__(options)

    def _start_afresh(self) -> None:
        self.sentinel = Sentinel(self._sentinels, sentinel_kwargs=self._sentinel_options)
        self._address: Address | None = None

    @property
    def known(self) -> bool:
        return self._address is not None

    @property
    def may_rest(self) -> bool:
        return self.known and self._error == "none"

    def primary(self, key: str) -> Node:
        if self._address is None:
            raise self._unknown()
        return self.at(self._address)

    def client(self) -> redis.Redis:
        """A redis-py client of its own for this service's primary."""
        options = dict(self._options)
        options["ssl"] = options.pop("connection_class", None) is redis.SSLConnection
        return self.sentinel.master_for(self._service, **options)

    def refresh(self, troubled: bool) -> bool:
        # Asked on every tick: after a forced failover the old primary gives no sign for ten seconds.
        try:
            address = self.sentinel.discover_master(self._service)
        except Exception as error:  # also whatever a credential_provider raises
            self._failed(error)
            return False
        old, self._address, self._error = self._address, address, "none"
        self._retire({address})
        return old not in (None, address)


class Cluster(_Discovered):
    sharded = True

    def __init__(self, seeds: Sequence[Address], options: Options) -> None:
        super().__init__(options)
        self._seeds = seeds

    def _start_afresh(self) -> None:
        self._client: RedisCluster | None = None
        self._primaries: set[Address] = set()
        self._refreshed_at = 0.0

    @property
    def known(self) -> bool:
        return self._client is not None

    def client(self, **options: Any) -> RedisCluster:
        """A redis-py client of its own for this Cluster."""
        given = {name: value for name, value in self._options.items() if name not in ("db", "parser_class")}
        if given.pop("connection_class", None) is redis.SSLConnection:
            given["ssl"] = True
        ours = {"retry": Retry(NoBackoff(), 0), "require_full_coverage": False, "dynamic_startup_nodes": False}
        return RedisCluster(startup_nodes=[ClusterNode(*seed) for seed in self._seeds], **{**given, **ours, **options})

    def primary(self, key: str) -> Node:
        try:
            owner = self._client and self._client.get_node_from_key(encode_key(key))
        except RedisClusterException:
            owner = None
        if not owner:
            self.events.on_trouble()
            raise self._unknown()
        return self.at((owner.host, owner.port))

    def primaries(self) -> list[Node]:
        if not self._client:
            raise self._unknown()
        return [self.at((node.host, node.port)) for node in self._client.get_primaries()]

    def moved(self, redirect: MovedError) -> None:
        if self._client:
            releases.move_slot(self._client.nodes_manager, redirect)
        self.events.on_trouble()

    def refresh(self, troubled: bool) -> bool:
        if self._client and not troubled and monotonic() < self._refreshed_at + 5:
            return False
        try:
            if self._client:
                down = next((node.name for node in list(self.nodes.values()) if node.outage), None)
                releases.find_slots(self._client.nodes_manager, down)
            else:
                self._client = self.client(
                    socket_timeout=GUARDED_TIMEOUT,
                    socket_connect_timeout=GUARDED_TIMEOUT,
                    **releases.quiet_cluster(),
                )
        except Exception as error:  # also whatever a credential_provider raises
            self._failed(error)
            return False
        self._refreshed_at = monotonic()
        old, self._primaries = self._primaries, {(node.host, node.port) for node in self._client.get_primaries()}
        replaced = bool(old - self._primaries)
        if replaced:
            self._retire(self._primaries)
        return replaced


def from_url(url: str, **options: Any) -> Topology:
    """docs/settings.md lists the forms. No message repeats the URL, which may hold a password."""
    if not isinstance(url, str):
        raise ConfigurationError(f"The Redis URL must be text, not {type(url).__name__}.")
    url = url.lstrip("\ufeff").strip()
    scheme, _, rest = url.partition("://")
    base, _, kind = scheme.partition("+")
    if base not in ("redis", "rediss", "unix") or kind not in ("", "sentinel", "cluster") or not rest:
        raise ConfigurationError(
            "The Redis URL must start with redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://."
        )
    try:
        return _parse(base, kind, rest, options)
    except ValueError as error:
        if isinstance(error, ConfigurationError):
            raise
        raise ConfigurationError(
            "The Redis URL has a wrong port, host or option. Percent-encode any / ? # or @ in its password."
        ) from None


def _parse(scheme: str, kind: str, rest: str, options: Options) -> Topology:
    parts = urlsplit(f"{scheme}://{rest}")
    if "@" in parts.path + parts.fragment and scheme != "unix":
        raise ValueError
    service, database = "", parts.path.strip("/")
    if kind == "sentinel":
        service, _, database = database.partition("/")
        if not service:
            raise ConfigurationError("A Sentinel URL names its service: redis+sentinel://host:26379/mymaster/0.")
    if scheme != "unix" and database and not database.isdigit():
        raise ConfigurationError("The Redis URL's path must be a database number, such as /0.")
    if not kind:
        return Server({**options, **parse_url(parts.geturl() if scheme != "unix" else f"unix://{rest}")})
    credentials, at, hosts = parts.netloc.rpartition("@")
    found = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    addresses = [(each.hostname or "localhost", each.port or (26379 if service else 6379)) for each in found]
    query = dict(parse_qsl(parts.query))
    sentinel: Options = {
        name[len("sentinel_") :]: query.pop(name) for name in list(query) if name.startswith("sentinel_")
    }
    options = {**options, **parse_url(f"{scheme}://{credentials}{at}host/{database}?{urlencode(query)}")}
    if service:
        if scheme == "rediss":
            sentinel |= {"ssl": True, **{name: value for name, value in options.items() if name.startswith("ssl_")}}
        return SentinelService(addresses, unquote(service), options, sentinel)
    if options.get("db"):
        raise ConfigurationError("A Redis Cluster has only database 0.")
    return Cluster(addresses, options)


def _check(options: Options) -> None:
    """Build a connection without opening it, so that a wrong option fails at start-up."""
    if options.get("connection_class", redis.Connection).__module__.startswith("fakeredis"):
        raise ConfigurationError("fakeredis has no real sockets. In tests, leave out the Redis URL.")
    try:
        redis.ConnectionPool(**options).make_connection()
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ConfigurationError(f"Wrong Redis connection option: {error}") from None
