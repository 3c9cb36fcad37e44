"""Every Python example in the README and the manual runs, and every link leads somewhere."""

import dataclasses
import os
import re
import subprocess
import sys

import pytest

from cacheguard import Policy
from cacheguard.adapter import SETTINGS
from tests.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A page's Django examples run in a new project that has the example shop's app.
PROJECT = """
SECRET_KEY = "docs"
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "shop"]
MIDDLEWARE = []
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
"""
START = """
import django, django.core.management
django.setup()
django.core.management.call_command("migrate", verbosity=0, skip_checks=False)
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, server, tmp_path):
    blocks = [block.replace("redis://localhost:6379/0", server.url) for block in examples(page)]
    assert "6379/" not in "".join(blocks).replace(server.url, "")
    settings = [block for block in blocks if block.startswith("# settings.py")]
    (tmp_path / "settings.py").write_text(PROJECT + "".join(settings))
    code = [START] * bool(settings) + [block for block in blocks if block not in settings]
    (tmp_path / "example.py").write_text("\n".join(code))
    paths = os.pathsep.join([str(ROOT), str(ROOT / "example_projects/django_shop")])
    environment = {**os.environ, "PYTHONPATH": paths, "DJANGO_SETTINGS_MODULE": "settings"}
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_field_and_setting_is_in_the_manual():
    fields = [field.name for field in dataclasses.fields(Policy) if field.name != "name"]
    assert [name for name in fields if f"`{name}`" not in (ROOT / "docs/policies.md").read_text()] == []
    assert [name for name in SETTINGS if f"`{name}`" not in (ROOT / "docs/settings.md").read_text()] == []
