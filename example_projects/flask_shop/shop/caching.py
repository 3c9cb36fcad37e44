"""Ties SQLAlchemy to the cache: the filter learns of a row before its commit, and tags are invalidated after it.

Bulk insert(), update() and delete() statements go around these events. After one, call `invalidate_tags` yourself.
"""

from sqlalchemy import event, select

from cacheguard_flask import CacheGuard

from .models import Product, Session

cache = CacheGuard()


def product_ids():
    with Session() as db:
        yield from db.scalars(select(Product.id).execution_options(yield_per=10_000))


def product_ids_above(highest):
    """Finds rows that another program inserted. In rising order, since the filter may read only the first of them."""
    with Session() as db:
        return db.scalars(select(Product.id).where(Product.id > highest).order_by(Product.id).limit(10_000)).all()


@event.listens_for(Session, "after_flush")
def note_changes(db, flush):
    # Now new rows have ids, but nobody else can see them. An add after the commit would leave a moment in which a real
    # product is denied, while an add that is rolled back only leaves a harmless "maybe".
    if added := [row.id for row in db.new if isinstance(row, Product)]:
        cache.guard.filter("products").add(*added)
    for row in (*db.new, *db.dirty, *db.deleted):
        if isinstance(row, Product):
            db.info.setdefault("tags", set()).update(["catalog", f"product:{row.id}"])


@event.listens_for(Session, "after_commit")
def invalidate_changes(db):
    # Any earlier, and another request could load the old row and store it again. A savepoint sends this event too.
    if not db.in_nested_transaction() and (tags := db.info.get("tags")):
        cache.guard.invalidate_tags(*tags)


@event.listens_for(Session, "after_transaction_end")
def forget_changes(db, transaction):
    # Not after_rollback: a savepoint's rollback sends that, and the changes made before it may still be committed.
    if transaction.parent is None:
        db.info.pop("tags", None)
