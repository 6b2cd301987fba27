from dataclasses import replace

import pytest
from sample_reports import decoder_report, site, with_finding

from ipy_inplace.core.causes import (
    InferenceTensor,
    InferenceUse,
    LeafWrite,
    SecondBackward,
    SilentWrite,
    Unnoticed,
)
from ipy_inplace.core.records import GradientError
from ipy_inplace.display.text import render_text
from ipy_inplace.report import Report


def underlined(text, mark="^"):
    """The line above the first underline, and the underline's columns."""
    lines = text.splitlines()
    number = next(n for n, line in enumerate(lines) if line.strip().startswith(mark))
    return lines[number - 1], lines[number].index(mark), lines[number].rindex(mark) + 1


def test_a_simple_case_is_short_and_names_the_three_lines():
    report = with_finding(decoder_report(), links=())
    lines = render_text(report).splitlines()
    assert lines[0] == report.findings[0].headline
    assert len(lines) <= 17
    starts = [" ".join(line.split()[:2]) for line in lines]
    assert {"Saved In[1]:3", "Written In[2]:6", "Needed In[3]:2"} <= set(starts)
    assert "docs/causes/reused-buffer.md" in lines[-1]


@pytest.mark.parametrize(
    "source",
    ["a = 1; x += 1; b = 2\n", "if a:\n\tb =\t1; x += 1\n", "é = 1; x += 1\r\n", "x += 1"],
)
def test_the_underline_is_under_the_span(source):
    report = with_finding(decoder_report(), written=site(4, "x += 1", source=source))
    line, start, end = underlined(render_text(report))
    assert line[start:end] == "x += 1"


def test_wide_characters_take_two_columns():
    written = site(4, "隠れ += 1", source="重み = 1; 隠れ += 1\n")
    line, start, end = underlined(render_text(with_finding(decoder_report(), written=written)))
    assert (start, end - start) == (line.index("隠れ") + 2, 9)


def test_a_statement_over_several_lines_is_shown_whole():
    source = "for i in x:\n    y.add_(\n        1,\n    )\n"
    written = site(4, "y.add_(\n        1,\n    )", source=source)
    text = render_text(with_finding(decoder_report(), written=written))
    margin = " " * 20
    assert f"y.add_(\n{margin}    1,\n{margin})\n{margin}^ " in text


def test_what_was_not_observed_is_said_with_the_next_step():
    report = with_finding(decoder_report(), written=None, unknown="Run it under `%%gradcheck`.")
    text = render_text(report)
    assert "Written  not observed" in text
    assert "Run it under `%%gradcheck`." in text


@pytest.mark.parametrize(
    ("cause", "labels"),
    [
        (SilentWrite(Unnoticed.DATA), ["Saved", "Written", "Needed"]),
        (SecondBackward(), ["Saved", "Freed", "Needed"]),
        (LeafWrite(), ["Made", "Written"]),
        (InferenceTensor(InferenceUse.WRITE), ["Made", "Used"]),
    ],
)
def test_labels_fit_the_kind(cause, labels):
    report = decoder_report()
    report = with_finding(report, cause=cause, needed=report.findings[0].written)
    lines = render_text(replace(report, fixes=())).splitlines()
    assert [line.split()[0] for line in lines if line[:2] == "  " and line[2] != " "] == labels


def test_wrong_gradients_are_listed():
    wrong = (GradientError("w", 0.5), GradientError("b", 0.0012), GradientError("c"))
    text = render_text(
        with_finding(decoder_report(), cause=SilentWrite(Unnoticed.DATA), wrong_gradients=wrong)
    )
    assert "Affected: `w` (off by 50%), `b` (off by 0.12%) and `c`." in text


def test_a_fix_that_only_runs_says_what_it_changes():
    report = decoder_report()
    fix = replace(report.fixes[0], verdict="runs", changes="The critic now learns later.")
    text = render_text(replace(report, fixes=(fix, report.fixes[0])))
    assert "Runs: " in text
    assert "The critic now learns later." in text
    assert "Fix 2 (verified)" in text


def test_a_hazard_and_a_rank_introduce_the_headline():
    hazard = replace(decoder_report().findings[0], needed=None)
    text = render_text(Report(hazards=(hazard,), rank=0))
    assert text.startswith("Rank 0, Hazard: ")
    assert "Needed" not in text


def test_all_clear_is_one_line():
    line = "No saved tensor was overwritten, " * 5 + "and all is well."
    assert render_text(Report(all_clear=line, events=decoder_report().events)) == line


def test_code_in_prose_is_not_broken_over_lines():
    code = "`" + " + ".join("abcdefghijklmnop") + "`"
    assert code in render_text(with_finding(decoder_report(), why=f"{'word ' * 15}{code}"))
