"""cacheguard for SQLAlchemy: `live` policies, MODELS and filters follow its rows, and nothing uncommitted is shared."""

from .following import follow

__all__ = ["follow"]
