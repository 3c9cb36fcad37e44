"""Sites with a dozen common packages and a form, a nonce and a greeting in the layout, beside themselves uncached."""

import importlib
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.helpers import spawn
from tests.sites import busy


def _run(framework, url, directory):
    return busy.run(importlib.import_module(f"{busy.__name__}.{framework}_site").Site(url, directory), 1, 4000)


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_every_answer_equals_the_uncached_one_and_nearly_all_are_hits(server, tmp_path, monkeypatch, framework):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    with ProcessPoolExecutor(1, spawn) as process:
        seen = process.submit(_run, framework, server.url, str(tmp_path)).result()
    hits = {kind: sum(each.startswith("cacheguard; hit") for each in seen[kind]) / len(seen[kind]) for kind in seen}
    assert hits["pages"] >= 0.95 and hits["api"] >= 0.6, hits
