"""What both web frameworks do alike for the guard."""

import ipaddress
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from cacheguard.pages.internal import INTERNAL
from cacheguard.runtime.host import Host
from cacheguard.runtime.io import IO


class WebHost(Host, ABC):
    trusted_proxies = 0

    @abstractmethod
    def current_request(self) -> tuple[object, Mapping[str, Any]] | None:
        """The request that is being served, and its environ."""

    @abstractmethod
    def user_id(self) -> object:
        """The id of the current request's user. None for a guest."""

    @abstractmethod
    async def describe_user(self, io: IO) -> str | None: ...

    async def user(self, io: IO) -> str | None:
        return await (self.describe_user(io) if self.current_request() else super().user(io))

    def client(self, kind: str | Callable[..., object]) -> object:
        current = self.current_request()
        if not current or not (address := _address(current[1], self.trusted_proxies)):
            return None
        if callable(kind):
            return kind(current[0])
        return f"user {user}" if kind == "user" and (user := self.user_id()) is not None else address


def _address(environ: Mapping[str, Any], trusted_proxies: int) -> str | None:
    """The address that a budget is for. Each trusted proxy vouches for one X-Forwarded-For entry, from the right."""
    if INTERNAL in environ:
        return None
    address = environ.get("REMOTE_ADDR") or ""
    if trusted_proxies:
        chain = [*filter(None, map(str.strip, environ.get("HTTP_X_FORWARDED_FOR", "").split(","))), address]
        address = chain[-min(trusted_proxies + 1, len(chain))]
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return address or None
    if isinstance(parsed, ipaddress.IPv6Address):  # one subscriber has a whole /64
        return str(parsed.ipv4_mapped or ipaddress.ip_network((int(parsed), 64), strict=False))
    return address
