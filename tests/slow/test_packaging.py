"""Installs made from the project run a guarded read elsewhere, without Django or Flask."""

import subprocess
import sys

import pytest

from tests.servers import ROOT

PROGRAM = """
import importlib.resources, importlib.util, sys, cacheguard
guard = cacheguard.Guard(sys.argv[1])
print([guard.get_or_load("k", lambda: value) for value in "ab"], importlib.util.find_spec("django"))
print(sys.prefix in cacheguard.__file__, (importlib.resources.files("cacheguard") / "py.typed").is_file())
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(server, tmp_path, origin, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, package = tmp_path / "venv/bin/python", f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-compile", package, cwd=tmp_path)
    assert run(python, "-c", PROGRAM, server.url, cwd=tmp_path) == "['a', 'a'] None\nTrue True\n"
    assert server.client.exists("k")
