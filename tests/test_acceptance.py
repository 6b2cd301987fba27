"""Notebooks with known answers, scored as docs/measurements.md describes."""

import subprocess
import sys
from pathlib import Path

import casebook
import pytest

SCORE = Path(casebook.__file__).with_name("score.py")
ALWAYS = ["write", "save", "named", "fix", "honest", "untouched"]

# Each selection, with the further checks that all its cases hold. The rest of the `saved` family
# is left to score.py, to keep the suite short.
SELECTIONS = {
    "forum": (["--tag", "forum"], ["latent", "verified"]),
    "forum-watch": (["--tag", "forum", "--watch"], ["latent", "verified"]),
    "forum-late": (["--tag", "forum", "--late"], ["latent", "verified"]),
    "side-effects": (["--tag", "side-effects"], []),
    "other-kinds": (["--family", "leaf,view,inference,overlap,twice,silent,clean"], ["quiet"]),
    "regressions": (["--cases", Path(__file__).with_name("cases")], ["verified", "quiet"]),
}


@pytest.mark.parametrize(("selection", "checks"), SELECTIONS.values(), ids=SELECTIONS)
def test_cases(selection, checks):
    required = [f"{check}=100" for check in ALWAYS + checks]
    command = [sys.executable, SCORE, *selection, "--require", *required]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
