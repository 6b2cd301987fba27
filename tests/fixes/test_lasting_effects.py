"""Random programs whose write has a lasting effect. An oracle judges each verified fix."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ipy_inplace.fixes import search

# How the state is made, how the step comes by it, and how it is read at the end.
HOLDERS = [
    ("memory = {'bank': torch.rand(4) + 1}", "bank = memory['bank']", "memory['bank']"),
    ("net._bank = torch.rand(4) + 1", "bank = net._bank", "net._bank"),
    ("net._rows = torch.rand(2, 4) + 1", "bank = net._rows[1]", "net._rows"),
    ("banks = [torch.rand(4) + 1]", "(bank,) = banks", "banks[0]"),
    ("table = torch.rand(4) + 1", "bank = table.detach()", "table"),
]
SAVES = ["(net(x) * bank).sum()", "(net(x) / bank).square().mean()", "net(bank).tanh().sum()"]
WRITES = [
    "bank *= 0.5",
    "bank.lerp_(x[0], 1e-5)",
    "bank[0] = 3",
    "bank.copy_(x[1].abs() + 1)",
    "for part in [bank]: part += 0.25",
    "decay(bank)",
]
PROGRAM = """
def decay(values):
    values *= 0.9

def main():
    torch.manual_seed(0)
    net, x = nn.Linear(4, 4), torch.randn(3, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    {make}

    def step():
        {reach}
        loss = {save}
        {write}
        return loss

    for _ in range({steps}):
        optimizer.zero_grad()
        step().backward()
        optimizer.step()
    return net.weight.grad, net.weight, {read}

result = main()
"""


def outcome(code, copy_on_save):
    """The gradient, the weight and the state. With copies, the code as written runs through."""
    scope = {"torch": torch, "nn": torch.nn}
    pack = (lambda tensor: tensor.detach().clone()) if copy_on_save else None
    if pack:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            exec(code, scope)
    else:
        exec(code, scope)
    return [tensor.detach() for tensor in scope["result"]]


@pytest.mark.slow
@settings(
    max_examples=15,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(*map(st.sampled_from, (HOLDERS, SAVES, WRITES, [1, 3])))
def test_a_verified_fix_has_the_gradients_and_effects_of_the_oracle(
    shell, holder, save, write, steps
):
    make, reach, read = holder
    code = PROGRAM.format(make=make, reach=reach, read=read, save=save, write=write, steps=steps)
    shell.start_afresh()
    assert not shell.run(code).success
    assert_verified_fixes_match_the_oracle(shell, code)


def assert_verified_fixes_match_the_oracle(shell, code):
    verified = [fix for fix in shell.report.fixes if fix.verdict == "verified"]
    assert verified
    expected = outcome(code, copy_on_save=True)
    for fix in verified:
        found = outcome(fix.edits[-1].source, copy_on_save=False)
        for ours, theirs in zip(expected, found, strict=True):
            assert theirs.flatten().tolist() == pytest.approx(ours.flatten().tolist(), 1e-6), fix


@pytest.mark.parametrize("holder", [HOLDERS[0], HOLDERS[-1]])
def test_a_slow_step_is_judged_on_one_pass_and_still_keeps_its_write(shell, monkeypatch, holder):
    monkeypatch.setattr(search, "_SLOW_SECONDS", -1)
    make, reach, read = holder
    code = PROGRAM.format(
        make=make, reach=reach, read=read, save=SAVES[0], write=WRITES[0], steps=3
    )
    shell.run(code)
    assert_verified_fixes_match_the_oracle(shell, code)
