"""A case gets the same line, fix and verdict, whatever happened in the notebook before it."""

import os
import random

import pytest
from casebook import CASES, Notebook
from journeys import start_over
from needs import require

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("HISTORY_SEED", 0))
# A counter in a module outlives the earlier runs, and chooses another writing line.
DEPEND_ON_THE_PAST = {"step-counter-in-own-module"}
OTHER_FAULT = "_u = torch.ones(2, requires_grad=True).exp()\n_u%s.add_(1)\n_u.sum().backward()"


def cases():
    paths = (path for path in sorted((CASES / "core").glob("*.py")) if ".fixed" not in path.name)
    headers = ((path, Notebook.read(path).header) for path in paths)
    failing = [p for p, h in headers if h["family"] == "saved" and "no-error" not in h["tags"]]
    failing = [path for path in failing if path.stem not in DEPEND_ON_THE_PAST]
    chosen = failing if os.environ.get("ALL_CASES") else random.Random(SEED).sample(failing, 10)
    return [pytest.param(path, id=path.stem) for path in chosen]


def run_cells(kernel, cells, prefix="cell"):
    for index, text in enumerate(cells):
        if kernel.run(text, f"{prefix}-{index}").error:
            return


def older_version(kernel, case, mended):
    run_cells(kernel, mended.cells)


def earlier_failure(kernel, case, mended):
    run_cells(kernel, case.cells)


def twins(kernel, case, mended):
    run_cells(kernel, [f"# a copy\n{text}" for text in case.cells], "twin")


def typing_error(kernel, case, mended):
    run_cells(kernel, [*case.cells[:-1], f"misspelt\n{case.cells[-1]}"])


def other_error(kernel, case, mended):
    kernel.run(OTHER_FAULT % "")


def other_finding(kernel, case, mended):
    kernel.run("%%gradcheck\n" + OTHER_FAULT % ".data")


PASTS = [older_version, earlier_failure, twins, typing_error, other_error, other_finding]


def answer(kernel, folder, case, past=None, is_late=False):
    """The lines, and what the first fix adds and takes away, with its verdict."""
    folder.mkdir()
    start_over(kernel, folder)
    for name, text in case.files.items():
        (folder / name).write_text(text)
    # The past needs no reports, only its runs.
    kernel.ok("%config InplaceMagics.replay = False")
    if is_late:
        kernel.ok("%unload_ext ipy_inplace")
    if past:
        past()
        for made in [path for path in folder.iterdir() if path.name not in case.files]:
            made.rename(folder.parent / made.name)  # or a case could not make it again
    kernel.ok("%config InplaceMagics.replay = True" * (not is_late) + "\ntorch.manual_seed(0);")
    run_cells(kernel, case.cells)
    if is_late:
        kernel.ok("%load_ext ipy_inplace")
        kernel.ok("%inplace replay")
    report = kernel.report()
    lines = [site and site["code"] for site in map(report["findings"][0].get, ("saved", "written"))]
    fixes = []
    for fix in report["fixes"][:1]:
        texts = (map(str.splitlines, (edit["original"], edit["source"])) for edit in fix["edits"])
        fixes += [fix["verdict"], sorted(line for a, b in texts for line in {*a} ^ {*b})]
        on_screen = {run.number for run in kernel.cells.values()} | {None}
        assert {edit["cell"] for edit in fix["edits"]} | {*fix["rerun"]} <= on_screen or is_late
    return lines, fixes, len(report["findings"])


@pytest.mark.parametrize("path", cases())
def test_a_random_past_changes_nothing(live_kernel, tmp_path, path):
    """Ten cases, for the sake of time. `ALL_CASES=1` takes all, and `HISTORY_SEED` other pasts."""
    case, mended = Notebook.read(path), Notebook.read(path.with_suffix(".fixed.py"))
    require(*case.header["needs"])
    kernel, rng = live_kernel(), random.Random(f"{SEED} {path.stem}")
    events, is_late = rng.sample(PASTS, rng.choice([2, 3])), rng.random() < 0.3

    def past():
        for event in events:
            event(kernel, case, mended)

    expected = answer(kernel, tmp_path / "clean", case)
    found = answer(kernel, tmp_path / "worked-in", case, past, is_late)
    assert found == expected, ([event.__name__ for event in events], is_late)
