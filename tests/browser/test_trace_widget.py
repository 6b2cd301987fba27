"""The trace tables in JupyterLab, on reports that are built by hand."""

import csv

import ipywidgets
import pytest

CELLS = [
    "from sample_reports import *\nfrom ipy_inplace.entry.ipython.output import ReportOutput",
    "ReportOutput('rich', True).finish(decoder_report())",
    "ReportOutput('rich', True).finish(markup_report())",
    "ReportOutput('basic', True).finish(decoder_report())",
    "report = decoder_report(1200)\n"
    "events = [e._replace(conflict=e.conflict and e.step > 4797) for e in report.events[-40:]]\n"
    "report = with_finding(replace(report, events=tuple(events)), count=1)\n"
    "ReportOutput('rich', True).finish(report)",
    "ReportOutput('rich', True).finish(cut_report(GradientHistory()))",
    "ReportOutput('off', True).finish(cut_report(GradientHistory()))",
]
ROWS = ".ipi-body .ipi-row"


@pytest.fixture(scope="module")
def notebook(open_notebook):
    notebook = open_notebook("tables.ipynb", CELLS)
    notebook.command("notebook:run-all-cells")
    return notebook


@pytest.fixture
def table(notebook, expect):
    """The table of the decoder's report, as it opens."""
    cell = notebook.cell(1)
    cell.locator(".ipi-trace").evaluate("node => node.classList.add('used')")
    cell.locator(".cm-content").click()
    notebook.command("notebook:run-cell")
    expect(cell.locator(".ipi-trace:not(.used)")).to_be_visible()
    return cell.locator(".ipi-trace")


def clipboard(notebook):
    return notebook.page.evaluate("navigator.clipboard.readText()")


def test_it_opens_on_the_guilty_tensor_with_repeats_folded(table, expect):
    expect(table.get_by_role("status")).to_have_text("26 of 35 events, in 5 rows")
    expect(table.locator(ROWS).nth(3)).to_contain_text("written ! ×8")
    expect(table.locator(ROWS).nth(3)).to_contain_text("0 → 8")
    table.get_by_label("Fold repeats").uncheck()
    expect(table.locator(ROWS)).to_have_count(26)


def test_filters_combine(table, expect):
    count = table.get_by_role("status")
    table.get_by_label("Fold repeats").uncheck()
    table.get_by_label("Tensor").select_option("last")
    expect(count).to_have_text("26 of 35 events")
    table.get_by_label("Tensor").select_option("All tensors")
    expect(count).to_have_text("35 of 35 events")
    table.get_by_label("Cell", exact=True).select_option("In[1]")
    expect(count).to_have_text("16 of 35 events")
    table.get_by_label("Event").select_option("conflicts")
    expect(count).to_have_text("8 of 35 events")
    table.get_by_label("Filter").press_sequentially("EMBED add")
    expect(table).to_contain_text("No event matches.")
    table.get_by_label("Filter").fill("EMBED token")
    expect(count).to_have_text("8 of 35 events")


def test_sorting(table, expect):
    table.get_by_role("button", name="Operation").click()
    expect(table.locator(ROWS).last).to_contain_text("zeros")
    table.get_by_role("button", name="Operation").click()
    expect(table.locator(ROWS).first).to_contain_text("zeros")


def test_groups_count_and_collapse(table, expect):
    table.get_by_label("Group by cell").check()
    expect(table.locator(".ipi-group")).to_have_text(
        [
            "▾ In[1] 8 saves · 0 writes · 8 conflicts",
            "▾ In[2] 0 saves · 8 writes · 8 conflicts",
            "▾ In[3] 0 saves · 0 writes · 1 conflict",
        ]
    )
    table.locator(".ipi-group").nth(1).click()
    expect(table.locator(ROWS)).to_have_count(5)
    table.page.keyboard.press("Enter")
    expect(table.locator(ROWS)).to_have_count(8)


def test_selecting_by_mouse_and_keyboard_shows_source_stack_and_timeline(table, expect):
    table.get_by_label("Fold repeats").uncheck()
    table.locator(ROWS).nth(2).click()
    expect(table.locator(".ipi-source")).to_contain_text("class Decoder")
    expect(table.locator(".ipi-source mark")).to_have_text("self.embedding(token)")
    expect(table.locator(".ipi-stack")).to_contain_text("sparse.py:192")
    table.page.keyboard.press("ArrowDown")
    expect(table.locator(".ipi-source mark")).to_have_text("tokens[:, i + 1]")
    expect(table.locator(".ipi-mark[aria-current]")).to_have_text("■1")
    table.page.keyboard.press("End")
    expect(table.locator("[aria-selected=true]")).to_contain_text("loss.backward()")


def test_copy_buttons(notebook, table, expect):
    table.get_by_role("button", name="Copy report").click()
    expect(table.get_by_role("button", name="Copied")).to_be_visible()
    assert clipboard(notebook).startswith("### `tokens[:, i + 1] = …` modifies")
    # As on a server that is reached by plain HTTP.
    notebook.page.evaluate("() => { navigator.clipboard.writeText = undefined }")
    button = notebook.cell(1).locator(".ipi-copy")
    button.click()
    expect(button).to_have_text("Copied")
    assert clipboard(notebook).startswith("def sample(hidden):\n")


def test_the_users_text_stays_text(notebook, expect):
    cell = notebook.cell(2)
    cell.locator(ROWS).click()
    expect(cell.locator(".ipi-source")).to_contain_text("# <script>window.hacked = 1</script>")
    expect(cell.locator("img, script, mjx-container")).to_have_count(0)
    assert notebook.page.evaluate("window.hacked") is None
    with notebook.page.expect_download() as download:
        cell.get_by_role("button", name="Export CSV").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["code"].startswith("'=x; x += 1  # <script>")
    assert (row["tensor"], row["version_after"], row["cell"]) == ("'@SUM(1)", "1", "")


@pytest.mark.skipif(
    ipywidgets.__version__ < "8", reason="JupyterLab 4 draws no ipywidgets 7 control"
)
def test_the_basic_table_pages(notebook, expect):
    cell = notebook.cell(3)
    expect(cell).to_contain_text("16–26 of 26")
    cell.get_by_role("button", name="Previous").click()
    expect(cell).to_contain_text("1–15 of 26")


def test_marked_rows_fold_apart_from_their_repeats(notebook, expect):
    saves = notebook.cell(4).locator(f"{ROWS}[data-event=saved] > :nth-child(3)")
    expect(saves).to_have_text(["●saved ×8", "●saved !"])


def test_a_cut_opens_on_this_cell_with_the_blamed_row_in_view(notebook, expect):
    table = notebook.cell(5).locator(".ipi-trace")
    table.scroll_into_view_if_needed()
    expect(table.get_by_role("status")).to_have_text("39 of 41 events")
    blamed = table.locator(f"{ROWS}[data-conflict]")
    expect(blamed).to_contain_text("In[1024]:120")
    expect(blamed).to_be_in_viewport()


@pytest.mark.parametrize("width", [700, 1200])
def test_no_version_label_or_code_is_cut_or_wrapped(notebook, expect, width):
    notebook.page.set_viewport_size({"width": width, "height": 1400})
    misfits = """cells => cells.filter(cell => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        const { right, height } = text.getBoundingClientRect();
        const edge = cell.closest(".jp-OutputArea").getBoundingClientRect().right;
        return cell.scrollWidth > cell.clientWidth || height > 24 || right > edge;
    }).map(cell => cell.textContent)"""
    for number, rows in ((4, ROWS), (5, ROWS), (6, "tbody tr")):
        notebook.cell(number).scroll_into_view_if_needed()
        cells = notebook.cell(number).locator(f"{rows} > :not(:nth-child(4), :nth-child(5))")
        expect(cells.last).to_be_visible()
        assert cells.evaluate_all(misfits) == []


def test_nothing_is_loaded_from_the_network(notebook, table, server):
    fetched = [url for url in notebook.requests if url.startswith("http")]
    assert fetched
    assert [url for url in fetched if not url.startswith(server.url)] == []


@pytest.mark.slow
def test_100_000_rows_with_the_kernel_busy_and_after_a_reload(open_notebook, server, expect):
    show = "ReportOutput('rich', True).finish(replace(decoder_report(25_000), dropped_events=7))"
    wait = "import os, time\nwhile not os.path.exists('go-on'): time.sleep(0.1)"
    notebook = open_notebook("large.ipynb", [CELLS[0], f"{show}\n{wait}"])
    notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    table = notebook.cell(1).locator(".ipi-trace")
    table.get_by_label("Tensor").select_option("All tensors")
    table.get_by_label("Fold repeats").uncheck()
    expect(table.get_by_role("status")).to_have_text("100,003 of 100,003 events")
    expect(table).to_contain_text("7 more events were dropped")
    table.get_by_role("grid").press("End")
    expect(table.locator("[aria-selected=true]")).to_contain_text("100003")
    assert table.locator(ROWS).count() < 50

    (server.root / "go-on").touch()
    notebook.wait_until_idle()
    notebook.command("docmanager:save")
    notebook.load()
    expect(table.get_by_role("status")).to_contain_text("75,002 of 100,003 events")
