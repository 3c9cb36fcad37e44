from django.db import models
from wagtail.fields import RichTextField
from wagtail.models import Page


class Author(models.Model):
    name = models.CharField(max_length=50)


class Section(Page):
    template = "blog/page.html"


class Story(Page):
    template = "blog/page.html"
    body = RichTextField()
    author = models.ForeignKey(Author, models.PROTECT)
