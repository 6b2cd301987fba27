import pytest
import torch
from sandbox_notebook import Notebook, refused

from ipy_inplace.sandbox.copy import capacity, memory
from ipy_inplace.sandbox.copy.tensors import STUB_NODE

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
DESCRIBE = """
def describe(t):
    return (type(t), t.dtype, t.device, t.shape, t.layout, t.requires_grad, t.is_leaf,
            t.is_inference() or t._version, t.layout == torch.strided and t.stride(), t.is_conj(),
            t.detach().as_subclass(torch.Tensor).to_dense().tolist() if not t.is_sparse
            else t.detach().to_dense().tolist(), dict(vars(t)))
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "setup",
    [
        "t = x.add_(1).add_(1)",
        "t = nn.Parameter(x); t.note = 'kept'",
        "t = x[1:, ::2].t()",
        "t = x[:1].expand(5, 4)",
        "t = x[:0]",
        "t = x.view(torch.int32)",
        "t = torch.complex(x, x).conj()",
        "t = x.to_sparse().requires_grad_()",
        "t = x.requires_grad_().exp()[1]",
        "class Depth(torch.Tensor): pass\nt = x.requires_grad_().exp().as_subclass(Depth)",
        "with torch.inference_mode(): t = x + 1",
        "x.requires_grad_()\nwith torch.no_grad(): t = x[0]",
    ],
)
def test_a_copy_is_like_its_original(setup, device):
    notebook = Notebook(DESCRIBE, f"x = torch.rand(3, 4, device={device!r})", setup)
    described, identity = notebook.rerun("", "describe(t), id(t)")
    assert described == notebook["describe(t)"]
    assert identity != notebook["id(t)"]


@pytest.mark.parametrize("device", DEVICES)
def test_aliases_share_memory_and_exactly_the_same_version_counters(device):
    notebook = Notebook(
        f"x = torch.zeros(4, device={device!r}); view, alias, data = x[1:], x.detach(), x.data"
    )
    shown = "[(t._version, t.tolist()) for t in (data, alias, view, x)]"
    before = notebook[shown]
    on_copy = notebook.rerun("view += 1; alias += 1; data += 1", shown)
    assert notebook[shown] == before
    notebook.run("view += 1; alias += 1; data += 1")
    assert notebook[shown] == on_copy


@pytest.mark.parametrize(
    "setup",
    [
        "t = torch.zeros(6); a = t.numpy()",
        "a = np.zeros(6); t = torch.from_numpy(a[2:5])",
        "t = torch.zeros(6); a = t.numpy()[::-2]",
    ],
)
def test_numpy_aliases_survive(setup):
    notebook = Notebook(setup)
    on_copy = notebook.rerun("a += 1; t *= 3", "t.tolist(), a.tolist()")
    assert not notebook["a.any() or t.any()"]
    notebook.run("a += 1; t *= 3")
    assert notebook["t.tolist(), a.tolist()"] == on_copy


def test_a_non_leaf_sits_behind_a_stub_that_absorbs_gradients():
    notebook = Notebook("w = torch.ones(2, requires_grad=True); h = w.exp(); h.retain_grad()")
    seen = notebook.rerun(
        "name = h.grad_fn.name(); h.sum().backward(); h.sum().backward(); g = h.grad; h.mul_(2)",
        "name, g.tolist(), w.grad",
    )
    assert seen == (STUB_NODE, [2, 2], None)
    assert notebook["h._version, h.grad, w.grad"] == (0, None, None)


def test_a_view_that_autograd_has_rejected_is_copied():
    notebook = Notebook("h = torch.ones(4, requires_grad=True) * 2; a, b = h.chunk(2); h.add_(1)")
    with pytest.raises(RuntimeError):
        notebook["a.grad_fn"]
    assert notebook.rerun("", "a.tolist(), a.requires_grad") == ([3, 3], True)


def test_lazy_parameters_and_wrapper_subclasses_are_copied():
    notebook = Notebook(
        "lazy, rows = nn.LazyLinear(2), [torch.ones(1, 2), torch.ones(2, 2)]",
        "t = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)",
    )
    shown = "nn.parameter.is_lazy(lazy.weight), t.grad is None"
    assert notebook.rerun("lazy(t.values()).sum().backward()", shown) == (False, False)
    assert notebook[shown] == (True, True)


def test_hooks_and_gradients_come_along():
    notebook = Notebook(
        """
        calls = []
        w = nn.Parameter(torch.ones(1)); w.grad = torch.ones(1); h = w * 2
        handle = w.register_hook(lambda g: g * 10)
        w.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.item()))
        h.register_hook(lambda g: calls.append('h'))
        """
    )
    cell = "w.sum().backward(); handle.remove(); w.sum().backward(); h.sum().backward()"
    assert notebook.rerun(cell, "calls") == [11, 12, "h"]
    notebook.run("w.sum().backward()")
    assert notebook["calls"] == [11]


TRAINING = """
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
model = {}
opt = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
x = torch.randn(5, 3)
def step():
    opt.zero_grad(); model(x).pow(2).mean().backward(); opt.step(); schedule.step()
step()
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "model", ["net", "torch.jit.script(net)", "torch.compile(net, backend='aot_eager')"]
)
def test_training_on_the_copy_equals_training_for_real(model):
    notebook = Notebook(TRAINING.format(model))
    shown = "[t.tolist() for t in model.state_dict().values()], schedule.get_last_lr()"
    before = notebook[shown]
    on_copy = notebook.rerun("step(); step()", shown)
    assert notebook[shown] == before
    notebook.run("step(); step()")
    assert notebook[shown] == on_copy


def test_compiled_code_is_not_compiled_again():
    notebook = Notebook(
        """
        def backend(graph, inputs):
            os.environ['COMPILED'] += '+'
            return graph
        os.environ['COMPILED'] = ''
        model = torch.compile(nn.Sequential(nn.Linear(2, 7)), backend=backend); x = torch.ones(2)
        model(x)
        """
    )
    try:
        assert notebook.rerun("model(x); model(x[None])", "os.environ['COMPILED']") == "+"
    finally:
        notebook.run("del os.environ['COMPILED']")


@pytest.fixture
def large(monkeypatch):
    """A notebook whose data counts as large."""
    monkeypatch.setattr(memory, "ALLOWANCE", 1000)
    monkeypatch.setattr(memory, "SMALL", 100)
    return Notebook(
        """
        import pandas as pd
        data, table, other = torch.zeros(1000), np.zeros(1000), torch.zeros(2000)
        frame = pd.DataFrame({'a': np.zeros(1000)})
        weight = nn.Parameter(torch.zeros(1000))
        def addresses():
            arrays = table, frame['a'].to_numpy()
            tensors = [t.untyped_storage().data_ptr() for t in (data, other, weight)]
            return tensors + [a.ctypes.data for a in arrays]
        """
    )


def test_large_data_and_weights_are_shared_while_nothing_writes_them(large):
    addresses = large.rerun("(data * weight).sum().backward(); data.numpy()", "addresses()")
    assert (addresses, large.passes, large["weight.grad"]) == (large["addresses()"], 1, None)
    assert large["table.flags.writeable and data.untyped_storage().resizable()"]


@pytest.mark.parametrize(
    "write",
    [
        "data[3:5] = 1",
        "data.data.view(10, -1)[0].add_(1)",
        "torch.ones(1000, out=data)",
        "data.numpy()[0] = 1",
        "table += 1",
        "np.add.at(table, [3, 3], 1)",
        "table.setflags(write=True); table[0] = 1",
        "weight.grad = data; weight.sum().backward()",
        "torch.from_numpy(table)[5:].add_(1)",
        "frame.loc[0, 'a'] = 1",
        "weight.register_hook(lambda g: data.add_(1)); weight.sum().backward()",
        "t = threading.Thread(target=lambda: data.add_(1)); t.start(); t.join()",
        "torch.jit.CompilationUnit('def f(x):\\n return x.add_(1)\\n').f(data)",
        "data.untyped_storage().fill_(1)",
        "weight.sum().backward(); torch.optim.SGD([weight], 1, maximize=True).step()\n"
        "data += weight.data",
    ],
)
def test_a_write_to_shared_data_starts_again_with_that_part_copied(large, write):
    total = "float(data.sum() + table.sum() + frame['a'].sum())"
    written, address = large.rerun(write, f"{total}, other.untyped_storage().data_ptr()")
    assert written > 0
    assert address == large["other.untyped_storage().data_ptr()"]
    assert large[f"{total}, data._version, weight.sum().item()"] == (0, 0, 0)


def test_compiled_code_gets_no_shared_data(large):
    large.run("@torch.compile(backend='aot_eager')\ndef bump(): return data.add_(1).sum()")
    assert large.rerun("", "bump().item()") == 1000
    assert large["data.sum().item(), bump().item()"] == (0, 1000)


def test_a_copy_that_does_not_fit_is_declined_before_it_is_made(large, monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda device: 6000)
    assert large.rerun("", "float((data + weight).sum() + other.sum())") == 0
    with refused("not enough free memory"):
        large.rerun("weight; other += 1")
    assert not large["other.any().item()"]


def test_a_real_tensor_that_no_copy_leads_to_is_exchanged_for_one(monkeypatch):
    weight = torch.ones(2, requires_grad=True)
    monkeypatch.setattr(torch, "held", (weight,), raising=False)
    cell = "torch.held[0].exp().sum().backward()\nwith torch.no_grad(): torch.held[0].add_(1)"
    assert Notebook().rerun(cell, "torch.held[0].tolist()") == [2, 2]
    assert (weight.tolist(), weight.grad) == ([1, 1], None)


def test_no_gradient_reaches_a_real_leaf_through_a_custom_function(monkeypatch):
    weight = torch.ones(2, requires_grad=True)
    monkeypatch.setattr(torch, "held", (weight,), raising=False)
    notebook = Notebook(
        """
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + 0)
            backward = staticmethod(lambda ctx, gradient: gradient)
        """
    )
    with refused("gradient would reach"):
        notebook.rerun("Same.apply(torch.held[0]).sum().backward()")
    assert weight.grad is None


def test_free_memory_is_known_for_the_cpu():
    assert capacity.free_bytes(torch.device("cpu")) > 0
