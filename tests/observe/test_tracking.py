"""The log's bounds, and releases of torch that lack a private name."""

import subprocess
import sys

import pytest
import torch
from shells import place

import ipy_inplace
from ipy_inplace.observe import log
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.observe.tracking import track
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.private import PRIVATE_FUNCTIONS
from ipy_inplace.torch_api.tensors import checksum_of


def test_log_is_bounded_but_keeps_the_write_of_a_live_save(monkeypatch):
    monkeypatch.setattr(log, "MOST_EVENTS", 50)
    w, table = torch.randn(3, requires_grad=True), torch.zeros(3)
    with pytest.raises(RuntimeError), ipy_inplace.watch() as watching:
        for step in range(2000):
            if step == 700:
                loss = (w * table).sum()
                table.sub_(1)
            (w * table).sum().backward()
            table.add_(1)
        loss.backward()
    assert watching.report.findings[0].written.code == "table.sub_(1)"
    assert len(watching.report.events) < 200
    assert watching.report.dropped_events > 2000


def test_log_keeps_no_tensor_alive():
    tracker = Tracker()
    with track(tracker, values=True):
        for _ in range(100):
            torch.ones(3, requires_grad=True).exp().relu().sum().backward()
    assert tracker.log.histories == {}


def test_checksum_sees_order_and_leaves_the_storage_resizable():
    values = torch.arange(4.0)
    assert checksum_of(values) != checksum_of(values.flip(0))
    assert values.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("described", "dtype", "shape"),
    [
        ("[torch.FloatTensor [4, 1]], which is output 0 of Relu,", "float32", (4, 1)),
        ("[torch.cuda.LongTensor []]", "int64", ()),
        ("[CPUBoolType [3]]", "bool", (3,)),
        ("[torch.sparse.FloatTensor [2, 2]]", "float32", (2, 2)),
        ("something new", None, None),
    ],
)
def test_every_field_of_the_message_is_optional(described, dtype, shape):
    message = f"modified by an inplace operation: {described} is at version 2; expected version 1"
    fields = graph.ErrorFields.parse(message)
    assert (fields.dtype, fields.shape, fields.found) == (dtype, shape, 2)


CELL = "%%gradcheck\nw = torch.ones(3, requires_grad=True)\ny = w.exp()\ny += 1\ny.sum().backward()"


@pytest.mark.parametrize("private_function", sorted(PRIVATE_FUNCTIONS))
def test_missing_private_function_costs_only_its_feature(shell, monkeypatch, private_function):
    shell.run("%config InplaceMagics.replay = False\nimport torch._dynamo")
    monkeypatch.setitem(
        PRIVATE_FUNCTIONS,
        private_function,
        (PRIVATE_FUNCTIONS[private_function][0], "_renamed"),
    )
    with pytest.warns() if private_function == "backward" else pytest.MonkeyPatch.context():
        result = shell.run(CELL)
    assert "modified by an inplace operation" in str(result.error_in_exec)
    features = 2 if private_function == "function" else 1  # saves, and derivatives
    assert sum("has no" in note for note in shell.report.notes) == features
    assert place(shell.finding.written) in ((3, 4), None)


def test_missing_core_name_is_one_line_and_the_cell_runs(shell, monkeypatch):
    monkeypatch.delenv("IPY_INPLACE_DEBUG")
    monkeypatch.delattr(torch._C, "_pop_torch_function_stack")
    result = shell.run("%%gradcheck\n6 * 7")
    assert result.result == 42
    (line,) = [line for line in shell.printed.splitlines() if "ipy_inplace" in line]
    assert "has no torch._C._pop_torch_function_stack" in line


@pytest.mark.parametrize(
    ("link", "values"), [("y = y + 1", False), ("y = y + 1", True), ("y[:1] += w[:1]", True)]
)
@pytest.mark.slow
def test_deep_graph_can_be_freed_after_it_was_read(link, values):
    code = f"""if True:
        import torch
        from ipy_inplace.torch_api import graph
        from ipy_inplace.observe.tracker import Tracker
        from ipy_inplace.observe.tracking import track
        w = torch.ones(2, requires_grad=True); y = w * 1
        with track(Tracker(), values={values}):
            for _ in range(40_000): {link}
        {"" if values else "graph.walk([y.grad_fn])"}
        del y
    """
    if subprocess.run([sys.executable, "-c", code]).returncode:
        untracked = code.replace("with track(Tracker(), ", "if dict(").replace("graph.walk", "")
        assert subprocess.run([sys.executable, "-c", untracked]).returncode, "tracking crashed it"
        pytest.skip("this release of torch cannot free such a graph by itself")


@pytest.mark.parametrize(
    "line", ["torch.ones(2, 2, 2).T", "nn.functional.softmax(torch.ones(2))", "torch.ones(1).std()"]
)
def test_a_warning_names_the_users_line(shell, line):
    places = []
    torch.set_warn_always(True)
    try:
        for header in ("#", "%%gradcheck"):
            with pytest.warns(UserWarning) as caught:
                shell.run(f"{header}\npass\n{line};")
            places.append(("ipython-input" in caught[0].filename, caught[0].lineno))
    finally:
        torch.set_warn_always(False)
    assert places == [(True, 3)] * 2


def test_tracking_makes_nothing_compile_again(shell):
    shell.run("""
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        double = torch.compile(lambda x: x * 2, backend=backend)
        w = torch.ones(3, requires_grad=True)
        double(w)
    """)
    for _ in range(2):
        shell.run("%%gradcheck\ny = double(w).exp()\ny += 1\ny.sum().backward()")
        assert shell.finding.written.code == "y += 1"
    assert len(shell.variables["graphs"]) == 1
