"""What `lint-imports` cannot see."""

import ast
import re
from pathlib import Path

import ipy_inplace


def test_private_names_of_torch_stay_in_one_package():
    root = Path(ipy_inplace.__file__).parent
    outside = [path for path in root.rglob("*.py") if "torch_api" not in path.parts]
    uses = [
        (p.name, use)
        for p in outside
        for use in re.findall(r"\btorch[\w.]*\._[a-zA-Z]\w*", p.read_text())
    ]
    assert outside
    assert uses == []


def test_only_the_json_goes_by_a_findings_kind():
    """Everything else goes by the traits of the cause."""
    root = Path(ipy_inplace.__file__).parent
    users = [
        path.name
        for path in root.rglob("*.py")
        if re.search(r"(finding|cause)\.kind\b", path.read_text())
    ]
    assert sorted(users) == ["records.py", "report.py"]


def test_the_engine_holds_no_sentence():
    """It hands up records. Only the messages of our own exceptions are text."""
    root = Path(ipy_inplace.__file__).parent
    engine = ("apply", "fixes", "verify", "reproduce", "diagnosis", "run", "sandbox")
    sentences = []
    for path in (path for folder in engine for path in (root / folder).rglob("*.py")):
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        texts = (n for n in ast.walk(tree) if isinstance(n, ast.Constant) and n not in docstrings)
        sentences += [n.value for n in texts if re.fullmatch(r"[A-Z]\w* \w+ .*\.", str(n.value))]
    assert sentences == []
