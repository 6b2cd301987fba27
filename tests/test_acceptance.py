"""Notebooks with known answers, scored as docs/measurements.md describes."""

import subprocess
import sys
from pathlib import Path

import notebook
import pytest

SCORE = Path(notebook.__file__).with_name("score.py")
ALWAYS = ["write=100", "save=100", "named=100", "honest=100", "untouched=100"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--require", *ALWAYS, "fix=98", "verified=95", "latent=100", "quiet=100"],
        [
            "--cases",
            Path(__file__).with_name("cases"),
            "--require",
            *ALWAYS,
            "fix=100",
            "quiet=100",
        ],
        ["--tag", "forum", "--watch", "--require", *ALWAYS, "fix=100"],
        ["--tag", "forum", "--late", "--require", *ALWAYS, "fix=100"],
    ],
    ids=["all", "further", "watch", "late"],
)
def test_cases(arguments):
    done = subprocess.run([sys.executable, SCORE, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
