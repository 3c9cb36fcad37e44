"""Settings and URLs of a Wagtail site. Run as a script, it visits a page and edits it, and prints what it saw."""

import json
import os

from .django_settings import *  # noqa: F403
from .django_settings import INSTALLED_APPS, MIDDLEWARE

INSTALLED_APPS = [*INSTALLED_APPS[:-1], "django.contrib.staticfiles", "taggit", "wagtail"]
INSTALLED_APPS += [f"wagtail.{name}" for name in ("admin", "users", "images", "documents", "search")]
MIDDLEWARE = [name for name in MIDDLEWARE if not name.startswith("tests")]
ROOT_URLCONF, WAGTAIL_SITE_NAME = __name__, "site"
_page = "{{ page.title }}:{% for child in page.get_children.live %} {{ child.title }}{% endfor %}"
_loaders = [("django.template.loaders.locmem.Loader", {"wagtailcore/page.html": _page})]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": {"loaders": _loaders}}]


def __getattr__(name):
    if name != "urlpatterns":
        raise AttributeError(name)
    from django.urls import include, path

    return [path("", include("wagtail.urls"))]


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = __name__
    import django

    django.setup()
    from django.core.management import call_command
    from django.test import Client
    from wagtail.models import Page, PageViewRestriction

    call_command("migrate", verbosity=0)
    news = Page.objects.get(depth=2).add_child(instance=Page(title="News", slug="news"))
    story = news.add_child(instance=Page(title="Story", slug="story"))

    def retitle():
        story.refresh_from_db()
        story.title = "Scoop"
        story.save_revision().publish()

    seen = []
    for edit in (
        lambda: None,
        story.unpublish,
        retitle,
        lambda: PageViewRestriction.objects.create(page=news, restriction_type="login"),
        lambda: PageViewRestriction.objects.all().delete(),
    ):
        edit()
        for path in ("/news/", "/news/story/"):
            first, *_, last = (Client().get(path) for _ in range(3))
            text = first.content.decode() if first.status_code == 200 else first.status_code
            seen.append([text, last.get("Cache-Status") == "cacheguard; hit"])
    print(json.dumps(seen))
