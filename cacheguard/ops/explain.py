"""What the cache holds for one key or URL, and why. It never shows the value."""

import math
from collections.abc import Collection
from typing import Any

from cacheguard.config.policy import Policy
from cacheguard.errors import StoreDown
from cacheguard.ops.parts import Parts
from cacheguard.pages.internal import InternalRequest, send_internal
from cacheguard.read.leases import holder_key
from cacheguard.read.request import FAMILY, Load
from cacheguard.read.variants import Redirect
from cacheguard.runtime.io import SYNC, run
from cacheguard.stores.entry import COOLING, REDIRECT, UNCACHEABLE, Entry
from cacheguard.stores.keys import DEPENDENTS, owner, shown_key
from cacheguard.stores.marks import ANY_TABLE, PURGED, ROWS, split


def explain(parts: Parts, subject: str, base_url: str | None = None) -> dict[str, Any]:
    if subject.startswith(("/", "http://", "https://")):
        return _url(parts, parts.warm_settings.absolute(subject, base_url))
    # Hot keys are listed by their names in the store, so those are understood too.
    key = subject.removeprefix(parts.engine.make_key(""))
    full, found = parts.engine.make_key(key), parts.engine.policies.for_key(key)
    if function := next((each for each in parts.functions.all if each.may_own(key)), None):
        policy = _policy(function.binding(parts.engine).policy, f"@cached on {function.name}")
    elif found and found[0].policy:
        policy = _policy(found[0].policy, f"KEYS[{found[0].glob!r}]")
    else:
        policy = _policy(parts.engine.policies.default, "no KEYS rule: the default, unless the caller names another")
    return {"key": full, **policy, **_entry(parts, full)}


def _url(parts: Parts, url: str) -> dict[str, Any]:
    internal = send_internal(parts.engine.host, url, InternalRequest(capture=True, explains=True), {})
    facts: dict[str, Any] = {"url": url, "status": internal.status}
    if not internal.source:
        return {**facts, "would be stored": f"no: the request reaches no cached view ({internal.answer})"}
    facts |= {"view": internal.source.name, **_policy(internal.source.policy, internal.origin)}
    facts["would be stored"] = "yes" if internal.page else f"no: it {internal.reason or f'raised {internal.error!r}'}"
    if queries := internal.queries:
        facts["queries"] = f"{queries.spared} spared, {queries.sent} sent to the database"
    if internal.page:
        facts["also depends on"] = ", ".join(internal.page.reads) or "nothing"
    return {**facts, "key": internal.key, **_entry(parts, internal.key)} if internal.key else facts


def _policy(policy: Policy, origin: str) -> dict[str, Any]:
    fields = {"ttl": policy.ttl, **policy.given}
    shown = ", ".join(f"{name}={value!r}" for name, value in fields.items() if name not in ("name", "fallback"))
    return {"policy": f"{policy.name} ({shown})", "policy from": origin}


def _entry(parts: Parts, key: str) -> dict[str, Any]:
    engine, default = parts.engine, parts.engine.policies.default
    try:
        found = run(parts.engine.store.read(SYNC, key, "peek"))
        entry = Entry.parse(found)
        request = engine.resolver.page_request(
            key, engine.resolver.source("default", default), Load(list), {}, (), None
        )
        stands = entry and run(engine.stamps.stand(SYNC, engine.store, request, entry))
        holder = found.holder and run(parts.engine.store.recall(SYNC, [holder_key(found.holder)]))[0]
    except StoreDown as error:
        return {"entry": f"unknown: {error}"}
    facts: dict[str, Any] = {
        "entry": "none, and its last load could not be shared" if found.meta == UNCACHEABLE else "none"
    }
    if entry:
        state = "ended by a tag, a row or another entry" if not stands else "fresh" if entry.fresh_for > 0 else "stale"
        kind = "not found" if entry.raises else "loaded" if found.meta else "plain"
        if entry.data.startswith(REDIRECT):
            kind = f"one for each {' and '.join(Redirect.parse(entry.data).reads)}"
        facts = {"entry": f"{kind}, {state}", "size": f"{len(entry.data):,} bytes"}
        if entry.life:
            facts["age"] = f"{entry.life - entry.fresh_for:.1f} s"
        facts["fresh for"] = "ever" if entry.fresh_for == math.inf else f"{max(entry.fresh_for, 0):.1f} s"
        if found.meta:
            facts["load took"] = f"{entry.cost * 1000:.0f} ms"
        facts |= _dependencies(parts, entry.stamps or ())
    if found.holder:
        facts["lease"] = f"held by {holder.decode() if holder else 'a load that began under a second ago'}"
    else:
        facts["lease"] = "none; a refresh has just failed" if found.lease == COOLING else "none"
    return facts


def _dependencies(parts: Parts, stamps: Collection[str]) -> dict[str, str]:
    prefix = parts.engine.resolver.tag_key("", "")[:-1]
    tags = [
        name.removeprefix(prefix).removeprefix("tag:")
        for name in stamps
        if name.startswith(prefix) and FAMILY not in name
    ]
    marks = [split(name)[1] for name in stamps if name.startswith(ROWS)]
    rows = [
        "every table" if mark == ANY_TABLE else mark.rstrip("-") for mark in marks if not mark.endswith(("!", PURGED))
    ]
    entries = [shown_key(owner(name)) for name in stamps if name.startswith(DEPENDENTS)]
    more = {"rows": _listed(rows), "made from": _listed(entries)}
    return {"tags": ", ".join(tags) or "none", **{name: text for name, text in more.items() if text}}


def _listed(names: Collection[str], most: int = 40) -> str:
    return ", ".join(sorted(set(names))[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
