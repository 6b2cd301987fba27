"""The trace marks the very events that a finding is about, and invents none."""

import pytest
from bs4 import BeautifulSoup
from shells import place

from ipy_inplace.display import table
from ipy_inplace.observe import log

SETUP = """
%config InplaceMagics.fixes = False
from torch.utils.checkpoint import checkpoint
w, b, x = torch.randn(3, requires_grad=True), torch.ones(3), torch.randn(8, 4)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
def features():
    return model[0](x).detach()
"""
LAST_OF_FOUR = """
for step in range(4):
    loss = (w * b).sum()
    if step == 3:
        b{}.add_(1)
    loss.backward()
"""
SPOILED = {
    "the last of four": (LAST_OF_FOUR.format(""), 1),
    "the last of four, silently": (LAST_OF_FOUR.format(".data"), 1),
    "five tensors": ("for _ in range(5):\n h = w.exp(); h.data.add_(1); h.sum().backward()", 5),
    "five saves": ("loss = sum(w * b for _ in range(5)).sum()\nb += 1\nloss.backward()", 5),
    "two slots": ("h = w * 2\nloss = (h * h).sum()\nh += 1\nloss.backward()", 2),
    "two weights": ("model(x).sum().backward()\nl = model(x).sum()\nopt.step()\nl.backward()", 2),
    "a hidden save": ("h = w * 2\nh[1] *= h[0]\nh.sum().backward()", 1),
    "a checkpoint": (
        "h = w * 2\nl = checkpoint(torch.sin, h, use_reentrant=False).sum()\nh += 1\nl.backward()",
        1,
    ),
    "one save that is read twice": (
        "loss = (w * b).sum()\nb.data.add_(1)\nfor _ in range(2): loss.backward(retain_graph=True)",
        1,
    ),
    "a hazard": ("for _ in range(3):\n loss = (w * b).sum()\nb += 1", 1),
}


def marked(events, kind):
    return [event for event in events if event.conflict and event.event == kind]


def opening_rows(report):
    return table.opening_rows(table.completed(report))


@pytest.fixture
def shell(shell):
    shell.run(SETUP)
    return shell


@pytest.mark.parametrize(("code", "count"), SPOILED.values(), ids=SPOILED)
def test_it_opens_on_as_many_marked_saves_as_the_report_counts(shell, code, count):
    shell.run("%%gradcheck\n" + code.strip())
    (finding,) = shell.report.findings + shell.report.hazards
    assert len(marked(opening_rows(shell.report), "saved")) == finding.count == count
    assert table.notice(shell.report) == ""
    assert "refused" not in set(shell.report.trace.operation)


@pytest.mark.parametrize("alias", ["", ".data"])
def test_the_marked_save_is_the_one_before_the_write(shell, alias):
    shell.run("%%gradcheck" + LAST_OF_FOUR.format(alias))
    saves = [event for event in opening_rows(shell.report) if event.event == "saved"]
    assert [save.conflict for save in saves] == [False, False, False, True]


def test_of_the_saves_that_were_overwritten_only_those_that_backward_read_are_marked(shell):
    shell.run("""
        %%gradcheck
        for step in range(4):
            h = w.exp()
            h.data.add_(1)
            if step % 2:
                h.sum().backward()
    """)
    saves = [event for event in shell.report.events if event.event == "saved"]
    assert [save.conflict for save in saves] == [False, True, False, True]
    assert shell.finding.count == 2
    assert table.notice(shell.report) == ""


def test_a_save_that_is_read_from_the_graph_follows_its_own_write(shell):
    shell.run("%inplace watch", "h = w * 2\nh += 1\nh.relu_()\nh += 1\nh.sum().backward()")
    rows = [(event.event, event.version_after) for event in opening_rows(shell.report)]
    assert rows == [("written", 1), ("written", 2), ("saved", 2), ("written", 3), ("needed", 3)]


@pytest.mark.parametrize(
    ("start", "end", "kinds"),
    [
        ("loss = (w * b).sum(); b += 1", "loss.backward()", "saved written needed"),
        ("h = w.exp(); h.data.add_(1); h.sum().backward(); del h", "", "saved written needed"),
        ("loss = w.exp().sum(); loss.backward()", "loss.backward()", "backward needed"),
        ("leaf = torch.ones(3, requires_grad=True)", "leaf += 1", "made needed"),
    ],
    ids=["overwritten", "silent", "twice", "leaf"],
)
def test_marked_rows_are_never_dropped(shell, monkeypatch, start, end, kinds):
    monkeypatch.setattr(log, "MOST_EVENTS", 20)
    shell.run(f"%%gradcheck\n{start}\nfor _ in range(50): x.add_(1)\n{end}")
    events = shell.report.events
    assert [event.event for event in events if event.conflict] == kinds.split()
    tracker = shell.ipython.magics_manager.registry["InplaceMagics"].handler._tracker
    assert len(events) - 1 + shell.report.dropped_events == tracker.log.counts.total()


@pytest.mark.parametrize(
    ("code", "blamed"),
    [
        ("model[1:](features()).sum().backward()\nopt.step()", (2, 7)),
        ("(w * 0).sqrt().sum().backward()", (5, 2)),
    ],
    ids=["cut", "nan"],
)
def test_a_finding_of_one_line_opens_on_this_cell_and_marks_that_line(shell, code, blamed):
    shell.run("%inplace watch", "b.add_(1)", f"%%gradcheck\n{code}")
    assert any(event.site.cell == 4 for event in shell.report.events)
    rows = opening_rows(shell.report)
    assert not any(row.site.cell == 4 for row in rows)
    assert [(row.event, place(row.site)) for row in rows if row.conflict] == [("blamed", blamed)]
    assert "needed" not in set(shell.report.trace.event)
    last = BeautifulSoup(shell.report.to_html(), "html.parser").select("tbody tr")[-1]
    assert "blamed !" in last.get_text()
