"""Only what feeds the step is run again."""

import pytest
from shells import place

from ipy_inplace.run.execution import split_command

SETUP = "import os, subprocess, sys\nw = torch.ones(3, requires_grad=True)"
STEP = "y = w.exp()\ny *= gain\ny.sum().backward()"
ASK = "float(subprocess.check_output([sys.executable, '-c', 'print(2)']))"
BEFORE = {
    "assignment": f"gain = {ASK}",
    "result of a helper": f"def ask():\n    answer = {ASK}\n    return answer\ngain = ask()",
    "file": "with open('gain.txt', 'w') as file:\n    file.write('2')\ngain = 2",
    "condition": f"if {ASK} > 1:\n    gain = 2",
    "folder that now exists": "assert not os.path.exists('run')\nos.mkdir('run')\ngain = 2",
}


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_a_statement_that_is_left_out_keeps_its_result(shell, before):
    shell.run(SETUP, f"{before}\n{STEP}")
    assert (shell.finding.written.code, shell.report.fixes[0].verdict) == ("y *= gain", "verified")
    assert any(note.startswith("Left out In[3]") for note in shell.report.notes)


def test_a_step_inside_a_block_that_is_left_out_still_runs(shell, tmp_path):
    body = "".join(f"    {line}\n" for line in ["log.write('a')", *STEP.splitlines()])
    shell.run(SETUP + "\ngain = 2", f"with open('log.txt', 'a') as log:\n{body}")
    assert place(shell.finding.written) == (3, 4)
    assert (tmp_path / "log.txt").read_text() == "a"


def test_past_the_failing_line_only_tensor_work_runs(shell, monkeypatch):
    calls = []
    monkeypatch.setattr("torch.hub.visit", lambda: calls.append(1), raising=False)
    shell.run(
        SETUP + "\ngain = 2", STEP + "\ntorch.hub.visit()\nz = w.tanh()\nz += 1\nz.sum().backward()"
    )
    assert [finding.written.code for finding in shell.report.findings] == ["y *= gain", "z += 1"]
    assert calls == []


def test_backslashes_in_a_windows_path_are_kept():
    assert split_command(r'"a b\train.py" data\x', is_posix=False) == [r"a b\train.py", r"data\x"]
