"""The core's public names for framework adapters. Sites have no need of them."""

from cacheguard.config import settings
from cacheguard.config.arguments import DESCRIBERS, key_text
from cacheguard.config.policies import Declaration, PolicySpec
from cacheguard.config.policy import PolicyFields, Seconds
from cacheguard.filters.filter import FILTER_FIELDS
from cacheguard.pages.host import WebHost
from cacheguard.pages.page import Headers, Page, Rendered
from cacheguard.pages.recorder import Recorder, Watched, attribute_text, fingerprint, watching
from cacheguard.pages.render import CachedView
from cacheguard.pages.serve import refusal_page
from cacheguard.pages.visit import Visit, view_identity
from cacheguard.read.leases import holding, note_unshared, running_loads
from cacheguard.read.request import LOCALE, MISS, VERBATIM, Result
from cacheguard.read.resolver import FROM_POLICY
from cacheguard.read.transactions import Transaction
from cacheguard.read.variants import note_context
from cacheguard.rows.answers import Answer
from cacheguard.rows.connection import Connection, from_database
from cacheguard.rows.cursors import BufferedCursor, Call
from cacheguard.rows.follower import Follower
from cacheguard.rows.hooks import only_watches, passes_arguments_on
from cacheguard.rows.models import Field, Model, ModelRules
from cacheguard.rows.settings import Settings
from cacheguard.rows.sharing import SharedQueries
from cacheguard.rows.statements import Kind, Statement, classify, table_name
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import ASYNC, IO, SYNC, run
from cacheguard.site import SETTINGS, Site, commands, follower_of
from cacheguard.stores.keys import digest, escape_glob
from cacheguard.stores.redis.client.topology import Cluster, SentinelService, Server, Servers, Topology, from_url
from cacheguard.values.claims import KeyRules, OpenClaims
from cacheguard.values.functions import Functions
from cacheguard.values.signatures import Cached, CachedOptions, Decorator

__all__ = [
    "ASYNC", "Answer", "BufferedCursor", "Cached", "CachedOptions", "CachedView", "Call", "Cluster", "Connection",
    "DESCRIBERS", "Declaration", "Decorator", "FILTER_FIELDS", "FROM_POLICY", "Field", "Follower", "Functions",
    "Headers", "IO", "KeyRules", "Kind", "LOCALE", "MISS", "Model", "ModelRules", "OpenClaims", "Page", "PolicyFields",
    "PolicySpec", "Recorder", "Rendered", "Result", "SETTINGS", "SYNC", "Seconds", "SentinelService", "Server",
    "Servers", "Settings", "SharedQueries", "Site", "Statement", "Topology", "Transaction", "VERBATIM", "Visit",
    "Watched", "WebHost", "attribute_text", "classify", "commands", "digest", "escape_glob", "fingerprint",
    "follower_of", "from_database", "from_url", "holding", "key_text", "note_context", "note_unshared", "only_watches",
    "passes_arguments_on", "refusal_page", "reraise_interruption", "run", "running_loads", "settings", "table_name",
    "view_identity", "watching",
]  # fmt: skip
