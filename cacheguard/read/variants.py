"""Values that depend on who is asking: on their language, or under scope "user" on the user.

Such a value is not stored under its key. The key holds a redirect, which names what the load read and has a random
name of its own. Each caller goes on to the variant whose key is made of that name and of their own language or user.
So whatever ends the redirect ends every variant, and invalidation needs to know nothing of them.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from cacheguard.errors import ConfigurationError
from cacheguard.read.leases import Lease, holding
from cacheguard.read.request import LOCALE, RELEASE, USER, Request
from cacheguard.runtime.host import Host
from cacheguard.runtime.io import IO
from cacheguard.runtime.process import new_token
from cacheguard.stores.entry import REDIRECT, Entry
from cacheguard.stores.keys import digest

REDIRECTED = " redirected"  # ends the audience of a redirect's local copy, which no caller may take for the value
_LONGEST = 86_400.0  # seconds. A variant whose redirect is gone can only expire
_FENCED = "-"  # starts the name of a redirect that a delayed delete is to end


class Redirect(NamedTuple):
    name: str
    reads: tuple[str, ...]

    def to_bytes(self) -> bytes:
        return REDIRECT + " ".join([self.name, *self.reads]).encode()

    @classmethod
    def parse(cls, data: bytes) -> Redirect:
        name, *reads = data.removeprefix(REDIRECT).decode().split()
        return cls(name, tuple(reads))


def note_context(name: str, value: Callable[[], str | None]) -> None:
    """The running code has read this, so every load that it is part of depends on it."""
    for lease in holding.get():
        if name in lease.watches and name not in lease.context and name not in lease.agreed:
            lease.context = {**lease.context, name: None}  # first, since value() would call us again
            lease.context = {**lease.context, name: value()}


async def for_user(io: IO, host: Host, request: Request) -> Request:
    if not request.may_vary or request.user:
        return request
    user = await host.user(io)
    note_context(USER, lambda: user)
    return request._replace(user=user) if user else request._replace(purpose="alone")


def accepts(request: Request, value: object) -> bool:
    """Whether what the key holds is of the right kind for this caller."""
    if type(value) is Redirect:
        return request.may_vary and bool(value.reads) and set(value.reads) <= {LOCALE, USER} - {*request.agreed}
    return USER in request.agreed


async def follow(io: IO, host: Host, request: Request, redirect: Redirect) -> Request:
    try:
        if USER in redirect.reads and (request := await for_user(io, host, request)).purpose == "alone":
            return request
    except ConfigurationError:  # if this caller's load needs a user too, it raises by itself
        return request._replace(purpose="alone")
    context = {
        name: request.user if name == USER else host.locale() if name == LOCALE else "" for name in redirect.reads
    }
    return _variant(request, redirect, context)


def beside(entry: Entry, ours: str) -> Redirect:
    """Where we keep our value while another release's holds the key. Any write to the key ends both."""
    return Redirect(f"{entry.token.decode()} {ours}", (RELEASE,))


def users_redirect(lease: Lease, standing: object) -> Redirect:
    """Under the scope "user" no load is needed to learn the redirect. One that still stands keeps its variants."""
    if type(standing) is Redirect and standing.reads == (USER,) and not standing.name.startswith(_FENCED):
        return standing
    return _new_redirect(lease, (USER,))


def plan_variant(request: Request, lease: Lease) -> tuple[Redirect, Request | None]:
    """Where the result of this lease's load belongs. Nowhere if it was made for a guest, whom no key can name."""
    redirect = _new_redirect(lease, tuple(sorted(lease.context)))
    return redirect, None if None in lease.context.values() else _variant(request, redirect, lease.context)


def for_redirect(request: Request) -> Request:
    """A redirect outlives its variants several times, so that each of them can be refreshed in its own time."""
    longest = _LONGEST if request.ttl is None else request.ttl + request.source.policy.grace
    return request._replace(ttl=max(min(10 * longest, _LONGEST), longest))


def _new_redirect(lease: Lease, reads: tuple[str, ...]) -> Redirect:
    return Redirect(("" if lease.fence is None else _FENCED) + new_token().decode(), reads)


def _variant(request: Request, redirect: Redirect, context: Mapping[str, str | None]) -> Request:
    origin = request.origin or request.key
    key = f"{origin}:for:{digest(repr((redirect.name, [context[name] for name in redirect.reads])))}"
    ttl = _LONGEST if request.ttl is None else request.ttl
    return request._replace(key=key, ttl=ttl, origin=origin, agreed=(*request.agreed, *redirect.reads))
