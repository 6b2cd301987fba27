"""A re-run must not fill the host's memory, since that kills the kernel."""

import gc
import textwrap

import pytest

from ipy_inplace.run import room
from ipy_inplace.run.runner import Runner

DATA = "data = torch.ones(1 << 14, 1 << 12)  # 256 MiB\nnet = nn.Linear(1 << 12, 2)\n"
STEP = "y = net(data[:8]).sigmoid()\ny += 1\ny.sum().backward()"
LOOP = "for _ in range(3):\n" + textwrap.indent(STEP, "    ")


def spy_on_cells(monkeypatch):
    """Return a list that gets the text of each whole cell that is run again."""
    texts, once = [], Runner._once

    def noting(runner, program, *rest):
        texts.extend(run.source.text for run in getattr(program, "runs", ()))
        return once(runner, program, *rest)

    monkeypatch.setattr(Runner, "_once", noting)
    return texts


def leave_free(monkeypatch, mebibytes):
    gc.collect()  # or the data of an earlier test, freed during a cell, would hide its growth
    monkeypatch.setattr(room, "free_bytes", lambda device: mebibytes << 20)


@pytest.mark.parametrize("cells", [[DATA, STEP], [DATA, DATA, DATA, STEP], [DATA + LOOP]])
def test_data_that_does_not_fit_twice_is_not_made_again(shell, monkeypatch, cells):
    leave_free(monkeypatch, 200)
    ran = spy_on_cells(monkeypatch)
    shell.run(*cells)
    assert shell.finding.written.code.strip() == "y += 1"
    assert shell.report.fixes[0].verdict == "verified"
    assert not any("torch.ones" in text for text in ran)


def test_cells_from_before_the_load_count_as_all_that_the_process_holds(bare, monkeypatch):
    leave_free(monkeypatch, 200)
    ran = spy_on_cells(monkeypatch)
    bare.run(bare.IMPORTS, DATA, LOOP, "%load_ext ipy_inplace", "%inplace replay")
    assert bare.report.fixes[0].verdict == "verified"
    assert ran == []


def test_a_step_that_only_its_whole_cell_reaches_is_tracked_next_time(shell, monkeypatch):
    leave_free(monkeypatch, 200)
    shell.run(DATA + STEP)
    assert "not enough free memory" in " ".join(str(shell.report).split())
    shell.run(DATA + STEP)
    assert shell.finding.written.code.strip() == "y += 1"


def test_data_that_fits_is_made_again(shell, monkeypatch):
    leave_free(monkeypatch, 2000)
    ran = spy_on_cells(monkeypatch)
    shell.run(DATA, STEP)
    assert any("torch.ones" in text for text in ran)
