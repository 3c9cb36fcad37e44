"""A Bloom filter's bits, in Redis's bit order, sized and hashed by pybloom-live."""

import math
import unicodedata
import uuid
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from bitarray import bitarray
from pybloom_live import BloomFilter
from pybloom_live.pybloom import make_hashfuncs

from cacheguard.stores.keys import digest

_FORMAT = 1  # changes whenever `canonical` does


def canonical(member: Any) -> str:
    """One text for all that a database may match: 7, "7" and "007"; any letter case or accent; a UUID in any form.

    Folding too much only adds a rare "maybe". Folding too little would deny a real row.
    """
    if type(member) is int:
        return str(member)
    if isinstance(member, uuid.UUID):
        return canonical(member.hex)
    member = getattr(member, "pk", member)
    if isinstance(member, int | float | Decimal) and math.isfinite(member) and member == int(member):
        return str(int(member))
    text = member.decode(errors="replace") if isinstance(member, bytes) else str(member)
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    text = text.strip().casefold()
    if len(text) > 64:
        return digest(text)
    for parse in (int, uuid.UUID) if len(text) > 32 else (int,):
        try:
            return canonical(parse(text))
        except ValueError:
            continue
    return text if text.isascii() else digest(text)


class Bloom:
    def __init__(self, slices: int, slice_bits: int) -> None:
        self.slices, self.slice_bits = slices, slice_bits
        self.size = (slices * slice_bits + 7) // 8
        self._hashes = make_hashfuncs(slices, slice_bits)[0]
        # pybloom-live has changed its hash before, and it depends on the machine's byte order.
        self.scheme = digest(f"{_FORMAT} {list(self._hashes('cacheguard'))}")
        self.bits = bitarray(endian="big")

    @classmethod
    def empty(cls, capacity: int, error_rate: float) -> Bloom:
        sized = BloomFilter(capacity, error_rate)
        bloom = cls(sized.num_slices, sized.bits_per_slice)
        del sized
        bloom.bits = bitarray(bloom.size * 8, endian="big")
        bloom.bits.setall(0)
        return bloom

    def positions(self, member: str) -> Iterator[int]:
        start = 0
        for offset in self._hashes(member):
            yield start + offset
            start += self.slice_bits

    def add(self, member: str) -> None:
        bits = self.bits
        for position in self.positions(member):
            bits[position] = 1

    def __contains__(self, member: str) -> bool:
        bits, start = self.bits, 0
        for offset in self._hashes(member):  # not through `positions`: a flood of denials spends its time here
            if not bits[start + offset]:
                return False
            start += self.slice_bits
        return True

    def members_for(self, bits_set: int) -> int:
        """About how many members set this many bits."""
        share = min(bits_set / (self.slices * self.slice_bits), 0.999)
        return round(-self.slice_bits * math.log(1 - share))
