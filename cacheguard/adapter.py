"""The core's public names for framework adapters. Sites have no need of them."""

from typing import Any

from . import settings
from .arguments import fill, key_text, placeholders
from .decorator import Functions
from .guard import SETTINGS
from .http.page import Headers, Page, Rendered
from .http.pages import check_views, refusal_page
from .http.reads import Reads, Watched, attribute_text, environ_name, fingerprint, watching
from .http.visit import Visit, client_address
from .keys import digest, escape_glob
from .keyvalues import DEFAULT_TTL, Claims, KeyValues
from .local import MISS
from .monitor.dashboard import dashboard
from .policies import PolicySpec
from .reading.host import Host
from .stores.redis import Cluster, RedisStore, SentinelService, Server, Servers, Topology, from_url
from .threads import Quiet
from .waiting import ASYNC, IO, SYNC, run


def commands() -> Any:
    """The module with `add_commands` and `run_command`. It is slow to import, and web workers never need it."""
    from . import cli

    return cli


__all__ = [
    "ASYNC", "Claims", "Cluster", "DEFAULT_TTL", "Functions", "Headers", "Host", "IO", "KeyValues", "MISS", "Page",
    "PolicySpec", "Quiet", "Reads", "RedisStore", "Rendered", "SETTINGS", "SYNC", "SentinelService", "Server",
    "Servers", "Topology", "Visit", "Watched", "attribute_text", "check_views", "client_address", "commands",
    "dashboard", "environ_name", "digest", "escape_glob", "fill", "fingerprint", "from_url", "key_text",
    "placeholders", "refusal_page", "run", "settings", "watching",
]  # fmt: skip
