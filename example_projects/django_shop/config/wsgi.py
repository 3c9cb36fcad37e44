import os

from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
# No web server stands in front of the example to serve the admin's styles.
application = StaticFilesHandler(get_wsgi_application())
