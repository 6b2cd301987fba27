"""The extension leaves the kernel, and correct code, as it found them."""

import time

import pytest

pytestmark = pytest.mark.slow

MODEL = "model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(8, 4)"
FAULT = "p = model(x).sigmoid()\np *= 2\np.sum().backward()\n"


def test_jit_trace_after_the_failing_line(kernel):
    """The kernel survives a failing cell that goes on to `torch.jit.trace`."""
    kernel.ok(MODEL)
    kernel.run(FAULT + "traced = torch.jit.trace(model, x)")
    assert kernel.written() == "p *= 2"


def test_jit_trace_under_gradcheck(kernel):
    """Correct code that calls `torch.jit.trace` runs under `%%gradcheck`."""
    kernel.ok(MODEL)
    kernel.ok("%%gradcheck\ntraced = torch.jit.trace(model, x)")
    assert kernel.value("torch.equal(traced(x), model(x))")


SECOND_ORDER = {
    "checkpoint": """
        from torch.utils.checkpoint import checkpoint

        def force(position):
            return torch.autograd.grad(position.sin().exp().sum(), position, create_graph=True)[0]

        def step(x):
            checkpoint(force, x, use_reentrant=False).square().sum().backward()
    """,
    "custom-backward": """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, grad):
                ctx.slope = 2 * ctx.saved_tensors[0]
                return ctx.slope * grad

        def step(x):
            torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)[0].sum().backward()
    """,
}


@pytest.mark.parametrize("kind", SECOND_ORDER)
def test_second_order_graphs_are_freed(kernel, kind):
    """Graphs built with `create_graph=True` are freed after `watch()`, as they are without it."""
    kernel.ok(SECOND_ORDER[kind])
    kernel.ok("""
        import contextlib, gc, weakref

        def survivors(context):
            inputs = []
            with context():
                for _ in range(10):
                    x = torch.randn(1000, requires_grad=True)
                    inputs.append(weakref.ref(x.untyped_storage()))
                    step(x)
                del x
            gc.collect()
            return sum(reference() is not None for reference in inputs)

        plain, watched = survivors(contextlib.nullcontext), survivors(ipy_inplace.watch)
    """)
    assert kernel.value("(plain, watched)") == (0, 0)


@pytest.mark.parametrize("mode", ["on", "off"])
def test_swap_tensors(kernel, mode):
    """`swap_tensors` works with the extension loaded."""
    kernel.ok(f"%inplace {mode}")
    kernel.ok("front, back = torch.zeros(2), torch.ones(2)")
    assert kernel.run("torch.utils.swap_tensors(front, back)").error is None


def test_assignment_in_a_subshell_during_the_rerun(kernel):
    """What a subshell assigns while a failed cell is being diagnosed is still there afterwards."""
    pytest.importorskip("ipykernel", minversion="7")
    kernel.ok(f"%config InplaceMagics.fixes = False\n{MODEL}")
    kernel.run(FAULT)  # so that the next diagnosis starts without delay
    kernel.client.control_channel.send(kernel.client.session.msg("create_subshell_request", {}))
    subshell = kernel.client.get_control_msg(timeout=30)["content"]["subshell_id"]

    def assign():
        time.sleep(2)
        kernel.send("precious = 42", subshell=subshell)

    kernel.run("time.sleep(5)\n" + FAULT, on_error=assign)
    list(kernel.replies(kernel.send("afterwards = 1", subshell=subshell)))
    assert kernel.value("afterwards") == 1
    assert kernel.value("globals().get('precious')") == 42


def test_import_hook_of_a_library_first_imported_in_the_rerun(kernel, tmp_path):
    """A library first imported by the re-run has its import hook when the user imports it."""
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "hooked.py").write_text(
        "import sys\n"
        "class Finder:\n"
        "    find_spec = staticmethod(lambda *args: None)\n"
        "sys.meta_path.append(Finder)\n"
    )
    kernel.ok(f"sys.path.append({str(installed)!r})\n{MODEL}")
    kernel.run(FAULT + "import hooked")
    kernel.ok("import hooked")
    assert kernel.value("hooked.Finder in sys.meta_path")


SETTINGS = {
    "denormals": ("torch.set_flush_denormal(True)", "torch.tensor([1e-40]).item() > 0"),
    "fast-path": (
        "torch.backends.mha.set_fastpath_enabled(False)",
        "torch.backends.mha.get_fastpath_enabled()",
    ),
    "hub-folder": ("torch.hub.set_dir('weights')", "torch.hub.get_dir()"),
    "sklearn": ("sklearn.set_config(assume_finite=True)", "sklearn.get_config()['assume_finite']"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_setting_changed_after_the_failing_line(kernel, name):
    """A setting that the cell never got as far as changing keeps its value."""
    change, read = SETTINGS[name]
    if name == "sklearn":
        pytest.importorskip("sklearn")
        kernel.ok("import sklearn")
    kernel.ok(MODEL)
    before = kernel.value(read)
    kernel.run(FAULT + change)
    assert kernel.value(read) == before
