"""The shop of shops.py on SQLAlchemy. Here the database itself cascades."""

import contextlib
import uuid

from flask import Flask
from sqlalchemy import (
    Column,
    ForeignKey,
    Table,
    create_engine,
    delete,
    event,
    exists,
    func,
    insert,
    or_,
    select,
    text,
    union,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    aliased,
    joinedload,
    load_only,
    mapped_column,
    relationship,
    scoped_session,
    selectinload,
    sessionmaker,
    with_polymorphic,
)

from cacheguard_flask import CacheGuard

from .shops import BaseShop, label_id, running_view


class Base(DeclarativeBase):
    pass


item_labels = Table(
    "item_labels",
    Base.metadata,
    Column("item_id", ForeignKey("item.id", ondelete="CASCADE"), primary_key=True),
    Column("label_id", ForeignKey("label.id", ondelete="CASCADE"), primary_key=True),
)


class Shelf(Base):
    __tablename__ = "shelf"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    items: Mapped[list[Item]] = relationship(back_populates="shelf", order_by="Item.id", passive_deletes=True)


class Label(Base):
    __tablename__ = "label"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True)
    name: Mapped[str]


class Item(Base):
    __tablename__ = "item"
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "item"}
    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(unique=True)
    price: Mapped[int] = mapped_column(default=0)
    kind: Mapped[str] = mapped_column(server_default="item")
    shelf_id: Mapped[int | None] = mapped_column(ForeignKey("shelf.id", ondelete="SET NULL"))
    shelf: Mapped[Shelf | None] = relationship(back_populates="items")
    labels: Mapped[list[Label]] = relationship(secondary=item_labels, order_by=Label.id)
    reviews: Mapped[list[Review]] = relationship(order_by="Review.id", passive_deletes="all")


class Book(Item):
    __tablename__ = "book"
    __mapper_args__ = {"polymorphic_identity": "book"}
    id: Mapped[int] = mapped_column("item_ptr_id", ForeignKey("item.id", ondelete="CASCADE"), primary_key=True)
    pages: Mapped[int] = mapped_column(default=0)


class Review(Base):
    __tablename__ = "review"
    id: Mapped[int] = mapped_column(primary_key=True)
    item_id: Mapped[int] = mapped_column(ForeignKey("item.id", ondelete="CASCADE"))
    stars: Mapped[int]


session = scoped_session(sessionmaker())
columns, items = select(Item.id, Item.sku, Item.price, Item.shelf_id).order_by(Item.id), select(Item).order_by(Item.id)
other, any_item = aliased(Item), with_polymorphic(Item, "*")
ranked = select(Item.id, func.rank().over(order_by=(Item.price, Item.id)).label("place")).subquery()


def rows(query):
    return [tuple(row) for row in session.execute(query)]


def each(query, show):
    return [show(row) for row in session.scalars(query).unique()]


def shelf_name(item):
    return item.shelf and item.shelf.name


def from_cte(b):
    shelved = select(Item.id, Item.price).where(Item.shelf_id == b).cte("review")  # which hides that table
    return rows(select(func.sum(shelved.c.price)))


QUERIES = {
    "get": lambda a, b: session.get_one(Item, a).price,
    "by sku": lambda a, b: rows(columns.where(Item.sku == f"s{a}")),
    "by sku in any case": lambda a, b: rows(columns.where(Item.sku.ilike(f"S{a}"))),
    "in": lambda a, b: rows(columns.where(Item.id.in_([a, b, a + b]))),
    "or": lambda a, b: rows(columns.where(or_(Item.id == a, Item.shelf_id == b))),
    "or unpinned": lambda a, b: rows(columns.where(or_(Item.id == a, Item.price > 60))),
    "not": lambda a, b: rows(columns.where(~Item.shelf_id.in_([a]))),
    "no shelf": lambda a, b: rows(columns.where(Item.shelf_id.is_(None))),
    "on shelf": lambda a, b: [item.price for item in session.get_one(Shelf, b).items],
    "join": lambda a, b: rows(columns.join(Item.shelf).where(Shelf.name == f"shelf {b}")),
    "joinedload": lambda a, b: each(items.options(joinedload(Item.shelf)).where(Item.id == a), shelf_name),
    "joinedload of a slice": lambda a, b: each(
        items.options(joinedload(Item.reviews)).where(Item.shelf_id == b).limit(2),
        lambda i: [r.stars for r in i.reviews],
    ),
    "lazy relation": lambda a, b: each(items.where(Item.id == a), shelf_name),
    "left join": lambda a, b: rows(
        select(Item.sku, Review.stars).outerjoin(Item.reviews).where(Item.id == a).order_by(Review.id)
    ),
    "pin in a left join": lambda a, b: rows(
        select(Item.id, Shelf.name).outerjoin(Shelf, (Shelf.id == Item.shelf_id) & (Item.id == a)).order_by(Item.id)
    ),
    "full join": lambda a, b: len(
        rows(select(Item.id).outerjoin(Shelf, (Shelf.id == Item.shelf_id) & (Shelf.id == b), full=True))
    ),
    "self join": lambda a, b: rows(columns.join(other, other.shelf_id == Item.shelf_id).where(other.id == a)),
    "aggregate": lambda a, b: rows(select(func.sum(Review.stars)).where(Review.item_id == a)),
    "two joins": lambda a, b: rows(
        select(func.count()).select_from(Shelf).join(Item).join(Review).where(Shelf.id == b)
    ),
    "subquery": lambda a, b: rows(columns.where(Item.shelf_id.in_(select(other.shelf_id).where(other.id == a)))),
    "exists": lambda a, b: rows(
        columns.where(Item.id == a, ~exists().where(Review.item_id == Item.id, Review.stars == b))
    ),
    "slice": lambda a, b: rows(columns.order_by(None).order_by(Item.price, Item.id).offset(b).limit(2)),
    "window": lambda a, b: rows(select(ranked).where(ranked.c.id == a)),
    "cte": lambda a, b: from_cte(b),
    "union": lambda a, b: sorted(
        rows(union(*(select(Item.sku).where(pin) for pin in (Item.id == a, Item.shelf_id == b))))
    ),
    "deferred": lambda a, b: each(items.options(load_only(Item.sku)).where(Item.id == a), lambda item: item.price),
    "heir": lambda a, b: each(select(Book).where(Book.sku == f"b{a}"), lambda book: (book.price, book.pages)),
    "heirs": lambda a, b: each(
        select(any_item).where(any_item.shelf_id == b).order_by(any_item.id), lambda item: getattr(item, "pages", None)
    ),
    "selectinload": lambda a, b: each(
        items.options(selectinload(Item.labels)).where(Item.shelf_id == b), lambda item: [x.name for x in item.labels]
    ),
    "labels": lambda a, b: [label.name for label in session.get_one(Item, a).labels],
    "labelled": lambda a, b: rows(columns.where(Item.labels.any(Label.id == label_id(b)))),
    "raw": lambda a, b: rows(text("select price from ITEM where id = :a").bindparams(a=a)),
    "count": lambda a, b: session.scalar(select(func.count(Item.id))),
}


def change(model, pk, **fields):
    row = session.get_one(model, pk)
    for name, value in fields.items():
        setattr(row, name, value)


def add(*new):
    session.add_all(new)
    session.flush()
    return [row.id for row in new]


def run(statement, *params):
    result = session.connection().execute(statement, *params)
    return sorted(map(tuple, result)) if result.returns_rows else result.rowcount


def upsert(a, b):
    dialect = sqlite if session.bind.dialect.name == "sqlite" else postgresql
    return run(
        dialect.insert(Item)
        .values(sku=f"s{a}", shelf_id=b)
        .on_conflict_do_update(index_elements=["sku"], set_={"shelf_id": b})
    )


WRITES = {
    "save": lambda a, b: change(Item, a, price=a * b),
    "save two": lambda a, b: [setattr(item, "price", a + b) for item in session.get_one(Shelf, b).items],
    "save an expression": lambda a, b: change(Item, a, price=Item.price + b),
    "move": lambda a, b: change(Item, a, shelf=session.get(Shelf, b)),
    "rename": lambda a, b: change(Item, a, sku=f"s{a + b}"),
    "update by sku": lambda a, b: run(update(Item).where(Item.sku == f"s{a}").values(price=b, shelf_id=b)),
    "update by shelf": lambda a, b: run(
        update(Item).where(Item.shelf_id == b).values(price=Item.price + 1).returning(Item.id)
    ),
    "update unpinned": lambda a, b: (
        session.execute(update(Item).where(Item.price < a * 3).values(price=70 + b)).rowcount
    ),
    "update from": lambda a, b: run(
        update(Review).where(Review.item_id == Item.id, Item.shelf_id == b).values(stars=a)
    ),
    "update a key": lambda a, b: run(
        update(Item).where(Item.id == a, Item.shelf_id > 1).values(shelf_id=Item.shelf_id - 1)
    ),
    "update a primary key": lambda a, b: change(Review, a, id=-a),
    "add": lambda a, b: add(Item(sku=f"s{a}", price=a, shelf_id=b)),
    "add with id": lambda a, b: session.merge(Item(id=min(a, 8), sku=f"t{a}{b}")).sku,
    "add many": lambda a, b: add(*(Review(item_id=n, stars=b) for n in (a, b, a))),
    "insert many": lambda a, b: run(insert(Review), [{"item_id": n, "stars": b} for n in (a, b)]),
    "upsert": upsert,
    "bulk update": lambda a, b: bool(
        session.execute(update(Item), [{"id": n, "price": n + a, "shelf_id": b} for n in (a, b)])
    ),
    "merge": lambda a, b: session.merge(Shelf(id=b, name=f"shelf {a}")).name,
    "delete": lambda a, b: run(delete(Item).where(Item.id == a, Item.shelf_id == b)),
    "delete reviews": lambda a, b: run(delete(Review).where(Review.item_id == a, Review.stars >= b)),
    "set null": lambda a, b: b > a and session.delete(session.get_one(Shelf, b)),
    "label": lambda a, b: run(insert(item_labels).values(item_id=a, label_id=label_id(b))),
    "set labels": lambda a, b: change(Item, a, labels=[session.get_one(Label, label_id(b))]),
    "rename label": lambda a, b: change(Label, label_id(b), name=f"n{a}"),
    "add heir": lambda a, b: add(Book(sku=f"b{a}", pages=b, shelf_id=b)),
    "update heir": lambda a, b: each(
        select(Book).filter_by(sku=f"b{a}"), lambda book: change(Book, book.id, price=b, pages=a + b)
    ),
    "delete heir": lambda a, b: each(select(Book).filter_by(sku=f"b{a}"), session.delete),
    "raw": lambda a, b: run(text("update ITEM set price = price + 1 where id = :a or sku = 's1'"), {"a": a}),
}


def make_engine(database, is_async=False):
    if database.startswith("postgresql"):
        url = database.replace(":", "+asyncpg:" if is_async else "+psycopg:", 1)
        return create_async_engine(url).sync_engine if is_async else create_engine(url, pool_size=30)
    url, options = database.replace(":", "+aiosqlite:" if is_async else ":", 1), {"connect_args": {"timeout": 30}}
    engine = (
        create_async_engine(url, **options).sync_engine if is_async else create_engine(url, pool_size=30, **options)
    )

    # As SQLAlchemy's manual advises, so that savepoints work.
    @event.listens_for(engine, "connect")
    def connected(driver, record):
        driver.isolation_level = None
        for pragma in ("foreign_keys=ON", "journal_mode=WAL", "synchronous=OFF"):
            with contextlib.closing(driver.cursor()) as cursor:
                cursor.execute(f"PRAGMA {pragma}")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


class Shop(BaseShop):
    queries, writes = QUERIES, WRITES

    def __init__(self, database, location, models=None, filters=None, is_async=False, **config):
        super().__init__(database)
        self.engine, self.session = make_engine(database, is_async), session
        session.remove()
        session.configure(bind=self.engine)
        event.listen(self.engine, "before_cursor_execute", lambda connection, cursor, sql, *rest: self.note_sent(sql))
        self.app = app = Flask("shop")
        for name in ("shop", "other"):
            app.add_url_rule(f"/{name}", name, self._view, methods=["GET", "POST"])
        config["models"] = {globals()[name]: tags for name, tags in (models or {}).items()}
        config["filters"] = {name: {"model": Item, "field": field} for name, field in (filters or {}).items()}
        config |= {"url": location or None, "prefix": "", "sqlalchemy": session}
        app.config.update({f"CACHEGUARD_{name.upper()}": value for name, value in config.items()}, TESTING=True)
        if location is not False:
            CacheGuard(app)
            self.guard = app.extensions["cacheguard"].guard

    def _view(self):
        with self.request():
            return running_view.get()()

    def send(self, method, url, headers):
        return self.app.test_client().open(url, method=method, headers=headers)

    def create_tables(self):
        Base.metadata.create_all(self.engine)

    def sql(self, sql, **params):
        with self.request(commit=True):
            result = session.execute(text(sql), params)
            return [tuple(row) for row in result] if result.returns_rows else result.rowcount

    @contextlib.contextmanager
    def atomic(self):
        is_nested = session.info.get("in_request") and session().in_transaction()
        with session.begin_nested() if is_nested else self.request(commit=True), contextlib.ExitStack() as stack:
            if not is_nested:
                stack.enter_context(session.begin())
            yield

    @contextlib.contextmanager
    def request(self, commit=False):
        """The outermost one has a new session."""
        if session.info.get("in_request"):
            yield
            return
        session.info["in_request"] = True
        try:
            yield
            if commit:
                session.commit()
        finally:
            session.remove()

    @contextlib.contextmanager
    def replica(self, database):
        def sql(statement):
            with engine.connect() as connection:
                return [tuple(row) for row in connection.execute(text(statement))]

        engine = make_engine(database)
        yield sql
        engine.dispose()

    def disconnect(self):
        session.remove()

    def close(self):
        session.remove()
        self.engine.dispose()
        if self.guard:
            self.guard.close()
