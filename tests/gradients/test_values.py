"""Non-finite gradients, wrong derivatives and writes to shared gradients."""

import sys

import pytest
import torch
from marked import blamed, run

NONFINITE = {
    "where does not protect": """
        def loss_of():
            out = head(body(x))
            root = out.sqrt()  # culprit
            return torch.where(out > 0, root, 0).mean()
        train(loss_of)
        """,
    "acos at its end": """
        def loss_of():
            h = F.normalize(body(x))
            safe = head(h).relu().sqrt().mean()
            angle = (h @ h.T * 1.01).clamp(-1, 1).mul(1).acos()
            steep = (h - h.detach() + 1).acos()  # culprit
            return safe + angle.mean() + steep.mean()
        train(loss_of)
        """,
    "constant feature standardised": """
        x[:, 2] = 1
        scaled = (x - x.mean(0)) / x.std(0)  # culprit
        train(lambda: F.mse_loss(head(body(scaled)), y))
        """,
    "missing labels masked too late": """
        y = torch.from_numpy(np.array([[1.0], [np.nan]] * 4, dtype="float32"))
        def loss_of():
            error = head(body(x)) - y  # culprit
            return error.square()[~y.isnan()].mean()
        train(loss_of)
        """,
    "zero times a masked logit": """
        def loss_of():
            logp = body(x).masked_fill(torch.arange(6) == 0, -torch.inf).log_softmax(1)
            return (logp.exp() * logp).sum()  # culprit
        train(loss_of)
        """,
    "inside a reentrant checkpoint": """
        from torch.utils.checkpoint import checkpoint
        def block(h):
            return (h * 0).sqrt()  # culprit
        checkpoint(block, body(x), use_reentrant=True).sum().backward()
        """,
    "late in a long run": """
        floors = iter(torch.linspace(300, -1, 302).tolist())
        def loss_of():
            out = head(body(x)).square().mean()
            return out * torch.tensor(next(floors)).log()  # culprit
        opt.param_groups[0]["lr"] = 1e-4
        train(loss_of, steps=302)
        """,
}
FUNCTION = """
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return {forward}
    @staticmethod
    def backward(ctx, g):
        (h,) = ctx.saved_tensors
        return {backward}  # culprit
train(lambda: F.mse_loss(head(Op.apply(body(x))), y))
"""
WRONG = {
    "missing factor": ("h**3", "g * h**2"),
    "softmax as if elementwise": ("h.softmax(1)", "g * h.softmax(1) * (1 - h.softmax(1))"),
    "wrong on one side": ("F.leaky_relu(h, 0.2)", "g * torch.where(h > 0, 1, 0.1)"),
    "through NumPy": ("torch.from_numpy(np.sin(h.detach().numpy()))", "-g * h.cos()"),
    "in single precision": ("h.float().exp()", "g * h.exp() * 1.1"),
}
RIGHT = {
    "cumulative sum": ("h.cumsum(1)", "g.flip(1).cumsum(1).flip(1)"),
    "single precision": ("(h.float() + 30).log()", "g / (h + 30)"),
    "half precision": ("h.half().tanh().float()", "g * (1 - h.tanh() ** 2)"),
    "spike with a surrogate": ("(h > 0).float()", "g / (1 + 5 * h.abs()) ** 2"),
    "clamp passed through": ("h.clamp(-0.5, 0.5)", "g"),
    "fine quantiser": ("(h * 32767).round() / 32767", "g"),
    "guided backpropagation": ("h.relu()", "g.clamp(min=0) * (h > 0)"),
    "clipped gradient": ("h.clone()", "g.clamp(-0.01, 0.01)"),
    "noise": ("h + torch.randn_like(h)", "g"),
}
SHARED = {
    "residual": """
        def loss_of():
            h = body(x)
            branch = h.tanh()
            branch.register_hook(lambda g: g.mul_(0.5))  # culprit
            return F.mse_loss(head(h + branch), y)
        train(loss_of)
        """,
    "hook that returns nothing": """
        def mask(g):
            g[:, 0] = 0  # culprit
        def loss_of():
            left, right = body(x).tanh(), body(x).sin()
            right.register_hook(mask)
            return F.mse_loss(head(left + right), y)
        train(loss_of)
        """,
}
CORRECT = {
    "write to a gradient of its own": """
        def loss_of():
            left, right = body(x).tanh(), body(x).sin()
            right.register_hook(lambda g: g.mul_(0.5))
            return head(torch.cat([left, right]) * 2).mean()
        train(loss_of)
        """,
    "learned step size of a quantiser": """
        class Quantise(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h, step):
                ctx.save_for_backward(h / step)
                return (h / step).round() * step
            @staticmethod
            def backward(ctx, g):
                (levels,) = ctx.saved_tensors
                return g, (g * (levels.round() - levels)).sum()
        step = torch.tensor(0.1, requires_grad=True)
        (Quantise.apply(x, step).sum() + Quantise.apply(body(x), step).sum()).backward()
        """,
    "batched and transformed gradients": """
        torch.autograd.functional.jacobian(body, x, vectorize=True)
        torch.func.vmap(torch.func.grad(lambda row: row.detach().sum() * row.sum()))(x)
        """,
    "bad batch skipped by hand": """
        for scale in (1.0, float("nan"), 1.0):
            opt.zero_grad()
            loss = head(body(x * scale)).square().mean()
            loss.backward()
            if loss.isfinite():
                opt.step()
        """,
}


@pytest.mark.parametrize("name", NONFINITE)
def test_names_the_birth_of_a_bad_value(shell, name):
    assert run(shell, NONFINITE[name]) == blamed(shell)
    assert shell.finding.kind == "nonfinite"


@pytest.mark.parametrize("name", WRONG)
def test_names_a_wrong_backward(shell, name):
    forward, backward = WRONG[name]
    assert run(shell, FUNCTION.format(forward=forward, backward=backward)) == blamed(shell)
    assert (shell.finding.kind, shell.finding.tensor.name) == ("derivative", "h")


@pytest.mark.parametrize("name", RIGHT)
def test_right_or_deliberate_backward_is_no_finding(shell, name):
    forward, backward = RIGHT[name]
    run(shell, FUNCTION.format(forward=forward, backward=backward))
    assert shell.result.success
    assert shell.report.findings == ()


@pytest.mark.parametrize("name", SHARED)
def test_names_a_write_to_a_shared_gradient_and_verifies_the_fix(shell, name):
    assert run(shell, SHARED[name]) == blamed(shell)
    assert shell.finding.kind == "silent"
    assert shell.report.fixes[0].verdict == "verified"


@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_is_left_alone(shell, name):
    run(shell, CORRECT[name])
    assert shell.result.success
    assert shell.report.findings == ()


def test_report_gives_the_input_value_and_the_step(shell):
    run(
        shell,
        """
        w = torch.tensor([3.0, 7.0], requires_grad=True)
        for shift in range(5):
            (w - shift).sqrt().sum().backward()
        """,
    )
    assert "`sqrt` got 0." in shell.finding.why
    assert "backward call 4 " in shell.finding.why
    assert [wrong.name for wrong in shell.finding.wrong_gradients] == ["w"]


def test_data_spoiled_in_an_earlier_checked_cell(shell):
    marked = run(shell, "x[:, 0] = 0\nx = x / x.abs().amax(0)  # culprit")
    shell.run("%%gradcheck\ntrain(lambda: F.mse_loss(head(body(x)), y))")
    assert blamed(shell) == marked


def test_weights_that_were_spoiled_before_are_said_to_be(shell):
    shell.run("w = nn.Parameter(torch.tensor([1.0, float('nan')]))")
    run(shell, "w.square().sum().backward()")
    assert "`w` already held NaN" in shell.finding.headline


def test_loss_scaler_that_never_recovers_is_a_finding(shell):
    marked = run(
        shell,
        """
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(25):
            opt.zero_grad()
            loss = (body(x) * 0).sqrt().sum()  # culprit
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        """,
    )
    assert blamed(shell) == marked


def test_finite_differences_leave_no_trace(shell):
    code = """
        calls = []
        class Noisy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                calls.append(print("forward"))
                ctx.keep = torch.rand_like(h) > 0.5
                return h * ctx.keep
            @staticmethod
            def backward(ctx, g):
                return g * ctx.keep
        Noisy.apply(body(x)).sum().backward()
        state = torch.get_rng_state()
        """
    run(shell, code)
    assert "`Noisy` agrees with finite differences" in shell.report.all_clear
    assert shell.printed.count("forward") == len(shell.variables["calls"]) == 1
    assert torch.equal(shell.variables["state"], torch.get_rng_state())


FORWARDS = {
    "with a default": "def forward(ctx, h, power=3):\n        return h**power",
    "with any arguments": "def forward(ctx, *hs):\n        return hs[0] ** 3",
    "decorated": "@torch.amp.custom_fwd(device_type='cpu')\n"
    "    def forward(ctx, h):\n        return h**3",
    "without a ctx": "def forward(h):\n        return h**3\n"
    "    @staticmethod\n    def setup_context(ctx, inputs, output):\n        pass",
}
CUBE = """class Cube(torch.autograd.Function):
    @staticmethod
    {}
    @staticmethod
    def backward(ctx, g):
        return 7 * g
cube = Cube.apply"""


@pytest.mark.parametrize("forward", FORWARDS)
def test_inputs_are_seen_however_forward_takes_them(shell, forward):
    shell.run(CUBE.format(FORWARDS[forward]))
    run(shell, "cube(body(x)).sum().backward()")
    assert shell.finding.kind == "derivative"
    assert sys.getprofile() is None


def test_a_profiler_keeps_its_place_and_the_function_is_named_as_unchecked(shell):
    shell.run("import sys\n" + CUBE.format(FORWARDS["with a default"]))
    code = """
        sys.setprofile(mine := lambda *event: None)
        cube(body(x)).sum().backward()
        is_kept = sys.getprofile() is mine
        sys.setprofile(None)
        """
    run(shell, code)
    assert shell.variables["is_kept"]
    assert "the backward of `Cube`, whose inputs" in shell.report.all_clear


def test_forgotten_mask_is_a_hazard_rather_than_all_clear(shell):
    run(shell, FUNCTION.format(forward="h.relu()", backward="g"))
    assert [hazard.kind for hazard in shell.report.hazards] == ["derivative"]


def test_nan_loss_with_finite_gradients_is_a_hazard(shell):
    run(shell, "(body(x) - 50).log().sum().backward()")
    assert shell.report.findings == ()
    assert "makes NaN, which reaches the loss" in shell.report.hazards[0].headline


def test_checks_keep_no_graph_alive(shell):
    run(
        shell,
        """
        import gc, weakref
        gc.disable()
        storages, losses = [], []
        for step in range(6):
            h = body(x).tanh()
            h.register_hook(lambda g: g)
            storages.append(weakref.ref(h.untyped_storage()))
            loss = (h.square() + 1).sqrt().sum()
            losses.append(loss.detach())
            if step % 2:
                loss.backward()
        del h, loss
        alive = [storage() is not None for storage in storages]
        gc.enable()
        """,
    )
    assert shell.variables["alive"] == [False] * 6
