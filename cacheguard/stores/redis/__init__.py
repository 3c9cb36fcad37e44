"""The Redis store. From the bottom up: line (a connection), node (a server), link (its notices), topology, store."""

from .store import RedisStore
from .topology import Cluster, SentinelService, Server, Servers, Topology, from_url

__all__ = ["Cluster", "RedisStore", "SentinelService", "Server", "Servers", "Topology", "from_url"]
