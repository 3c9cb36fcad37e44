"""Parses SQL for its pins: conditions that hold a table's column to a few given values.

A pin is only ever derived where rows that lack it cannot change the result. Whatever is not recognised gives no pin,
which costs precision and nothing else.
"""

import logging
from collections.abc import Iterator
from typing import cast

import sqlglot
from sqlglot import exp

from cacheguard.rows.parsed import Choice, Given, Pin, Query, Reading, Step, Write
from cacheguard.rows.placeholders import SLOT
from cacheguard.rows.statements import table_name

_DIALECTS = {"postgresql": "postgres", "sqlite": "sqlite", "mysql": "mysql", "oracle": "oracle"}
_MAX_STEPS = 200_000  # nodes. The parser backtracks, and some small statements would take it minutes
# Other functions in a FROM clause, such as ts_stat and crosstab, may run queries of their own.
_ROW_MAKERS = ("generate_series", "unnest", "json_", "jsonb_", "regexp_", "string_to_table")


def parse(text: str, vendor: str, is_write: bool) -> Query | Write | None:
    try:
        tree, *more = sqlglot.parse(text, read=_DIALECTS.get(vendor), max_nodes=min(3 * len(text) + 2000, _MAX_STEPS))
        return None if tree is None or any(more) else _write(tree) if is_write else _query(tree)
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        logging.getLogger("cacheguard").debug("SQL that is not understood: %s", type(error).__name__)
        return None


class _Scope:
    """One SELECT, or the target of a write."""

    def __init__(self, sources: list[exp.Expr], outer: _Scope | None) -> None:
        self.outer, self.sources = outer, {source.alias_or_name.lower(): source for source in sources}
        self.is_plain = len(self.sources) == len(sources)
        self.choices: dict[str, list[Choice]] = {name: [] for name in self.sources}

    def column(self, node: exp.Expr) -> tuple[_Scope, str, str] | None:
        """Where a bare column is from: the scope, the source and its name."""
        node = node.unnest()
        if type(node) is not exp.Column or node.name.startswith(SLOT) or node.args.get("db") or not self.is_plain:
            return None
        alias = node.table.lower() or (next(iter(self.sources)) if len(self.sources) == 1 else "")
        if alias not in self.sources:
            return self.outer.column(node) if self.outer and node.table else None
        source = self.sources[alias]
        is_table = isinstance(source, exp.Table) and source.name and not source.alias_column_names
        return (self, alias, node.name.lower()) if is_table else None

    def pinned(self, condition: exp.Expr) -> tuple[str, Choice] | None:
        """The source that a condition pins, and how."""
        condition = condition.unnest()
        if isinstance(condition, exp.Or):
            sides = [next(filter(None, map(self.pinned, _conditions(side))), None) for side in condition.flatten()]
            if None in sides or len({side[0] for side in sides if side}) != 1:
                return None
            return sides[0][0], tuple(pin for side in sides if side for pin in side[1])  # type: ignore[index]
        if isinstance(condition, exp.In) and condition.expressions:
            tries = [(condition.this, condition.expressions)]
        else:
            tries = [(one, [other]) for one, other in _equal_sides(condition)]
        for node, values in tries:
            if (column := self.column(node)) and column[0] is self and (given := _given(values)):
                return column[1], (Pin(column[2], given),)
        return None

    def learn(self, conditions: list[tuple[exp.Expr, str | None]]) -> None:
        """Each condition comes with the only source that it restricts, as a LEFT JOIN's does, or with None."""
        links = []
        for condition, only in conditions:
            if (found := self.pinned(condition)) and only in (None, found[0]):
                self.choices[found[0]].append(found[1])
            for one, other in _equal_sides(condition):
                target, origin = self.column(one), self.column(other)
                if target and origin and target[0] is self and only in (None, target[1]):
                    links.append((target, origin))
        for _ in self.sources if links else ():
            for (_, alias, column), (scope, origin_alias, joined) in links:
                own, source = self.choices[alias], scope.sources[origin_alias]
                table, written = _name(source), ".".join(part.sql() for part in cast(exp.Table, source).parts)
                for choice in list(scope.choices[origin_alias]):
                    passed = tuple(
                        Pin(column, pin.given, (*pin.steps, Step(table, written, pin.column, joined))) for pin in choice
                    )
                    if all(each[0].column != column or _lookups(passed) < _lookups(each) for each in own):
                        own.append(passed)


def _lookups(choice: Choice) -> int:
    return sum(pin.lookups for pin in choice)


def _query(tree: exp.Expr) -> Query | None:
    if not isinstance(tree, exp.Query | exp.Values):
        return None
    # SQLite reads a table with `x IN name`, and PostgreSQL with `TABLE name`.
    if any(node.args.get("field") for node in tree.find_all(exp.In)):
        return None
    if any(node.name.lower() == "table" for node in tree.find_all(exp.Identifier) if not node.quoted):
        return None
    called = [each.this for each in tree.find_all(exp.Table, exp.Lateral) if isinstance(each.this, exp.Anonymous)]
    if not all(each.name.lower().startswith(_ROW_MAKERS) for each in called):
        return None
    scopes: dict[int, _Scope] = {}
    choices: dict[int, list[Choice]] = {}
    for select in tree.find_all(exp.Select):  # outer ones first
        # A derived table or a CTE may also be read in other ways, so it takes no pins from around it.
        around = select.find_ancestor(exp.Select, exp.CTE, exp.From, exp.Join)
        scopes[id(select)] = scope = _select_scope(select, scopes.get(id(around)))
        choices.update({id(source): scope.choices[alias] for alias, source in scope.sources.items()})
    tables = [table for table in tree.find_all(exp.Table) if table.name and not table.find_ancestor(exp.Lock)]
    readings = {Reading(_name(table), tuple(choices.get(id(table), ()))): None for table in tables}
    own_names = frozenset(table_name(f'"{each.alias}"') for each in tree.find_all(exp.CTE))
    return Query(tuple(readings), own_names, frozenset(_name(table) for table in tables if not table.db))


def _select_scope(select: exp.Select, outer: _Scope | None) -> _Scope:
    joins = select.args.get("joins") or []
    sources = [each.this for each in select.iter_expressions() if isinstance(each, exp.From | exp.Join)]
    scope = _Scope(sources, outer)
    # Names inside a join in brackets, or in a LATERAL, would be mistaken for the outer query's.
    if any(type(each) is not exp.Table and not each.alias or each.args.get("joins") for each in sources):
        scope.is_plain = False
    conditions: list[tuple[exp.Expr, str | None]] = [(each, None) for each in _where(select)]
    if not any(join.side in ("RIGHT", "FULL") for join in joins):
        for join in joins:
            only = join.this.alias_or_name.lower() if join.side else None
            conditions += [(each, only) for each in _conditions(join.args.get("on"))]
    scope.learn(conditions)
    return scope


def _write(tree: exp.Expr) -> Write | None:
    if isinstance(tree, exp.Insert):
        columns = [each.name.lower() for each in tree.this.expressions] if isinstance(tree.this, exp.Schema) else []
        rows = [row.expressions for row in tree.expression.expressions] if type(tree.expression) is exp.Values else []
        if not rows or any(len(row) != len(columns) for row in rows):
            return Write({}, False, dict.fromkeys(columns))
        return Write({}, False, {name: _given([row[index] for row in rows]) for index, name in enumerate(columns)})
    if not isinstance(tree, exp.Update | exp.Delete) or not isinstance(tree.this, exp.Table):
        return None
    assigned = {}
    for each in tree.expressions:
        if not isinstance(each, exp.EQ) or type(each.this) is not exp.Column:
            return None
        assigned[each.this.name.lower()] = _given([each.expression])
    has_more = any(
        value for name, value in tree.args.items() if name not in ("this", "expressions", "where", "returning")
    )
    scope, conditions = _Scope([tree.this, exp.Table()] if has_more else [tree.this], None), _where(tree)
    pins = [found[1][0] for each in conditions if (found := scope.pinned(each)) and len(found[1]) == 1]
    where = {pin.column: pin.given for pin in pins}
    return Write(where, not has_more and len(where) == len(conditions), assigned)


def _name(table: exp.Expr) -> str:
    return table_name(f'"{table.name}"')


def _where(node: exp.Expr) -> list[exp.Expr]:
    where = node.args.get("where")
    return list(_conditions(where.this if where else None))


def _conditions(node: exp.Expr | None) -> Iterator[exp.Expr]:
    """Those that must all be true."""
    if node is not None and isinstance(node := node.unnest(), exp.And):
        for part in node.flatten():
            yield from _conditions(part)
    elif node is not None:
        yield node


def _equal_sides(node: exp.Expr) -> list[tuple[exp.Expr, exp.Expr]]:
    return [(node.left, node.right), (node.right, node.left)] if type(node) is exp.EQ else []


def _given(nodes: list[exp.Expr]) -> Given | None:
    literals: list[object] = []
    slots = []
    for node in nodes:
        while isinstance(node, exp.Paren):
            node = node.this
        if type(node) is exp.Column and node.name.startswith(SLOT):
            slots.append(int(node.name.removeprefix(SLOT)))
        elif isinstance(node, exp.Null):
            literals.append(None)
        elif isinstance(node, exp.Literal) and SLOT not in node.this and not {*"\\%"} & {*node.this}:
            if not node.is_string and not node.this.isdecimal():
                return None
            literals.append(node.this if node.is_string else int(node.this))
        else:
            return None
    return Given(tuple(literals), tuple(slots))
