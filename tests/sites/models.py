from django.db import models


class Category(models.Model):
    name = models.CharField(max_length=50)


class Product(models.Model):
    name = models.CharField(max_length=50)
    categories = models.ManyToManyField(Category)


# The shop of shops.py. alchemy_shop.py has the same tables.


class Shelf(models.Model):
    name = models.CharField(max_length=50, unique=True)

    class Meta:
        db_table = "shelf"


class Label(models.Model):
    id = models.UUIDField(primary_key=True)
    name = models.CharField(max_length=50)

    class Meta:
        db_table = "label"


class Item(models.Model):
    sku = models.CharField(max_length=50, unique=True)
    price = models.IntegerField(default=0)
    kind = models.CharField(max_length=10, db_default="item")
    shelf = models.ForeignKey(Shelf, models.SET_NULL, null=True, related_name="items")
    labels = models.ManyToManyField(Label, related_name="items")

    class Meta:
        db_table = "item"


class Bargain(Item):
    class Meta:
        proxy = True


class Book(Item):
    pages = models.IntegerField(default=0)

    class Meta:
        db_table = "book"


class Review(models.Model):
    item = models.ForeignKey(Item, models.CASCADE, related_name="reviews")
    stars = models.IntegerField()

    class Meta:
        db_table = "review"
