"""One small shop on either ORM and either database, so that a test of rows runs against each."""

import contextlib
import importlib
import sqlite3
import uuid
from collections import Counter
from contextvars import ContextVar
from typing import NamedTuple

import psycopg

from tests.helpers import start

ITEMS, SHELVES = 8, 4
running_view = ContextVar("view")


class Seen(NamedTuple):
    result: object
    text: str
    status: str


def label_id(number):
    return uuid.UUID(f"abcdef{number:026x}")


def open_shop(orm, database, location, **options):
    """`location` is Redis's URL, "" for the embedded store, or False for no cacheguard at all."""
    if orm == "django":
        importlib.import_module("django").setup()
    module = importlib.import_module(f"tests.sites.{'django' if orm == 'django' else 'alchemy'}_shop")
    return contextlib.closing(module.Shop(database, location, **options))


class BaseShop:
    """`queries` and `writes` each take two small numbers. `sql` runs a statement with `:name` parameters."""

    guard = before_select = None

    def __init__(self, database):
        self.database, self.vendor, self.loads = database, database.partition(":")[0], Counter()
        self.sent = []  # the site's SELECTs that have reached the database

    def fill(self):
        """Item n has the sku "s<n>", the price 10 n and one review. Items 1 and 5 are on shelf 1, and so on."""
        self.create_tables()
        with self.atomic():
            for number in range(1, SHELVES + 1):
                self.sql("INSERT INTO shelf (name) VALUES (:name)", name=f"shelf {number}")
                self.sql("INSERT INTO label (id, name) VALUES (:id, 'new')", id=label_id(number).hex)
            for number in range(1, ITEMS + 1):
                row = {"sku": f"s{number}", "price": 10 * number, "shelf": (number - 1) % SHELVES + 1}
                self.sql("INSERT INTO item (sku, price, shelf_id) VALUES (:sku, :price, :shelf)", **row)
                self.sql("INSERT INTO review (item_id, stars) VALUES (:item, 3)", item=number)

    def cached(self, key, load, policy="live", **fields):
        def counted():
            self.loads[key] += 1
            return load()

        with self.request():
            return self.guard.get_or_load(key, counted, policy, **fields) if self.guard else counted()

    def read(self, sql, **params):
        return self.cached(f"{sql} {params or ''}".strip(), lambda: self.sql(sql, **params))

    def price(self, pk):
        return self.cached(f"price:{pk}", lambda: self.sql("SELECT price FROM item WHERE id = :pk", pk=pk)[0][0])

    def set_price(self, pk, price):
        self.sql("UPDATE item SET price = :price WHERE id = :pk", pk=pk, price=price)

    def query(self, name, a, b):
        with self.request():
            return self.queries[name](a, b)

    def write(self, name, a, b):
        with self.request(commit=True):
            return self.writes[name](a, b)

    def visit(self, function, name="shop", method="GET", guest=False):
        """Call it in the view "shop" or "other". Unless it is a guest's, the request goes around the page cache."""
        given = []
        headers = {} if guest else {"Authorization": "Bearer member"}
        token = running_view.set(lambda: given.append(function()) or str(given[0]))
        try:
            response = self.send(method, f"/{name}", headers)
        finally:
            running_view.reset(token)
        return Seen(given[0] if given else None, response.text, response.headers.get("Cache-Status"))

    def note_sent(self, sql):
        if sql.lstrip("( ").lower().startswith(("select", "with")):
            self.sent.append(sql)
            if self.before_select:
                self.before_select()

    def sql_from_outside(self, sql):
        connect = (
            psycopg.connect if self.vendor == "postgresql" else lambda url: sqlite3.connect(url[len("sqlite://") :])
        )
        with contextlib.closing(connect(self.database)) as connection:
            connection.execute(sql)
            connection.commit()

    def elsewhere(self, function, *args):
        """In another request, which has its own connection."""
        return self.start(function, *args).result(30)

    def start(self, function, *args):
        def request():
            try:
                return function(*args)
            finally:
                self.disconnect()

        return start(request)
