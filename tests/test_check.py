"""`%inplace check` on the user's own workaround."""

import pytest
from casebook import CASES, Notebook
from journeys import quick_reports, run_as  # noqa: F401

BUILD = "first, second = nn.Linear(2, 2), nn.Linear(2, 2)"
FORWARD = "def forward(x):\n    h = first(x).exp()\n    h += 1\n    return second(h)"
STEP = "forward(torch.ones(2)).sum().backward()"
RIGHT, WRONG = (FORWARD.replace("h += 1", h) for h in ("h = 1 + h", "h = h.detach() + 1"))
OFFER = "`%inplace check` tells"


def checked(shell):
    assert shell.run("%inplace check").success
    assert shell.report.is_check, shell.printed
    (fix,) = shell.report.fixes
    return fix


def test_it_says_what_it_needs(shell):
    shell.run("%inplace check")
    assert "needs a cell that has failed" in shell.printed
    shell.run(BUILD, FORWARD, STEP, "%inplace check")
    assert "No edit has been seen since In[5] failed" in shell.printed


@pytest.mark.parametrize("cell_id", ["forward", None])
def test_a_detach_differs_and_the_next_try_is_verified(shell, cell_id):
    shell.run(BUILD)
    run_as(shell, cell_id, FORWARD)
    shell.run(STEP)
    run_as(shell, cell_id, WRONG)
    shell.run(STEP, STEP)
    assert shell.printed.count(OFFER) == 1
    gradient = shell.variables["second"].weight.grad.clone()
    fix = checked(shell)
    assert fix.verdict == "differs"
    assert "no gradient for `first.bias` and `first.weight`" in fix.changes
    assert shell.variables["second"].weight.grad.equal(gradient)
    run_as(shell, cell_id, RIGHT)
    fix = checked(shell)
    assert (fix.verdict, fix.edits[0].original, fix.edits[0].source) == ("verified", FORWARD, RIGHT)


def test_a_new_cell_that_defines_only_the_function_again(shell):
    shell.run(f"{BUILD}\n{FORWARD}", STEP, FORWARD.replace("h += 1", "h.data += 1"))
    assert "another gradient for `first." in checked(shell).changes


def test_an_edit_that_still_fails_differs(shell):
    shell.run(BUILD, FORWARD, STEP, FORWARD.replace("h += 1", "h.add_(1)"))
    fix = checked(shell)
    assert (fix.verdict, "`h.add_(1)`" in fix.check) == ("differs", True)


def test_keeping_the_graph_is_never_verified(shell):
    loop = "h = first(torch.ones(2))\nfor _ in range(2):\n    second(h).sum().backward(%s)"
    shell.run(BUILD, loop % "", loop % "retain_graph=True")
    assert checked(shell).verdict == "runs"


def test_an_edit_that_changes_the_training_as_the_reports_fix_does(shell):
    loop = "h = torch.ones(2)\nfor _ in range(3):\n    h = first(%s).tanh()\n    h.sum().backward()"
    shell.run(BUILD, loop % "h", loop % "h.detach().clone()")
    fix = checked(shell)
    assert (fix.verdict, "the report's fix 1" in fix.check) == ("runs", True)


@pytest.mark.parametrize(
    ("then", "verdict"),
    [("", "differs"), ("importlib.reload(net)", "verified"), (f"net.{STEP}", "verified")],
)
def test_an_edited_file_whether_reloaded_or_not(shell, tmp_path, then, verdict):
    head = f"from torch import nn\n{BUILD}\n"
    (tmp_path / "net.py").write_text(head + FORWARD)
    shell.run("import importlib, net", f"net.{STEP}")
    (tmp_path / "net.py").write_text(head + (RIGHT if verdict == "verified" else WRONG))
    shell.run(then)
    assert checked(shell).verdict == verdict


def test_an_applied_fix_gets_no_offer_and_can_be_checked(shell):
    shell.run(BUILD, FORWARD, STEP, "%inplace apply", STEP)
    assert OFFER not in shell.printed
    assert checked(shell).verdict == "verified"
    shell.run("%inplace apply")
    assert "applied already" in shell.printed
    shell.run("%inplace undo", WRONG, STEP)
    assert OFFER in shell.printed


def verdict_on(shell, tmp_path, case, edited):
    """Edit the files, reload them, and run the cells again up to the one that failed."""
    end = next(n for n, text in enumerate(case.cells) if not run_as(shell, f"c{n}", text).success)
    for name, text in edited.files.items():
        (tmp_path / name).write_text(text)
        shell.run(f"import importlib, sys\nimportlib.reload(sys.modules[{name[:-3]!r}]);")
    for n in range(end + 1):
        run_as(shell, f"c{n}", edited.cells[n])
    return checked(shell)


# Their right version computes a loss after a step that came later, so its gradients do differ.
REORDERED = {
    "gan-shared-score-d-step-first",
    "sac-twin-q-step-before-policy",
}
# Their right version drops a write to a tensor that is still in use.
LOSE_A_WRITE = {"chunked-loss-backward-reuses-logits", "ode-solver-restores-state-dict"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in (CASES / "tempting").glob("*.py")))
@pytest.mark.parametrize("version", ["tempting/%s.py", "core/%s.fixed.py"])
def test_tempting_fixes_differ_and_right_ones_are_verified(shell, tmp_path, name, version):
    case = Notebook.read(CASES / "core" / f"{name}.py")
    for file, text in case.files.items():
        (tmp_path / file).write_text(text)
    keeps_bug = "copy-keeps-bug" in case.header["tags"]
    shell.run(f"%config InplaceMagics.fixes = {keeps_bug}")
    fix = verdict_on(shell, tmp_path, case, Notebook.read(CASES / (version % name)))
    is_unproven = keeps_bug or name in LOSE_A_WRITE
    right = "differs" if name in REORDERED else "runs" if is_unproven else "verified"
    assert fix.verdict == (right if "fixed" in version else "differs"), (fix.check, fix.changes)
