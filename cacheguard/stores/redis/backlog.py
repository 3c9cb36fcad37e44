"""Invalidations that Redis may not have: those that could not be sent, and recent ones that a failover may drop."""

import threading
from collections import deque
from collections.abc import Iterable
from time import monotonic

from ...keys import OURS

MAX_BYTES = 4_000_000  # about 25,000 keys
_OVERHEAD = 120
_RECENT_KEYS = 20_000
_RECENT_SECONDS = 60


class Backlog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # key -> (delete it whatever it holds, rather than only a loaded value; a serial number)
        self._owed: dict[str, tuple[bool, int]] = {}
        self._size = self._serial = 0
        self._recent: deque[tuple[float, str]] = deque(maxlen=_RECENT_KEYS)
        self.everything = 0  # not 0: every loaded value must go
        self.active = False

    def owe(self, keys: Iterable[str], certain: bool) -> None:
        with self._lock:
            for key in keys:
                self._serial += 1
                if key in self._owed:
                    self._owed[key] = (certain or self._owed[key][0], self._serial)
                elif self._size < MAX_BYTES:
                    self._owed[key] = (certain or key.startswith(OURS), self._serial)
                    self._size += len(key) + _OVERHEAD
                else:
                    self.everything = self._serial
            self.active = bool(self._owed or self.everything)

    def owe_everything(self) -> None:
        with self._lock:
            self._serial += 1
            self.everything, self.active = self._serial, True

    def owed(self, keys: Iterable[str] | None = None) -> dict[str, tuple[bool, int]]:
        with self._lock:
            return dict(self._owed) if keys is None else {key: self._owed[key] for key in keys if key in self._owed}

    def paid(self, debts: dict[str, tuple[bool, int]], everything: int = 0) -> None:
        """A debt that was renewed while we paid it stays."""
        with self._lock:
            for key, debt in debts.items():
                if self._owed.get(key) == debt:
                    del self._owed[key]
                    self._size -= len(key) + _OVERHEAD
            if self.everything == everything:
                self.everything = 0
            self.active = bool(self._owed or self.everything)

    def note(self, keys: Iterable[str]) -> None:
        """Keep acknowledged invalidations for a while. The empty key stands for a pattern."""
        now = monotonic()
        self._recent.extend((now, key if len(key) <= 512 else "") for key in keys)

    def doubt_recent(self) -> None:
        """A new primary may never have heard of the latest writes."""
        since = monotonic() - _RECENT_SECONDS
        recent = {key for when, key in self._recent.copy() if when > since}
        if "" in recent or (len(self._recent) == _RECENT_KEYS and self._recent[0][0] > since):
            self.owe_everything()
        self.owe(recent - {""}, certain=False)
