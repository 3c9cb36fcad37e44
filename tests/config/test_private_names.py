"""Each adapter keeps its framework's private names in one file."""

import ast
import re

import pytest

from tests.servers import ROOT

DOCUMENTED = {"_meta", "_base_manager", "_state", "_replace"}  # Django and Python document these as public


@pytest.mark.parametrize("package", ["cacheguard_django", "cacheguard_flask", "cacheguard_sqlalchemy"])
def test_no_other_file_uses_one(package):
    found = set()
    for path in set((ROOT / package).rglob("*.py")) - {ROOT / package / "private.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                found.add((path.name, node.attr))
            elif isinstance(node, ast.Constant | ast.alias):
                found.add((path.name, str(getattr(node, "value", None) or getattr(node, "name", ""))))
    assert {
        (file, name) for file, name in found if re.fullmatch(r"_[a-z]\w+", name) and name not in DOCUMENTED
    } == set()
