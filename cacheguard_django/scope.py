"""The request that the running code serves, and the claims that must end with it."""

from contextvars import ContextVar
from typing import Any

from django.core.signals import request_finished, request_started

from cacheguard.adapter import OpenClaims

from . import private

current_request: ContextVar[Any] = ContextVar("cacheguard.request", default=None)
_claims: ContextVar[OpenClaims | None] = ContextVar("cacheguard.claims", default=None)
_owner = ContextVar("cacheguard.claims_owner", default=0)


def claims() -> OpenClaims:
    found = getattr(private.asgi_request_context(), "cacheguard_claims", None) or _claims.get()
    if found and found.in_request:
        return found
    # Outside a request, tasks that inherit one context must not store under each other's leases.
    task = private.current_task()
    if found is None or (task and _owner.get() != id(task)):
        _claims.set(found := OpenClaims(in_request=False))
        _owner.set(id(task))
    return found


def _begin(**kwargs: object) -> None:
    shared = private.asgi_request_context()
    if shared is not None and "scope" in kwargs:
        shared.cacheguard_claims = OpenClaims(in_request=True)
    else:
        _end()
        _claims.set(OpenClaims(in_request=True))


def _end(**kwargs: object) -> None:
    ending = claims()
    ending.in_request = False
    ending.end()


request_started.connect(_begin)
request_finished.connect(_end)
