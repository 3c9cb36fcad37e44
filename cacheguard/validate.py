"""Ready checks for a policy's `validate`. A check takes one argument and says whether it can name a real thing."""

from cacheguard.config.checks import integer, pattern, uuid

__all__ = ["integer", "pattern", "uuid"]
