"""The re-run finds the original failure, or says that it did not."""

import functools
import gc
import sys
import weakref

import pytest
import torch
from shells import place, saved_tensors_hooks

from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.text import Source

MODEL = "net = nn.Linear(3, 3)\nx = torch.randn(4, 3)"


def test_cells_run_out_of_order_edited_and_twice(shell):
    shell.run(MODEL, "y = net(x).relu()", "z = 1", "y = net(x).tanh()", "y *= 2", "y *= 2")
    shell.run("y.sum().backward()")
    assert (place(shell.finding.saved), place(shell.finding.written)) == ((5, 1), (6, 1))


def test_second_run_of_a_failing_cell_is_diagnosed_too(shell):
    cell = "y = net(x).tanh()\ny *= 2\ny.sum().backward()"
    shell.run(MODEL, cell, cell)
    assert place(shell.finding.written) == (4, 2)
    assert shell.report.fixes[0].edits[0].cell == 4


LONG_LOOP = """
import time
def train():
    step = 0
    while True:
        step += 1
        CLOCK.tick()
        y = net(x).tanh()
        if step == 300:
            y *= 2
        y.sum().backward()
train()
"""


def test_late_failure_is_resumed_not_repeated(shell, monkeypatch):
    ticks = []
    monkeypatch.setattr("math.tick", functools.partial(ticks.append, 1), raising=False)
    shell.run("%config InplaceMagics.fixes = False\nimport math as CLOCK\n" + MODEL, LONG_LOOP)
    assert place(shell.finding.written) == (3, 9)
    assert len(ticks) == 301
    assert "the body of the loop at In[3]:4" in shell.report.notes[0]


def test_a_slow_cell_gets_the_verdict_of_a_quick_one(shell):
    shell.run(MODEL + "\nopt = torch.optim.SGD(net.parameters(), lr=0.1)", "%inplace off")
    shell.run("""
        for step in range(50):
            y = net(x).tanh()
            if step == 40:
                y *= 2
            y.sum().backward()
            opt.step()
    """)
    failed = shell.ipython.magics_manager.registry["InplaceMagics"].handler.history.runs[-1]
    outcomes = {}
    for failed.seconds in (0.1, 3600):
        shell.run("%inplace replay --budget 1000")
        fix = shell.report.fixes[0]
        outcomes[shell.report.notes[0][:11]] = fix.verdict, fix.edits[0].source
    assert list(outcomes) == ["Re-ran In[1", "Re-ran the "]
    assert len(set(outcomes.values())) == 1
    assert fix.verdict == "verified"


def test_the_time_of_its_imports_does_not_keep_a_cell_from_being_run_again(monkeypatch):
    run = CellRun(Source("import big"), _started=0)
    for number in range(500):
        monkeypatch.setitem(sys.modules, f"big.part{number}", sys)
    monkeypatch.setattr("time.monotonic", lambda: 12)
    run.note_cost()
    assert run.seconds == 2


def test_an_earlier_attempt_that_failed_does_not_keep_the_fix_from_being_verified(shell):
    attempt = "y = net(x).tanh()\ny *= {}\ny.sum().backward()"
    shell.run(MODEL, attempt.format(2), attempt.format(3))
    assert [fix.verdict for fix in shell.report.fixes[:1]] == ["verified"]
    assert [edit.source for edit in shell.report.fixes[0].edits] == [
        attempt.format(3).replace("y *=", "y = y *")
    ]


def test_rare_branch_and_drawn_batch_are_taken_again(shell):
    shell.run(
        "%config InplaceMagics.fixes = False\n"
        + MODEL
        + "\nimport random\nbatches = (torch.ones(n, 3) for n in range(1, 999))",
        """
        random.seed(0)
        while True:
            x = next(batches)
            y = net(x).tanh()
            if random.random() < 0.002:
                y *= 2
            y.sum().backward()
        """,
    )
    assert place(shell.finding.written) == (3, 6)
    assert "with the same values" in shell.report.notes[0]


def test_look_alike_is_never_the_first_finding(shell, monkeypatch):
    turns = iter(range(100))
    monkeypatch.setattr("math.turn", lambda: next(turns), raising=False)
    shell.run(
        MODEL + "\nimport math",
        """
        y = net(x).tanh()
        if math.turn() == 0:
            y += 1
        else:
            y += 2
        y.sum().backward()
        """,
    )
    first, further = shell.report.findings
    assert (first.written, first.evidence) == (None, "graph")
    assert (further.written.line, further.latent) == (5, True)


def test_a_process_is_started_once_and_the_line_is_still_named(shell, tmp_path):
    shell.run(
        MODEL + "\nimport subprocess",
        """
        subprocess.run("echo once >> log.txt", shell=True)
        y = net(x).tanh()
        y *= 2
        y.sum().backward()
        """,
    )
    assert (tmp_path / "log.txt").read_text() == "once\n"
    assert place(shell.finding.written) == (3, 3)
    assert "Left out In[3]:1: it would start another process." in shell.report.notes


def test_shell_lines_are_skipped_and_said_to_be(shell, tmp_path):
    shell.run(MODEL, "!echo once >> log.txt\ny = net(x).tanh()\ny *= 2\ny.sum().backward()")
    assert (tmp_path / "log.txt").read_text() == "once\n"
    assert place(shell.finding.written) == (3, 3)
    assert any("skipped, at In[1]:1 and In[3]:1" in note for note in shell.report.notes)


def test_earlier_cell_that_cannot_be_rerun_is_passed_over(shell):
    shell.run(MODEL + "\nimport subprocess", "y = net(x).tanh()")
    shell.run("subprocess.run(['true', str(y.shape)])", "y *= 2\ny.sum().backward()")
    assert place(shell.finding.written) == (5, 1)


@pytest.mark.parametrize("mode", ["on", "watch"])
def test_nothing_is_held_afterwards(shell, mode):
    shell.run(f"%inplace {mode}", MODEL, "y = net(x).tanh()\ny *= 2\ny.sum().backward()")
    assert shell.report.fixes
    weight = weakref.ref(shell.variables["net"].weight.untyped_storage())
    shell.run("del net, y", "1 / 0")  # IPython itself keeps the last traceback
    gc.collect()
    assert weight() is None


def test_failure_inside_a_checkpoint_gets_a_fix_and_changes_nothing(shell):
    shell.run(
        "%inplace off",
        """
        from torch.utils.checkpoint import checkpoint
        w = torch.ones(4, 3, requires_grad=True)
        norm = nn.BatchNorm1d(3)
        class Block(nn.Module):
            def forward(self, x):
                y = self.norm(x)
                x += 1
                return x.exp() * y
        block = Block()
        block.norm = norm
        """,
        "checkpoint(block, w, use_reentrant=False).sum().backward()",
    )
    left_on = saved_tensors_hooks()
    shell.run("%inplace replay")
    assert shell.variables["norm"].num_batches_tracked == 1
    assert saved_tensors_hooks() == left_on
    assert "x = x + 1" in shell.report.fixes[0].edits[0].source


def test_del_frees_at_once_within_the_cell(shell):
    shell.run("import weakref\nbig = torch.zeros(1 << 20)\nalive = weakref.ref(big)")
    assert shell.run("del big\nalive() is None").result is True


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("mode", ["on", "watch"])
def test_on_cuda(shell, mode):
    shell.run(
        f"%inplace {mode}",
        "net = nn.Linear(3, 3).cuda()\nopt = torch.optim.Adam(net.parameters())",
        """
        y = nn.functional.dropout(net(torch.randn(4, 3, device="cuda")), 0.2).tanh()
        y.register_hook(lambda g: y.detach().mul_(2) * 0 + g)
        state = torch.cuda.get_rng_state()
        y.sum().backward()
        """,
    )
    assert (place(shell.finding.written), shell.finding.tensor.device) == ((4, 2), "cuda:0")
    assert torch.equal(torch.cuda.get_rng_state(), shell.variables["state"])
