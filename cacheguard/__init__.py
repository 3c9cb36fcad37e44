"""Keeps a site's database standing when its Redis cache fails it."""

from cacheguard.config.codecs import Json, Pickle, Signed
from cacheguard.config.policy import Policy
from cacheguard.errors import ConfigurationError, SerializationError, TooManyMisses, Unavailable
from cacheguard.filters.filter import Filter
from cacheguard.guard import Guard
from cacheguard.ops.alerts import Alert
from cacheguard.values.lists import ListPage

__all__ = [
    "Alert", "ConfigurationError", "Filter", "Guard", "Json", "ListPage", "Pickle", "Policy", "SerializationError",
    "Signed", "TooManyMisses", "Unavailable",
]  # fmt: skip
