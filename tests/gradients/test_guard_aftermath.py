"""What the guard says when its error is caught, when another comes first, and how to go on."""

import inspect

import pytest
import torch
from marked import blamed
from test_guard import guarded

import ipy_inplace

LOOP = """
for x in batches:
    try:
        head(body(x.log())).mean().backward()
        opt.step()
        opt.zero_grad()
    except FloatingPointError:
        {}
"""
REFUSALS = {
    "distribution": "torch.distributions.Normal(out, 1.0, validate_args=True)",
    "a loss function": "F.binary_cross_entropy(out.sigmoid(), torch.ones(8, 1))",
    "a draw": "torch.multinomial(out.flatten().softmax(0), 1)",
    "assert": "assert not out.isnan().any()",
    "own error": "if not out.mean().isfinite(): raise RuntimeError('it has diverged')",
}
MISTAKES = [
    "loss.numpy()",
    "print(loss, lsos)",
    "assert loss.shape == (8,)",
    "F.binary_cross_entropy(body(x) * 50, torch.ones(8, 6))",
]


def test_a_caught_stop_is_a_hazard(shell):
    guarded(shell, LOOP.format("opt.zero_grad()"))
    assert not shell.report.findings
    assert shell.report.hazards[0].headline == "The guard has stopped 1 of 40 steps"


def test_a_caught_stop_that_blocks_all_later_steps_is_a_finding(shell):
    guarded(shell, LOOP.format("pass"))
    assert shell.finding.headline == "The guard has stopped 14 of 40 steps"
    assert "For 13 of them" in shell.finding.why


def test_a_block_that_catches_a_stop_gets_no_all_clear_and_is_told_early(capsys):
    weight = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with ipy_inplace.watch(guard=True) as watched:
        for _ in range(3):
            weight.sqrt().sum().backward()
            with pytest.raises(FloatingPointError):
                optimizer.step()
        assert capsys.readouterr().err.count("No step can pass") == 1
    assert watched.report.findings and not watched.report.all_clear


@pytest.mark.parametrize("header", ["", "%%gradcheck\n"])
def test_gradients_that_a_stop_has_left_are_said_to_be(shell, header):
    guarded(shell, LOOP.format("raise"))
    shell.run(f"{header}head(body(batches[0])).mean().backward(); opt.step()")
    assert shell.finding.headline == "A gradient was non-finite before backward added to it"
    assert shell.run(
        "opt.zero_grad(); head(body(batches[0])).mean().backward(); opt.step()"
    ).success


@pytest.mark.parametrize("name", REFUSALS)
def test_a_nan_that_raises_before_the_step_is_traced(shell, name):
    code = f"""
        def fit():
            for x in batches:
                shares = x / x.sum(1, keepdim=True)  # culprit
                out = head(F.dropout(body(shares)))
                {REFUSALS[name]}
                opt.zero_grad(); out.mean().backward(); opt.step()
        fit()
        """
    assert guarded(shell, code) == blamed(shell)
    assert "sample 5" in shell.finding.why
    assert "_ipy_inplace" not in str(shell.report)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_another_error_beside_a_nan_gets_no_report(shell, mistake):
    guarded(shell, "loss = head(body(x)).mean() * 0 / 0")
    before = ipy_inplace.last_report()
    assert not shell.run(mistake).success
    assert ipy_inplace.last_report() is before


def test_the_way_on_names_spoiled_state_and_no_mask(shell):
    code = """
        body.register_buffer("mask", torch.tensor([0, -np.inf]))
        body.register_buffer("seen", torch.zeros(4))
        state = torch.zeros(8, 6)
        for x in batches:
            body.seen[0] += x.log().mean().abs()
            state = body(x.log()) + state.detach()
            opt.zero_grad(); head(state).mean().backward(); opt.step()
        """
    guarded(shell, code)
    assert "Reset `body.seen` and `state`," in shell.report.advice


def test_the_way_on_says_when_the_weights_have_diverged(shell):
    guarded(shell, "train(lambda: F.mse_loss(body(x * 50), x[:, :1].expand(8, 6)), steps=200)")
    assert "If training has diverged, load a checkpoint" in shell.report.advice


@pytest.mark.parametrize("is_base_hooked", [False, True])
def test_a_step_that_might_have_coped_is_taken_back_whole(is_base_hooked):
    class Base(torch.optim.Adam):
        step = inspect.unwrap(torch.optim.Adam.step, stop=lambda f: not hasattr(f, "hooked"))

    class Averaging(Base):
        def step(self):
            self.count += 1
            self.param_groups[0]["lr"] *= 0.5
            self.slow["gradient"].lerp_(layer.weight.grad, 0.5)
            super().step()
            self.average.weight.data.lerp_(layer.weight.data, 0.5)

    def state():
        held = optimizer.count, optimizer.slow, optimizer.average.state_dict(), seen_by_hook
        return repr([layer.state_dict(), optimizer.state_dict(), held])

    layer, seen_by_hook = torch.nn.Linear(2, 1), []
    if is_base_hooked:  # torch runs the hooks again in the step of each class that has an instance
        Base(layer.parameters())
    optimizer = Averaging(layer.parameters())
    optimizer.count, optimizer.slow = 0, {"gradient": torch.zeros(1, 2)}
    optimizer.average = torch.nn.Linear(2, 1)
    optimizer.register_step_post_hook(lambda *_: seen_by_hook.append(layer.weight.sum().item()))
    with pytest.raises(FloatingPointError), ipy_inplace.watch(guard=True):
        for value in (2.0, 3.0, 0.0):
            optimizer.zero_grad()
            layer(torch.full((2,), value).log()).sum().backward()
            before = state()
            optimizer.step()
    assert optimizer.count == 2
    assert state() == before


@pytest.mark.parametrize(
    ("update", "notices"),
    [
        ("for p in body.parameters(): p.data -= 0.1 * p.grad", 1),
        ("if i % 5 == 4: torch._foreach_mul_([p.data for p in body.parameters()], 0.9)", 1),
        ("if i % 9 == 8: opt.step()", 0),
        ("noise.data += noise.grad.sign()", 0),
        ("body.bias.data += 1", 0),
    ],
)
def test_a_loop_that_the_guard_cannot_protect_is_told_once(update, notices, capsys):
    body, noise = torch.nn.Linear(4, 2), torch.zeros(4, requires_grad=True)
    names = {"torch": torch, "body": body, "noise": noise}
    names["opt"] = torch.optim.SGD(body.parameters(), lr=0.1)
    with ipy_inplace.watch(guard=True):
        for i in range(20):
            body(noise + 1).sum().backward()
            exec(update, names | {"i": i})
    assert capsys.readouterr().err.count("the guard cannot stop a NaN in this loop") == notices
