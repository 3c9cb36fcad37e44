"""What a site has set on one of the driver's connections. A time zone or a search path changes what a query means."""

import re
from collections.abc import Mapping
from typing import Any

_STATEMENT = re.compile(
    r"""(?:^|;|\*/|\n)\s*+(?:
        (?P<verb>set|reset|discard)\s+(?:(?P<local>local)\s+|session\s+(?!auth|char))?"?(?P<name>[\w.]+)
        | (?P<temporary>create\s+(?:\w+\s+){0,2}temp(?:orary)?)\b
    ) | \bset_config\s*\(\s*(?:'(?P<called>[^']*)')?""",
    re.I | re.X,
)
# A dotted name of the site's own reaches a query only through functions and policies, which are not shared anyway.
_HARMLESS = re.compile(
    r"\w*timeout|\w*_mem|enable_\w+|jit\w*|log_\w+|max_parallel\w+|application_name|client_min_messages|constraints"
    r"|synchronous_commit|plans|sequences|(?:default_)?transaction\w*|(?!pg_trgm|hnsw|ivfflat)\w+\.[\w.]+"
)
_ALIASES = {"time": "timezone", "schema": "search_path"}


class Settings:
    sets_isolation = False  # in SQL, so that the driver's setting says nothing of it

    def __init__(self) -> None:
        self._lasting: dict[str, str | None] = {}  # the statement that set each. None: its value is not known
        self._local: dict[str, str | None] = {}
        self._undoable: dict[str, bool] = {}  # set in the open transaction, and whether a commit surely keeps it

    def note(self, sql: str, params: Any, in_transaction: bool) -> None:
        self.sets_isolation |= "isolation" in sql.lower()
        for found in _STATEMENT.finditer(sql):
            name = (found["name"] or found["called"] or _first(params)).lower()
            name, verb = _ALIASES.get(name, name), (found["verb"] or "").lower()
            if found["temporary"]:
                self._lasting["a temporary table"] = None
            elif verb == "discard" and name == "all":
                self._lasting.clear()
            elif not _HARMLESS.fullmatch(name) and not (name == "session" and "characteristics" in sql.lower()):
                self._local.pop(name, None)
                (self._local if found["local"] else self._lasting)[name] = f"{sql} {params}"
                if name == "all":
                    self._lasting = dict.fromkeys(self._lasting.keys() & {"role", "session", "a temporary table"})
                elif in_transaction and not found["local"]:
                    self._undoable[name] = bool(verb)  # set_config may have been local

    def rolled_back_to_savepoint(self) -> None:
        self._local = dict.fromkeys(self._local)
        self._lasting |= dict.fromkeys(self._undoable)

    def transaction_ended(self, committed: bool | None) -> None:
        if self._local or self._undoable:
            self._lasting |= {name: None for name, is_kept in self._undoable.items() if not (is_kept and committed)}
            self._local, self._undoable = {}, {}

    def text(self, but: str = "") -> str | None:
        """The same for connections that agree. None if one of them is not known."""
        if not (self._lasting or self._local):
            return ""
        now = {name: text for name, text in (self._lasting | self._local).items() if name != but}
        return None if None in now.values() else repr(sorted(now.items())) if now else ""


def _first(params: Any) -> str:
    """The name of a setting that is given as a parameter."""
    return str(next(iter(params.values() if isinstance(params, Mapping) else params or ()), "?"))
