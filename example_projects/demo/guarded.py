"""The shop's own settings, with a ttl short enough to watch it run out."""

import os

from config.settings import *  # noqa: F403
from config.settings import CACHEGUARD

CACHEGUARD["POLICIES"]["catalog"]["ttl"] = int(os.environ["DEMO_TTL"])
