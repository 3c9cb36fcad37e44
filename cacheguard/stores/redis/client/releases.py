"""Where the releases of redis-py that we support differ."""

import functools
import importlib
import inspect
from typing import Any

from redis.cluster import NodesManager, RedisCluster
from redis.connection import AbstractConnection
from redis.exceptions import MovedError


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _without_notices(kind: Any) -> dict[str, Any]:
    if not _takes(kind.__init__, "maint_notifications_config"):
        return {}
    config = importlib.import_module("redis.maint_notifications").MaintNotificationsConfig
    return {"maint_notifications_config": config(enabled=False)}


@functools.cache
def quiet_connection() -> dict[str, Any]:
    """The options under which a new connection does not name its client, or ask for notices of maintenance."""
    names = ["driver_info"] if _takes(AbstractConnection.__init__, "driver_info") else ["lib_name", "lib_version"]
    return dict.fromkeys(names) | _without_notices(AbstractConnection)


def quiet_cluster() -> dict[str, Any]:
    return _without_notices(RedisCluster)


def move_slot(nodes: Any, redirect: MovedError) -> None:
    (getattr(nodes, "move_slot", None) or nodes.update_moved_exception)(redirect)


def find_slots(nodes: Any, failed_node: str | None) -> None:
    """Newer releases ask the node that has failed last."""
    nodes.initialize(
        **({"last_failed_node_name": failed_node} if _takes(NodesManager.initialize, "last_failed_node_name") else {})
    )
