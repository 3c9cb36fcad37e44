import argparse
import sys
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError

from cacheguard.adapter import commands

from ...shared import site_of


class Command(BaseCommand):
    help = "Warm, purge and inspect the cache."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--alias", help="the entry of CACHES")
        for command in commands().add_commands(parser):  # people type these after the command too
            for option in ("--alias", "--settings", "--pythonpath"):
                command.add_argument(option, default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            site = site_of(options["alias"])
        except ImproperlyConfigured as error:
            raise CommandError(error, returncode=2) from None
        if status := site.run_command(options, options.get("stdout") or sys.stdout):
            raise SystemExit(status)
