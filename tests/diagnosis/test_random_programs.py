"""Random small programs of views, saves and writes, spread over cells."""

import pytest
from fingerprint import fingerprint
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from shells import place

from ipy_inplace.entry import latest

VIEWS = ["{}", "{}[1:]", "{}.t()", "{}[:, :2]", "{}.unsqueeze(0)[0]"]
SAVES = ["({0}.sin()).sum()", "({0} * {0}).sum()", "{0}.square().mean()"]
WRITES = ["{} += 1", "{}.mul_(2)", "{}[0] = 3", "{}.detach().sub_(1)"]
buffers = st.integers(0, 2)
steps = st.one_of(
    st.tuples(st.just("save"), buffers, st.sampled_from(VIEWS), st.sampled_from(SAVES)),
    st.tuples(st.just("write"), buffers, st.sampled_from(VIEWS), st.sampled_from(WRITES)),
    st.tuples(st.just("cell"), st.none(), st.none(), st.none()),
)


def build(program, first_cell):
    """The cells, and the places of the save that will raise and of the first write after it."""
    start = "w = torch.randn(3, 3, requires_grad=True); b0, b1, b2 = w + 0, w + 1, w + 2"
    cells, saves = [[start, "loss = w.sum()"]], []
    for index, (action, buffer, view, form) in enumerate(program):
        if action == "cell":
            cells.append(["pass"])
            continue
        cells[-1].append(f"v{index} = {view.format(f'b{buffer}')}")
        use = form.format(f"v{index}")
        cells[-1].append(f"loss = loss + {use}" if action == "save" else use)
        here = first_cell + len(cells) - 1, len(cells[-1])
        if action == "save":
            saves.append({"buffer": buffer, "saved": here})
        for save in saves:
            if action == "write" and save["buffer"] == buffer:
                save.setdefault("written", here)
    cells[-1].append("loss.backward()")
    spoiled = [save for save in saves if "written" in save]
    return ["\n".join(cell) for cell in cells], spoiled


@pytest.mark.slow
@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(steps, min_size=3, max_size=9))
def test_finding_appears_exactly_when_torch_raises(shell, program):
    shell.run("%inplace off\n%config InplaceMagics.fixes = False")
    latest.remember(None)
    cells, spoiled = build(program, shell.ipython.execution_count)
    result = shell.run(*cells)
    assert result.success == (not spoiled)
    before = fingerprint(shell.ipython, None)
    shell.run("%inplace replay" if spoiled else "%inplace")
    assert fingerprint(shell.ipython, None) == before
    if spoiled:
        found = shell.finding
        assert (place(found.saved), place(found.written)) == (
            spoiled[-1]["saved"],
            spoiled[-1]["written"],
        )
        assert {place(f.written) for f in shell.report.findings} == {s["written"] for s in spoiled}
    else:
        shell.run(*(f"%%gradcheck\n{cell}" for cell in cells))
        assert shell.report.findings == ()
