"""20 stories in 5 sections, and 15 readers who are logged in."""

from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from django.urls import include, path
from wagtail.models import Locale, Page, Site

from .blog.models import Author, Section, Story

urlpatterns = [path("", include("wagtail.urls"))]


def fill():
    call_command("migrate", run_syncdb=True, verbosity=0)
    Locale.objects.create(language_code="en")
    home = Page.add_root(title="Root", slug="root").add_child(instance=Section(title="Home"))
    Site.objects.create(hostname="testserver", root_page=home, is_default_site=True)
    sections = [home.add_child(instance=Section(title=f"Section {n}", show_in_menus=True)) for n in range(5)]
    authors = [Author.objects.create(name=f"Author {number}") for number in range(4)]
    for number in range(20):
        body = f'<p>{"Once upon a time. " * 40}<a linktype="page" id="{sections[number % 3].pk}">More</a></p>'
        sections[number % 5].add_child(instance=Story(title=f"Story {number}", body=body, author=authors[number % 4]))
    User.objects.bulk_create(User(username=f"reader{number}") for number in range(15))


def paths():
    return [page.url for page in Page.objects.filter(depth__gt=2)]


def visitors():
    clients = [Client() for _ in range(15)]
    for client, user in zip(clients, User.objects.order_by("pk"), strict=True):
        client.force_login(user)
    return clients


def edit(number):
    stories = Story.objects.filter(slug=f"story-{number * 7 % 20}")
    if number % 3 == 0:
        story = stories.get()
        story.title = f"Story, edition {number}"
        story.save_revision().publish()
    elif number % 3 == 1:
        stories.update(body=f"<p>Version {number}</p>")
    else:
        author = Author.objects.get(pk=number % 4 + 1)
        author.name = f"Author, name {number}"
        author.save()


def change_story(action):
    story = Story.objects.get(slug="story-0")
    if action == "restrict":
        story.get_parent().view_restrictions.create(restriction_type="login")
    else:
        story.save_revision().publish() if action == "publish" else story.unpublish()
