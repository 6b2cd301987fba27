"""A re-run harms no package, although it has never heard of it."""

import functools

import pytest
from fingerprint import fingerprint
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

NAMES = ["tally", "inkwell", "ledger", "courier"]
SETUP = f"""
import {", ".join(NAMES)}
from inkwell._native import append
from tally import log as log_by_name
w = torch.ones(3, requires_grad=True)
def helper(package):
    package.log(2)
"""
STEP = ["y = w.exp()", "y += 1", "y.sum().backward()"]
CALLS = [
    *(f"{name}.log(1)" for name in NAMES),
    *(f"helper({name})" for name in NAMES),
    *(f"from {name} import log; log(3)" for name in NAMES),
    "append('ink.txt')",
    "inkwell._native.append('ink.txt')",
    "log_by_name(4)",
    "tally.events.append(5)",
    "tally.Registry.entries.clear()",
    "tally.total = -1",
    "w.register_hook(lambda gradient: tally.log(6))",
    "open('notes.txt', 'a').write('x')",
    "torch.save(w, 'w.pt')",
    "torch.manual_seed(7)",
]


def assert_diagnosed_and_unharmed(shell, packages, lines):
    shell.run("%inplace off", SETUP, "\n".join(lines))

    def state():
        return fingerprint(shell.ipython, None), [package.state() for package in packages.values()]

    before = state()
    shell.run("%inplace replay")
    assert state() == before
    assert (shell.finding.written.code, shell.report.warning) == ("y += 1", None)
    assert shell.report.fixes[0].verdict == "verified"


@pytest.mark.parametrize("name", NAMES)
def test_package_is_unharmed_wherever_it_is_called(shell, made_up_packages, name):
    call = f"{name}.log(0)"
    lines = [call, STEP[0], call, STEP[1], call, STEP[2], call]
    assert_diagnosed_and_unharmed(shell, made_up_packages, lines)


@pytest.mark.slow
@settings(
    max_examples=12,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(CALLS)), min_size=2, max_size=5),
    st.booleans(),
)
def test_random_effects_around_a_failure(shell, made_up_packages, effects, in_loop):
    shell.start_afresh()
    lines = list(STEP)
    for place, call in sorted(effects, reverse=True):
        lines.insert(place, call)
    if in_loop:
        lines = ["for step in range(2):", *(f"    {line}" for line in lines)]
    assert_diagnosed_and_unharmed(shell, made_up_packages, lines)


NEEDED = "(lambda y: (inkwell.log(0), y.add_(1))[1])(w.exp()).sum().backward()"


def test_a_package_that_the_step_needs_is_named_and_can_be_allowed(shell, made_up_packages):
    shell.run(SETUP, NEEDED)
    assert shell.finding.written is None
    assert "`%inplace replay --allow inkwell`" in shell.finding.unknown
    assert made_up_packages["inkwell"].state() == 1
    shell.run("%inplace replay --allow inkwell")
    assert "y.add_(1)" in shell.finding.written.code
    assert "the file `ink.txt` changed" in shell.report.warning
    assert str(shell.report).startswith("While the code was re-run")


def test_the_setting_keeps_the_choice(shell, made_up_packages):
    shell.run("%config InplaceMagics.allow = ['inkwell']", SETUP, NEEDED)
    assert shell.finding.written is not None


def test_a_failure_that_cannot_be_rerun_is_tracked_the_next_time(shell, made_up_packages):
    shell.run(SETUP, NEEDED)
    assert "run the cell again" in shell.finding.unknown
    shell.run(NEEDED)
    assert (shell.finding.evidence, made_up_packages["inkwell"].state()) == ("observed", 2)
    assert "y.add_(1)" in shell.finding.written.code


def test_a_changed_weight_is_said_first(shell, made_up_packages, monkeypatch):
    shell.run("net = nn.Linear(1, 1)")
    memory = shell.variables["net"].bias.detach().numpy()
    monkeypatch.setattr("math.poke", functools.partial(memory.__iadd__, 1), raising=False)
    shell.run(SETUP, "\n".join(["import math; math.poke()", *STEP]))
    assert "`net.bias` changed" in shell.report.warning
