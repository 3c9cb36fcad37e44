import argparse
import sys
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError

from cacheguard.adapter import commands

from ...shared import guard_of


class Command(BaseCommand):
    help = "Warm, purge and inspect the cache."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--alias", help="the entry of CACHES")
        for command in commands().add_commands(parser):  # people type these after the command too
            for option in ("--alias", "--settings", "--pythonpath"):
                command.add_argument(option, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            guard = guard_of(options["alias"])
        except ImproperlyConfigured as error:
            raise CommandError(error, returncode=2) from None
        guard.reader.host.view_names()  # imports the views, and so registers the functions that they use
        if status := commands().run_command(guard, options, options.get("stdout") or sys.stdout):
            raise SystemExit(status)
