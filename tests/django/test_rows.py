"""What only Django has: signals, commit hooks, the cache API in a transaction, and migrations."""

import contextlib

import pytest
from django.contrib.auth.decorators import user_passes_test
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import prefetch_related_objects
from django.db.models.signals import post_save
from django.http import Http404, HttpResponse
from django.test.utils import CaptureQueriesContext

from cacheguard_django import cached, cached_view
from tests.django.test_models import elsewhere
from tests.helpers import Source, make_local
from tests.sites.models import Category, Item

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def cache(configure):
    return configure(MODELS={"sites.Category": "category:{pk}"})


@pytest.fixture(params=["live", "tagged"])
def name(request, cache):
    Category.objects.create(pk=1, name="old")
    policy = "live" if request.param == "live" else {"tags": ["category:1"]}
    read = cached(policy, key="name")(lambda: Category.objects.get(pk=1).name)
    make_local(cache.guard, read)
    return read


@pytest.mark.parametrize("around", [contextlib.nullcontext, transaction.atomic])
def test_a_receiver_and_a_commit_hook_read_the_new_value(name, around):
    seen = []

    def saved(**kwargs):
        seen.append(name())

    post_save.connect(saved, Category)
    with around():
        if around is transaction.atomic:
            transaction.on_commit(lambda: seen.append(elsewhere(name)))
        Category(pk=1, name="new").save()
    post_save.disconnect(saved, Category)
    assert set(seen) == {"new"}


def test_a_commit_hook_that_raises_loses_no_invalidation(name):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        Category.objects.update(name="new")
    assert name() == "new"


def test_manual_transactions(name):
    transaction.set_autocommit(False)
    Category.objects.update(name="undone")
    assert name() == "undone"
    transaction.rollback()
    Category.objects.update(name="new")
    assert elsewhere(name) == "old"
    transaction.commit()
    assert elsewhere(name) == "new"
    transaction.set_autocommit(True)


@pytest.mark.parametrize("delete", [lambda cache: cache.delete("k"), lambda cache: cache.delete_pattern("k*")])
def test_a_delete_in_a_transaction_holds_until_the_commit(cache, delete):
    def read():
        return cache.get_or_set("k", Item.objects.count)

    with transaction.atomic():
        Item.objects.create()
        delete(cache)
        assert (elsewhere(read), read()) == (0, 1)
    assert read() == 1


def test_but_leaves_a_plain_value_that_was_set_since(cache):
    with transaction.atomic():
        Item.objects.create()
        cache.delete("lock")
        assert elsewhere(cache.add, "lock", "another's")
    assert cache.get("lock") == "another's"


def test_migrate_ends_every_live_entry(cache):
    source = Source()
    read = cached("live", key="k")(lambda: source())
    make_local(cache.guard, read)
    call_command("migrate", verbosity=0)
    source.value = "v2"
    assert read() == "v2"


def test_a_users_page_ends_when_their_access_is_revoked(configure, route, client):
    configure()

    @cached_view("per_user")
    def order(request):
        if not Item.objects.filter(sku=request.user.username).exists():
            raise Http404
        return HttpResponse("yours")

    route("order", order)
    client.force_login(User.objects.create(username="ann"))
    Item.objects.create(sku="ann")
    assert [client.get("/order")["Cache-Status"] for _ in range(2)][1] == "cacheguard; hit"
    Item.objects.update(sku="bob")
    assert client.get("/order").status_code == 404


def test_and_when_a_row_changes_that_was_loaded_with_the_user(configure, route, client):
    configure()

    @cached_view("per_user")
    def groups(request):
        return HttpResponse(" ".join(group.name for group in request.user.groups.all()))

    route("groups", user_passes_test(lambda user: not prefetch_related_objects([user], "groups"))(groups))
    client.force_login(user := User.objects.create(username="ann"))
    user.groups.create(name="staff")
    assert [client.get("/groups")["Cache-Status"] for _ in range(2)][1] == "cacheguard; hit"
    user.groups.update(name="guests")
    assert client.get("/groups").text == "guests"


def test_a_sites_query_counts_do_not_see_ours(cache):
    item = Item.objects.create(sku="a")
    cached("live", key="k")(lambda: Item.objects.get(sku="a").price)()
    with CaptureQueriesContext(connection) as queries:
        item.sku = "b"
        item.save()
    assert len(queries) == 1


@pytest.mark.django_db
def test_live_entries_work_inside_a_test_case(name):
    with CaptureQueriesContext(connection) as queries:
        assert (name(), len(queries)) == ("old", 0)
    with contextlib.suppress(OSError), transaction.atomic():
        Category.objects.update(name="undone")
        assert name() == "undone"
        raise OSError
    with transaction.atomic():
        Category.objects.update(name="new")
    assert name() == "new"
