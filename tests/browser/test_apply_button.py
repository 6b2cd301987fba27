"""The Apply button in JupyterLab and Notebook: in place, taken back, and with its fallbacks."""

import functools

import pytest

pytestmark = pytest.mark.slow

APPS = ["lab", "notebook"]
# Each test starts with no history of cells.
START = "%reset -f in\n%reload_ext ipy_inplace\n%xmode Minimal\nimport gate, torch"
GATE = "def gate(x):\r\n    g = x.sigmoid()\r\n    g *= 2\r\n    return g\r\n"
SCALE = "def scale(x):\n    k = x.exp()\n    k *= 2\n    return k"
SHIFT = "def shift(x):\n    t = x.tanh()\n    t += 1\n    return t"
FIXED_SCALE = SCALE.replace("k *= 2", "k = k * 2")
FIXED_SHIFT = SHIFT.replace("t += 1", "t = t + 1")
CELLS = [START, SCALE, SHIFT, "model = torch.nn.Linear(2, 2)", "pass"]
TRAIN = 4
_CELLS = "jupyterapp.shell.currentWidget.content.model.cells"


class Page:
    """The notebook of `CELLS`, as its user works with it."""

    def __init__(self, notebook, expect, with_report=TRAIN):
        self.notebook, self._expect = notebook, expect
        self.cell = notebook.cell(with_report)
        self.button = self.cell.locator(".ipi-apply").first
        self.outcome = self.cell.locator(".ipi-outcome").first

    def texts(self):
        return self.notebook.page.evaluate(f"[...{_CELLS}].map(c => c.sharedModel.getSource())")

    def type(self, index, text):
        script = f"([index, text]) => {_CELLS}.get(index).sharedModel.setSource(text)"
        self.notebook.page.evaluate(script, [index, text])

    def run(self, index, text=None):
        if text is not None:
            self.type(index, text)
        self.notebook.run(index)
        return self.notebook.cell(index).locator(".jp-Cell-outputArea")

    def fail(self, forward, before="", scale=SCALE):
        """Run every cell from the top: the tests share a kernel, which one of them restarts."""
        self.run(0)
        self.run(1, scale)
        self.run(2, SHIFT)
        self.run(3)
        self.run(TRAIN, f"{before}{forward}(model(torch.ones(2))).sum().backward()\nprint('done')")
        self._expect(self.button).to_have_attribute("data-live", "")

    def expect_button(self, name):
        self._expect(self.button).to_have_text(name)

    def click(self, name, said):
        self.expect_button(name)
        self.button.click()
        self._expect(self.outcome).to_contain_text(said)

    def hide_the_editor(self):
        """As in a front end that gives widgets no way to the cells, until the next reply."""
        self.notebook.page.evaluate("""() => {
            const shared = jupyterapp.shell.currentWidget.content.model.sharedModel;
            shared.insertCell = undefined;
            window.showEditor = () => delete shared.insertCell;
        }""")


@pytest.fixture(scope="module")
def page_in(open_notebook, server, expect):
    @functools.cache
    def opened(app):
        (server.root / "gate.py").write_bytes(GATE.encode())
        notebook = open_notebook(f"apply-in-{app}.ipynb", CELLS, app=app)
        notebook.command("notebook:run-all-cells")
        return Page(notebook, expect)

    return opened


@pytest.fixture(params=APPS)
def page(request, page_in):
    page = page_in(request.param)
    yield page
    page.notebook.page.evaluate("window.showEditor?.(); delete window.google")


def test_one_cell_is_edited_in_place_and_ctrl_z_works(page, expect):
    page.fail("scale")
    page.click("Apply", "Edited In[")
    assert page.texts()[1] == FIXED_SCALE
    expect(page.outcome).to_contain_text("Next: run In[")
    expect(page.run(TRAIN)).to_contain_text("done")
    page.notebook.cell(1).locator(".cm-content").click()
    page.notebook.page.keyboard.press("ControlOrMeta+z")
    assert page.texts()[1] == SCALE


def test_two_cells_and_their_undo(page, expect):
    page.fail("(lambda x: shift(scale(x)))")
    page.click("Apply", "Applied fix 1 (verified)")
    assert page.texts()[1:3] == [FIXED_SCALE, FIXED_SHIFT]
    page.click("Undo", "Took fix 1 back")
    assert page.texts()[1:3] == [SCALE, SHIFT]
    expect(page.run(TRAIN)).to_contain_text("modified by an inplace operation")


def test_a_file_and_its_undo(page, server):
    file = server.root / "gate.py"
    page.fail("gate.gate")
    page.click("Apply", "Saved gate.py")
    assert file.read_bytes() == GATE.replace("g *= 2", "g = g * 2").encode()
    page.click("Undo", "Restored gate.py")
    assert file.read_bytes() == GATE.encode()


def test_without_the_editor_it_copies_or_adds_and_says_which(page, expect):
    browser = page.notebook.page
    page.fail("scale")
    page.hide_the_editor()
    page.click("Apply", "was copied")
    assert browser.evaluate("navigator.clipboard.readText()") == FIXED_SCALE
    browser.evaluate(
        "() => { window.google = {colab: {notebook: {addCell: t => window.added = t}}} }"
    )
    page.click("Undo", "a new cell has the text")
    assert (browser.evaluate("window.added"), page.texts()[1]) == (SCALE, SCALE)

    browser.evaluate("delete window.google")
    page.fail("(lambda x: shift(scale(x)))")
    page.click("Apply", "is below")
    expect(page.outcome.locator("pre")).to_have_text([FIXED_SCALE, FIXED_SHIFT])


def test_a_cell_that_was_typed_in_and_an_old_report_are_left_alone(page_in, expect):
    page = page_in("lab")
    page.fail("scale")
    page.type(1, SCALE + "  # mine")
    page.click("Apply", "has changed in the meantime")
    assert page.texts()[1] == SCALE + "  # mine"
    expect(page.run(2, "shift(model(torch.ones(2))).sum().backward()")).to_contain_text(
        "overwrites"
    )
    expect(page.button).to_be_disabled()


def test_a_cell_that_builds_the_model_gets_another_to_go_on_with(page_in, expect):
    page = page_in("lab")
    page.fail("scale", before="model = torch.nn.Linear(2, 2)\n")
    page.click("Apply", "Added a cell")
    assert "Linear" not in page.texts()[TRAIN + 1]
    expect(page.run(TRAIN + 1)).to_have_text("done")


def test_undo_outlives_training_on_and_a_reload(page_in, expect):
    page = page_in("lab")
    page.fail("scale")
    page.click("Apply", "Edited In[")
    page.notebook.command("docmanager:save")
    page.notebook.load()
    page.expect_button("Undo")
    expect(page.run(2, "%inplace").locator(".ipi-apply").first).to_have_text("Undo")
    expect(page.run(TRAIN)).to_contain_text("Fix 1 has been applied")
    page.click("Undo", "Took fix 1 back")
    assert page.texts()[1] == SCALE
    for button in (page.button, page.notebook.cell(2).locator(".ipi-apply").first):
        expect(button).to_have_text("Apply")


def test_after_a_late_load_cells_are_edited_in_place_and_run_all_trains_once(open_notebook, expect):
    loop = "steps = 0\nfor epoch in range(5):\n    x = model(torch.ones(2))\n"
    loop += "    (scale(x) if epoch > 2 else x).sum().backward()\n    steps += 1"
    cells = ["%xmode Minimal\nimport torch", SCALE, CELLS[3], loop, "%load_ext ipy_inplace"]
    notebook = open_notebook("late.ipynb", [*cells, "%inplace replay", "%inplace undo", "steps"])
    page = Page(notebook, expect, with_report=5)
    for index in range(6):
        page.run(index)
    expect(page.button).to_have_attribute("data-live", "")
    page.button.click()
    expect(notebook.cell(6)).to_contain_text("Edited In[2]. Added a cell")
    assert page.texts()[1] == FIXED_SCALE
    assert "range(3, 5)" in page.texts()[4]
    page.run(4)
    expect(page.run(8)).to_contain_text("5")

    notebook.restart()
    notebook.command("notebook:run-all-cells")
    expect(notebook.cell(4)).to_contain_text("Skipped: no training")
    expect(notebook.cell(7)).to_contain_text("nothing to undo")
    expect(notebook.cell(8).locator(".jp-OutputArea-output")).to_have_text("5")


def test_after_a_restart_it_says_so_and_changes_nothing(page):
    page.fail("scale")
    page.notebook.restart()
    page.click("Apply", "Nothing was changed")
    assert page.texts()[1] == SCALE


def test_copy_asks_the_kernel_for_a_cell_that_the_report_does_not_hold(page_in, expect):
    page, far = page_in("lab"), "KEY = 'made-up-key'\n" + "pass\n" * 9
    page.fail("scale", scale=far + SCALE)
    assert "made-up-key" not in page.cell.inner_html()
    page.cell.get_by_role("button", name="Copy fix").first.click()
    expect(page.cell.get_by_role("button", name="Copied")).to_be_visible()
    assert page.notebook.page.evaluate("navigator.clipboard.readText()") == far + FIXED_SCALE
