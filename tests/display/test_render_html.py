import subprocess
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from sample_reports import MARKUP, decoder_report, markup_report, site, with_finding

from ipy_inplace.core.records import Edit
from ipy_inplace.display.html import render_html, render_page
from ipy_inplace.display.markdown import render_markdown
from ipy_inplace.report import Report


def parsed(html):
    return BeautifulSoup(html, "html.parser")


def unfolded(report):
    """What is seen without a click."""
    page = parsed(render_html(report))
    for hidden in page.select("details > div, style"):
        hidden.decompose()
    return page


def words(node):
    return " ".join(node.get_text().split())


def test_the_fix_and_the_spans_need_no_click():
    page = unfolded(decoder_report())
    marked = [span.get_text() for span in page.select(".ipi-span")]
    assert marked == [".clone()", "self.embedding(token)", "tokens[:, i + 1]", "loss.backward()"]
    assert "✓ Verified The loss is unchanged" in words(page)
    assert "re-run In[2] and In[3]" in words(page)
    assert page.find("a", string="In[2]:6")["href"] == "#cell-id=cell-2"


def test_library_frames_and_further_findings_are_folded():
    report = decoder_report()
    hazard = replace(report.findings[0], headline="Fragile", why="Because of this.", needed=None)
    report = replace(report, hazards=(hazard,))
    seen, everything = words(unfolded(report)), words(parsed(render_html(report)))
    assert "Hazard: Fragile" in seen
    for folded in ("Because of this.", "sparse.py:192", "In[3] was re-run on a copy."):
        assert folded in everything
        assert folded not in seen


@pytest.mark.parametrize(
    ("source", "span"),
    [
        ("重み = '😀'; 隠れ += 1; b = 2\n", "隠れ += 1"),
        ("if a:\r\n\tx[0] =\t1\r\n", "x[0]"),
        ("if a:\n    y = x.add_(\n        1) + 2\n", "x.add_(\n        1)"),
        ("%time x /= n\n", "x /= n"),
        ("f'{x.add_(1)} <b>'\n", "x.add_(1)"),
    ],
)
def test_the_marked_span_is_exact(source, span):
    page = unfolded(with_finding(decoder_report(), written=site(4, span, source=source)))
    assert words(page.select(".ipi-span")[2]) == " ".join(span.split())


def test_the_trace_is_there_once_and_gives_way_to_the_widget():
    page = parsed(render_html(decoder_report(), widget="rich", report_id="r"))
    assert len(page.select("table")) == len(page.select(".ipi-no-widget details[open] table")) == 1


@pytest.mark.parametrize(
    ("verdict", "label"),
    [("verified", "Apply"), ("runs", "Apply (not verified)"), ("untested", "Apply (untested)")],
)
def test_the_button_says_if_its_fix_is_not_verified(verdict, label):
    report = decoder_report()
    report = replace(report, fixes=(replace(report.fixes[0], verdict=verdict),), has_magics=True)
    page = parsed(render_html(report, widget="rich", report_id="r"))
    assert page.select_one("button.ipi-apply").get_text() == label
    assert not parsed(render_html(report)).select("button.ipi-apply")


def test_no_link_is_shown_where_it_leads_nowhere():
    report = decoder_report()
    assert not parsed(render_page(report)).select("a")
    written = replace(report.findings[0].written, cell_id="vscode-notebook-cell:/a.ipynb#W1")
    page = unfolded(with_finding(report, written=written))
    assert "In[2]:6" in page.get_text()
    assert not page.find("a", string="In[2]:6")


def test_the_guilty_rows_are_in_the_report_itself():
    rows = parsed(render_html(decoder_report())).select("tbody tr")
    assert "needed ! EmbeddingBackward0 last 8, not 7" in words(rows[-1])
    assert {row.select("td")[4].get_text() for row in rows} == {"tokens", "last"}


def test_copy_holds_the_whole_patched_cell():
    report = decoder_report()
    assert parsed(render_html(report)).button["data-text"] == report.fixes[0].edits[0].source


def test_copy_holds_a_diff_that_applies_in_the_files_folder(tmp_path):
    file = tmp_path / "models" / "helper.py"
    file.parent.mkdir()
    file.write_bytes(b"x += 1\r\ny = 2\r\n")
    edit = Edit(file=str(file), original="x += 1\r\ny = 2\r\n", source="x = x + 1\r\ny = 2\r\n")
    report = decoder_report()
    html = render_html(replace(report, fixes=(replace(report.fixes[0], edits=(edit,)),)))
    # A browser would read a raw carriage return as a line feed.
    assert "\r" not in html
    diff = parsed(html).button["data-text"].encode()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply"], input=diff, cwd=file.parent, check=True)
    assert file.read_bytes() == edit.source.encode()


@pytest.mark.parametrize(
    "render",
    [render_html, render_page, lambda report: MarkdownIt().render(render_markdown(report))],
    ids=["fragment", "page", "markdown"],
)
def test_markup_in_the_users_text_stays_text(render):
    page = parsed(render(markup_report()))
    assert not page.select("script, img, em")
    assert f"{MARKUP} and {MARKUP} *plain*" in page.get_text()
    assert f"x += 1  # {MARKUP} ``` $a$" in page.get_text()


def test_markdown_has_the_lines_and_the_diff():
    lines, diff = parsed(MarkdownIt().render(render_markdown(decoder_report()))).select("pre")
    assert "Written In[2]:6 tokens[:, i + 1] =" in words(lines)
    assert "+ last = tokens[:, i].clone()" in diff.get_text().splitlines()


def test_the_page_needs_no_other_file():
    html = render_page(decoder_report())
    assert html.startswith("<!doctype html>")
    assert not parsed(html).select("[src], link")
    assert "url(" not in html


def test_a_finding_from_the_graph_alone_needs_no_site():
    report = with_finding(
        decoder_report(), evidence="graph", saved=None, written=None, needed=None, unknown="Why."
    )
    seen = words(unfolded(replace(report, events=(), fixes=(), advice="Try this.")))
    assert seen.count("not observed") == 2
    assert "Why. Advice Try this." in seen


def test_all_clear_is_one_line():
    assert words(unfolded(Report(all_clear="All is `well`."))) == "✓ All is well."


def test_what_does_not_fit_is_counted():
    report = decoder_report()
    assert "more findings" in words(unfolded(replace(report, hazards=report.findings * 300)))
