"""The core's public names for framework adapters. Sites have no need of them."""

from cacheguard.config import settings
from cacheguard.config.arguments import DESCRIBERS, key_text
from cacheguard.config.policies import Declaration, PolicySpec
from cacheguard.config.policy import PolicyFields, Seconds
from cacheguard.filters.filter import FILTER_FIELDS
from cacheguard.pages.blocks import fill_blocks_after, uncached
from cacheguard.pages.decorators import (
    Inside,
    beneath_checks,
    hands_result_on,
    inside,
    is_bare,
    is_harmless,
    layers_of,
    replacing,
)
from cacheguard.pages.describe import describe, fingerprint
from cacheguard.pages.early import EarlyReads, Routes
from cacheguard.pages.gaps import CSRF, OTHER_LOCALE, Block
from cacheguard.pages.host import WebHost
from cacheguard.pages.jinja import jinja_extension, obstacle_in_jinja
from cacheguard.pages.listener import Listener, names_a_user
from cacheguard.pages.mappings import ignore, own_dict
from cacheguard.pages.output import note_body
from cacheguard.pages.packages import FRAMEWORKS, HIDE_NOTHING, PASS_TEMPLATES_ON
from cacheguard.pages.page import Headers, Page, Rendered, keeps_parameter, refusal_headers, refusal_page, refusal_text
from cacheguard.pages.passage import Passage, passing
from cacheguard.pages.recorder import Recorder, rendering
from cacheguard.pages.render import CachedView
from cacheguard.pages.visit import Visit, view_identity
from cacheguard.pages.watch import StandIns, swap_class, watching
from cacheguard.read.engine import Engine
from cacheguard.read.leases import holding, note_unshared, running_loads
from cacheguard.read.request import LOCALE, MISS, VERBATIM, Load, Result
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
from cacheguard.runtime.code import MONITORS, by_identity, module_of
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import ASYNC, IO, SYNC, run
from cacheguard.site import SETTINGS, Site, commands, follower_of
from cacheguard.stores.keys import common_start, digest, escape_glob
from cacheguard.stores.redis.client.topology import Cluster, SentinelService, Server, Servers, Topology, from_url
from cacheguard.values.claims import KeyRules, OpenClaims
from cacheguard.values.functions import Functions
from cacheguard.values.signatures import Cached, CachedOptions, Decorator

__all__ = [
    "ASYNC", "Answer", "Block", "BufferedCursor", "CSRF", "Cached", "CachedOptions", "CachedView", "Call", "Cluster",
    "Connection", "DESCRIBERS", "Declaration", "Decorator", "EarlyReads", "Engine", "FILTER_FIELDS", "FRAMEWORKS",
    "FROM_POLICY", "Field", "Follower", "Functions", "HIDE_NOTHING", "Headers", "IO", "Inside", "KeyRules", "Kind",
    "LOCALE", "Listener", "Load", "MISS", "MONITORS", "Model", "ModelRules", "OTHER_LOCALE", "OpenClaims",
    "PASS_TEMPLATES_ON", "Page", "Passage", "PolicyFields", "PolicySpec", "Recorder", "Rendered", "Result", "Routes",
    "SETTINGS", "SYNC", "Seconds", "SentinelService", "Server", "Servers", "Settings", "SharedQueries", "Site",
    "StandIns", "Statement", "Topology", "Transaction", "VERBATIM", "Visit", "WebHost", "beneath_checks", "by_identity",
    "classify", "commands", "common_start", "describe", "digest", "escape_glob", "fill_blocks_after", "fingerprint",
    "follower_of", "from_database", "from_url", "hands_result_on", "holding", "ignore", "inside", "is_bare",
    "is_harmless", "jinja_extension", "keeps_parameter", "key_text", "layers_of", "module_of", "names_a_user",
    "note_body", "note_context", "note_unshared", "obstacle_in_jinja", "only_watches", "own_dict",
    "passes_arguments_on", "passing", "refusal_headers", "refusal_page", "refusal_text", "rendering", "replacing",
    "reraise_interruption", "run", "running_loads", "settings", "swap_class", "table_name", "uncached", "view_identity",
    "watching",
]  # fmt: skip
