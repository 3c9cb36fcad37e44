"""What a session adds to its connections: objects that it holds from earlier, and cached objects without one."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import Any

import sqlalchemy
from sqlalchemy import event
from sqlalchemy.orm import Mapper, Session

from cacheguard.adapter import Transaction, note_unshared, reraise_interruption, running_loads, table_name

from . import private
from .database import connection_of

# For each guard: what gives the caller's own session, if anything does, and what makes a new one.
Sources = Callable[[], Sequence[tuple[Callable[[], Session] | None, Callable[[], Session]]]]

_latest: ContextVar[weakref.ref[Session] | None] = ContextVar("cacheguard.session", default=None)


class _Held:
    """Kept on a session's identity map."""

    def __init__(self) -> None:
        self.since = monotonic()  # its objects may show rows as they were then
        self.load: object = None
        self.seen: set[object] = set()  # the keys that `load` has read itself, or has noted already


def _looked_up(identity_map: Any, key: object, found: object) -> None:
    """A query's row, or a `get`, is answered with the object that the session holds, however old that is."""
    held, loads = vars(identity_map).get("cacheguard"), running_loads()
    state: Any = found is not None and sqlalchemy.inspect(found)
    if loads and state and state.modified:
        note_unshared()
    if not (held and loads) or held.since >= loads[-1].began:
        return
    if held.load is not loads[-1]:
        held.load, held.seen = loads[-1], set()
    if not state or state.expired:
        held.seen.add(key)
        return
    try:
        waiting = [state]
        while waiting:
            if (state := waiting.pop()).key not in held.seen and state.persistent:
                held.seen.add(state.key)
                waiting += _note_object(state, held.since)
    except Exception as error:
        reraise_interruption(error)
        note_unshared()


def _note_object(state: Any, since: float) -> list[Any]:
    """Returns the related objects that are loaded."""
    mapper, related = state.mapper, []
    connection = state.session.connection(bind_arguments={"mapper": mapper})
    ours, tables, key = connection_of(connection), [], None
    if len(mapper.primary_key) == 1:
        process = mapper.primary_key[0].type.dialect_impl(connection.dialect).bind_processor(connection.dialect)
        key = process(state.identity[0]) if process else state.identity[0]
    for relation in mapper.relationships:
        if relation.key in state.dict:
            related += [
                sqlalchemy.inspect(each) for each in state.attrs[relation.key].history.sum() if each is not None
            ]
            if relation.direction.name != "MANYTOONE":
                tables += [*relation.mapper.tables, *([] if relation.secondary is None else [relation.secondary])]
    if state.modified:
        note_unshared()
    rows = [(table_name(table.name), key) for table in mapper.tables]
    if not all(isinstance(column, sqlalchemy.Column) for column in mapper.columns):
        rows.append(("", None))  # an expression, which may read any table
    ours.note_held([*rows, *((table_name(table.name), None) for table in tables)], since)
    return related


def install(sources: Sources) -> None:
    @event.listens_for(Session, "after_transaction_create")
    def began(session: Session, transaction: Any) -> None:
        if transaction.nested and (ours := _ours(session)):
            ours.savepoint(str(id(transaction)))
        elif transaction.parent is None and sources():
            # For an invalidation that comes between a change to an object and the session's first statement.
            vars(transaction)["cacheguard"] = ours = Transaction(
                functools.partial(private.has_unsent, weakref.ref(session))
            )
            ours.join()
            _latest.set(weakref.ref(session))
            own = vars(session.identity_map)
            if "cacheguard" not in own or all(state.expired for state in session.identity_map.all_states()):
                own["cacheguard"] = _Held()

    @event.listens_for(Session, "after_commit")
    def committed(session: Session) -> None:
        if not session.in_nested_transaction():
            _end(session.get_transaction(), True)
        elif ours := _ours(session):
            ours.release(str(id(nested := session.get_nested_transaction())))
            vars(nested)["cacheguard_released"] = True

    @event.listens_for(Session, "after_transaction_end")
    def ended(session: Session, transaction: Any) -> None:
        if transaction.nested and "cacheguard_released" not in vars(transaction) and (ours := _ours(session)):
            ours.roll_back_to(str(id(transaction)))
            ours.release(str(id(transaction)))
        _end(transaction, False)

    @event.listens_for(Mapper, "unpickle", raw=True)
    def unpickled(state: Any, state_dict: object) -> None:
        state.cacheguard_may_borrow = True

    @contextlib.contextmanager
    def lend_session() -> Iterator[Session | None]:
        """The caller's, or else one for this load alone."""
        for current, _ in (known := sources()):
            with contextlib.suppress(RuntimeError):  # Flask-SQLAlchemy's, outside an app context
                if session := current and current():
                    break
        else:
            session = latest() if (latest := _latest.get()) else None
            session = session if session and session.in_transaction() else None
        if session or not known:
            yield session
            return
        with known[-1][1]() as session:
            yield session
            for state in session.identity_map.all_states():
                state.cacheguard_may_borrow = True  # type: ignore[attr-defined]

    private.watch_identity_maps(_looked_up)
    private.lend_sessions(lend_session)


def _ours(session: Session) -> Transaction | None:
    return getattr(session.get_transaction(), "cacheguard", None)


def _end(transaction: Any, committed: bool) -> None:
    if transaction and (ours := vars(transaction).pop("cacheguard", None)):
        private.wait(lambda io: ours.end(io, committed))
