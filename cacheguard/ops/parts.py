"""What commands, the warm-up and the dashboard work on."""

from typing import NamedTuple

from cacheguard.config.warm_settings import WarmSettings
from cacheguard.filters.screen import Filters
from cacheguard.ops.fleet import Monitor
from cacheguard.pages.serve import Pages
from cacheguard.read.engine import Engine
from cacheguard.rows.follower import Follower
from cacheguard.values.functions import Functions


class Parts(NamedTuple):
    engine: Engine
    filters: Filters
    functions: Functions
    pages: Pages
    monitor: Monitor
    warm_settings: WarmSettings
    follower: Follower
