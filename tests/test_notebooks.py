"""Every demo notebook runs in a real kernel and gets the reports that its text describes."""

import ast
import json
import re
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbclient import NotebookClient
from nbconvert import HTMLExporter

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
LAST_REPORT = "__import__('ipy_inplace').last_report().to_dict()"

# For each report but the closing all-clear: where it is listed, the kind, the write and the save.
EXPECTED = {
    "tour": [("findings", "saved", "path[day + 1] =", "dynamics(today)")],
    "decoder-token-buffer": [("findings", "saved", "tokens[:, position + 1] =", "self.embedding")],
    "hmm-loop": [("findings", "saved", "belief[t + 1] =", "belief[t] @ transition")],
    "gan-labels": [("findings", "saved", "labels.fill_", "real_loss =")],
    "step-between-backwards": [("findings", "saved", "critic_optimizer.step", "actor_loss =")],
    "helper-module": [("findings", "saved", "weights.masked_fill_", "scores.softmax")],
    "warning-before-backward": [
        ("hazards", "saved", "hidden += features", ".relu()"),
        ("findings", "saved", "hidden += features", ".relu()"),
    ],
    "silent-gradients": [("findings", "silent", "opening.data.add_", ".sigmoid()")],
    "loss-does-not-fall": [
        ("findings", "optimizer", "model = build(32)", None),
        ("findings", "zero", "optimizer.step()", None),
        ("hazards", "broadcast", "model(hours) - height", None),
    ],
    "late-nan": [("findings", "nonfinite", ".sqrt()", None)],
    "gradient-checks": [
        ("findings", "cut", "hidden.detach()", None),
        ("findings", "nonfinite", ".sqrt()", None),
        ("findings", "derivative", "return grad", None),
    ],
}


def stored(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def shown(cell, mimetype):
    return [
        out.data[mimetype] for out in cell.get("outputs", []) if mimetype in out.get("data", {})
    ]


def has_report(cell):
    return any("ipi-report" in html for html in shown(cell, "text/html"))


def run(notebook):
    """Runs the cells as Run All does, and returns each one that got a report, with that report."""
    client = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}})
    reported = []
    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
            if has_report(cell):
                request = client.kc.execute("", silent=True, user_expressions={"it": LAST_REPORT})
                answer = client.wait_for_reply(request)["content"]["user_expressions"]["it"]
                reported.append((cell, ast.literal_eval(answer["data"]["text/plain"])))
    return reported


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_notebook_shows_its_fault_and_then_its_cure(name):
    notebook = stored(name)
    reported = run(notebook)
    verdicts = [fix["verdict"] for _, report in reported for fix in report["fixes"]]
    assert verdicts.count("differs") == (name == "tour")
    reported = [pair for pair in reported if pair[0].source != "%inplace check"]
    *faults, (_, cured) = reported
    for (_, report), (listed, kind, write, save) in zip(faults, EXPECTED[name], strict=True):
        finding = report[listed][0]
        assert finding["kind"] == kind
        assert write in finding["culprit"]["code"]
        if save is None:
            assert report["fixes"] or report["advice"]
            continue
        assert save in finding["saved"]["code"]
        assert listed == "hazards" or report["fixes"][0]["verdict"] in ("verified", "runs")
    assert cured["all_clear"]
    assert all(shown(cell, WIDGET) for cell, _ in reported)
    for cell in notebook.cells:
        errors = [out.evalue for out in cell.get("outputs", []) if out.output_type == "error"]
        assert len(errors) == cell.metadata.get("tags", []).count("raises-exception")
        wanted = "non-finite gradient" if name == "late-nan" else "modified by an inplace operation"
        assert all(wanted in error for error in errors)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_notebook_reads_well_in_a_static_viewer(name):
    notebook = stored(name)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert not any(shown(cell, WIDGET) for cell in notebook.cells)
    assert not re.findall(r"[\w/]*/(?:home|Users|tmp|root|lib)/[\w/]*", json.dumps(notebook))
    assert str(FOLDER.parent) not in json.dumps(notebook)
    page = BeautifulSoup(HTMLExporter().from_notebook_node(notebook)[0], "html.parser")
    assert len(page.select(".ipi-report")) == len(EXPECTED[name]) + 1 + (name == "tour")
    assert EXPECTED[name][0][2] in page.select_one(".ipi-rows").get_text()


def test_the_tour_links_to_every_other_notebook():
    text = "\n".join(cell.source for cell in stored("tour").cells)
    assert sorted(["tour", *re.findall(r"\]\(([\w-]+)\.ipynb\)", text)]) == NAMES
