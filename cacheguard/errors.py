"""The errors that cacheguard raises."""


class ConfigurationError(ValueError):
    """A setting, policy or URL is wrong. The message names it."""


class SerializationError(TypeError):
    """A value cannot be stored: the codec refused it, or it is too large."""


class Unavailable(Exception):
    """There is no value to give: the load was refused or took too long, and there is no stale value or fallback."""

    status = 503

    def __init__(self, reason: str, retry_after: float = 1.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class TooManyMisses(Unavailable):
    """This client has used up the policy's `miss_budget`."""

    status = 429


class StoreDown(Exception):
    """The store could not serve a guarded operation. Callers of the guard never see it."""

    def __init__(self, reason: str, *, outage: bool = False, sent: bool = False, broken: bool = False) -> None:
        super().__init__(reason)
        self.outage = outage  # the server's breaker is open, so its recovery will be announced
        self.sent = sent  # the command may still run on the server
        self.broken = broken  # only the connection failed, so another may do
