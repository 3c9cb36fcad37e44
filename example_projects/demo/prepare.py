"""Makes the database and its one user. One process does it all, since Django takes a while to start."""

import django
from django.core.management import call_command

if __name__ == "__main__":
    django.setup()
    call_command("migrate")
    call_command("seed")
    call_command("createsuperuser", interactive=False, username="admin", email="")
