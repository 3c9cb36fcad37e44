"""Marks name the rows that a load read, and that a write changed. An entry ends when one of its marks is written.

    shop_item          any row of the table
    shop_item.id=7     the rows that have this value in a key column, or had it before the write
    shop_item-         a row was deleted, which the database may pass on to other tables
    shop_item!         rows that the writer cannot name. Every reader of the table has this mark
    shop_item?id,sku   from writers only: it has named its rows by these columns. If readers follow another column,
                       this counts as `shop_item!`
    *                  any row of any table: for a query that cannot be followed
    !                  everything, as in a migration. Every live entry has this mark
    ~                  a page was purged. Every shared query has this mark, and does not pass it on to its page

Each mark has a stamp, as a tag has. A load learns its marks only as it goes, and may read from an older snapshot, so it
cannot take their stamps beforehand. Instead the store logs when each mark was last written, and the load asks at its
end. The store also lists the tables and columns that entries follow, so that other writes need not be sent at all.

All keys of one site share a prefix, its *space*, and with it a Cluster slot.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cacheguard.stores.keys import STAMP

ROWS = f"{STAMP}rows:"
ANY_TABLE, EVERYTHING, PURGED = "*", "!", "~"
LOG_SIZE, LOG_AGE = 100_000, 600_000_000  # marks and microseconds. A load that reaches back further is not stored
_AFTER_TABLE = re.compile(r"\W")

Tables = Mapping[str, Mapping[str, int]]  # since when each table ("") and each of its columns has been followed


class Followed(NamedTuple):
    now: int  # microseconds, by the store's clock
    tables: Tables
    notice: bytes  # the stamp of `notice_key`, which is deleted when `tables` changes


class RowStamps(NamedTuple):
    now: int
    tables: Tables
    written: list[int]  # when each mark was last written, or 0
    stamps: list[bytes]


def space_of(namespace: str) -> str:
    return f"{ROWS}{{r{namespace}}}"


def split(key: str) -> tuple[str, str]:
    """A mark's key, as its space and the mark."""
    space, brace, mark = key.partition("}")
    return space + brace, mark


def notice_key(space: str) -> str:
    return f"{space}#notice"


def stamp_key(key: str) -> str:
    """The stamp that a write of this key may delete."""
    return unnamed(key.partition("?")[0]) if key.startswith(ROWS) and "?" in key else key


def with_value(table: str, column: str, text: str) -> str:
    return f"{table}.{column}={text}"


def deletion(table: str) -> str:
    return f"{table}-"


def unnamed(table: str) -> str:
    return f"{table}!"


def named_by(table: str, columns: Iterable[str]) -> str:
    return f"{table}?{','.join(sorted(columns))}"


def table_of(mark: str) -> str:
    """Empty for a mark that is about all of them."""
    return _AFTER_TABLE.split(mark, maxsplit=1)[0]
