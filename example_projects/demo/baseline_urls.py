import os

from config.urls import accounts, catalog
from django.urls import include, path
from django.views.decorators.cache import cache_page

cached = cache_page(int(os.environ["DEMO_TTL"]))
pages = [path(str(each.pattern), cached(each.callback), name=each.name) for each in catalog]
urlpatterns = [path("", include((pages, "shop"))), *accounts]
