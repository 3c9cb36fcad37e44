"""What a database says of its functions: which are the site's own, and which of those write."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from cacheguard.rows.statements import written_tables

Query = Callable[[str], Sequence[Sequence[Any]]]

NOT_BUILT_IN = "NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)"
# A body in standard SQL has no source, and working it out would lock its tables. So it counts as dynamic SQL.
_POSTGRESQL = f"""
SELECT DISTINCT lower(p.proname), p.provolatile = 'v', lower(coalesce(nullif(p.prosrc, ''), 'execute'))
FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
WHERE p.prokind IN ('f', 'p') AND l.lanname NOT IN ('c', 'internal') AND p.pronamespace {NOT_BUILT_IN}
    AND (p.provolatile != 'i' OR p.prosrc ~* 'from')
"""


class Functions:
    def __init__(self, vendor: str, query: Query) -> None:
        rows = query(_POSTGRESQL) if vendor == "postgresql" else ()
        self._bodies: dict[str, str] = defaultdict(str)
        for name, _, body in rows:
            self._bodies[name] += f" {body}"
        self.reading = {*self._bodies, "query_to_xml", "table_to_xml", "ts_rewrite"}
        self.writing = {name for name, is_volatile, _ in rows if is_volatile and self.writes_of(name) != set()}

    def source(self, function: str) -> str:
        """With that of the functions which it calls."""
        names, waiting = {function}, [function]
        while waiting:
            waiting += (new := _words(self._bodies.get(waiting.pop(), "")) & self._bodies.keys() - names)
            names |= new
        return " ".join(self._bodies.get(name, "") for name in names)

    def writes_of(self, function: str) -> set[str] | None:
        """None: any table."""
        source = self.source(function)
        return None if _words(source) & {"execute", "truncate"} else written_tables(source)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
