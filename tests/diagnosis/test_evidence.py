"""A line, a finding and each fact in a sentence rest on something that was seen."""

import os
import re

import pytest
from journeys import quick_reports  # noqa: F401
from shells import place

from ipy_inplace.core.outcomes import OutOfTime
from ipy_inplace.display.wording import checking, notes, verdicts

MODEL = "model, x = nn.Linear(4, 3), torch.randn(8, 4)"
WRITERS = """
import math
def decay(weight):
    weight.mul_(0.99)
def prune(weight):
    weight.masked_fill_(weight.abs() < 0.1, 0)
class Updates:
    decay, prune = staticmethod(decay), staticmethod(prune)
jobs = [prune, decay]
"""
STEP = """
weight = model.weight
loss = (model(x) @ weight).square().mean()
with torch.no_grad():
    {}
loss.backward()
"""


@pytest.fixture
def first_turn(monkeypatch):
    """`math.is_first()` is true once. No re-run can have that state back."""
    turns = iter([True])
    monkeypatch.setattr("math.is_first", lambda: next(turns, False), raising=False)


@pytest.mark.parametrize(
    "choice",
    [
        "decay(weight) if math.is_first() else prune(weight)",
        "jobs[math.is_first()](weight)",
        "getattr(Updates, 'decay' if math.is_first() else 'prune')(weight)",
        "for _ in range(first := math.is_first()): decay(weight)\n"
        "    for _ in range(1 - first): prune(weight)",
    ],
    ids=["branch", "table", "by-name", "loops"],
)
def test_a_chosen_write_has_candidates_and_the_next_run_is_tracked(shell, first_turn, choice):
    shell.run("%config InplaceMagics.fixes = False\n" + MODEL, WRITERS, STEP.format(choice))
    assert shell.finding.written is None
    assert {place(site) for site in shell.finding.candidates} == {(3, 3), (3, 5)}
    assert "The candidates are" in shell.finding.unknown
    shell.run(STEP.format(choice))
    assert (place(shell.finding.written), shell.finding.evidence) == ((3, 5), "observed")


def test_a_write_to_another_tensor_is_no_rival(shell):
    shell.run(
        "%config InplaceMagics.fixes = False\nimport os\n" + MODEL + "\nother = torch.ones(3)",
        """
        loss = (model(x) @ model.weight).sum() * int.from_bytes(os.urandom(3))
        with torch.no_grad():
            if len(x) > 100:
                other.mul_(0.5)
                loss += 1
            else:
                model.weight.mul_(0.99)
        loss.backward()
        """,
    )
    assert place(shell.finding.written) == (3, 7)
    assert "other values" in shell.report.notes[0]


def test_an_edit_of_the_same_length_takes_the_line_number_away(shell, tmp_path):
    module = tmp_path / "helper.py"
    module.write_text("def shift(y):\n    y += 1\n    return y\n")
    shell.run("from helper import shift\nw = torch.ones(2, requires_grad=True)")
    module.write_text(module.read_text().replace("+=", "*="))
    shell.run("shift(w.exp()).sum().backward()")
    assert shell.finding.written is None
    assert "has changed since it was imported" in shell.finding.unknown


@pytest.mark.slow
def test_a_method_that_autoreload_has_replaced_gets_its_present_line(kernel, tmp_path):
    module = tmp_path / "work" / "net.py"
    text = "import torch\n\n\nclass Net:\n    def run(self, w):\n"
    text += "        y = torch.exp(w)\n        return y\n"
    module.write_text(text)
    kernel.ok("%load_ext autoreload\n%autoreload 2\nfrom net import Net\nnet = Net()")
    module.write_text(text.replace("        return", "        y += 1\n        return"))
    os.utime(module, (module.stat().st_mtime + 5,) * 2)
    kernel.run("net.run(torch.ones(2, requires_grad=True)).sum().backward()")
    report = kernel.report()
    assert (kernel.written(), report["findings"][0]["written"]["line"]) == ("y += 1", 7)
    assert report["fixes"][0]["verdict"] == "verified"


def test_no_further_finding_is_about_code_that_only_a_trial_had(shell):
    shell.run(
        "G, D = nn.Linear(4, 2), nn.Linear(2, 1)",
        "og, od = (torch.optim.Adam(m.parameters()) for m in (G, D))",
        """
        %%gradcheck
        for step in range(3):
            fake = G(torch.randn(8, 4)).detach()
            od.zero_grad()
            D(fake).sigmoid().mean().backward()
            od.step()
            og.zero_grad()
            (-D(fake).sigmoid().mean()).backward()
            og.step()
        """,
    )
    assert [finding.kind for finding in shell.report.findings] == ["cut"]


@pytest.mark.parametrize(
    ("before", "within", "is_built_once"),
    [
        ("h = torch.zeros(3)", "h = (model(x[0]) + h).tanh()", False),
        ("h = model(x).tanh()", "pass", True),
    ],
)
def test_a_part_is_said_to_be_built_once_only_if_it_was(shell, before, within, is_built_once):
    shell.run(MODEL, f"{before}\nfor _ in range(3):\n    {within}\n    h.sum().backward()")
    assert ("built once" in shell.finding.why) == is_built_once


@pytest.mark.parametrize(
    ("loop", "is_earlier_step"),
    [
        ("h = layer(layer(x))\nfor part in h:", False),
        ("h = x\nfor _ in x:\n    part = h = layer(h)", True),
    ],
)
def test_a_graph_is_said_to_be_from_an_earlier_step_only_if_it_is(shell, loop, is_earlier_step):
    setup = "layer, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)"
    update = "\n    part.sum().backward(retain_graph=True)\n    opt.step()"
    shell.run(setup + "\nopt = torch.optim.SGD(layer.parameters(), 0.1)", loop + update)
    assert shell.finding.page.endswith("stale-graphs.md")
    assert ("earlier step" in shell.finding.why) == is_earlier_step


@pytest.mark.parametrize(
    ("start", "said"),
    [
        ("pass", "Your weights stay."),
        ("self.net = nn.Linear(2, 2)", "That code makes its weights anew."),
        ("self.net.reset_parameters()", "again."),
    ],
)
def test_weights_are_said_to_stay_only_if_they_were_seen_to(shell, start, said):
    trainer = f"""
        class Trainer:
            def __init__(self):
                self.net = nn.Linear(2, 2)
            def fit(self):
                {start}
                y = self.net(torch.ones(2)).exp()
                y += 1
                y.sum().backward()
    """
    shell.run(trainer, "trainer = Trainer()", "trainer.fit()", "%inplace apply")
    (step,) = (line for line in shell.printed.splitlines() if line.startswith("Next:"))
    assert step.endswith(said)


@pytest.mark.parametrize("budget", [30, 120, 1000])
def test_more_time_is_advised_than_ran_out(budget):
    for sentence in (
        verdicts.no_fix(0, OutOfTime(), budget, has_magics=True),
        checking.not_compared(OutOfTime(), budget),
        notes.obstacle(OutOfTime(), budget, has_magics=True),
    ):
        assert int(re.search(r"--budget (\d+)", sentence)[1]) > budget
