"""How values become bytes."""

import hmac
import json
import pickle
from typing import Any, Protocol

from cacheguard.errors import ConfigurationError


class Codec(Protocol):
    def dumps(self, value: Any, /) -> bytes: ...

    def loads(self, data: bytes, /) -> Any: ...


class Pickle:
    """The default. Whoever can write to Redis can run code in the readers: see `Signed`."""

    loads = staticmethod(pickle.loads)

    def dumps(self, value: Any) -> bytes:
        return pickle.dumps(value, 5)


class Json:
    loads = staticmethod(json.loads)

    def dumps(self, value: Any) -> bytes:
        return json.dumps(value, separators=(",", ":")).encode()


class Signed:
    """Another codec's bytes behind an HMAC-SHA256, which is checked before anything is decoded."""

    def __init__(self, secret: str | bytes, codec: Codec | None = None) -> None:
        if not secret or not isinstance(secret, str | bytes):
            raise ConfigurationError("Signed values need a secret, as text or bytes.")
        self._secret = secret.encode() if isinstance(secret, str) else secret
        # A key of our own, so that no other signature made with the site's secret passes as a value.
        self._key = hmac.digest(self._secret, b"cacheguard value", "sha256")
        self._codec = codec or Pickle()

    def around(self, codec: Codec) -> Signed:
        return Signed(self._secret, codec)

    def dumps(self, value: Any) -> bytes:
        data = self._codec.dumps(value)
        return b"S" + hmac.digest(self._key, data, "sha256") + data

    def loads(self, data: bytes) -> Any:
        body = data[33:]
        if not hmac.compare_digest(data[1:33], hmac.digest(self._key, body, "sha256")):
            raise ValueError("the signature does not match")
        return self._codec.loads(body)


def signed_like(site: Codec, own: Codec) -> Codec:
    """A codec of ours, behind the site's signature if it has one."""
    signed = getattr(site, "signed", site)
    return signed.around(own) if isinstance(signed, Signed) else own
