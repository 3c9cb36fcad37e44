"""Revisions of strong keys in etcd, where a Redis failover cannot lose them.

    <prefix>/<bucket>/revision    rewritten by every update; etcd numbers the writes
    <prefix>/<bucket>/<writer>    exists while that writer is at work, under an etcd lease

One linearizable read of the bucket gives both. Keys share 65,536 buckets, which bounds what etcd holds: an update
also costs the other keys in its bucket a reload.
"""

import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from .errors import ConfigurationError, Unavailable
from .keys import digest
from .process import PerProcess, new_token
from .reading.leases import Watchdog
from .reading.stamps import UPDATE_LAPSE, Update
from .threads import Quiet
from .waiting import IO

_TIMEOUT = 0.5
_PAUSE = 1.0  # after a failure, reads go straight to the source for this long


class EtcdRevisions(PerProcess):
    def __init__(self, url: str, namespace: str, watchdog: Watchdog) -> None:
        try:
            from etcd3gw import Etcd3Client
        except ImportError:
            raise ConfigurationError("ETCD needs the etcd extra: install cacheguard-web[etcd].") from None
        parts = urlsplit(str(url).strip())
        files: dict[str, Any] = dict(parse_qsl(parts.query))
        if parts.scheme not in ("http", "https") or parts.username or set(files) - {"ca_cert", "cert_cert", "cert_key"}:
            raise ConfigurationError("ETCD must be like http://host:2379, with ca_cert, cert_cert or cert_key for TLS.")
        self._connect = lambda: Etcd3Client(
            parts.hostname or "localhost", parts.port or 2379, parts.scheme, timeout=_TIMEOUT, api_path="/v3/", **files
        )
        self._prefix, self._watchdog, self._quiet = f"cacheguard/{digest(namespace)[:8]}", watchdog, Quiet()
        super().__init__()

    def _start_afresh(self) -> None:
        self._client = self._connect()
        self._not_before = 0.0

    async def current(self, io: IO, key: str) -> str | None:
        if monotonic() < self._not_before:
            return None
        try:
            found = await io.blocking(lambda: self._client.get_prefix(self._bucket(key)))
        except Exception as error:
            self._not_before = monotonic() + _PAUSE
            self._quiet.warn("etcd", "etcd cannot be reached, so strong reads go to the source: %r", error)
            return None
        if any(not bytes(meta["key"]).endswith(b"/revision") for _, meta in found):  # type: ignore[arg-type]
            return None
        return f"etcd {found[0][1]['mod_revision'] if found else 0}"

    @contextlib.contextmanager
    def update(self, key: str) -> Iterator[Update]:
        try:
            writer = _Writer(self._client, self._bucket(key))
        except Exception as error:
            raise Unavailable(f"Cannot update a strong key while etcd is unavailable: {error!r}") from None
        self._watchdog.keep(writer)
        try:
            yield writer
        finally:
            self._watchdog.kept.discard(writer)

    def _bucket(self, key: str) -> str:
        return f"{self._prefix}/{digest(key)[:4]}/"


class _Writer:
    def __init__(self, client: Any, bucket: str) -> None:
        self._client, self._revision = client, f"{bucket}revision"
        self._lease = client.lease(int(UPDATE_LAPSE))
        # The mark first. From then on nothing is cached, so the revision after it is unused until the mark is gone.
        client.put(bucket + new_token().decode(), "", lease=self._lease)
        client.put(self._revision, "")
        self.renewed_at = monotonic() + UPDATE_LAPSE / 6

    async def renew(self) -> bool:
        with contextlib.suppress(Exception):
            self._lease.refresh()
        self.renewed_at += UPDATE_LAPSE / 6
        return True

    def finish(self) -> None:
        with contextlib.suppress(Exception):  # the mark then lapses, and reads go to the source until it does
            self._client.put(self._revision, "")
            self._lease.revoke()
