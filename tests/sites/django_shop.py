"""The shop of shops.py on Django's ORM."""

import contextlib
import re
import sys
from urllib.parse import urlsplit

from django.conf import settings
from django.core.cache import caches
from django.core.handlers.base import BaseHandler
from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import Count, Exists, F, Max, OuterRef, Prefetch, Q, Subquery, Sum, Window
from django.db.models.functions import Rank
from django.http import HttpResponse
from django.test import RequestFactory, override_settings
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from .models import Bargain, Book, Item, Label, Review, Shelf
from .shops import BaseShop, label_id, running_view

items, Through = Item.objects.order_by("pk"), Item.labels.through


def rows(query, *fields):
    return list(query.values_list(*fields or ("pk", "sku", "price", "shelf")))


def with_labels(query):
    labels = Prefetch("labels", Label.objects.order_by("pk"))
    return [(item.sku, [label.name for label in item.labels.all()]) for item in query.prefetch_related(labels)]


def own_reviews():
    return Review.objects.filter(item=OuterRef("pk"))


QUERIES = {
    "get": lambda a, b: items.get(pk=a).price,
    "by sku": lambda a, b: rows(items.filter(sku=f"s{a}")),
    "by sku in any case": lambda a, b: rows(items.filter(sku__iexact=f"S{a}")),
    "in": lambda a, b: rows(items.filter(pk__in=[a, b, a + b])),
    "or": lambda a, b: rows(items.filter(Q(pk=a) | Q(shelf=b))),
    "or unpinned": lambda a, b: rows(items.filter(Q(pk=a) | Q(price__gt=60))),
    "exclude": lambda a, b: rows(items.exclude(shelf=a)),
    "no shelf": lambda a, b: rows(items.filter(shelf=None)),
    "on shelf": lambda a, b: rows(items.filter(shelf=b)),
    "join": lambda a, b: rows(items.filter(shelf__name=f"shelf {b}")),
    "select_related": lambda a, b: [i.shelf and i.shelf.name for i in items.select_related("shelf").filter(pk=a)],
    "lazy relation": lambda a, b: [i.shelf and i.shelf.name for i in items.filter(pk=a)],
    "reverse join": lambda a, b: rows(Shelf.objects.filter(items=a), "name"),
    "left join": lambda a, b: rows(items.filter(pk=a).order_by("reviews"), "sku", "reviews__stars"),
    "without reviews": lambda a, b: rows(items.filter(shelf=b, reviews=None)),
    "aggregate": lambda a, b: Review.objects.filter(item=a).aggregate(Sum("stars")),
    "annotate": lambda a, b: rows(
        Shelf.objects.filter(pk=b).annotate(n=Count("items"), m=Max("items__price")), "n", "m"
    ),
    "two steps": lambda a, b: rows(Review.objects.filter(pk=a), "item__price", "item__shelf__name"),
    "condition beyond a step": lambda a, b: rows(Review.objects.filter(pk=a, item__price__gt=30), "stars"),
    "two joins": lambda a, b: Review.objects.filter(item__shelf=b).count(),
    "subquery": lambda a, b: rows(items.filter(shelf__in=items.filter(pk=a).values("shelf"))),
    "exists": lambda a, b: rows(items.filter(~Exists(own_reviews().filter(stars=b)), pk=a)),
    "scalar subquery": lambda a, b: rows(
        items.filter(shelf=b).annotate(last=Subquery(own_reviews().order_by("-pk").values("stars")[:1])), "pk", "last"
    ),
    "slice": lambda a, b: rows(items.order_by("-price", "pk")[b : b + 2]),
    "slice of a slice": lambda a, b: rows(items.filter(pk=a, pk__in=items.order_by("-price", "pk").values("pk")[:3])),
    "window": lambda a, b: rows(items.annotate(r=Window(Rank(), order_by="price")).filter(r__lte=b), "pk", "r"),
    "union": lambda a, b: sorted(Item.objects.filter(pk=a).union(Item.objects.filter(shelf=b)).values_list("sku")),
    "deferred": lambda a, b: [item.price for item in items.filter(pk=a).only("sku")],
    "heir": lambda a, b: rows(Book.objects.filter(pk=a), "price", "pages"),
    "heirs": lambda a, b: rows(items.filter(shelf=b), "pk", "book__pages"),
    "proxy": lambda a, b: rows(Bargain.objects.filter(pk=a)),
    "prefetch": lambda a, b: with_labels(items.filter(shelf=b)),
    "labelled": lambda a, b: rows(items.filter(labels=label_id(b))),
    "label": lambda a, b: rows(Label.objects.filter(pk=str(label_id(b)).upper()), "name"),
    "iterator": lambda a, b: [item.price for item in items.filter(shelf=b).iterator(chunk_size=1)],
    "raw": lambda a, b: [item.price for item in Item.objects.raw("select * from ITEM where id = %s", [a])],
    "count": lambda a, b: items.count(),
}


def save(model, pk, only=False, **fields):
    row = model.objects.get(pk=pk)
    for name, value in fields.items():
        setattr(row, name, value)
    row.save(update_fields=fields if only else None)


def raw(sql, *each):
    with connections["shop"].cursor() as cursor:
        cursor.execute(sql, each[0]) if len(each) == 1 else cursor.executemany(sql, each)
        return sorted(cursor.fetchall()) if "RETURNING" in sql else cursor.rowcount


WRITES = {
    "save": lambda a, b: save(Item, a, price=a * b),
    "save F": lambda a, b: save(Item, a, price=F("price") + b),
    "move": lambda a, b: save(Bargain, a, only=True, shelf_id=b),
    "rename": lambda a, b: items.filter(pk=a).update(sku=f"s{a + b}"),
    "update by sku": lambda a, b: items.filter(sku=f"s{a}").update(price=b, shelf=b),
    "update by shelf": lambda a, b: items.filter(shelf=b).update(price=F("price") + 1),
    "update unpinned": lambda a, b: items.filter(price__lt=a * 3).update(price=70 + b),
    "update by a join": lambda a, b: Review.objects.filter(item__shelf=b).update(stars=a),
    "update a key with F": lambda a, b: items.filter(pk=a, shelf__gt=1).update(shelf=F("shelf") - 1),
    "update a primary key": lambda a, b: Review.objects.filter(pk=a).update(id=-a),
    "create": lambda a, b: Item.objects.create(sku=f"s{a}", price=a, shelf_id=b).pk,
    "create with id": lambda a, b: Item.objects.get_or_create(pk=min(a, 8), defaults={"sku": f"t{a}{b}"})[1],
    "bulk_create": lambda a, b: [r.pk for r in Review.objects.bulk_create(Review(item_id=n, stars=b) for n in (a, b))],
    "upsert": lambda a, b: len(
        Item.objects.bulk_create(
            [Item(sku=f"s{a}", shelf_id=b)], update_conflicts=True, unique_fields=["sku"], update_fields=["shelf"]
        )
    ),
    "bulk_update": lambda a, b: items.bulk_update(
        [Item(pk=n, price=n + a, shelf_id=b) for n in (a, b)], ["price", "shelf"]
    ),
    "update_or_create": lambda a, b: Shelf.objects.update_or_create(pk=b, defaults={"name": f"shelf {a}"})[1],
    "delete": lambda a, b: items.filter(pk=a, shelf=b).delete(),
    "delete reviews": lambda a, b: Review.objects.filter(item=a, stars__gte=b).delete(),
    "set null": lambda a, b: Shelf.objects.filter(pk=b, pk__gt=a).delete(),
    "reverse add": lambda a, b: Shelf.objects.get(pk=b).items.add(items.get(pk=a)),
    "label": lambda a, b: items.get(pk=a).labels.add(label_id(b)),
    "through": lambda a, b: Through.objects.create(item_id=a, label_id=label_id(b)).pk,
    "set labels": lambda a, b: Label.objects.get(pk=label_id(b)).items.set(items.filter(pk__in=[a, b])),
    "rename label": lambda a, b: save(Label, label_id(b), name=f"n{a}"),
    "make heir": lambda a, b: Book(item_ptr_id=a, sku=f"s{a}", pages=b, shelf_id=b).save() if a <= 8 else None,
    "update heir": lambda a, b: Book.objects.filter(pk=a).update(price=b, pages=a + b),
    "delete heir": lambda a, b: Book.objects.get(pk=a).delete(keep_parents=True),
    "raw": lambda a, b: raw("update ITEM set price = price + 1 where id = %s or sku = 's1' RETURNING id, price", [a]),
    "raw many": lambda a, b: raw("UPDATE item SET price = %s WHERE id = %s", [a, b], [b, a]),
    "raw insert": lambda a, b: raw(
        "INSERT INTO review (item_id, stars) SELECT id, 1 FROM item WHERE shelf_id = %s ORDER BY id", [b]
    ),
}


@csrf_exempt
def _view(request):
    return HttpResponse(running_view.get()())


def handler500(request):
    response = HttpResponse(status=500)
    response.error = sys.exception()
    return response


urlpatterns = [path(name, _view, name=name) for name in ("shop", "other")]


class _Handler(BaseHandler):
    def __init__(self):
        self.load_middleware()


class Router:
    def db_for_read(self, model, **hints):
        return "shop"

    db_for_write = db_for_read


def connect(alias, database):
    url = urlsplit(database)
    given = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.path[1:]}
    given["OPTIONS"] = {"timeout": 30, "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF"}
    if url.scheme == "postgresql":
        given |= {"ENGINE": "django.db.backends.postgresql", "HOST": url.hostname, "PORT": url.port}
        given |= {"USER": url.username, "OPTIONS": {}}
    settings.DATABASES[alias] = connections.configure_settings({"default": given})["default"]


def disconnect(alias):
    connections[alias].close()
    del connections[alias], settings.DATABASES[alias]


class Shop(BaseShop):
    queries, writes = QUERIES, WRITES

    def __init__(self, database, location, models=None, filters=None, **config):
        super().__init__(database)
        connect("shop", database)
        backend = (
            "django.core.cache.backends.dummy.DummyCache" if location is False else "cacheguard_django.GuardedCache"
        )
        config["MODELS"] = {f"sites.{name}": tags for name, tags in (models or {}).items()}
        config["FILTERS"] = {name: {"model": "sites.Item", "field": field} for name, field in (filters or {}).items()}
        self._settings = override_settings(
            CACHES={"default": {"BACKEND": backend, "LOCATION": location or ""}},
            CACHEGUARD={name.upper(): value for name, value in config.items()},
            DATABASE_ROUTERS=[Router()],
            ROOT_URLCONF=__name__,
        )
        self._settings.enable()
        connection_created.connect(self._count_queries)
        self.guard = None if location is False else caches["default"].guard

    def _count_queries(self, connection, **kwargs):
        connection.execute_wrappers[:] = [lambda run, sql, *rest: self.note_sent(sql) or run(sql, *rest)]

    def send(self, method, url, headers):
        """Not by Django's test client, which takes any thread's exception for its own."""
        response = _Handler().get_response(RequestFactory().generic(method, url, headers=headers))
        if error := getattr(response, "error", None):
            raise error
        return response

    def create_tables(self):
        with connections["shop"].schema_editor() as editor:
            for model in (Shelf, Label, Item, Book, Review):
                editor.create_model(model)

    def sql(self, sql, on="shop", **params):
        with connections[on].cursor() as cursor:
            cursor.execute(re.sub(r"(?<!:):(\w+)", r"%(\1)s", sql), params) if params else cursor.execute(sql)
            return cursor.fetchall() if cursor.description else cursor.rowcount

    def atomic(self):
        return transaction.atomic("shop")

    def request(self, commit=False):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def replica(self, database):
        """Gives a function like `sql`."""
        connect("replica", database)
        try:
            yield lambda sql: self.sql(sql, "replica")
        finally:
            disconnect("replica")

    def disconnect(self):
        connections.close_all()

    def close(self):
        if "shop" in settings.DATABASES:
            connection_created.disconnect(self._count_queries)
            self._settings.disable()
            disconnect("shop")
