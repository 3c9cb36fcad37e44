"""A statement on its way to the driver, and a stand-in for a cursor whose rows we have read."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Row = Sequence[Any]


class BufferedCursor:
    def __init__(self, cursor: Any, description: Any, rows: Iterable[Any], rowcount: int | None = None) -> None:
        self.cursor: Any = cursor.cursor if type(cursor) is BufferedCursor else cursor
        self.description, self._rest = description, iter(rows)
        if rowcount is not None:
            self.rowcount = rowcount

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

    def read_rows(self, most: int | None = None) -> list[Any]:
        """The site can still fetch them afterwards."""
        cursor, description = self.cursor, self.cursor.description
        rows = cursor.fetchall() if most is None else cursor.fetchmany(most)
        if not hasattr(cursor, "scroll"):
            rest = iter(cursor.fetchone, None) if len(rows) == most else ()
            self.replace(BufferedCursor(cursor, description, itertools.chain(rows, rest)))
        elif rows:
            cursor.scroll(0, "absolute")
        return rows


def as_tuples(rows: Iterable[Any]) -> list[Row]:
    return [tuple(row.values()) if isinstance(row, Mapping) else row for row in rows]
