"""Builds a filter from a stream, and swaps it in without losing the members that were added meanwhile."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from cacheguard.errors import StoreDown
from cacheguard.filters.bloom import Bloom, canonical
from cacheguard.read.stamps import provisional
from cacheguard.runtime.io import SYNC
from cacheguard.runtime.process import new_token
from cacheguard.stores.base import Store

Members = Callable[[], Iterable[object]]
_BITS_A_CALL = 5000


async def build(
    store: Store, key: str, members: Members, capacity: int, error_rate: float, progress: Callable[[int], None]
) -> tuple[dict[str, Any], Bloom, int]:
    """Returns the new filter's header, its bits, and the position in the log that they reach."""
    generation = new_token().decode()
    epoch = provisional(store, *await store.epochs(SYNC, [key]))
    # From the oldest logged member, not from now: its row may have been uncommitted when the stream passed.
    position = await store.filter_begin(SYNC, key, generation)
    bloom, count, highest = _stream(members, capacity, error_rate, progress)
    while count > 0.6 * capacity:
        capacity = 2 * count
        bloom, count, highest = _stream(members, capacity, error_rate, progress)
    await store.filter_upload(SYNC, key, generation, memoryview(bloom.bits))
    header = {"generation": generation, "scheme": bloom.scheme, "capacity": capacity, "built": time.time()}
    header |= {"slices": bloom.slices, "slice_bits": bloom.slice_bits, "size": bloom.size, "highest": highest}
    header["epoch"] = epoch.decode()
    bits_set = bloom.bits.count()
    for _ in range(10_000):
        state = await store.filter_state(SYNC, key, position)
        if state.added is None:
            break
        position = state.position
        bits = list({bit for member in state.added for bit in bloom.positions(member) if not bloom.bits[bit]})
        for bit in bits:
            bloom.bits[bit] = 1
        header["bits_set"] = bits_set = bits_set + len(bits)
        while len(bits) > _BITS_A_CALL:  # no position is -1, so this only sets bits
            await store.filter_swap(SYNC, key, header, -1, bits[-_BITS_A_CALL:])
            del bits[-_BITS_A_CALL:]
        swapped = await store.filter_swap(SYNC, key, header, position, bits)
        if swapped == 1:
            return header, bloom, position
        if swapped < 0:
            break
    raise StoreDown("Redis lost the new filter or its log meanwhile")


def _stream(
    members: Members, capacity: int, error_rate: float, progress: Callable[[int], None]
) -> tuple[Bloom, int, int]:
    """Past the capacity it only counts, so that the next pass gets the size right."""
    bloom, count, highest = Bloom.empty(capacity, error_rate), 0, 0
    for count, member in enumerate(members(), 1):
        if count <= capacity:
            bloom.add(canonical(member))
        if type(member) is int and member > highest:
            highest = member
        if not count % 10_000:
            progress(count)
    progress(count)
    return bloom, count, highest
