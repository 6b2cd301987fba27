"""The heat map of the gradients in JupyterLab, on reports that are built by hand."""

import pytest

pytestmark = pytest.mark.slow

CELLS = [
    "from sample_reports import *\nfrom ipy_inplace.entry.ipython.output import ReportOutput\n"
    "show = lambda report: ReportOutput('rich', True).finish(report)",
    "gradients = history()\ngradients.parameters[MARKUP] = gradients.parameters['w']\n"
    "show(replace(cut_report(gradients), events=()))",
    "show(replace(cut_report(history()), findings=(), all_clear='All is well.'))",
    "show(cut_report(history(300, range(1, 400, 4))))",
]
ROWS = ".ipi-map-row"


@pytest.fixture(scope="module")
def notebook(open_notebook):
    notebook = open_notebook("heat.ipynb", CELLS, viewport={"width": 700, "height": 2600})
    notebook.command("notebook:run-all-cells")
    return notebook


@pytest.fixture
def picture(notebook):
    return notebook.cell(1).locator(".ipi-picture")


def test_each_bad_state_has_a_word_and_a_pattern_of_its_own(picture, expect):
    states = ["frozen", "no gradient", "not moving", "not stepped", "non-finite"]
    expect(picture.locator(".ipi-words b")).to_have_text(states)
    marks = [picture.locator(f"{ROWS} [data-mark='{state}']") for state in states]
    patterns = {mark.evaluate("node => getComputedStyle(node).backgroundImage") for mark in marks}
    assert len(patterns - {"none"}) == len(states)


def test_the_values_are_read_by_keyboard_and_by_mouse(picture, expect):
    readout = picture.get_by_role("status")
    expect(readout).to_contain_text("model.head.bias · step 11 · non-finite · gradient norm nan")
    for key in ("ArrowUp", "End"):
        picture.get_by_role("application").press(key)
    expect(readout).to_contain_text("weight · step 20 · not stepped · gradient norm 0.1235")
    picture.locator(".ipi-strip").first.hover(position={"x": 1, "y": 5})
    expect(readout).to_contain_text("model.encoder.0.weight · step 1 · trains")


def test_it_switches_to_the_update_ratio(picture, expect):
    canvas = picture.locator("canvas").first
    expect(picture.locator(".ipi-legend")).to_contain_text("10, log scale")
    norms = canvas.evaluate("canvas => canvas.toDataURL()")
    picture.get_by_label("Update ratio").check()
    expect(picture.locator(".ipi-legend")).to_contain_text("0.01, log scale")
    assert canvas.evaluate("canvas => canvas.toDataURL()") != norms


def test_a_name_stays_text(picture, expect):
    expect(picture).to_contain_text("<script>window")
    expect(picture.locator("img, script")).to_have_count(0)


def test_an_all_clear_is_one_line_with_the_rest_folded(notebook, expect):
    output = notebook.cell(2).locator(".jp-OutputArea")
    expect(output.locator("summary:visible")).to_contain_text(["Gradients", "Trace"])
    assert len([line for line in output.inner_text().splitlines() if line.strip()]) == 3
    output.locator(".ipi-picture summary").click()
    expect(output.locator(ROWS)).to_have_count(10)


def test_a_large_picture_says_what_it_groups_and_opens_on_the_worst_row(notebook, expect):
    picture = notebook.cell(3).locator(".ipi-picture")
    expect(picture).to_contain_text("Thinned to 100 of 397 steps. The parameters are grouped")
    expect(picture.locator(f"{ROWS} [data-mark=non-finite]")).to_be_in_viewport()
    picture.get_by_label("Only those that do not train").check()
    expect(picture.locator(ROWS)).to_have_count(5)
