"""The embedded store's side of marks. It mirrors lua/rows.lua."""

from collections import OrderedDict
from collections.abc import Iterable

from cacheguard.stores.marks import EVERYTHING, LOG_AGE, LOG_SIZE, Tables, unnamed


class RowLog:
    """One space's followed tables, and when each of its marks was last written."""

    def __init__(self) -> None:
        self._now = self._forgotten = 0
        self._tables: dict[str, dict[str, int]] = {}
        self._ends: dict[str, int] = {}
        self._written: OrderedDict[str, int] = OrderedDict()

    def tick(self, seconds: float) -> int:
        self._now = max(int(seconds * 1e6), self._now + 1)
        return self._now

    def write(self, mark: str) -> str | None:
        """The mark whose stamp is to be deleted."""
        table, partly, known = mark.partition("?")
        if partly:
            if self._tables.get(table, {}).keys() <= {"", *known.split(",")}:
                return None
            mark = unnamed(table)
        self._written[mark] = self._now
        self._written.move_to_end(mark)
        while len(self._written) > LOG_SIZE or next(iter(self._written.values())) < self._now - LOG_AGE:
            self._forgotten = self._written.popitem(last=False)[1]
        return mark

    def written(self, mark: str) -> int:
        return self._written.get(mark, self._forgotten if mark == EVERYTHING else 0)

    def follow(self, columns: Iterable[tuple[str, str]], ms: int) -> Tables:
        for table, column in columns:
            self._tables.setdefault(table, {"": self._now}).setdefault(column, self._now)
            self.extend([table], ms)
        for table in [table for table, end in self._ends.items() if end < self._now]:
            del self._tables[table], self._ends[table]
        return self.extend(self._tables, 0)

    def extend(self, tables: Iterable[str], ms: int) -> Tables:
        found = {table: dict(self._tables[table]) for table in tables if table in self._tables}
        self._ends.update({table: max(self._ends.get(table, 0), self._now + ms * 1000) for table in found})
        return found
