"""Runs the fast tier on the oldest of each dependency, and on the newest Django, which django-prometheus holds back."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.servers import ROOT


@pytest.mark.timeout(900)
@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_the_fast_tier_and_each_kind_of_server(tmp_path, end):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", each) for each in [*project["dependencies"], *extras])
    oldest = [f"{found[1]}=={found[2]}" for found in bounds if found]
    assert "redis==5.2" in oldest
    versions = oldest if end == "oldest" else project["optional-dependencies"]["django"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, *versions]
    chosen = "not slow or test_the_django_api_on_several_machines or test_behind_a_proxy_too"
    for command in (install, [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-k", chosen]):
        done = subprocess.run(
            command, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
