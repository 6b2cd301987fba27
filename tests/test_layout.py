"""What `lint-imports` cannot see."""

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
