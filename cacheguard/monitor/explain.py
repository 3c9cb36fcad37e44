"""What the cache holds for one key or URL, and why. It never shows the value."""

import math
from typing import TYPE_CHECKING, Any

from ..entry import COOLING, UNCACHEABLE, Entry
from ..errors import StoreDown
from ..http.probe import Probe, send
from ..policy import Policy
from ..reading.job import Job
from ..reading.leases import holder_key
from ..reading.stamps import REVISION, stamps_stand
from ..waiting import SYNC, run

if TYPE_CHECKING:
    from ..guard import Guard


def explain(guard: "Guard", subject: str, base_url: str | None = None) -> dict[str, Any]:
    if subject.startswith(("/", "http://", "https://")):
        return _url(guard, guard.warm_settings.absolute(subject, base_url))
    # Hot keys are listed by their names in the store, so those are understood too.
    key = subject.removeprefix(guard.make_key(""))
    full, found = guard.make_key(key), guard.policies.for_key(key)
    if function := next((each for each in guard.functions.all if each.may_own(key)), None):
        policy = _policy(function.source(guard).policy, f"@cached on {function.name}")
    elif found and found[0].policy:
        policy = _policy(found[0].policy, f"KEYS[{found[0].glob!r}]")
    else:
        policy = _policy(guard.policies.default, "no KEYS rule: the default, unless the caller names another")
    return {"key": full, **policy, **_entry(guard, full)}


def _url(guard: "Guard", url: str) -> dict[str, Any]:
    probe = send(guard.reader.host, url, Probe(capture=True), {})
    facts: dict[str, Any] = {"url": url, "status": probe.status}
    if not probe.source:
        return {**facts, "would be stored": f"no: the request reaches no cached view ({probe.answer})"}
    facts |= {"view": probe.source.name, **_policy(probe.source.policy, probe.origin)}
    facts["would be stored"] = "yes" if probe.page else f"no: it {probe.reason or f'raised {probe.error!r}'}"
    if probe.page:
        facts["also depends on"] = ", ".join(probe.page.reads) or "nothing"
    return {**facts, "key": probe.key, **_entry(guard, probe.key)} if probe.key else facts


def _policy(policy: Policy, origin: str) -> dict[str, Any]:
    fields = {"ttl": policy.ttl, **policy.given}
    shown = ", ".join(f"{name}={value!r}" for name, value in fields.items() if name not in ("name", "fallback"))
    return {"policy": f"{policy.name} ({shown})", "policy from": origin}


def _entry(guard: "Guard", key: str) -> dict[str, Any]:
    reader = guard.reader
    try:
        found = run(guard.store.read(SYNC, key, "peek"))
        entry = Entry.parse(found)
        job = Job(key, list, reader.source("default", guard.policies.default, guard.codec), None)
        stands = entry and run(stamps_stand(SYNC, guard.store, reader.revisions, job, entry))
        holder = found.holder and run(guard.store.recall(SYNC, [holder_key(found.holder)]))[0]
    except StoreDown as error:
        return {"entry": f"unknown: {error}"}
    facts: dict[str, Any] = {
        "entry": "none, and its last load could not be shared" if found.meta == UNCACHEABLE else "none"
    }
    if entry:
        state = "invalidated by a tag or an update" if not stands else "fresh" if entry.fresh_for > 0 else "stale"
        kind = "not found" if entry.raises else "loaded" if found.meta else "plain"
        facts = {"entry": f"{kind}, {state}", "size": f"{len(entry.data):,} bytes"}
        if entry.life:
            facts["age"] = f"{entry.life - entry.fresh_for:.1f} s"
        facts["fresh for"] = "ever" if entry.fresh_for == math.inf else f"{max(entry.fresh_for, 0):.1f} s"
        if found.meta:
            facts["load took"] = f"{entry.cost * 1000:.0f} ms"
        prefix = reader.tag_key("", "")[:-1]
        tags = [name.removeprefix(prefix).removeprefix("tag:") for name in entry.stamps or () if name != REVISION]
        facts["tags"] = ", ".join(tags) or "none"
    if found.holder:
        facts["lease"] = f"held by {holder.decode() if holder else 'a load that began under a second ago'}"
    else:
        facts["lease"] = "none; a refresh has just failed" if found.lease == COOLING else "none"
    return facts
