"""The embedded store's side of filters. It mirrors lua/filter.lua."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cacheguard.runtime.io import IO
from cacheguard.stores.base import FILTER_LOG, FILTER_LOG_WHILE_BUILDING, FilterState


@dataclass
class _Filter:
    header: dict[str, Any] | None = None
    bitmap: bytearray = field(default_factory=bytearray)
    log: list[str] = field(default_factory=list)
    position: int = 0
    building: str | None = None
    upload: bytearray = field(default_factory=bytearray)


def _set_bits(bitmap: bytearray, bits: Sequence[int]) -> int:
    new = 0
    for bit in bits:
        mask = 128 >> bit % 8
        new += not bitmap[bit // 8] & mask
        bitmap[bit // 8] |= mask
    return new


class MemoryFilters:
    _lock: threading.RLock

    def __init__(self) -> None:
        self._filters: dict[str, _Filter] = {}

    async def filter_state(self, io: IO, key: str, position: int | None) -> FilterState:
        with self._lock:
            stored = self._filters.get(key, _Filter())
            behind = stored.position - position if position is not None else -1
            added = stored.log[len(stored.log) - behind :] if 0 <= behind <= len(stored.log) else None
            return FilterState(stored.header and dict(stored.header), stored.position, added, None)

    async def filter_bitmap(self, io: IO, key: str, size: int) -> bytes:
        return bytes(self._filters.get(key, _Filter()).bitmap)

    async def filter_add(
        self, io: IO, key: str, generation: str, members: Sequence[str], bits: Sequence[int], highest: int | None
    ) -> bool:
        with self._lock:
            stored = self._filters.setdefault(key, _Filter())
            if header := stored.header:
                if header["generation"] != generation:
                    return False
                header["bits_set"] += _set_bits(stored.bitmap, bits)
                if highest is not None:
                    header["highest"] = max(header["highest"], highest)
            stored.log += members
            stored.position += len(members)
            del stored.log[: -(FILTER_LOG_WHILE_BUILDING if stored.building else FILTER_LOG)]
            return True

    async def filter_begin(self, io: IO, key: str, generation: str) -> int:
        with self._lock:
            stored = self._filters.setdefault(key, _Filter())
            stored.building = generation
            return stored.position - len(stored.log)

    async def filter_upload(self, io: IO, key: str, generation: str, bitmap: memoryview) -> None:
        with self._lock:
            if (stored := self._filters.get(key)) and stored.building == generation:
                stored.upload = bytearray(bitmap)

    async def filter_swap(self, io: IO, key: str, header: dict[str, Any], position: int, bits: Sequence[int]) -> int:
        with self._lock:
            stored = self._filters.get(key)
            if not stored or stored.building != header["generation"]:
                return -1
            _set_bits(stored.upload, bits)
            if stored.position != position:
                return 0
            stored.header, stored.bitmap, stored.building = dict(header), stored.upload, None
            return 1
