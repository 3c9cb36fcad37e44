"""Opens connections to one server, through redis-py."""

import encodings.idna  # noqa: F401 - or a signal handler could connect while the first connect is importing it
from time import monotonic
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import Encoder, PythonRespSerializer
from redis.retry import Retry

from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.stores.redis.client.connection import Connection
from cacheguard.stores.redis.client.releases import quiet_connection

_LATE = 0.05  # a timeout that fires later than this shows that our own process stood still


class Connector:
    def __init__(self, options: dict[str, Any], plain_timeout: float) -> None:
        """`options` are a redis-py pool's arguments."""
        self._options, self._plain_timeout = options, plain_timeout
        # Used again, because their __del__ would swallow a signal handler's exception.
        self._unused: dict[tuple[float, int], list[Any]] = {}

    def open(self, timeout: float, protocol: int) -> Connection:
        """Fails with redis-py's ConnectionError or TimeoutError, whatever went wrong."""
        began = monotonic()
        try:
            return self._open(timeout, protocol)
        except redis.TimeoutError:
            if monotonic() < began + timeout + _LATE:
                raise
        return self._open(timeout, protocol)

    def _open(self, timeout: float, protocol: int) -> Connection:
        unused = self._unused.setdefault((timeout, protocol), [])
        try:
            opener = unused.pop()
        except IndexError:
            opener = self._make(timeout, protocol)
        connected = None
        try:
            try:
                opener.disconnect()
                opener.connect()
                connected, opener._sock = opener._sock, None
                opener.disconnect()
                return Connection(connected)
            except BaseException:
                if connected:  # the finalizer of an open socket would swallow the next handler's exception
                    connected.close()
                raise
        except Exception as error:
            reraise_interruption(error)
            if isinstance(error, redis.ConnectionError | redis.TimeoutError):
                raise
            # Such as a credential_provider's. Only Redis's own messages are known to hold no secret.
            cause = error if isinstance(error, redis.ResponseError) else f"{type(error).__name__} was raised"
            raise redis.ConnectionError(f"Cannot set up a connection: {cause}") from error
        finally:
            unused.append(opener)

    def _make(self, timeout: float, protocol: int) -> Any:
        connect_timeout = self._options.get("socket_connect_timeout") or timeout
        ours: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": min(connect_timeout, timeout)
            if timeout != self._plain_timeout
            else connect_timeout,
            # Retries would repeat writes. HELLO and CLIENT SETINFO make twemproxy hang up.
            "retry": Retry(NoBackoff(), 0),
            "retry_on_timeout": False,
            "retry_on_error": [],
            "health_check_interval": 0,
            "protocol": protocol,
            **quiet_connection(),
            "decode_responses": False,
            "command_packer": PythonRespSerializer(6000, Encoder("utf-8", "strict", False).encode),  # SELECT has an int
        }
        return redis.ConnectionPool(**{**self._options, **ours}).make_connection()
