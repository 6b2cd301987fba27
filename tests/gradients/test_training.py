"""Does this cell train? Each kind of mistake gets its line, and correct code gets the all-clear."""

import textwrap

import pytest
from correct_loops import CORRECT
from loops import FAULTY
from marked import MODEL, added_lines
from shells import place

pytestmark = pytest.mark.slow


def run_cells(shell, code):
    """Return the marked places. Only the last cell is checked, as when a user turns to us."""
    shell.run(MODEL)
    *earlier, last = textwrap.dedent(code).removeprefix("\n").split("# %%\n")
    marked = []
    for text in (*earlier, f"%%gradcheck\n{last}"):
        lines = enumerate(text.splitlines(), 1)
        marked += [(shell.ipython.execution_count, n) for n, line in lines if "# culprit" in line]
        shell.run(text).raise_error()
    return marked


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_gets_its_line_and_its_fix(shell, name):
    loop = FAULTY[name]
    marked = run_cells(shell, loop.code)
    report = shell.report
    shown, others = report.findings, report.hazards
    if loop.is_hazard:
        shown, others = others, shown
    assert [(f.kind, place(f.culprit)) for f in shown] == [(loop.kind, m) for m in marked], report
    assert others == ()
    if loop.fix is not None:
        assert [(added_lines(fix), fix.verdict) for fix in report.fixes[:1]] == [(loop.fix, "runs")]
        assert "no longer finds it" in report.fixes[0].check


@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_gets_the_all_clear(shell, name):
    run_cells(shell, CORRECT[name])
    assert shell.report.all_clear, shell.report


@pytest.mark.parametrize(
    ("shape", "how"),
    [((2, 2, 1), ".squeeze(-1)"), ((2, 1, 2), ".squeeze(-2)"), ((2, 1, 1, 2), ".reshape_as(")],
)
def test_the_advice_on_a_broadcast_fits_the_shapes(shell, shape, how):
    run_cells(shell, f"train(lambda: F.mse_loss(head(body(x))[:4].view{shape}, torch.ones(2, 2)))")
    assert how in shell.report.advice
