"""The command's options for long jobs: nothing tracked, the guard, and findings told early."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from test_scripts import torchrun

pytestmark = pytest.mark.slow

COMMAND = str(Path(sys.executable).with_name("ipy-inplace"))
LOOP = """\
import os, sys, torch
w = torch.ones(3, requires_grad=True)
opt = torch.optim.SGD([w], 0.1)
print("tracked", bool(torch.overrides._get_current_function_mode_stack()))
for step in range(9):
    opt.zero_grad()
    y = (w * (step != int(sys.argv[1]))).sqrt()
    if step == int(sys.argv[2]):
        y += 1
    y.sum().backward()
    opt.step()
"""
RANKS = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(4):
    x = torch.ones(2, 3) * (step != 2 or dist.get_rank() == 0)
    opt.zero_grad()
    net(x).square().sqrt().sum().backward()
    opt.step()
"""


def command(folder, *arguments, script=LOOP):
    (folder / "train.py").write_text(script)
    return subprocess.run([COMMAND, *arguments], cwd=folder, capture_output=True, text=True)


def test_on_error_leaves_a_healthy_script_alone(tmp_path):
    done = command(tmp_path, "--on-error", "-m", "train", "-1", "-1")
    assert (done.returncode, done.stdout, done.stderr) == (0, "tracked False\n", "")


def test_on_error_reruns_a_failure_and_prints_its_fix(tmp_path):
    options = "--on-error", "--budget", "20", "--allow", "json", "--allow", "csv"
    done = command(tmp_path, *options, "train.py", "-1", "5")
    assert done.returncode == 1
    assert "`y += 1` overwrites `y`" in done.stderr
    assert "# Fix (verified)" in done.stdout


def test_the_guard_tracks_nothing_and_names_the_line(tmp_path):
    done = command(tmp_path, "--guard", "--json", "r.json", "train.py", "6", "-1")
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (done.returncode, done.stdout) == (1, "tracked False\n")
    assert (finding["kind"], finding["culprit"]["line"]) == ("nonfinite", 7)


def test_a_job_that_is_killed_has_told_its_finding_once(tmp_path):
    done = command(tmp_path, "--gradients", "train.py", "2", "-1", script=f"{LOOP}os._exit(9)")
    assert done.returncode == 9
    assert done.stderr.count("so far:") == 1 and "train.py:7" in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--budget", "soon", "train.py"],
        ["--budget", "0", "train.py"],
        ["--allow", "a b", "train.py"],
        ["--on-error", "--gradients", "train.py"],
        ["--gaurd", "train.py"],
        ["--guard", "absent.py"],
        [],
        ["-m", "absent"],
        ["--json", "no/folder.json", "train.py"],
        ["--html", ".", "train.py"],
        ["--html", "train.py", "train.py"],
    ],
)
def test_a_bad_command_gets_one_line(tmp_path, arguments):
    done = command(tmp_path, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "error:" in done.stderr


@pytest.mark.parametrize("option", ["--gradients", "--guard"])
def test_a_rank_that_only_received_a_nan_says_so(tmp_path, option):
    (tmp_path / "train.py").write_text(RANKS)
    torchrun(tmp_path, "-m", "ipy_inplace", option, "--json", "r.json", "train.py")
    innocent, guilty = (
        json.loads((tmp_path / f"r.rank{rank}.json").read_text())["findings"][0] for rank in (0, 1)
    )
    assert innocent["culprit"] is None and "only received" in innocent["headline"]
    assert guilty["culprit"]["line"] == 8


def test_pytest_runs_the_gradient_checks_on_request(tmp_path):
    test = (
        "import torch\ndef test_it():\n torch.zeros(3, requires_grad=True).sqrt().sum().backward()"
    )
    (tmp_path / "test_it.py").write_text(test)
    arguments = [sys.executable, "-m", "pytest", "--inplace-gradients", "test_it.py"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert "has an infinite derivative" in done.stdout
