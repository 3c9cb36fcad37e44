import sys
from typing import Any

from django.core.management.base import BaseCommand

from cacheguard.adapter import commands

from ...shared import guard_of


class Command(BaseCommand):
    help = "Warm, purge and inspect the cache."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--alias", help="the entry of CACHES")
        commands().add_commands(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        guard = guard_of(options["alias"])
        guard.reader.host.view_names()  # imports the views, and so registers the functions that they use
        if status := commands().run_command(guard, options, options.get("stdout") or sys.stdout):
            raise SystemExit(status)
