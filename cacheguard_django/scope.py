"""The request that the running code serves, and the claims that must end with it."""

import asyncio
from contextvars import ContextVar
from typing import Any

from asgiref.sync import SyncToAsync
from django.core.signals import request_finished, request_started

from cacheguard.adapter import Claims

current_request: ContextVar[Any] = ContextVar("cacheguard.request", default=None)
_claims: ContextVar[Claims | None] = ContextVar("cacheguard.claims", default=None)
_owner = ContextVar("cacheguard.claims_owner", default=0)


def claims() -> Claims:
    # Under ASGI the signals and the view run in different tasks, and this object is all that they share.
    found = getattr(SyncToAsync.thread_sensitive_context.get(None), "cacheguard_claims", None) or _claims.get()
    if found and found.in_request:
        return found
    # Outside a request, tasks that inherit one context must not store under each other's leases.
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    if found is None or (task and _owner.get() != id(task)):
        _claims.set(found := Claims(in_request=False))
        _owner.set(id(task))
    return found


def _begin(**kwargs: Any) -> None:
    shared: Any = SyncToAsync.thread_sensitive_context.get(None)
    if shared is not None and "scope" in kwargs:
        shared.cacheguard_claims = Claims(in_request=True)
    else:
        _end()
        _claims.set(Claims(in_request=True))


def _end(**kwargs: Any) -> None:
    ending = claims()
    ending.in_request = False
    ending.end()


request_started.connect(_begin)
request_finished.connect(_end)
