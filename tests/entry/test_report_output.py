import gc
import io
import json
import subprocess
import sys
import threading
import weakref
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbclient import NotebookClient
from sample_reports import cut_report, decoder_report, history

from ipy_inplace.core.records import Handover
from ipy_inplace.display import widgets
from ipy_inplace.display.basic import BasicTable
from ipy_inplace.display.button import ButtonState
from ipy_inplace.display.table import completed
from ipy_inplace.entry.ipython import output
from ipy_inplace.entry.ipython.output import ReportOutput
from ipy_inplace.report import Report
from ipy_inplace.run.budget import Budget

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def published(monkeypatch):
    calls = []
    publisher = SimpleNamespace(publish=lambda data, **options: calls.append((data, options)))
    monkeypatch.setattr(output, "get_ipython", lambda: SimpleNamespace(display_pub=publisher))
    return calls


def test_importing_the_output_is_light():
    code = "import sys, ipy_inplace.entry.ipython.output; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "ipywidgets", "anywidget"} & set(loaded)


def test_a_terminal_gets_each_part_once(capsys):
    report = decoder_report()
    shown = ReportOutput("rich", notebook=False)
    shown.progress("Re-running")
    shown.update(replace(report, fixes=(), pending="Trying fixes"))
    first = capsys.readouterr().out
    shown.finish(report)
    second = capsys.readouterr().out
    assert first.startswith(report.findings[0].headline)
    assert second.startswith("Fix: ")
    assert sorted((first + second).splitlines()) == sorted(str(report).splitlines())


def test_a_terminal_that_lacks_a_character_still_gets_the_report():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with redirect_stdout(stream):
        ReportOutput("off", notebook=False).finish(decoder_report())
    assert b"Written  In[2]:6" in stream.buffer.getvalue()


def test_a_notebook_updates_one_output_and_then_adds_the_widget(published):
    report = decoder_report()
    shown = ReportOutput("rich", notebook=True)
    shown.progress("Re-running")
    shown.update(replace(report, fixes=()))
    thread = threading.Thread(target=shown.progress, args=["Trying fixes"])
    thread.start()
    thread.join()
    shown.finish(report)
    shown.progress("Too late")
    *reports, (widget, _) = published
    assert [options["update"] for _, options in reports] == [False, True, True, True]
    assert len({options["transient"]["display_id"] for _, options in reports}) == 1
    first, _, third, last = (data["text/html"] for data, _ in reports)
    assert "Re-running" in first
    assert "Trying fixes" in third
    assert "Written" in third
    assert "Trying fixes" not in last
    assert "InplaceMagics.widget" in last
    assert set(widget) == {WIDGET, "text/html", "text/plain"}


@pytest.mark.parametrize(
    ("widget", "report"), [("off", decoder_report()), ("rich", Report(all_clear="Fine."))]
)
def test_no_widget_when_it_is_off_or_has_no_rows(published, widget, report):
    ReportOutput(widget, notebook=True).finish(report)
    ((data, _),) = published
    assert "InplaceMagics.widget" not in data["text/html"]


@pytest.mark.parametrize("widget", ["rich", "basic"])
def test_a_history_of_gradients_is_enough_for_a_widget(published, widget):
    ReportOutput(widget, notebook=True).finish(Report(gradient_history=history()))
    assert WIDGET in published[-1][0]


def steps(table):
    rows = BeautifulSoup(table.rows.value, "html.parser").select("tbody tr")
    return [int(row.td.get_text()) for row in rows]


def test_the_basic_table_filters_and_pages():
    table = BasicTable(replace(decoder_report(), dropped_events=1200))
    assert (table.tensor.label, table.position.value) == ("tokens and its views", "16–26 of 26")
    assert table.next.disabled
    table.previous.click()
    assert steps(table)[:4] == [1, 2, 3, 5]
    table.tensor.label = "decoder.head.weight"
    assert steps(table) == list(range(4, 33, 4))
    table.cell.label = "In[3]"
    assert table.position.value == "No rows"
    table.tensor.label = "All tensors"
    assert steps(table) == [34, 35]
    assert "1,200 more events were dropped" in table.rows.value


def test_the_basic_table_opens_on_a_conflict_that_no_page_holds():
    report = decoder_report(30)
    events = tuple(event._replace(conflict=event.step in (3, 61, 123)) for event in report.events)
    table = BasicTable(replace(report, events=events))
    assert steps(table) == [3, 61, 123]
    table.only_marked.value = False
    assert table.position.value == "1–15 of 92"


def test_the_basic_table_of_a_cut_opens_on_this_cell_with_the_blamed_line():
    table = BasicTable(completed(cut_report(history(), lines=5)))
    assert steps(table) == [3, 4, 5, 6]
    assert "In[1024]:120" in table.rows.value


def test_the_basic_table_applies_the_first_fix_and_shows_the_new_text():
    report, asked = replace(decoder_report(), has_magics=True), []

    class Kernel:
        def state(self, fixes):
            return ButtonState(applied=len(asked) % 2)

        def click(self, fixes, number, is_undo):
            asked.append((number, is_undo))
            table.show_buttons()
            return Handover("Done.", edits=fixes[0].edits)

    table = BasicTable(report, Kernel())
    table.apply.click()
    shown = BeautifulSoup(table.outcome.value, "html.parser").pre.get_text()
    assert (table.apply.description, shown) == ("Undo", report.fixes[0].edits[0].source)
    table.apply.click()
    assert asked == [(1, False), (1, True)]


@pytest.mark.parametrize("kind", ["rich", "basic"])
def test_old_tables_let_go_of_their_trace_and_then_of_everything(monkeypatch, kind):
    monkeypatch.setattr(widgets, "_tables", widgets.deque())
    monkeypatch.setattr(widgets, "WHOLE_TRACES", 1)
    monkeypatch.setattr(widgets, "OPEN_TABLES", 2)
    widgets.widget_output(decoder_report(1000), kind)
    table = weakref.ref(widgets._tables[0])
    widgets.widget_output(decoder_report(), kind)
    if kind == "rich":
        assert table()._whole is None
    else:
        assert "keeps 500 of 4,003 events" in table().rows.value
    widgets.widget_output(decoder_report(), kind)
    gc.collect()
    assert table() is None


HUGE = """
import secrets
from dataclasses import replace
from sample_reports import decoder_report, history, site
from ipy_inplace.entry.ipython.output import ReportOutput

report = decoder_report(25_000)
source = f"x += {secrets.token_hex(200_000)!r}"
written = site(4, source, source=source)
hazard = replace(report.findings[0], written=replace(written, stack=written.stack * 50))
fix = replace(report.fixes[0], edits=(replace(report.fixes[0].edits[0], source=source),))
report = replace(report, hazards=(hazard,) * 200, fixes=(fix,) * 5, sources={"In[4]": source})
report = replace(report, gradient_history=history(80, range(1, 101)))
ReportOutput(%r, notebook=True).finish(report)
"""


@pytest.mark.parametrize("kind", ["rich", "basic"])
def test_a_huge_report_adds_under_200_kb_with_widget_state_saved(kind):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(HUGE % kind)])
    NotebookClient(
        notebook, resources={"metadata": {"path": Path(__file__).parents[1] / "display"}}
    ).execute()
    model = notebook.cells[0].outputs[1].data[WIDGET]["model_id"]
    assert model in json.dumps(notebook.metadata.widgets)
    assert len(nbformat.writes(notebook).encode()) < 200_000


def test_the_status_tells_the_rerun_from_the_search_for_fixes(shell, monkeypatch):
    shown = []
    monkeypatch.setattr(ReportOutput, "progress", lambda _, prose: shown.append(prose))
    monkeypatch.setattr(Budget, "elapsed", 2)  # a quick diagnosis shows no status
    shell.run("y = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()")
    doing = [prose.partition(" on a copy")[0] for prose in shown]
    assert list(dict.fromkeys(doing)) == ["Re-running", "Trying fixes"]
