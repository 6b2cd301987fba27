"""The tour from end to end: a real failure, in real front ends."""

import functools
import shutil

import pytest

pytestmark = pytest.mark.slow

WRITE = "path[day + 1] = tomorrow"


def failing_cell(notebook):
    return notebook.page.locator(".jp-Cell", has=notebook.page.locator(".ipi-copy"))


def open_tour(open_notebook, server, name, **options):
    shutil.copy(server.root / "tour.ipynb", server.root / name)
    return open_notebook(name, **options)


@pytest.fixture(scope="module")
def tour_run_in(open_notebook, server, expect):
    @functools.cache
    def run(app):
        notebook = open_tour(open_notebook, server, f"tour-in-{app}.ipynb", app=app)
        notebook.command("notebook:clear-all-cell-outputs")
        notebook.command("notebook:run-all-cells")
        # The last cell, which comes after the failure.
        expect(notebook.page.locator(".jp-OutputArea .dataframe")).to_have_count(1)
        return notebook

    return run


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_run_all_shows_the_report_and_the_table(tour_run_in, expect, app):
    notebook = tour_run_in(app)
    cell = failing_cell(notebook)
    expect(cell.locator(".ipi-report")).to_contain_text("Verified")
    expect(cell.locator(".ipi-grid [data-event=written]").last).to_contain_text(WRITE)
    expect(cell.locator(".ipi-no-widget")).to_be_hidden()

    cell.get_by_role("button", name="Copy fix").first.click()
    expect(cell.get_by_role("button", name="Copied")).to_be_visible()
    assert "today = path[day].clone()" in notebook.page.evaluate("navigator.clipboard.readText()")
    cell.locator(".ipi-report").get_by_role("link").first.click()
    expect(notebook.page.locator(".jp-Cell", has_text="def forecast").first).to_be_in_viewport()


def test_the_lines_the_fix_and_its_button_fit_on_one_screen(tour_run_in):
    notebook = tour_run_in("lab")
    size = notebook.page.viewport_size
    notebook.page.set_viewport_size({"width": 900, "height": size["height"]})
    report = failing_cell(notebook).locator(".ipi-report")
    top, first_fold = (
        part.bounding_box()["y"] for part in (report, report.locator("summary").first)
    )
    notebook.page.set_viewport_size(size)
    assert first_fold - top < 600


def test_the_report_survives_a_reload_and_a_restart(tour_run_in, expect):
    notebook = tour_run_in("lab")
    notebook.command("docmanager:save")
    notebook.load()
    cell = failing_cell(notebook)
    expect(cell.locator(".ipi-report")).to_contain_text("Verified")
    expect(cell.locator(".ipi-grid")).to_contain_text(WRITE)

    notebook.restart()
    notebook.load()
    expect(cell.locator(".ipi-report")).to_contain_text("Verified")
    expect(cell.locator(".ipi-report td", has_text=WRITE).first).to_be_visible()
    cell.get_by_role("button", name="Apply").first.click()
    expect(cell.locator(".ipi-outcome").first).to_contain_text("Nothing was changed")


def test_an_untrusted_notebook_keeps_the_layout_in_a_narrow_window(open_notebook, server, expect):
    window = {"width": 700, "height": 1400}
    notebook = open_tour(open_notebook, server, "tour-untrusted.ipynb", viewport=window)
    cell = failing_cell(notebook)
    report = cell.locator(".ipi-report")
    expect(report.locator(".ipi-span").first).to_have_css("border-bottom-width", "2px")
    expect(report.locator("style")).to_have_count(0)
    expect(report.get_by_role("button")).to_have_count(0)
    expect(cell.locator(".ipi-rows")).to_contain_text(WRITE)
    assert report.evaluate("node => node.scrollWidth <= node.clientWidth")
