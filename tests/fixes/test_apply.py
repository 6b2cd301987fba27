"""`%inplace apply` and `%inplace undo`, in a real shell."""

import gc
import os
import subprocess
import weakref

import pytest
from journeys import code_to_go_on, quick_reports, run_as  # noqa: F401
from shells import place

GATE = "def gate(x):\n    g = x.sigmoid()\n    g *= 2\n    return g\n"
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        super().extra_repr()
        k = self.linear(x).exp()
        k *= 2
        return k
"""
BUILD = "model = Net()\nopt = torch.optim.Adam(model.parameters())"
STEP = "opt.zero_grad()\nmodel(torch.ones(3, 2)).sum().backward()\nopt.step()"
USE_GATE = "gate(torch.ones(2, requires_grad=True)).sum().backward()"


def refusal(shell, line):
    error = shell.run(line).error_in_exec
    assert type(error).__name__ == "UsageError"
    return str(error)


def test_the_instance_keeps_its_weights_and_undo_brings_the_error_back(shell):
    shell.run(NET, BUILD, STEP)
    fix, weight = shell.report.fixes[0], shell.variables["model"].linear.weight
    assert (fix.rerun, fix.rebuilds) == ((2, 3, 4), True)
    before = weight.detach().clone()
    shell.run("%inplace apply")
    assert "Next: run In[4] again. Your weights stay." in shell.printed
    assert shell.ipython.rl_next_input == fix.edits[0].source.rstrip()
    assert weight.equal(before)
    assert shell.run(STEP).success
    assert shell.variables["model"].linear.weight is weight
    assert not weight.equal(before)
    assert shell.run("%inplace apply").success
    assert "applied already" in shell.printed
    shell.run("%inplace undo")
    assert not shell.run(STEP).success
    assert place(shell.finding.written) == (2, 9)
    assert shell.run("%inplace undo").success
    assert "nothing to undo" in shell.printed


def test_a_frozen_heap_hides_no_method(shell):
    shell.run(NET, BUILD, STEP, "import gc\ngc.freeze()")
    assert shell.run("%inplace off", "%inplace apply", STEP).success


def test_a_later_fault_is_named_in_the_new_text_and_fixed_on_top(shell):
    second = GATE.replace("g *= 2", "g[0] = 0").replace("gate", "first")
    shell.run(f"{second}\n{GATE}", USE_GATE.replace("gate", "first"), "%inplace apply")
    text = shell.ipython.rl_next_input
    shell.run(USE_GATE)
    assert text.splitlines()[shell.finding.written.line - 1].strip() == "g *= 2"
    assert shell.report.fixes[0].edits[0].original.strip() == text
    assert shell.run("%inplace apply", USE_GATE, USE_GATE.replace("gate", "first")).success
    assert not shell.run("%inplace off", "%inplace undo", USE_GATE).success
    assert shell.run(USE_GATE.replace("gate", "first")).success


def test_a_cell_that_builds_the_model_is_handed_over_without_that(shell):
    setup = "nn.init.zeros_(model.linear.weight)\nscale = 2"
    shell.run(f"{NET}\n{BUILD}\n{setup}\n{STEP}\nlater = nn.Linear(1, 1)", "%inplace apply")
    assert "would build `model` and `opt` anew" in shell.printed
    assert code_to_go_on(shell) == f"scale = 2\n{STEP}\nlater = nn.Linear(1, 1)"


def test_weights_in_a_list_stay_those_of_their_optimizer(shell):
    step = "gate(weights[0]).sum().backward()\nopt.step()"
    fill = "weights = []\nfor _ in range(2):\n    weights.append(torch.ones(2, requires_grad=True))"
    build = f"rate = float('0.1')\n{fill}\nopt = torch.optim.SGD(weights, rate)"
    shell.run(GATE, f"{build}\n{step}", "%inplace apply")
    assert code_to_go_on(shell) == step


def test_a_state_that_holds_the_failed_graph_is_started_again_and_nothing_else(shell):
    setup = "cell = nn.Linear(2, 2)\nstate = torch.zeros(2)\ndata = torch.randn(2)"
    loop = "for _ in range(2):\n    state = cell(state + data).tanh()\n    state.sum().backward()"
    shell.run(setup, loop, "%inplace apply")
    assert code_to_go_on(shell).startswith("state = torch.zeros(2)\n\nfor _ in range(1, 2):")
    assert shell.run(shell.ipython.rl_next_input).success


LAYERS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.relied_on = nn.ReLU(inplace=True)
        %s

    def forward(self, x):
        x = x * 1
        self.relied_on(x)
        return self.body(x)
"""


@pytest.mark.parametrize(
    "body",
    [
        "self.body = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(True))",
        "parts = [nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True)]\n"
        "        self.body = nn.Sequential(*parts)",
    ],
)
def test_only_the_layers_of_the_edited_line_are_switched(shell, body):
    shell.run(LAYERS % body, BUILD, STEP, "%inplace apply")
    model = shell.variables["model"]
    assert (model.relied_on.inplace, model.body[2].inplace) == (True, False)
    assert "Your weights stay" in shell.printed
    assert shell.run(STEP).success
    shell.run("%inplace undo")
    assert model.body[2].inplace


def test_an_applied_fix_keeps_no_model_alive(shell):
    shell.run(LAYERS % "self.body = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(True))")
    shell.run(BUILD, STEP, "%inplace apply")
    layer = weakref.ref(shell.variables["model"].body[2])
    shell.run("del model, opt", "1 / 0")
    gc.collect()
    assert layer() is None
    assert shell.run("%inplace undo").success


def test_a_cache_that_the_fix_removes_is_gone_from_the_instance(shell):
    shell.run(
        """
        import functools
        class Net(nn.Linear):
            @functools.cached_property
            def squared(self):
                return self.weight * self.weight

            def forward(self, x):
                return x @ self.squared
        """,
        BUILD.replace("Net()", "Net(2, 2)"),
        loop := "for _ in range(3):\n    " + STEP.replace("\n", "\n    "),
    )
    assert "cache" in shell.report.fixes[0].title
    assert shell.run("%inplace apply", loop).success
    assert not shell.run("%inplace off", "%inplace undo", loop).success


def test_partial_gradients_are_named_only_where_there_are_some(shell):
    shell.run(NET, BUILD, STEP)
    assert "partial" not in shell.printed
    shell.run("model = nn.Sequential(Net(), nn.Linear(2, 1))", STEP)
    assert set(shell.report.partial_gradients) == {"model.1.weight", "model.1.bias"}
    assert "partial gradients" in shell.printed
    shell.run("%inplace apply")
    assert "partial gradients" in shell.printed


def test_a_cell_that_has_changed_is_left_alone(shell):
    run_as(shell, "gate", GATE)
    shell.run(USE_GATE)
    run_as(shell, "gate", GATE.replace("2", "3"))
    code = shell.variables["gate"].__code__
    assert "In[2] has changed" in refusal(shell, "%inplace apply")
    assert shell.variables["gate"].__code__ is code


@pytest.mark.parametrize("edit", [("k *= 2", "k = 2 * k"), ("return k", "return k  # done")])
def test_an_instance_of_an_older_run_of_the_class_is_reached(shell, edit):
    run_as(shell, "net", NET)
    shell.run(BUILD)
    run_as(shell, "net", NET.replace(*edit))
    shell.run(STEP)
    assert "earlier run In[2]" in " ".join(shell.printed.split())
    assert edit[1] in shell.report.fixes[0].edits[0].source
    assert shell.run("%inplace apply", STEP).success


def test_the_list_by_hand_has_what_sets_the_model_up_but_not_what_saves_it(shell):
    cells = ["data = torch.ones(2)", "model.train()", "torch.save(model.state_dict(), 'best.pt')"]
    shell.run(NET, "model = Net()", *cells, BUILD.partition("\n")[2], STEP)
    assert shell.report.fixes[0].rerun == (2, 3, 5, 7, 8)


FILES = {
    "crlf-tabs": GATE.replace("\n", "\r\n").replace("    ", "\t").encode(),
    "bom": b"\xef\xbb\xbf" + GATE.encode(),
    "latin-1": f"# coding: latin-1\n{GATE}".replace("g *= 2", "g *= 2  # größer").encode("latin-1"),
    "no-final-newline": GATE.replace("x", "größe").rstrip().encode(),
}


@pytest.fixture
def module(shell, tmp_path):
    def failed_with(content):
        path = tmp_path / "tör.py"
        path.write_bytes(content)
        shell.run("from tör import gate", USE_GATE)
        return path

    return failed_with


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_a_file_keeps_its_form_whether_applied_or_patched(shell, module, tmp_path, content):
    from ipy_inplace.display.diff import diff_of_files

    path, fixed = module(content), content.replace(b"g *= 2", b"g = g * 2")
    path.chmod(0o640)
    as_bytes = diff_of_files(shell.report.fixes[0], tmp_path)
    shell.run("%inplace fix")
    printed = shell.printed.partition(":\n\n")[2].rpartition("Then ")[0].encode()
    assert shell.run("%inplace apply", USE_GATE).success
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (fixed, 0o640)
    assert not shell.run("%inplace off", "%inplace undo", USE_GATE).success
    assert path.read_bytes() == content
    for diff in (as_bytes, printed):
        path.write_bytes(content)
        subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], input=diff, check=True)
        assert path.read_bytes() == fixed


def test_a_file_that_has_changed_is_left_alone(shell, module):
    path = module(GATE.encode())
    path.write_text(GATE + "# mine\n")
    assert "`tör.py` has changed" in refusal(shell, "%inplace apply")
    assert path.read_text() == GATE + "# mine\n"
    path.write_text(GATE)
    shell.run("%inplace apply")
    path.write_text("# mine\n")
    assert "`tör.py` has changed" in refusal(shell, "%inplace undo")
    assert path.read_text() == "# mine\n"


def test_a_file_keeps_its_hard_links(shell, module, tmp_path):
    path = module(GATE.encode())
    os.link(path, other := tmp_path / "other.py")
    shell.run("%inplace apply")
    assert "g = g * 2" in other.read_text()
    shell.run("%inplace undo")
    assert (other.read_text(), path.samefile(other)) == (GATE, True)


def test_a_file_keeps_its_extended_attributes(shell, module):
    path = module(GATE.encode())
    try:
        os.setxattr(path, "user.tag", b"red")
    except (OSError, AttributeError):
        pytest.skip("no extended attributes here")
    shell.run("%inplace apply")
    assert (os.getxattr(path, "user.tag"), "g = g * 2" in path.read_text()) == (b"red", True)


def test_a_linked_file_is_whole_after_a_write_that_failed(shell, module, tmp_path, monkeypatch):
    def no_space_once(handle):
        if "g = g * 2" in path.read_text():
            raise OSError(28, "No space left on device")

    path = module(GATE.encode())
    os.link(path, tmp_path / "other.py")
    monkeypatch.setattr(os, "fsync", no_space_once)
    assert "No space left" in refusal(shell, "%inplace apply")
    assert (path.read_text(), [*path.parent.glob(".tör*")]) == (GATE, [])


def test_a_linked_file_that_cannot_be_put_back_keeps_its_backup(shell, module, monkeypatch):
    def disk_fails(handle):
        if os.path.samestat(os.fstat(handle), path.stat()):
            raise OSError(5, "Input/output error")

    path = module(GATE.encode())
    os.link(path, path.with_name("other.py"))
    monkeypatch.setattr(os, "fsync", disk_fails)
    said = refusal(shell, "%inplace apply")
    (backup,) = path.parent.glob(".tör*")
    assert (backup.read_text(), backup.name in said) == (GATE, True)


def test_wrapping_a_model_is_not_said_to_build_it(shell):
    step = "y = trainer.model(torch.ones(2)).exp()\ny += 1\ny.sum().backward()"
    wrap = "trainer, thread = types.SimpleNamespace(model=model), threading.Thread()"
    shell.run("import threading, types; model = nn.Linear(2, 2)", f"{wrap}\n{step}")
    assert (shell.report.fixes[0].rerun, shell.report.fixes[0].rebuilds) == ((3,), False)


def test_a_full_disk_leaves_the_file_and_the_code_as_they_were(shell, module, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    path = module(GATE.encode())
    monkeypatch.setattr(os, "fsync", no_space)
    assert "No space left" in refusal(shell, "%inplace apply")
    assert (path.read_text(), [*path.parent.glob(".tör*")]) == (GATE, [])
    assert not shell.run("%inplace off", USE_GATE).success


@pytest.mark.parametrize("line", ["apply 0", "apply one", "apply 1 2", "undo 1", "check x"])
def test_bad_input_is_a_usage_error(shell, line):
    assert refusal(shell, f"%inplace {line}")
