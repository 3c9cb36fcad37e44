"""django-redis's encoding of values, for the guard."""

import pickle
from enum import Enum
from typing import Any

from django.conf import settings
from django_redis.client import DefaultClient, HerdClient
from django_redis.serializers.base import BaseSerializer

from cacheguard import Signed

from . import private


class SignedPickleSerializer(BaseSerializer):
    """For OPTIONS["SERIALIZER"]: pickles signed with OPTIONS["SIGNING_KEY"], or else with SECRET_KEY."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.signed = Signed(options.get("SIGNING_KEY") or settings.SECRET_KEY)
        self.dumps, self.loads = self.signed.dumps, self.signed.loads


class ClientCodec:
    """Whatever the configured client, serializer and compressor do."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.signed = getattr(private.serializer_of(client), "signed", None)

    def dumps(self, value: object) -> bytes:
        data = self._client.encode(value)
        return b"%d" % data if isinstance(data, int) else data.encode() if isinstance(data, str) else data

    def loads(self, data: bytes) -> Any:
        value = self._client.decode(data)
        return private.without_herd_mark(self._client, value) if isinstance(self._client, HerdClient) else value


class DefaultCodec:
    """The same bytes as django-redis's defaults give, without its failed int() on every read."""

    def __init__(self, protocol: int) -> None:
        self._protocol = protocol

    def dumps(self, value: object) -> bytes:
        if isinstance(value, int) and not isinstance(value, bool | Enum):
            return b"%d" % value
        return pickle.dumps(value, self._protocol)

    @staticmethod
    def loads(data: bytes) -> Any:
        return pickle.loads(data) if data[-1] == 46 else int(data)  # every pickle ends with a dot

    loads_mutable = staticmethod(pickle.loads)  # for local copies, which keep an integer as it is


def codec_for(client: Any) -> ClientCodec | DefaultCodec:
    stock = (
        type(client).encode is DefaultClient.encode
        and type(client).decode is DefaultClient.decode
        and not isinstance(client, HerdClient)
    )
    version = private.stock_pickle_version(client)
    return DefaultCodec(version) if stock and version is not None else ClientCodec(client)
