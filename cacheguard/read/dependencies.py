"""What a running load has read so far. Its entry will end with any of it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cacheguard.read.transactions import Transaction
from cacheguard.stores.marks import PURGED

MAX_ENTRIES = 100_000  # and stamps. A load that reads more is not stored
MAX_PINS = 200  # values of one table's keys. A load that reads more depends on the whole table
_PURGED = "}" + PURGED


class Moment(NamedTuple):
    """When a query's snapshot was taken. Any write after that may be missing from it."""

    at: float  # by this process's clock
    lag: float  # seconds by which its database may be behind
    after: float  # a time by the store's clock that is known to be earlier than both together


class Dependencies:
    def __init__(self) -> None:
        self.entries: dict[str, bytes] = {}  # the keys that it read, and the identity of the entry in each
        self.stamps: dict[str, str] = {}  # that those entries rest on
        self.until = math.inf  # when the first of them stops being fresh
        self.marks: dict[str, Moment] = {}  # the rows that it read: see stores/marks.py
        self.columns: dict[tuple[str, str], Moment] = {}  # that must have been followed since then
        self.pins: Counter[str] = Counter()  # how many of `marks` are values of each table
        self.transactions: dict[Transaction, int] = {}  # whose changes it saw, and their count of undos at the time
        self.classes: set[str] = set()  # of objects that are stored beside its entry
        self.is_private = False  # it saw changes that are not even in the database yet
        self.overtaken = False  # something that it read has ended already

    def add_entry(self, key: str | None, identity: bytes, stamps: Mapping[str, str], until: float) -> None:
        self.until = min(self.until, until)
        if len(self.entries) + len(self.stamps) >= MAX_ENTRIES or (
            key is not None and self.entries.setdefault(key, identity) != identity
        ):
            self.overtaken = True
            return
        for name, stamp in stamps.items():
            if key is not None or not name.endswith(_PURGED):
                self.overtaken |= self.stamps.setdefault(name, stamp) != stamp

    def add_rows(self, marks: Iterable[str], columns: Iterable[tuple[str, str]], moment: Moment) -> None:
        for mark in marks:
            self.marks[mark] = _earlier(self.marks.get(mark, moment), moment)
        for column in columns:
            self.columns[column] = _earlier(self.columns.get(column, moment), moment)

    @property
    def saw_uncommitted(self) -> bool:
        return self.is_private or any(
            not each.committed or each.undos != undos for each, undos in self.transactions.items()
        )


def _earlier(one: Moment, other: Moment) -> Moment:
    return one if one.at - one.lag <= other.at - other.lag else other
