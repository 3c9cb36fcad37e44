"""Revisions of strong keys in etcd, where a Redis failover cannot lose them.

    <prefix>/<bucket>/revision    rewritten by every update; etcd numbers the writes
    <prefix>/<bucket>/<writer>    exists while that writer is at work, under an etcd lease

One linearizable read of the bucket gives both. Keys share 65,536 buckets, which bounds what etcd holds: an update
also costs the other keys in its bucket a reload.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from cacheguard.errors import ConfigurationError, Unavailable
from cacheguard.read.watchdog import Watchdog
from cacheguard.runtime.interruptions import reraise_interruption
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import PerProcess, check_fork, new_token
from cacheguard.runtime.threads import ThrottledLog
from cacheguard.stores.keys import digest
from cacheguard.values.strong import UPDATE_LAPSE

_TIMEOUT = 0.5
_PAUSE = 1.0  # after a failure, reads go straight to the source for this long
_HISTORY = 10_000  # revisions that a compaction leaves, for etcd's other users
_COMPACT_EVERY = 1000


class EtcdRevisions(PerProcess):
    def __init__(self, urls: object, namespace: str, watchdog: Watchdog) -> None:
        try:
            from etcd3gw import Etcd3Client
        except ImportError:
            raise ConfigurationError("ETCD needs the etcd extra: install cacheguard-web[etcd].") from None
        self._endpoints = [partial(Etcd3Client, **_arguments(url)) for url in _listed(urls)]
        self._prefix, self._watchdog, self._log = f"cacheguard/{digest(namespace)[:8]}", watchdog, ThrottledLog()
        super().__init__()

    def _start_afresh(self) -> None:
        self._clients = [connect() for connect in self._endpoints]  # the one that answered last comes first
        self._not_before, self._compacted = 0.0, 0

    def keys_in_store(self, key: str) -> list[str]:
        return []

    def ask[T](self, request: Callable[[Any], T]) -> T:
        """Try each member in turn. All our requests can be repeated."""
        check_fork()
        *others, last = clients = self._clients
        for client in others:
            try:
                return request(client)
            except Exception as error:
                reraise_interruption(error)
                self._clients = clients = [*clients[1:], client]
        return request(last)

    def compact(self) -> None:
        """etcd keeps every revision until somebody compacts, and stops taking writes when it is full."""
        revision = int(self.ask(lambda client: client.status())["header"]["revision"]) - _HISTORY
        if revision >= self._compacted + _COMPACT_EVERY:
            self._compacted = revision  # first, since another process may have compacted further: that is an error
            self.ask(lambda client: client.post(client.get_url("/kv/compaction"), json={"revision": revision}))

    async def current(self, io: IO, key: str) -> str | None:
        if monotonic() < self._not_before:
            return None
        try:
            found = await io.blocking(lambda: self.ask(lambda client: client.get_prefix(self._bucket(key))))
        except Exception as error:
            reraise_interruption(error)
            self._not_before = monotonic() + _PAUSE
            self._log.warn("etcd", "etcd cannot be reached, so strong reads go to the source: %r", error)
            return None
        if any(not bytes(meta["key"]).endswith(b"/revision") for _, meta in found):
            return None
        return f"etcd {found[0][1]['mod_revision'] if found else 0}"

    @contextlib.contextmanager
    def update(self, key: str) -> Iterator[Callable[[], None]]:
        try:
            writer = _Writer(self, self._bucket(key))
        except Exception as error:
            reraise_interruption(error)
            raise Unavailable(f"Cannot update a strong key while etcd is unavailable: {error!r}") from None
        with self._watchdog.keeping(writer):
            yield writer.finish

    def _bucket(self, key: str) -> str:
        return f"{self._prefix}/{digest(key)[:4]}/"


class _Writer:
    def __init__(self, etcd: EtcdRevisions, bucket: str) -> None:
        self._etcd, self._revision, mark = etcd, f"{bucket}revision", bucket + new_token().decode()
        self._lease = lease = etcd.ask(lambda client: client.lease(int(UPDATE_LAPSE)))
        # The mark first. From then on nothing is cached, so the revision after it is unused until the mark is gone.
        etcd.ask(lambda client: client.put(mark, "", lease=lease))
        etcd.ask(lambda client: client.put(self._revision, ""))
        self.renewed_at = monotonic() + UPDATE_LAPSE / 6

    async def renew(self, io: IO) -> bool:
        with contextlib.suppress(Exception):
            self._etcd.ask(lambda client: self._lease_at(client).refresh())
        self.renewed_at += UPDATE_LAPSE / 6
        return True

    def finish(self) -> None:
        try:
            self._etcd.ask(lambda client: client.put(self._revision, ""))
            self._etcd.ask(lambda client: self._lease_at(client).revoke())
            self._etcd.compact()
        except Exception as error:  # the mark then lapses, and reads go to the source until it does
            reraise_interruption(error)

    def _lease_at(self, client: Any) -> Any:
        return type(self._lease)(self._lease.id, client)


def _listed(urls: object) -> tuple[str, ...]:
    """No message repeats a URL, which may hold a password."""
    listed = urls if isinstance(urls, list | tuple) else str(urls).split(",")
    return tuple(filter(None, (str(url).strip() for url in listed))) or ("",)


def _arguments(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    files = dict(parse_qsl(parts.query))
    if parts.scheme not in ("http", "https") or parts.username or set(files) - {"ca_cert", "cert_cert", "cert_key"}:
        raise ConfigurationError("ETCD must be like http://host:2379, with ca_cert, cert_cert or cert_key for TLS.")
    address = {"host": parts.hostname or "localhost", "port": parts.port or 2379, "protocol": parts.scheme}
    return {**address, "timeout": _TIMEOUT, "api_path": "/v3/", **files}
