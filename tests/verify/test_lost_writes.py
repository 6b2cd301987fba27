"""A fix is verified exactly when nobody can see a write that it loses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from journeys import quick_reports, run_as  # noqa: F401

from ipy_inplace.verify.regions import Region, overlap

WEIGHT = "w = torch.randn(6, requires_grad=True)\nlog = []"
STEP = """
def step(i):
    kept = w.sigmoid()
    part = kept
    part.clamp_(max=3 - i / 100)
    loss = part.sum()
    {look}
    loss.backward()
for i in range(260):
    step(i)
"""
CLAMP, NEW_TENSOR = "part.clamp_(max=3 - i / 100)", "part = part.clamp(max=3 - i / 100)"


def check_edit(shell, setup, cell, old, new):
    """Let a cell fail, edit it, and return what `%inplace check` makes of that."""
    shell.run("%config InplaceMagics.fixes = False", setup)
    assert not run_as(shell, "cell", cell).success
    assert old in cell
    run_as(shell, "cell", cell.replace(old, new))
    shell.run("%inplace check")
    return shell.report.fixes[0]


@pytest.mark.parametrize(
    ("look", "words"),
    [
        ("log.append(f'{kept.mean():.2f}')", "now reads"),
        ("log.append(kept.detach())", "outlives the step"),
        ("torch.save({'kept': kept}, 'kept.pt')", "left out of the re-run"),
        ("if i == 250: log.append(kept.sum().item())", "did not run on the copy"),
    ],
    ids=["string", "history", "file", "late-branch"],
)
def test_a_write_that_changes_nothing_yet_counts_if_it_can_be_seen(shell, look, words):
    fix = check_edit(shell, WEIGHT, STEP.format(look=look), CLAMP, NEW_TENSOR)
    assert (fix.verdict, words in fix.check) == ("runs", True), fix.check


@pytest.mark.parametrize(
    "look", ["pass", "log.append(kept.shape)", "torch.save(loss, 'loss.pt')", "log.append(part)"]
)
def test_the_same_edit_is_verified_if_nobody_sees_the_old_tensor(shell, look):
    fix = check_edit(shell, WEIGHT, STEP.format(look=look), CLAMP, NEW_TENSOR)
    assert fix.verdict == "verified", fix.check


def test_a_graph_that_keeps_the_old_tensor_alive_is_no_witness(shell):
    shell.run(WEIGHT, "y = w.exp()\ny += 1\ny.sum().backward(retain_graph=True)")
    fix = shell.report.fixes[0]
    assert (fix.verdict, "y = y + 1" in fix.edits[0].source) == ("verified", True)


@pytest.mark.parametrize(("other", "verdict"), [("[1::2]", "verified"), ("[2::3]", "runs")])
def test_only_a_read_of_the_written_elements_counts(shell, other, verdict):
    cell = f"""
def step():
    both = w.sigmoid()
    even, other = both[::2], both{other}
    even.clamp_(max=5)
    (even.sum() + other.sum()).backward()
step()"""
    fix = check_edit(shell, WEIGHT, cell, "even.clamp_(", "even = even.clamp(")
    assert fix.verdict == verdict, fix.check


def test_state_that_an_array_shares_keeps_its_write(shell):
    shell.run(
        WEIGHT + "\nimport numpy as np\ndata = np.ones((20_000, 6), 'f')",
        "row = torch.from_numpy(data[3])\nloss = (row * w).sum()\nrow *= 0.5\nloss.backward()",
    )
    assert [fix.verdict for fix in shell.report.fixes[:1]] == ["verified"]
    assert all("row *= 0.5" in fix.edits[0].source for fix in shell.report.fixes)


BANK = """
class Memory:
    bank, turns = torch.ones(6), 0
    @classmethod
    def decay(cls):
        cls.bank *= 0.5
        cls.turns += 1
"""
BANK_LOOP = """
for i in range(100):
    loss = (w * Memory.bank).sum()
    Memory.decay()
    loss.backward()
"""


def test_moving_a_write_after_backward_is_verified_in_a_long_loop(shell):
    old, new = "Memory.decay()\n    loss.backward()", "loss.backward()\n    Memory.decay()"
    fix = check_edit(shell, WEIGHT + BANK, BANK_LOOP, old, new)
    assert fix.verdict == "verified", (fix.check, fix.changes)


def test_a_faint_branch_with_other_values_differs(shell):
    cell = """
def step():
    y = w.exp()
    y += 1
    faint = 1e-9 * y.square().sum()
    (w.sum() + faint).backward()
step()"""
    fix = check_edit(shell, WEIGHT, cell, "y += 1", "y = y + 2")
    assert (fix.verdict, "other values are read at In[4]:4" in fix.changes) == ("differs", True)


@pytest.mark.parametrize("branch", ["if i >= 90:\n        y *= 0.5", "if i >= 90: y *= 0.5"])
def test_deleting_a_line_that_never_ran_is_not_verified(shell, branch):
    cell = (
        f"for i in range(100):\n    y = w.exp()\n    y += 1\n    {branch}\n    y.sum().backward()"
    )
    old = cell[cell.index("y += 1") :]
    fix = check_edit(
        shell, WEIGHT, cell, old, old.replace("y +=", "y = y +").replace("y *= 0.5", "pass")
    )
    assert (fix.verdict, "did not run on the copy" in fix.check) == ("runs", True)


def test_renaming_what_a_left_out_statement_reads_is_not_verified(shell):
    cell = "y = w.exp()\ny += 1\ntotal = y.sum()\ntorch.save(total, 'total.pt')\ntotal.backward()"
    new = "y = y + 1\nloss = y.sum()\ntorch.save(total, 'total.pt')\nloss.backward()"
    fix = check_edit(shell, WEIGHT, cell, cell[cell.index("y += 1") :], new)
    assert (fix.verdict, "did not run on the copy" in fix.check) == ("runs", True)


def test_a_helper_keeps_its_write_for_a_caller_that_did_not_run(shell):
    helpers = """
        def percent(p):
            p.mul_(100)
            return p
        def report(scores):
            total = percent(scores).sum()
            return total, scores
    """
    shell.run(WEIGHT, helpers, "percent(w.sigmoid()).sum().backward()")
    verified = [fix for fix in shell.report.fixes if fix.verdict == "verified"]
    assert [[edit.cell for edit in fix.edits] for fix in verified[:1]] == [[4]]
    assert not any(edit.cell == 3 for fix in verified for edit in fix.edits)


slices = st.builds(slice, st.integers(0, 4), st.integers(5, 8), st.integers(1, 3))


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.tuples(slices, slices), st.tuples(slices, slices))
def test_regions_overlap_exactly_when_they_share_an_element(first, second):
    numbers = torch.arange(64).view(8, 8)
    views = numbers[first], numbers.t()[second]
    shared = set(views[0].flatten().tolist()) & set(views[1].flatten().tolist())
    assert overlap(*map(Region.of, views)) == bool(shared)


def test_a_refused_write_that_a_faint_branch_reads_is_kept_by_the_first_fix(shell):
    cell = """
        floor = nn.ReLU(inplace=True)
        gate, detail = (w * 1).split(3)
        mixed = floor(detail).sum()
        (1000 + gate.sum() + 1e-4 * (mixed + detail.sum())).backward()
    """
    shell.run("w = torch.linspace(1, -1, 6).requires_grad_()", cell)
    first = shell.report.fixes[0]
    assert (first.changes, "inplace=True" in first.edits[0].source) == (None, True)


CARRIED = """
def train():
    state = torch.ones(6)
    {keep}
    for i in range(4):
        new = (w * state).tanh()
        state.copy_(new.detach())
        new.sum().backward()
        {look}
train()
"""


@pytest.mark.parametrize(
    ("keep", "look", "is_verified"),
    [("", "", True), ("log.append(state)", "", False), ("", "state.clamp_(max=2)", False)],
)
def test_rebinding_stands_in_for_a_copy_unless_that_shows(shell, keep, look, is_verified):
    edit = "state.copy_(new.detach())", "state = new.detach()"
    fix = check_edit(shell, WEIGHT, CARRIED.format(keep=keep, look=look), *edit)
    assert (fix.verdict == "verified") == is_verified, fix.check


@pytest.mark.parametrize(("imported", "verdict"), [(True, "runs"), (False, "verified")])
def test_only_a_file_that_the_notebook_names_holds_another_caller(
    shell, tmp_path, imported, verdict
):
    (tmp_path / "other_user.py").write_text(
        "def evaluate(net, x):\n    net.shift(x)\n    return x\n"
    )
    __import__("other_user")
    net = "class Net:\n    def shift(self, t):\n        t += 1\n        return t"
    step = "Net().shift(torch.ones(2, requires_grad=True).exp()).sum().backward()"
    shell.run("import other_user" if imported else "pass", net, step)
    shell.run(net.replace("t += 1", "t = t + 1"), "%inplace check")
    assert shell.report.fixes[0].verdict == verdict
