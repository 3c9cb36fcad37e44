"""20 products in 5 categories, and 15 visitors: guests, shoppers with baskets, and members."""

from decimal import Decimal

from django.apps import apps
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from django.urls import include, path
from oscar.apps.catalogue.categories import create_from_breadcrumbs
from oscar.apps.catalogue.models import Category, Product, ProductClass
from oscar.apps.partner.models import Partner, StockRecord

urlpatterns = [path("", include(apps.get_app_config("oscar").urls[0]))]


def fill():
    call_command("migrate", run_syncdb=True, verbosity=0)
    kind, partner = ProductClass.objects.create(name="Tea"), Partner.objects.create(name="Garden")
    kind.attributes.create(name="Origin", code="origin", type="text")
    categories = [create_from_breadcrumbs(name) for name in ("Tea", "Tea > Green", "Tea > Black", "Pots", "Cups")]
    for number in range(20):
        product = Product(title=f"Product {number}", upc=str(number), product_class=kind, description="Fine. " * 30)
        product.attr.origin = "Assam"
        product.save()
        product.categories.add(categories[number % 5])
        product.stockrecords.create(partner=partner, partner_sku=number, price=Decimal(10 + number), num_in_stock=50)
    User.objects.bulk_create(User(username=f"member{number}", email=f"{number}@shop.test") for number in range(200))


def paths():
    return [each.get_absolute_url() for model in (Product, Category) for each in model.objects.order_by("pk")]


def visitors():
    clients = [Client() for _ in range(15)]
    for client, user in zip(clients[10:], User.objects.order_by("pk"), strict=False):
        client.force_login(user)
    for pk, client in enumerate(clients[5:12], 1):
        assert client.post(f"/basket/add/{pk}/", {"quantity": 1}).status_code == 302
    return clients


def edit(number):
    pk = number * 7 % 20 + 1
    if number % 4 == 0:
        product = Product.objects.get(pk=pk)
        product.title = f"Product {pk}, edition {number}"
        product.save()
    elif number % 4 == 1:
        StockRecord.objects.filter(product=pk).update(price=100 + number)
    elif number % 4 == 2:
        record = StockRecord.objects.get(product=pk)
        record.num_in_stock = 60 + number
        record.save()
    else:
        Product.objects.filter(pk=pk).update(title=f"Product {pk}, version {number}")
