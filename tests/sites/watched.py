"""A script: two requests under Sentry and the debug toolbar. It prints the queries that we and they have counted."""

import re

import django
import sentry_sdk
from django.conf import settings


class Nowhere(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        pass


spans = []


def view(request):
    from .models import Item

    return django.http.HttpResponse(f"{Item.objects.count()} {list(Item.objects.raw('SELECT * FROM item'))}")


def main():
    from debug_toolbar.toolbar import debug_toolbar_urls
    from django.core.management import call_command
    from django.test import Client

    from . import django_urls

    call_command("migrate", run_syncdb=True, verbosity=0)
    django_urls.route("shop", view)
    django_urls.urlpatterns += debug_toolbar_urls()
    for _ in range(2):
        spans.clear()
        with sentry_sdk.start_span(name="request"):
            response = Client().get("/shop", headers={"Authorization": "Bearer member"})
        shown = re.findall(r"SQL (\d+) quer", response["Server-Timing"])
        print(
            response["Cache-Status"].split("; ")[-1], sum(span["name"].startswith("SELECT") for span in spans), *shown
        )


sentry_sdk.init(traces_sample_rate=1, transport=Nowhere, before_send_span=lambda span, hint: spans.append(span) or span)
settings.DEBUG, settings.INTERNAL_IPS = True, ["127.0.0.1"]
settings.INSTALLED_APPS += ["django.contrib.staticfiles", "debug_toolbar"]
settings.MIDDLEWARE.insert(0, "debug_toolbar.middleware.DebugToolbarMiddleware")
django.setup()
main()
