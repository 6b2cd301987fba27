"""`watch()` and `python -m ipy_inplace`."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch

import ipy_inplace

pytestmark = pytest.mark.slow

START = "import sys, torch\nw = torch.randn(3, requires_grad=True)\ny = w.exp()\n"
LOUD = START + "y += 1\ny.sum().backward()\n"
SILENT = START + "y.data += 1\ny.sum().backward()\n"


def run(folder, *arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_watch_attaches_the_report_to_the_error():
    w = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError) as caught, ipy_inplace.watch() as watching:
        rates = w.exp()
        rates += 1
        rates.sum().backward()
    assert watching.report.findings[0].written.code == "rates += 1"
    assert "`rates += 1` overwrites `rates`" in caught.value.__notes__[0]
    assert ipy_inplace.last_report() is watching.report


def test_watch_is_quiet_on_correct_code_and_nests():
    w = torch.randn(3, requires_grad=True)
    with ipy_inplace.watch() as outer, ipy_inplace.watch() as inner:
        w.exp().sum().backward()
    assert outer.report.findings == inner.report.findings == ()
    assert not torch.is_anomaly_enabled()


def test_numpy_write_is_pinned_when_the_loop_comes_round():
    w, batch = torch.randn(3, requires_grad=True), torch.ones(3)
    array = batch.numpy()
    with ipy_inplace.watch() as watching:
        for _ in range(2):
            loss = (w * batch).sum()
            array += 1
            loss.backward()
    assert [found.written.code for found in watching.report.findings] == ["array += 1"]


def test_failing_script_writes_its_reports(tmp_path):
    (tmp_path / "train.py").write_text("import os; os.chdir('..'); " + LOUD)
    done = run(tmp_path, "ipy_inplace", "--json", "r.json", "--html", "r.html", "train.py")
    assert done.returncode == 1
    assert done.stderr.index("RuntimeError: one of") < done.stderr.index("`y += 1` overwrites")
    assert done.stderr.count("overwrites") == 1
    assert json.loads((tmp_path / "r.json").read_text())["findings"][0]["written"]["line"] == 4
    assert "overwrites" in (tmp_path / "r.html").read_text()


def test_silent_fault_makes_a_clean_exit_fail(tmp_path):
    (tmp_path / "train.py").write_text(SILENT + "sys.exit(0)")
    done = run(tmp_path, "ipy_inplace", "train.py")
    assert done.returncode == 3
    assert "Wrong gradients" in done.stderr


@pytest.mark.parametrize("target", [["tool.py"], ["-m", "tool"]])
def test_script_keeps_its_arguments_main_and_status(tmp_path, target):
    script = "import sys, __main__\nx = 1\nprint(__name__, __main__.x, sys.argv[1:])\nsys.exit(7)"
    (tmp_path / "tool.py").write_text(script)
    done = run(tmp_path, "ipy_inplace", *target, "--json", "-m", "--", "a b")
    assert (done.returncode, done.stdout) == (7, "__main__ 1 ['--json', '-m', '--', 'a b']\n")


DDP = """
import torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
y = net(torch.randn(2, 3))
if dist.get_rank() in {}:
    y += 1
y.sum().backward()
"""


def torchrun(folder, *arguments):
    local = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return run(folder, "torch.distributed.run", *local, "--local-addr=127.0.0.1", *arguments)


@pytest.mark.parametrize("failing", [[0, 1], [1]])
def test_each_failing_rank_reports_on_its_own(tmp_path, failing):
    (tmp_path / "train.py").write_text(DDP.format(failing))
    done = torchrun(tmp_path, "-m", "ipy_inplace", "--json", "r.json", "train.py")
    assert done.returncode != 0
    assert done.stderr.count("`y += 1` overwrites") == len(failing)
    for rank in failing:
        report = json.loads((tmp_path / f"r.rank{rank}.json").read_text())
        assert (report["rank"], report["findings"][0]["written"]["line"]) == (rank, 8)
        assert f"Rank {rank}" in done.stderr


TWO_PASSES = """
import contextlib, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
net = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3))
# Torch 2.13 hides the broadcast from the version counter; Colab's release does not.
torch.autograd._unsafe_preserve_version_counter = contextlib.nullcontext
first = net(torch.randn(4, 3))
second = net(torch.randn(4, 3))
(first * second).sum().backward()
"""


def test_buffer_broadcast_is_named_as_the_write(tmp_path):
    (tmp_path / "train.py").write_text(TWO_PASSES)
    torchrun(tmp_path, "-m", "ipy_inplace", "--json", "r.json", "train.py")
    report = json.loads((tmp_path / "r.rank1.json").read_text())
    assert [report["findings"][0][site]["line"] for site in ("saved", "written")] == [8, 9]
    assert report["findings"][0]["headline"].startswith("A second `net(")
    assert "BatchNorm1d(3), broadcast_buffers=False)" in report["fixes"][0]["edits"][0]["source"]


def test_rerun_enters_no_collective(tmp_path):
    script = """
        import ipy_inplace, torch.distributed as dist
        from IPython.core.interactiveshell import InteractiveShell
        dist.init_process_group("gloo")
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext ipy_inplace\\nimport torch, torch.distributed as dist")
        shell.run_cell(
            "w = torch.ones(3, requires_grad=True); dist.all_reduce(torch.ones(1))\\n"
            "y = w.exp(); y += 1\\nif dist.get_rank() == 0: y.sum().backward()",
            store_history=True,
        )
        dist.barrier()
        if dist.get_rank() == 0:
            print("OUTCOME", ipy_inplace.last_report())
    """
    (tmp_path / "cells.py").write_text(textwrap.dedent(script))
    done = torchrun(tmp_path, "cells.py")
    assert done.returncode == 0, done.stderr
    outcome = " ".join(done.stdout.partition("OUTCOME")[2].split())
    assert "`y += 1` overwrites `y`" in outcome
    assert "Left out In[1]:1: it would enter a `torch.distributed` collective" in outcome


def test_with_several_ranks_a_fix_is_checked_on_each_alone(tmp_path):
    (tmp_path / "train.py").write_text(DDP.format([0, 1]))
    torchrun(tmp_path, "-m", "ipy_inplace", "--fix", "--json", "r.json", "train.py")
    report = json.loads((tmp_path / "r.rank0.json").read_text())
    assert report["fixes"][0]["verdict"] == "verified"
    assert any(note.startswith("Only this rank was re-run") for note in report["notes"])


def test_watch_checks_a_fix_when_asked(tmp_path, capfd):
    w, log = torch.randn(3, requires_grad=True), tmp_path / "log.txt"
    with pytest.raises(RuntimeError), ipy_inplace.watch(fix=True) as watching:
        rates = w.exp()
        rates += 1
        with log.open("a") as file:
            file.write("once")
        rates.sum().backward()
    assert watching.report.fixes[0].verdict == "verified"
    assert "        rates = rates + 1\n" in watching.report.fixes[0].edits[0].source
    assert (log.read_text(), w.grad) == ("once", None)
    assert "-        rates += 1\n+        rates = rates + 1\n" in capfd.readouterr().out


LOGGING = """import torch
def train(größe):
\tw = torch.ones(größe, requires_grad=True)
\twith open("log.txt", "a") as log:
\t\tlog.write("once")
\tprint("début".encode(), end="")
\ty = w.exp()
\té = 1; y += é
\ty.sum().backward()
train(3)"""
AS_SAVED = {
    "utf-8": LOGGING.encode(),
    "crlf with a bom": LOGGING.replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1": f"# coding: latin-1\n{LOGGING}\n".encode("latin-1"),
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_the_printed_fix_applies_to_the_file_as_it_was_saved(tmp_path, content):
    script = tmp_path / "mein träning.py"
    script.write_bytes(content)
    command = [sys.executable, "-m", "ipy_inplace", "--fix", script.name]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True).stdout
    assert b"# Fix (verified)" in printed
    assert (tmp_path / "log.txt").read_text() == "once"
    subprocess.run(["git", "apply"], input=printed, cwd=tmp_path, check=True)
    assert script.read_bytes() == content.replace(b"y += ", b"y = y + ")


TESTS = """
import sys

def test_failing():
    import torch
    y = torch.ones(3, requires_grad=True).exp()
    y += 1
    y.sum().backward()

def test_silently_wrong():
    import torch
    y = torch.ones(3, requires_grad=True).exp()
    y.data *= 2
    y.sum().backward()

def test_without_torch():
    assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("workers", [[], pytest.param(["-n", "1"], marks=pytest.mark.slow)])
def test_pytest_adds_the_report_to_a_failure(tmp_path, workers):
    (tmp_path / "test_model.py").write_text(TESTS)
    done = run(tmp_path, "pytest", "--inplace", "-k", "not without", *workers)
    assert "1 failed, 1 passed" in done.stdout
    assert "`y += 1` overwrites `y`" in done.stdout
    assert "Wrong gradients: `y.data *= 2`" in done.stdout


def test_pytest_adds_the_report_to_a_unittest_case(tmp_path):
    body = "y = torch.ones(3, requires_grad=True).exp(); y += 1; y.sum().backward()"
    text = f"import unittest, torch\nclass Case(unittest.TestCase):\n def test_it(self): {body}"
    (tmp_path / "test_case.py").write_text(text)
    assert "`y += 1` overwrites `y`" in run(tmp_path, "pytest", "--inplace").stdout


def test_the_pytest_plugin_does_nothing_unless_asked(tmp_path):
    (tmp_path / "test_model.py").write_text(TESTS)
    assert run(tmp_path, "pytest", "-k", "without").returncode == 0
