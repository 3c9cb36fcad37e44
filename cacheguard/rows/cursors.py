"""A statement on its way to the driver, and a stand-in for a cursor whose rows we have read."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Row = Sequence[Any]


class BufferedCursor:
    def __init__(self, cursor: Any, description: Any, rows: Iterable[Any]) -> None:
        self.cursor, self.description, self._rest = cursor, description, iter(rows)

    def fetchone(self) -> Any:
        return next(self._rest, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(itertools.islice(self._rest, size or self.cursor.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self._rest)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cursor, name)


class Call(NamedTuple):
    sql: str
    params: Any
    many: bool  # `params` has those of several runs
    cursor: Any  # the driver's
    run: Callable[[Any], Any]  # takes the parameters, and runs the statement on `cursor`
    replace: Callable[[BufferedCursor], None]  # puts a stand-in in the cursor's place

    def read_rows(self) -> list[Row]:
        """The site can still fetch them afterwards."""
        description, rows = self.cursor.description, self.cursor.fetchall()
        if not hasattr(self.cursor, "scroll"):
            self.replace(BufferedCursor(self.cursor, description, rows))
        elif rows:
            self.cursor.scroll(0, "absolute")
        return as_tuples(rows)


def as_tuples(rows: Iterable[Any]) -> list[Row]:
    return [tuple(row.values()) if isinstance(row, Mapping) else row for row in rows]
