import subprocess
from dataclasses import replace

import pytest
from sample_reports import decoder_report

from ipy_inplace.core.records import Edit, Event
from ipy_inplace.display import table
from ipy_inplace.display.diff import changed_lines, unified_diff
from ipy_inplace.report import Report


@pytest.mark.parametrize("path", ["helper.py", "my models/слой.py"])
@pytest.mark.parametrize(
    "original",
    [
        "a = 1\nx += 1\nb = 2\n",
        "a = 1\r\nx += 1\r\nb = 2\r\n",
        "a = 1\nx += 1",
        "x += 1\r\nb = 2",
        "\x0c\ns = '\u2028'\nx += 1\n",
    ],
)
def test_git_applies_the_diff(tmp_path, path, original):
    edit = Edit(file=path, original=original, source=original.replace("x += 1", "x = x + 1"))
    file = tmp_path / path
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(original.encode())
    git = ["git", "-c", "core.autocrlf=false", "apply"]
    subprocess.run(git, input=unified_diff(edit, path).encode(), cwd=tmp_path, check=True)
    assert file.read_bytes() == edit.source.encode()


def test_changed_lines_mark_whole_words_and_keep_relative_indentation():
    original = "def f():\r\n    a = ReLU(inplace=True)\r\n    b\r\n    c\r\n"
    source = "def f():\r\n    a = ReLU(inplace=False)\r\n    b\r\n    with d:\r\n        c\r\n"
    changes = changed_lines(Edit(cell=2, original=original, source=source))
    assert [(change.label, change.sign, *change.split()) for change in changes] == [
        ("In[2]:2", "-", "a = ReLU(inplace=", "True", ")"),
        ("", "+", "a = ReLU(inplace=", "False", ")"),
        ("In[2]:4", "-", "", "", "c"),
        ("", "+", "", "", "with d:"),
        ("", "+", "", "", "    c"),
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a\nnew\nb\n", [("In[2]:2", "+", "new"), ("", " ", "b")]),
        ("a\nb\nnew\n", [("In[2]:2", " ", "b"), ("", "+", "new")]),
    ],
)
def test_an_inserted_line_comes_with_its_neighbour(source, expected):
    changes = changed_lines(Edit(cell=2, original="a\nb\n", source=source))
    assert [(change.label, change.sign, change.text) for change in changes] == expected


def test_the_frame_has_one_row_per_event():
    report = decoder_report()
    frame = report.trace
    assert len(frame) == len(report.events)
    assert frame[frame.event == "written"].iloc[0].to_dict() == {
        "step": 5,
        "cell": 2,
        "line": 6,
        "event": "written",
        "operation": "__setitem__",
        "tensor": "tokens",
        "version_before": 0,
        "version_after": 1,
        "code": "tokens[:, i + 1] = logits.argmax(-1)",
        "file": None,
    }


def test_an_excerpt_keeps_a_marked_row_however_early_it_is():
    report = decoder_report(300)
    marked = (3, 601, 1203)
    events = tuple(event._replace(conflict=event.step in marked) for event in report.events)
    kept = table.excerpt(replace(report, events=events), 8)
    assert len(kept) == 8
    assert tuple(event.step for event in kept if event.conflict) == marked


def test_an_excerpt_of_many_marked_rows_has_each_kind():
    report = decoder_report(300)
    events = sorted(report.events, key=lambda event: event.event != "saved")
    events = [event._replace(step=step) for step, event in enumerate(events)]
    assert {event.event for event in table.telling_rows(events, 8)} == {
        "saved",
        "written",
        "needed",
    }


def test_what_was_not_observed_is_missing_in_the_frame():
    frame = Report(events=(Event(1, "gap", "unknown", None),)).trace
    assert frame[["cell", "line", "code", "version_after"]].isna().all(axis=None)
    assert frame.dtypes.equals(Report().trace.dtypes)
