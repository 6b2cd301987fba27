"""Cases with a verified fix, in a real kernel: apply, do as told, and undo."""

import os
import re

import pytest
from casebook import CASES, Notebook
from journeys import apply_and_go_on, models, run_case, start_over
from needs import require

pytestmark = pytest.mark.slow

# After the undo, these cells cannot fail as before: their input is used up, or they are done.
NOT_REPEATABLE = {
    "del-frees-raw-data",
    "lightning-residual",
    "resblock-add-after-relu",
    "video-summary-token-writeback",
}
# The fix is in a script that builds its own model, which the report has to say.
BUILT_ANEW = {
    "run-magic-script-named-by-variable",
    "run-magic-training-script",
}
# Their first fix only runs: it moves an optimizer's step, or the fault has no reference.
NOT_VERIFIED = {
    "checkpoint-closure-mask",
    "ctx-attribute",
    "offloaded-activations-gated-residual",
    "optimizer-scheduler-history",
    "per-sample-gradients-func-vmap",
    "reentrant-closure-mask",
    "step-in-post-accumulate-hook",
}


def cases():
    """Those whose first fix can be a verified one."""
    for folder in ("core", "variations", "field"):
        for path in sorted((CASES / folder).glob("*.py")):
            if not path.name.endswith(".fixed.py"):
                header = Notebook.read(path).header
                cannot_be = {"no-fix", "copy-keeps-bug"}.intersection(header["tags"])
                if header["family"] in ("saved", "silent") and not cannot_be:
                    yield pytest.param(path, id=path.stem)


@pytest.mark.parametrize("path", list(cases())[:: 1 if os.environ.get("ALL_CASES") else 4])
def test_apply_ends_the_error_and_undo_brings_it_back(live_kernel, tmp_path, path):
    """Every fourth case, for the sake of time. `ALL_CASES=1` takes them all."""
    case = Notebook.read(path)
    require(*case.header["needs"])
    start_over(kernel := live_kernel(), tmp_path)
    failed = run_case(kernel, case, tmp_path)
    fixes = kernel.report()["fixes"]
    assert fixes[0]["verdict"] == ("runs" if path.stem in NOT_VERIFIED else "verified")
    if path.stem in NOT_VERIFIED:
        return
    before = models(kernel)
    # Only cells under %%gradcheck get a report from here on, and that needs no re-run.
    kernel.ok("%inplace off\n%config InplaceMagics.replay = False")

    step, runs = apply_and_go_on(kernel)
    assert runs
    assert [run.error for run in runs] == [None] * len(runs)
    assert failed.error or not kernel.report()["findings"]
    assert ("save trained weights first" in step) == (path.stem in BUILT_ANEW)
    assert path.stem in BUILT_ANEW or before.items() <= models(kernel).items()

    kernel.ok("%inplace undo")
    assert all((tmp_path / name).read_text() == text for name, text in case.files.items())
    if path.stem not in NOT_REPEATABLE:
        told = [] if "new cell" in step else map(int, re.findall(r"In\[(\d+)\]", step))
        for number in sorted({*fixes[0]["graph_cells"], *told}):
            again = kernel.run(kernel.runs[number].code, kernel.runs[number].cell_id)
        assert (again.error or "")[:60] == (failed.error or "")[:60]
        assert failed.error or kernel.report()["findings"]
