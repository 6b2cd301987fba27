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

    def __init__(self, notebook, expect):
        self.notebook, self._expect = notebook, expect
        self.cell = notebook.cell(TRAIN)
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
        self._expect(self.cell.locator(".ipi-trace")).to_be_visible()

    def click(self, name, said):
        button = self.cell.locator(".ipi-apply").first
        self._expect(button).to_have_text(name)
        button.click()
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
    expect(page.run(TRAIN)).to_have_text("done")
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
    page.type(1, SCALE)
    page.click("Apply", "no longer the latest")
    assert page.texts()[1] == SCALE


def test_a_cell_that_builds_the_model_gets_another_to_go_on_with(page_in, expect):
    page = page_in("lab")
    page.fail("scale", before="model = torch.nn.Linear(2, 2)\n")
    page.click("Apply", "Added a cell")
    assert page.texts()[TRAIN + 1] == page.texts()[TRAIN].partition("\n")[2]
    expect(page.run(TRAIN + 1)).to_have_text("done")


def test_after_a_restart_it_says_so_and_changes_nothing(page):
    page.fail("scale")
    page.notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.click("Apply", "Nothing was changed")
    assert page.texts()[1] == SCALE


def test_copy_asks_the_kernel_for_a_cell_that_the_report_does_not_hold(page_in, expect):
    page, far = page_in("lab"), "KEY = 'made-up-key'\n" + "pass\n" * 9
    page.fail("scale", scale=far + SCALE)
    assert "made-up-key" not in page.cell.inner_html()
    page.cell.get_by_role("button", name="Copy fix").first.click()
    expect(page.cell.get_by_role("button", name="Copied")).to_be_visible()
    assert page.notebook.page.evaluate("navigator.clipboard.readText()") == far + FIXED_SCALE
