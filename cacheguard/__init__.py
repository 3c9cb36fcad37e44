"""Keeps a site's database standing when its Redis cache fails it."""

from .codecs import Json, Pickle, Signed
from .errors import ConfigurationError, SerializationError, TooManyMisses, Unavailable
from .filters import Filter
from .guard import Guard
from .monitor.alerts import Alert
from .paged import ListPage
from .policy import Policy

__all__ = [
    "Alert", "ConfigurationError", "Filter", "Guard", "Json", "ListPage", "Pickle", "Policy", "SerializationError",
    "Signed", "TooManyMisses", "Unavailable",
]  # fmt: skip
