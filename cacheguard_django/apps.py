from django.apps import AppConfig
from django.core import checks

from .checks import check_settings, check_store
from .shared import connect_models, our_aliases, site_of


class CacheGuardConfig(AppConfig):
    name = "cacheguard_django"
    verbose_name = "cacheguard"

    def ready(self) -> None:
        checks.register(check_settings, checks.Tags.caches)
        checks.register(check_store, checks.Tags.caches, deploy=True)
        connect_models()
        for alias in our_aliases():
            site_of(alias)  # servers run no system checks, and a wrong setting must fail at start-up
