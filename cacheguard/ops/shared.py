"""What the workers share in Redis: their reports, and the ledger.

Whoever reads the ledger keeps a copy. Its keeper also stores its sum under a small key, which every worker reads. So
when Redis loses its data, those who have a copy notice, and put it back.
"""

import json
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from cacheguard.ops.ledger import Ledger
from cacheguard.runtime.io import SYNC, run
from cacheguard.runtime.threads import Clock
from cacheguard.stores.base import Store
from cacheguard.stores.keys import OURS

LEDGER_MS = 7 * 86_400_000
_MAX_WORKERS = 1000


class _Copy(NamedTuple):
    """As text, since it is seldom needed."""

    text: str = "{}"
    sum: int = 0
    clock: float = 0.0
    ahead: float | None = None  # of the ledger's clock over this process's


class SharedFigures:
    def __init__(self, store: Store, namespace: str, clock: Clock) -> None:
        self._store, self._clock, self._name = store, clock, f"{OURS}fleet1:{namespace}"  # 1 is the format version
        self._copy, self._sum_seen = _Copy(), 0

    def write(self, part: str, value: Any, ms: int, only_new: bool = False) -> bool:
        return self._write_text(part, json.dumps(value), ms, only_new)

    def read(self, *parts: str) -> list[Any]:
        found = run(self._store.recall(SYNC, [f"{self._name}:{part}" for part in parts])) if parts else []
        return [_parsed(data, list if part == "hot" else dict) for part, data in zip(parts, found, strict=True)]

    def report(self, report: Mapping[str, Any], ms: int) -> None:
        self.write(f"worker:{report['id']}", report, ms)
        run(self._store.admit(SYNC, f"{self._name}:workers", report["id"], _MAX_WORKERS, ms))

    def has_lost_counts(self, stored_sum: int) -> bool:
        known = max(self._copy.sum, self._sum_seen)
        self._sum_seen = max(self._sum_seen, stored_sum)
        return stored_sum < known

    def fetch(self) -> tuple[Ledger, list[Any]]:
        """The ledger with the live workers' reports counted in, and those reports."""
        copy, sum_seen = self._copy, self._sum_seen  # first, or another thread's newer copy would pass for a loss
        found = run(self._store.read(SYNC, f"{self._name}:ledger", "peek"))
        ledger = Ledger.parse(_parsed(found.data, dict), max(LEDGER_MS - found.ttl, 0) / 1000)
        workers = run(self._store.admitted(SYNC, f"{self._name}:workers"))
        reports = list(filter(None, self.read(*(f"worker:{worker}" for worker in workers))))
        # Its totals may be lower than those that were last shown, or be about to get back what they had lost.
        epoch = found.epoch.decode()
        has_a_break = not ledger.name or ledger.epoch != epoch or any(map(ledger.is_behind, reports))
        if has_gone_back := copy.clock > ledger.clock:
            ledger.carry_on_from(self._opened(copy))
        if copy.ahead is not None:
            ledger.now = max(ledger.now, self._clock.now() + copy.ahead)
        ledger.add(reports)
        is_short = ledger.sum < max(copy.sum, sum_seen)
        if is_short or has_gone_back:
            (ours := self._opened(copy)).add(reports)
            is_short |= ledger.merge(ours)
        if is_short:
            ledger.restored_at = ledger.now
        if is_short or has_a_break:
            ledger.name, ledger.epoch = secrets.token_hex(4), epoch
            self.store(ledger)
        return ledger, reports

    def store(self, ledger: Ledger) -> None:
        # Its age is read from its expiry, and counts from its `clock`.
        self._write_text("ledger", self.keep(ledger), LEDGER_MS - int(min(ledger.now - ledger.clock, 86_400) * 1000))
        self.write("sum", {"sum": self._copy.sum, "alerts": len(ledger.alerts)}, LEDGER_MS)

    def keep(self, ledger: Ledger) -> str:
        copy = _Copy(json.dumps(vars(ledger)), ledger.sum, ledger.clock, ledger.now - self._clock.now())
        self._copy, self._sum_seen = copy, 0
        return copy.text

    def last_known(self) -> Ledger:
        return self._opened(self._copy)

    def _opened(self, copy: _Copy) -> Ledger:
        ledger = Ledger(**json.loads(copy.text))
        ledger.now = 0.0 if copy.ahead is None else self._clock.now() + copy.ahead
        return ledger

    def _write_text(self, part: str, text: str, ms: int, only_new: bool = False) -> bool:
        return run(self._store.remember(SYNC, f"{self._name}:{part}", text.encode(), ms, only_new))


def _parsed(data: bytes | None, kind: type) -> Any:
    """None for what is absent or garbage."""
    try:
        value = json.loads(data or b"null")
    except ValueError:
        return None
    return value if isinstance(value, kind) else None
