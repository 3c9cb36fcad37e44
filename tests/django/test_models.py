"""Tags and filters that follow Django's models."""

import contextlib
import datetime

import pytest
from django.contrib.auth.models import User
from django.core import checks
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.db.models.signals import post_save
from django.http import HttpResponse
from django.utils import timezone

from cacheguard_django import cached, cached_view
from tests.helpers import Source, make_local, start
from tests.sites.models import Category, Product

pytestmark = pytest.mark.django_db(transaction=True, databases=["default", "other"])


@pytest.fixture
def cache(configure):
    filters = {"products": {"model": "sites.Product"}, "names": {"model": "sites.Product", "field": "name"}}
    return configure(MODELS={"sites.Product": ["product:{pk}"], "sites.Category": "category:{name}"}, FILTERS=filters)


@cached(tags=["product:{pk}"])
def name_of(pk, using="default"):
    return Product.objects.using(using).get(pk=pk).name


def elsewhere(function, *args):
    def request():
        try:
            return function(*args)
        finally:
            connections.close_all()

    return start(request).result(10)


@pytest.mark.parametrize("using", ["default", "other"])
def test_invalidation_follows_the_commit_and_uncommitted_loads_are_not_shared(cache, using):
    product = Product.objects.using(using).create(name="old")
    make_local(cache.guard, lambda: name_of(product.pk, using))
    with transaction.atomic(using):
        product.name = "new"
        product.save()
        assert name_of(product.pk, using) == cache.get_or_set("untagged", lambda: "new") == "new"
        assert (elsewhere(name_of, product.pk, using), cache.get("untagged")) == ("old", None)
    assert elsewhere(name_of, product.pk, using) == "new"
    pk = product.pk
    product.delete()
    with pytest.raises(Product.DoesNotExist):
        name_of(pk, using)


def test_a_rollback_invalidates_nothing(cache):
    product, source = Product.objects.create(), Source()

    def read():
        return cache.guard.get_or_load("k", source, tags=[f"product:{product.pk}"])

    read()
    with transaction.atomic():
        with contextlib.suppress(OSError), transaction.atomic():
            product.save()
            raise OSError
        read()
    read()
    assert source.calls == 1


def test_an_invalidation_by_hand_is_repeated_after_the_commit_and_a_write_through_waits_for_it(cache):
    guard = cache.guard
    with transaction.atomic():
        guard.invalidate("a")
        guard.put("b", "new")
        assert [elsewhere(guard.get_or_load, key, lambda: "old") for key in "ab"] == ["old", "old"]
    assert [guard.get_or_load("a", lambda: "new"), guard.get_or_load("b", Source())] == ["new", "new"]


def test_updating_lasts_until_the_commit(cache):
    with transaction.atomic():
        with cache.guard.updating("k"):
            pass
        elsewhere(cache.guard.get_or_load, "k", lambda: "old", "strong")
    assert [cache.guard.get_or_load("k", lambda v=v: v, "strong") for v in ("new", "newer")] == ["new", "new"]


@pytest.mark.parametrize("change", ["add", "remove", "clear", "reverse clear"])
def test_many_to_many_changes_invalidate_both_sides(cache, change):
    product, category, source = Product.objects.create(), Category.objects.create(name="tea"), Source()
    if change != "add":
        product.categories.add(category)

    def read():
        return [cache.guard.get_or_load(tag, source, tags=[tag]) for tag in (f"product:{product.pk}", "category:tea")]

    read()
    source.value = "v2"
    {"clear": product.categories.clear, "reverse clear": category.product_set.clear}.get(
        change, lambda: getattr(product.categories, change)(category)
    )()
    assert read() == ["v2", "v2"]


@pytest.mark.django_db
def test_a_decorators_models_work_inside_a_test_case_and_instances_are_keyed_by_primary_key(configure):
    configure()

    @cached(models=[Category])
    def label(category):
        return category.name

    tea, pot = Category.objects.create(name="tea"), Category.objects.create(name="pot")
    assert [label(tea), label(pot), label(Category(pk=tea.pk, name="same row"))] == ["tea", "pot", "tea"]
    tea.name = "green tea"
    tea.save()
    assert label(tea) == "green tea"
    with pytest.raises(TypeError, match="unsaved"):
        label(Category())


def test_a_saved_row_is_in_the_filters_before_it_is_committed(cache):
    products, names = cache.guard.filter("products"), cache.guard.filter("names")
    products.rebuild(), names.rebuild()
    committed = []
    learn = products.for_caller().learn

    def spy(io, members):
        committed.append(elsewhere(Product.objects.filter(pk__in=members).exists))
        return learn(io, members)

    def after_save(**kwargs):
        committed.append(not transaction.get_connection().in_atomic_block)

    products.for_caller().learn = spy
    post_save.connect(after_save, Product)
    product = Product.objects.create(pk=None, name="Green Tea")
    post_save.disconnect(after_save, Product)
    products.for_caller().learn = learn
    assert committed == [False, True]  # post_save still comes after the commit
    assert product.pk in products and "green tea" in names and "oolong" not in names
    product.name = "Oolong"
    product.save()
    assert "oolong" in names


def test_bulk_created_rows_are_caught_up_with(cache):
    products = cache.guard.filter("products")
    products.rebuild()
    rows = Product.objects.bulk_create([Product(), Product()])
    assert [row.pk in products for row in rows] == [True, True] and rows[1].pk + 1 not in products


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"POLICES": {}}, "Did you mean 'POLICIES'"),
        ({"MODELS": {"sites.Prodcut": "t"}}, "Did you mean 'sites.Product'"),
        ({"MODELS": {"sites.Product": "t:{nmae}"}}, "Did you mean 'name'"),
        ({"FILTERS": {"f": {"model": "sites.Product", "field": "nmae"}}}, "Did you mean 'name'"),
    ],
)
def test_wrong_models_and_fields_are_named(settings, config, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        settings.CACHEGUARD = config


@pytest.mark.parametrize("action", ["invalidate", "refresh"])
def test_what_a_rolled_back_transaction_loaded_is_not_kept(cache, action):
    rows = ["committed"]
    read = cached(key="row")(lambda: rows[0])
    with contextlib.suppress(OSError), transaction.atomic():
        rows[0] = "rolled back"
        getattr(read, action)()
        assert read() == "rolled back"
        raise OSError
    rows[0] = "committed"
    assert read() == "committed"


def test_a_changed_field_invalidates_its_old_tag_too_in_every_alias(cache, settings):
    settings.CACHES = {**settings.CACHES, "second": {**settings.CACHES["default"], "KEY_PREFIX": "second"}}
    guard, category = caches["second"].guard, Category.objects.create(name="tea")
    guard.get_or_load("k", lambda: "old", tags=["category:tea"])
    category.name = "coffee"
    category.save()
    assert guard.get_or_load("k", lambda: "new", tags=["category:tea"]) == "new"


def test_a_get_in_a_transaction_does_not_serve_a_local_copy_that_its_own_change_made_old(configure):
    cache = configure(MODELS={"sites.Category": "categories"}, KEYS={"menu": {"tags": "categories"}})
    cache.set("menu", "old")
    make_local(cache.guard, lambda: cache.get("menu"))
    with transaction.atomic():
        Category.objects.create()
        assert cache.get("menu") is None


class Replicated:
    def db_for_read(self, model, **hints):
        return "other"

    def db_for_write(self, model, **hints):
        return "default"


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
@pytest.mark.parametrize("routers", [[], [Replicated()]], ids=["by hand", "routed"])
@pytest.mark.parametrize("action", ["invalidate", "refresh"])
def test_a_saved_row_reaches_its_replicas_entry_and_databases_stay_apart(configure, settings, routers, action):
    configure()
    label = cached(key="label:{row}:{beside}")(lambda row, beside: row.name)
    rows = [Category.objects.using(alias).create(pk=1, name=alias) for alias in ("default", "other")]
    settings.DATABASE_ROUTERS = routers
    assert [label(row, rows[0]) for row in rows] == ["default", "other"]
    row = rows[1]
    row.name = "new"
    row.save(using=None if routers else "default")
    getattr(label, action)(row, rows[0])
    Category.objects.using("other").update(name="new")
    assert label(Category.objects.using("other").get(), rows[0]) == "new"


@pytest.mark.django_db
def test_a_returned_queryset_is_cached_for_each_time_zone(configure):
    configure()
    User.objects.create(username="ann", date_joined=datetime.datetime(2024, 1, 1, 20, tzinfo=datetime.UTC))
    joined = cached(key="joined")(lambda: User.objects.filter(date_joined__date=datetime.date(2024, 1, 1)))
    for zone, count in [("UTC", 1), ("Asia/Tokyo", 0)] * 2:
        with timezone.override(zone):
            assert len(joined()) == count


@pytest.mark.parametrize("backend", ["dummy.DummyCache", "locmem.LocMemCache"])
def test_under_a_development_backend_the_site_runs_uncached(settings, route, client, backend):
    settings.CACHES = {"default": {"BACKEND": f"django.core.cache.backends.{backend}"}}
    settings.CACHEGUARD = {
        "VIEWS": {"named": 60},
        "MODELS": {"sites.Product": "p"},
        "FILTERS": {"ids": {"model": "sites.Product"}},
    }
    source = Source()
    function = cached("per_user", key="k:{pk}", filters={"pk": "ids"}, models=[Product])(lambda pk: source())
    route("named", lambda request: HttpResponse(function(1)))
    route("page", cached_view(60)(lambda request: HttpResponse(function(1))))
    Product.objects.create()
    assert [client.get(path).content for path in ("/named", "/page") * 2] == [b"v1"] * 4
    assert (function.invalidate(1), function.refresh(1), function(1), source.calls) == (None, "v1", "v1", 6)
    assert checks.run_checks(tags=[checks.Tags.caches]) == []
    caches["default"].guard.invalidate_tags("p")
    route("n/<pk>", cached_view(validate={"pk": "integer"})(lambda request, pk: HttpResponse(f"{int(pk)} {source()}")))
    assert [client.get(f"/n/{pk}").status_code for pk in ("x", 1, 1)] == [404, 200, 200] and source.calls == 8
    assert cached(key="n:{pk}", validate={"pk": "integer"})(lambda pk: int(pk))("x") is None
