"""Invalidations that could not be sent."""

import threading
from collections.abc import Iterable

from ...keys import OURS

MAX_BYTES = 4_000_000  # about 25,000 keys
_OVERHEAD = 120


class Backlog:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # key -> (delete it whatever it holds, rather than only a loaded value; a serial number)
        self._owed: dict[str, tuple[bool, int]] = {}
        self._size = self._serial = 0
        self.everything = 0  # not 0: every loaded value must go
        self.active = False

    def for_child(self) -> "Backlog":
        """A forked child must not read the old values either. But only its parent may delete plain ones."""
        inherited = Backlog()
        inherited.owe(list(self._owed), certain=False)
        if self.everything:
            inherited.owe_everything()
        return inherited

    def owe(self, keys: Iterable[str], certain: bool) -> None:
        with self._lock:
            for key in keys:
                self._serial += 1
                self.active = True
                if key in self._owed:
                    self._owed[key] = (certain or self._owed[key][0], self._serial)
                elif self._size < MAX_BYTES:
                    self._owed[key] = (certain or key.startswith(OURS), self._serial)
                    self._size += len(key) + _OVERHEAD
                else:
                    self.everything = self._serial

    def owe_everything(self) -> None:
        with self._lock:
            self._serial += 1
            self.everything, self.active = self._serial, True

    def owed(self, keys: Iterable[str] | None = None) -> dict[str, tuple[bool, int]]:
        with self._lock:
            return dict(self._owed) if keys is None else {key: debt for key in keys if (debt := self._owed.get(key))}

    def paid(self, debts: dict[str, tuple[bool, int]], everything: int = 0) -> None:
        """A debt that was renewed while we paid it stays."""
        with self._lock:
            for key, debt in debts.items():
                if key in self._owed and self._owed[key] == debt:
                    del self._owed[key]
                    self._size -= len(key) + _OVERHEAD
            if self.everything == everything:
                self.everything = 0
            self.active = self.everything != 0 or self._owed != {}
