"""In a real ipykernel, with several torch threads."""

import json
import threading
import time
from pathlib import Path

import casebook
import pytest
from shells import IMPORTS, in_kernel, kernel_client, text_of

ACCEPTANCE = Path(casebook.__file__).parent
LOAD = f"%load_ext ipy_inplace\n{IMPORTS}\ntorch.set_num_threads(4)"
SUMMARY = "import ipy_inplace, json\nprint(json.dumps(ipy_inplace.last_report().to_dict()))"
FAULT = "w = torch.randn(3, requires_grad=True)\ny = w.exp()\ny += 1\ny.sum().backward()"
STATE = f"""
import sys; sys.path.insert(0, {str(ACCEPTANCE)!r})
def _state(expression):
    from fingerprint import fingerprint
    return fingerprint(get_ipython(), expression)
"""


def test_failure_shows_traceback_report_and_widget(tmp_path):
    _, outputs = in_kernel([LOAD, FAULT], tmp_path)
    error, report, widget = outputs
    assert "inplace operation" in error.evalue
    assert "Verified" in report.data["text/html"]
    assert "`y += 1` overwrites `y`" in report.data["text/plain"]
    assert "application/vnd.jupyter.widget-view+json" in widget.data


def test_identical_cells_await_and_output_widgets(tmp_path):
    cells = [
        LOAD + "\nimport asyncio, ipywidgets\nw = torch.randn(3, requires_grad=True)",
        "loss = w.exp().sum()",
        "loss.backward()",
        "loss.backward()",
        SUMMARY,
        "await asyncio.sleep(0.01)\n" + FAULT,
        SUMMARY,
        "with ipywidgets.Output():\n    y = w.tanh()\n    y -= 1\n    y.sum().backward()",
        SUMMARY,
    ]
    outputs = in_kernel(cells, tmp_path)
    twice, awaited, boxed = (json.loads(text_of(outputs[i]))["findings"][0] for i in (4, 6, 8))
    assert (twice["written"]["cell"], twice["needed"]["cell"]) == (3, 4)
    assert (awaited["written"]["cell"], awaited["written"]["line"]) == (6, 4)
    assert boxed["written"]["code"] == "y -= 1"


SIDE_EFFECTS = [
    "bare-except-skips-bad-batches",
    "checkpoint-overwritten-each-epoch",
    "cycle-alternates-tasks",
    "memmap-accumulates-predictions",
    "rotate-old-checkpoints",
    "run-lock-removed-by-del-method",
    "shared-memory-model-and-counter",
    "step-counter-in-own-module",
    "tqdm-progress-bars",
]


@pytest.mark.parametrize("name", SIDE_EFFECTS)
@pytest.mark.slow
def test_side_effects_are_not_repeated(tmp_path, name):
    case = casebook.Notebook.read(casebook.CASES / "core" / f"{name}.py")
    for file, code in case.files.items():
        (tmp_path / file).write_text(code)
    # The cycle's own state expression would consume it.
    state = None if "cycle" in name else case.header.get("state")
    cells = [
        LOAD + "\n%inplace off" + STATE,
        *case.cells,
        f"_before = _state({state!r})",
        "%inplace replay",
        f"print(_state({state!r}) == _before)",
        SUMMARY,
    ]
    *_, replayed, untouched, summary = in_kernel(cells, tmp_path)
    assert text_of(untouched) == "True\n"
    assert [output.output_type for output in replayed] == ["display_data"] * 2
    found = json.loads(text_of(summary))["findings"][0]
    for key, mark in (("written", "write"), ("saved", "save")):
        assert (found[key]["cell"] - 1, found[key]["line"]) in case.marks[mark]


# Only the first run finds no mark in the folder; a re-run spins for ever.
STUBBORN = f"""
import os, time
rerun = os.path.exists("mark")
open("mark", "w").close()
net.weight.data += 1
while rerun:
    try:
        net.weight.data += 1
        time.sleep(0.01)
    except:
        pass
{FAULT}
"""
NET = LOAD + "\nnet = nn.Linear(1, 1)\nnn.init.zeros_(net.weight);"
CHECK = "print(net.weight.item(), rerun, torch.is_anomaly_enabled())"


def test_budget_holds_against_a_bare_except(tmp_path):
    cells = [NET + "\n%config InplaceMagics.budget = 2", STUBBORN, CHECK, SUMMARY]
    *_, check, summary = in_kernel(cells, tmp_path)
    assert text_of(check) == "1.0 False False\n"
    assert "in 2 s" in json.loads(text_of(summary))["findings"][0]["unknown"]


def test_interrupt_restores_everything(tmp_path):
    cells = [NET + "\n%config InplaceMagics.budget = 100", STUBBORN, CHECK, SUMMARY]
    client = kernel_client(cells, tmp_path)

    def interrupt_once_it_shows_progress():
        for _ in range(1000):
            if "Re-running" in text_of(client.nb.cells[1].outputs):
                client.km.provisioner.process.send_signal(2)
                return
            time.sleep(0.1)

    interrupter = threading.Thread(target=interrupt_once_it_shows_progress, daemon=True)
    interrupter.start()
    *_, check, summary = (cell.outputs for cell in client.execute().cells)
    assert text_of(check) == "1.0 False False\n"
    assert "interrupted" in json.loads(text_of(summary))["findings"][0]["unknown"]


def test_a_backward_after_a_progress_bar(kernel):
    """Colab's tqdm asks the terminal for its width."""
    kernel.ok("from tqdm import tqdm\nmodel, data = nn.Linear(4, 1), torch.randn(4, 5, 4)")
    kernel.run("""
        outs = []
        for x in tqdm(data):
            h = model(x).sigmoid()
            h += 1
            outs.append(h)
        torch.cat(outs).sum().backward()
    """)
    assert (kernel.written(), kernel.report()["fixes"][0]["verdict"]) == ("h += 1", "verified")
