from config.wsgi import application
from django.db.backends.signals import connection_created
from django.urls import reverse

from . import database

__all__ = ["application"]

connection_created.connect(database.attach)
reverse("shop:home")  # imports the views before the fork, so that no worker does so while it is timed
