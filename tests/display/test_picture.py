"""The history of the gradients, as a DataFrame and as a picture of bounded size."""

import json
import math
import zlib
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from sample_reports import MARKUP, cut_report, decoder_report, history

from ipy_inplace.core.records import GradientHistory, ParameterStep
from ipy_inplace.display.html import render_picture
from ipy_inplace.display.payload import payloads
from ipy_inplace.display.picture import Painter
from ipy_inplace.display.wording.picture import notice
from ipy_inplace.report import Report

TRAINS = ParameterStep("trains", 1.0, 0.001)


def picture_in(packed):
    def refuse(constant):
        raise AssertionError(f"A browser cannot read {constant}")

    return json.loads(zlib.decompress(packed), parse_constant=refuse)["picture"]


def test_the_frame_has_a_row_for_each_entry():
    gradients = GradientHistory(
        (1, 7), 9, {"w": (None, TRAINS), "b": (ParameterStep("frozen"),) * 2}
    )
    report = Report(gradient_history=gradients)
    assert report.gradients.fillna(-1).to_dict("list") == {
        "step": [1, 7, 7],
        "parameter": ["b", "w", "b"],
        "gradient_norm": [-1, 1.0, -1],
        "update_ratio": [-1, 0.001, -1],
        "state": ["frozen", "trains", "frozen"],
    }
    assert Report().gradients.empty
    assert Report().gradients.dtypes.equals(report.gradients.dtypes)
    assert report.to_dict() == Report().to_dict()


def test_rows_are_ordered_by_module():
    names = ["net.a.weight", "w", "net.a.bias", "table['x.y']", ""]
    picture = Painter(GradientHistory((1,), 1, dict.fromkeys(names, (TRAINS,)))).picture()
    assert [(row.module, row.name) for row in picture.rows] == [
        ("net.a", "weight"),
        ("net.a", "bias"),
        ("", "w"),
        ("", ""),
        ("table", "['x.y']"),
    ]
    assert notice(picture) == ""


@pytest.mark.parametrize("name", ["net.{}.weight", "net.{1}.block.{0}.weight", "w{}", "ws[{}]"])
def test_many_parameters_are_grouped_and_a_bad_one_keeps_its_row(name):
    names = [name.format(number, number // 10) for number in range(2000)]
    parameters = dict.fromkeys(names, (TRAINS, TRAINS))
    parameters[names[1234]] = TRAINS, ParameterStep("no gradient")
    picture = Painter(GradientHistory((1, 50), 50, parameters)).picture()
    assert 100 < len(picture.rows) <= 500
    assert sum(row.members for row in picture.rows) == 2000
    (bad,) = (row for row in picture.rows if row.troubles)
    assert (bad.members, bad.troubles) == (1, {"no gradient": 1})
    assert "1234" in bad.module + bad.name
    assert "Thinned to 2 of 50 steps. The parameters are grouped" in notice(picture)


def test_a_group_shows_its_worst_state_in_each_step():
    blown = ParameterStep("trains", math.inf)
    parameters = {
        f"w{n}": (TRAINS,) * (n % 3) + (blown,) + (TRAINS,) * (3 - n % 3) for n in range(99)
    }
    picture = Painter(GradientHistory((1, 2, 3, 4), 4, parameters)).picture(33)
    for row in picture.rows:
        assert [cell.state for cell in row.cells] == ["non-finite"] * 3 + ["trains"]
    assert picture.troubles == {"non-finite": 99}


def test_the_saved_picture_is_coarser_and_has_every_bad_state():
    preview, whole = payloads(Report(gradient_history=history(100, range(1, 201))))
    saved, fine = picture_in(preview), picture_in(whole)
    assert len(preview) < 20_000
    assert (len(fine["rows"]), len(fine["columns"])) == (206, 200)
    assert "grouped into" in saved["notice"]
    assert {state for row in saved["rows"] for state in row["states"]} >= set(range(6))


def test_a_small_picture_is_saved_whole():
    preview, whole = payloads(cut_report(history()))
    assert whole is None
    assert picture_in(preview)["isOpen"]


def test_it_is_open_only_under_a_finding_that_it_explains():
    for report in (Report(), decoder_report()):
        report = replace(report, gradient_history=history())
        assert not picture_in(payloads(report)[0])["isOpen"]


def test_the_plain_picture_names_each_state_and_keeps_names_as_text():
    gradients = history(100)
    gradients.parameters[MARKUP] = gradients.parameters["model.gate.weight"]
    page = BeautifulSoup(render_picture(cut_report(gradients)), "html.parser")
    assert not page.select("script, img")
    assert len(page.select("details[open] tr")) <= 40
    words = {word.get_text().partition("\xa0")[2] for word in page.select("th b")}
    assert words == {"frozen", "no gradient", "not stepped", "not moving", "non-finite"}
