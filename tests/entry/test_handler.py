"""A failing cell gets a report."""

import json
import subprocess
import sys

import pytest
import torch
from shells import place, span

from ipy_inplace.torch_api.nodes import SHOWS_SAVES

WEIGHT = "w = torch.randn(3, requires_grad=True)"
FAULT = "y = w.exp()\ny += 1\ny.sum().backward()"


def test_report_names_the_write_the_save_and_the_backward(shell):
    result = shell.run(WEIGHT, FAULT)
    found = shell.finding
    assert "modified by an inplace operation" in str(result.error_in_exec)
    assert [place(s) for s in (found.saved, found.written, found.needed)] == [
        (3, 1),
        (3, 2),
        (3, 3),
    ]
    assert (span(found.saved), span(found.written)) == ("w.exp()", "y += 1")
    assert (found.kind, found.evidence, found.tensor.name) == ("saved", "reproduced", "y")
    assert found.elements_changed is True
    assert shell.printed.count("`y += 1` overwrites `y`") == 1


def test_report_is_plain_json_with_a_trace(shell):
    shell.run(WEIGHT, FAULT)
    data = shell.report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data["findings"][0]["tensor"] == {
        "name": "y",
        "shape": [3],
        "dtype": "float32",
        "device": "cpu",
    }
    rows = shell.report.trace.query("tensor == 'y'")
    assert list(rows.event) == ["saved", "written", "needed"]
    assert list(rows.version_after) == [0, 1, 1]


def test_other_errors_pass_untouched(shell):
    result = shell.run("torch.ones(2) @ torch.ones(3)")
    assert isinstance(result.error_in_exec, RuntimeError)
    assert shell.report is None


@pytest.mark.parametrize("mode", ["on", "watch"])
@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("%%time\n" + FAULT, 3),
        ("%%time\n\n\n" + FAULT, 5),
        ("%%capture\n" + FAULT, 3),
        ("y = w.exp()\n%time y += 1\n%time y.sum().backward()", 2),
        ("import asyncio\nawait asyncio.sleep(0)\n" + FAULT, 4),
        ("!echo a \\\n  b > /dev/null\n" + FAULT, 4),
        ("\n\n" + FAULT, 4),
        ("    y = w.exp()\n    y += 1\n    y.sum().backward()", 2),
        (FAULT.replace("\n", "\r\n"), 2),
        ("größe = 1; y = w.exp(); y += 1; y.sum().backward()", 1),
        ("if True:\n\ty = w.exp()\n\ty += 1\n\ty.sum().backward()", 3),
        ("try:\n y = w.exp()\n y += 1\n y.sum().backward()\nexcept Exception:\n raise KeyError", 3),
    ],
)
def test_lines_and_spans_are_the_editors(shell, mode, cell, line):
    shell.run(f"%inplace {mode}\n{WEIGHT}")
    shell.run(cell, dedent=False)
    assert place(shell.finding.written) == (3, line)
    assert (span(shell.finding.written), span(shell.finding.saved)) == ("y += 1", "w.exp()")
    assert shell.report.fixes[0].edits[0].source == cell.replace("y += 1", "y = y + 1")


def test_script_under_run_magic(shell, tmp_path):
    (tmp_path / "train.py").write_text(f"import torch\n{WEIGHT}\n{FAULT}\n")
    shell.run("%run train.py")
    assert place(shell.finding.written) == ("train.py", 4)


def test_loop_repeats_fold_and_views_are_linked(shell):
    shell.run("""
        table = nn.Embedding(9, 2)
        def decode():
            tokens, total = torch.zeros(2, 6, dtype=torch.long), 0
            for i in range(5):
                last = tokens[:, i]
                total = total + table(last).sum()
                tokens[:, i + 1] = i + 1
            return total
        decode().backward()
    """)
    (found,) = shell.report.findings
    assert (found.tensor.name, found.count, found.elements_changed) == ("tokens", 5, False)
    assert [(link.name, link.site.line) for link in found.links] == [("last", 5)]
    assert "share one version counter" in found.why


def test_weight_is_named_by_its_path_and_the_stack_enters_the_library(shell):
    shell.run("""
        disc = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        opt = torch.optim.SGD(disc.parameters(), lr=0.1)
        score = disc(torch.randn(4, 2))
        score.mean().backward(retain_graph=True)
        opt.step()
        score.sum().backward()
    """)
    assert (shell.finding.tensor.name, shell.finding.tensor.shape) == ("disc.2.weight", (1, 3))
    assert "optimizer step" in shell.finding.why
    assert shell.finding.saved.stack[-1].function == "Linear.forward"


def test_write_to_the_base_of_protected_views(shell):
    shell.run(WEIGHT, "y = w * 2\na, b = y.split(2)\ny.relu_()\na.sum()")
    found = shell.finding
    assert (found.kind, found.saved.line, found.written.line, found.needed.line) == (
        "view",
        2,
        3,
        4,
    )


def test_watch_needs_no_rerun(shell):
    shell.run("%inplace watch\n%config InplaceMagics.replay = False", WEIGHT, FAULT)
    assert (shell.finding.evidence, place(shell.finding.written)) == ("observed", (4, 2))
    assert [fix.verdict for fix in shell.report.fixes] == ["untested"]


@pytest.mark.skipif(not SHOWS_SAVES, reason="this torch does not show what a node saved")
def test_without_replay_the_graph_alone_speaks(shell):
    shell.run("%config InplaceMagics.replay = False", WEIGHT, FAULT)
    found = shell.finding
    assert (found.evidence, found.written, found.tensor.name) == ("graph", None, "y")
    assert "%inplace replay" in found.unknown
    shell.run("%inplace replya", "%inplace replay --budget 20")
    assert place(shell.finding.written) == (4, 2)


def test_off_and_on(shell):
    shell.run("%inplace off", WEIGHT, FAULT)
    assert shell.report is None
    shell.run("%inplace on", FAULT, "%inplace")
    assert shell.printed.count("overwrites") == 2


def test_loaded_after_the_failure(bare):
    bare.run(bare.IMPORTS, WEIGHT, "y = w.exp()", "y += 1", "y.sum().backward()")
    bare.run("%load_ext ipy_inplace")
    assert "In[5] failed" in bare.printed
    bare.run("%inplace replay")
    assert (place(bare.finding.saved), place(bare.finding.written)) == ((3, 1), (4, 1))


@pytest.mark.parametrize(
    "cell",
    [
        "%inplace sideways",
        "%inplace replay --budget",
        "%inplace replay --budget soon",
        "%inplace replay --budget -1",
        "%inplace fix 0",
        "%%gradcheck --lenient\nran = True",
    ],
)
def test_bad_flags_are_usage_errors(shell, cell):
    result = shell.run(cell)
    assert type(result.error_in_exec).__name__ == "UsageError"
    assert "ran" not in shell.variables


def test_loading_twice_reloading_and_unloading_are_clean(bare):
    ipython = bare.ipython

    def attached():
        callbacks = {name: len(found) for name, found in ipython.events.callbacks.items()}
        magics = {kind: set(table) for kind, table in ipython.magics_manager.magics.items()}
        transformers = len(ipython.input_transformers_cleanup)
        ours = {"inplace", "gradcheck"} & (magics["line"] | magics["cell"])
        return callbacks, ours, transformers, torch.is_anomaly_enabled(), torch.set_anomaly_enabled

    before = attached()
    bare.run("%load_ext ipy_inplace", "%load_ext ipy_inplace", "%reload_ext ipy_inplace")
    bare.run(bare.IMPORTS, WEIGHT, FAULT)
    assert bare.printed.count("overwrites") == 1
    bare.run("%inplace watch", "%unload_ext ipy_inplace")
    assert attached() == before
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_loading_imports_nothing_heavy(tmp_path):
    code = (
        "import sys; from IPython.core.interactiveshell import InteractiveShell as S\n"
        "s = S.instance(); s.run_cell('%load_ext ipy_inplace').raise_error(); s.run_cell('1 / 0')\n"
        "sys.exit(len({'torch', 'pandas', 'ipywidgets', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_an_error_of_ours_is_one_line(shell, monkeypatch):
    monkeypatch.delenv("IPY_INPLACE_DEBUG")
    monkeypatch.setattr("ipy_inplace.investigation.investigate.diagnose", lambda *_, **__: 1 / 0)
    result = shell.run(WEIGHT, FAULT)
    assert "inplace operation" in str(result.error_in_exec)
    assert shell.printed.splitlines() == [
        "ipy_inplace could not finish its report (ZeroDivisionError: division by zero)"
    ]


def test_file_changed_since_import_shows_no_wrong_code(shell, tmp_path):
    module = tmp_path / "helper.py"
    module.write_text("def shift(y):\n    y += 1\n    return y\n")
    shell.run("from helper import shift\n" + WEIGHT)
    module.write_text("# a new first line\n" + module.read_text())
    shell.run("shift(w.exp()).sum().backward()")
    written = shell.finding.written
    assert (place(written), written.code) == (("helper.py", 3), "y += 1")
    module.write_text(module.read_text().replace("+= 1", "-= 2"))
    shell.run("shift(w.exp()).sum().backward()")
    assert shell.finding.written is None
    assert "importlib.reload" in shell.finding.unknown
    assert any("has changed since" in note for note in shell.report.notes)
