"""Fixes for optimizer steps and old graphs: what they do, and what is never offered."""

import textwrap

import pytest

pytestmark = pytest.mark.slow

NETS = """
def stack(i=3, o=3):
    return nn.Sequential(nn.Linear(i, 5), nn.Tanh(), nn.Linear(5, o))
actor, critic = stack(), stack()
actor_opt = torch.optim.SGD(actor.parameters(), lr=0.1)
critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
x, y = torch.randn(2, 8, 3)
"""
UPDATE = """
def update(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
LOSSES = "critic_loss = (critic(x) - y).square().mean()\nactor_loss = -critic(actor(x)).mean()\n"


def edited_cell(fix):
    return fix.edits[-1].source


def test_a_step_moves_with_its_condition(shell):
    guarded = "if is_on:\n    seen = 1\n    update(critic_opt, critic_loss)\n"
    shell.run(NETS, UPDATE, f"is_on = True\n{LOSSES}{guarded}update(actor_opt, actor_loss)")
    fix = shell.report.fixes[0]
    assert fix.verdict == "verified"
    assert edited_cell(fix).endswith(
        "if is_on:\n    seen = 1\nupdate(actor_opt, actor_loss)\n"
        "if is_on:\n    update(critic_opt, critic_loss)"
    )


def test_lines_that_move_to_the_end_of_a_later_cell_stand_there_once(shell):
    first = f"{LOSSES}update(critic_opt, critic_loss)\n"
    shell.run(NETS, UPDATE, first, "update(actor_opt, actor_loss)\n")
    assert edited_cell(shell.report.fixes[0]).count("critic_opt") == 1


def test_a_step_before_its_own_backward_moves_behind_it(shell):
    head = "for _ in range(3):\n    loss = actor(x).mean()\n"
    step, rest = "    actor_opt.step()\n", "    actor_opt.zero_grad()\n    loss.backward()\n"
    shell.run(NETS, head + step + rest)
    assert edited_cell(shell.report.fixes[0]) == head + rest + step


def test_losses_that_need_each_others_weights_get_the_floor_below_a_plain_edit(shell):
    losses = "critic_loss = actor(critic(x)).mean()\nactor_loss = critic(actor(x)).mean(); n = 1\n"
    shell.run(
        NETS, UPDATE, f"{losses}update(critic_opt, critic_loss)\nupdate(actor_opt, actor_loss)"
    )
    found = [(fix.verdict, "saved_tensors_hooks" in edited_cell(fix)) for fix in shell.report.fixes]
    assert found == [("runs", False), ("verified", True)]


def test_a_loop_whose_head_computes_the_losses_is_followed_to_its_last_step(shell):
    pairs = "((critic_opt, out.square().mean()), (actor_opt, out.abs().mean()))"
    update = "opt.zero_grad()\nloss.backward(retain_graph=True)\nopt.step()"
    step = f"out = critic(actor(x))\nfor opt, loss in {pairs}:\n{textwrap.indent(update, '    ')}"
    shell.run(NETS, "for _ in range(2):\n" + textwrap.indent(step, "    "))
    fix = shell.report.fixes[0]
    assert (fix.verdict, "steps after the loop" in fix.title) == ("verified", True)


def test_a_reversed_loop_is_not_verified_if_its_variable_could_be_read_afterwards(shell):
    loop = "for opt, loss in [(critic_opt, critic_loss), (actor_opt, actor_loss)]:\n"
    step = f"{LOSSES}{loop}    update(opt, loss)\n"
    function = "def train():\n" + textwrap.indent(step + "%s", "    ") + "\ntrain()"
    cells = {function % "": "verified", function % "print(loss.item())": "runs", step: "runs"}
    for cell, verdict in cells.items():
        shell.run(NETS, UPDATE, cell)
        (fix,) = (f for f in shell.report.fixes if "reverse" in f.title)
        assert fix.verdict == verdict
        assert ("ends on another pass" in fix.check) == (verdict == "runs")


def test_a_helper_with_a_caller_that_did_not_run_keeps_its_backward(shell):
    shell.run(
        NETS,
        "def loss_of(net):\n    loss = net(x).mean()\n    loss.backward()\n    return loss",
        "def other():\n    loss_of(critic)\n    critic_opt.step()",
        "loss = loss_of(actor)\nloss.backward()\nactor_opt.step()",
    )
    assert shell.report.fixes
    assert all(edit.cell != 3 for fix in shell.report.fixes for edit in fix.edits)
    assert "retain_graph" not in edited_cell(shell.report.fixes[0])


def test_an_old_result_that_is_only_compared_with_is_never_computed_again(shell):
    """With a further term the gradient would not vanish, and so nothing else would tell."""
    shell.run(
        NETS,
        """
        old = actor(x).log_softmax(1)
        for _ in range(3):
            new = actor(x).log_softmax(1)
            actor_opt.zero_grad()
            (((new - old).exp() * y).mean() + 0.1 * new.mean()).backward(retain_graph=True)
            actor_opt.step()
        """,
    )
    (fix,) = shell.report.fixes
    assert edited_cell(fix).startswith("old = actor(x).log_softmax(1).detach()")


def test_no_fix_detaches_what_an_optimizer_trains(shell):
    shell.run(
        NETS + "both = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.1)",
        """
        code = actor(x)
        for _ in range(3):
            both.zero_grad()
            critic(code).mean().backward(retain_graph=True)
            both.step()
        """,
    )
    assert shell.report.fixes
    assert not any("detach" in edited_cell(fix) for fix in shell.report.fixes)


@pytest.mark.parametrize("start", ["None", "0", "torch.zeros(3)"])
def test_state_is_detached_in_its_layer_whatever_it_starts_as(shell, start):
    layer = f"""
        class Smooth(nn.Module):
            def __init__(self):
                super().__init__()
                self.mean = {start}
            def forward(self, h):
                before = 0 if self.mean is None else self.mean
                self.mean = 0.9 * before + h.mean(0).tanh()
                return h * self.mean
        smooth = Smooth()
    """
    loop = "for _ in range(3):\n    update(actor_opt, smooth(actor(x)).mean())"
    shell.run(NETS + UPDATE, layer, loop)
    (edit,) = shell.report.fixes[0].edits
    assert "self.mean = self.mean.detach()" in edit.source
    assert shell.run(edit.source, loop).success


def test_state_that_a_step_passes_through_several_times_is_cut_only_between_steps(shell):
    shell.run(
        NETS + UPDATE,
        """
        class Cell:
            h = torch.zeros(8, 3)
            def advance(self):
                self.h = actor(self.h + x)
                return self.h
        cell = Cell()
        """,
        "for _ in range(3):\n    update(actor_opt, [cell.advance() for _ in range(4)][-1].mean())",
    )
    assert shell.report.fixes[0].title.startswith("Detach `cell.h` after each backward")


@pytest.mark.parametrize(
    "reset", ["state.data.zero_()", "with torch.no_grad():\n        state.fill_(0)"]
)
def test_a_reset_that_leaves_no_node_is_found_too(shell, reset):
    step = "state = (state + actor(x)).sin() + 1\n    update(actor_opt, state.mean())"
    shell.run(
        NETS + UPDATE, f"state = torch.zeros(8, 3)\nfor _ in range(3):\n    {reset}\n    {step}"
    )
    assert shell.report.fixes[0].title == "Detach `state` at the reset"


def test_a_reset_that_keeps_the_graph_is_named(shell):
    step = "state.zero_()\n    state = (state + actor(x)).sin() + 1"
    step += "\n    update(actor_opt, state.mean())"
    shell.run(NETS + UPDATE, f"state = torch.zeros(8, 3)\nfor _ in range(3):\n    {step}")
    assert "`state.zero_()` at In[3]:3 resets the values" in shell.finding.why
    assert "state.zero_()\n    state.detach_()" in edited_cell(shell.report.fixes[0])


@pytest.mark.parametrize(
    ("body", "is_for_eval"),
    [
        ("if not self.training: h *= 2", True),
        ("if not self.training: h[h < 0] = 0", True),
        ("if self.training: return h\n        h *= 2", True),
        ("if self.training: pass\n        h *= 2", False),
    ],
)
def test_eval_mode_is_blamed_only_for_a_write_that_depends_on_it(shell, body, is_for_eval):
    forward = f"    def forward(self, x):\n        h = super().forward(x).exp()\n        {body}"
    shell.run(
        f"class Net(nn.Linear):\n{forward}\n        return h\nnet = Net(2, 2).eval()",
        "net(torch.ones(2)).sum().backward()",
    )
    assert shell.finding.headline.startswith("`net` is trained in eval mode") == is_for_eval
    assert edited_cell(shell.report.fixes[0]).startswith("net.train()") == is_for_eval


def test_retain_graph_stays_for_a_branch_that_did_not_run(shell):
    shell.run(
        NETS,
        """
        h = torch.zeros(8, 3)
        for i in range(3):
            h = actor(h + x)
            actor_opt.zero_grad()
            if True:
                h.mean().backward(retain_graph=True)
            if i == 500:
                h.std().backward()
            actor_opt.step()
        """,
    )
    assert shell.report.fixes
    assert all("retain_graph=True" in edited_cell(fix) for fix in shell.report.fixes)


def test_nothing_is_moved_or_detached_unchecked_and_the_advice_names_the_lines(shell):
    cell = f"{LOSSES}critic_loss.backward()\ncritic_opt.step()\nactor_loss.backward()"
    shell.run("%inplace watch\n%config InplaceMagics.replay = False", NETS, cell)
    assert shell.report.fixes == ()
    assert "`actor_loss.backward()` at In[4]:5 come before `critic_opt" in shell.report.advice


def test_a_fault_that_lies_steps_ahead_is_found_when_the_check_is_widened(shell):
    body = (
        "h = actor(x).exp()\n    if i == 0: h += 1\n    if i == 9: h *= 2\n    h.sum().backward()"
    )
    shell.run(NETS, cell := f"for i in range(12):\n    {body}")
    fixed = edited_cell(shell.report.fixes[0])
    assert fixed != cell
    assert shell.run(fixed).success


def test_a_binding_inside_a_call_that_is_left_out_still_happens(shell):
    shell.run(
        NETS + "file = open('log.txt', 'w')",
        "def step():\n    h = actor(x).exp()\n    h += 1\n"
        "    print('loss', loss := h.mean(), file=file)\n    loss.backward()",
        "step()",
    )
    assert "verified" in [fix.verdict for fix in shell.report.fixes]


def test_data_without_a_seed_does_not_keep_a_fix_from_being_verified(shell):
    shell.run(
        NETS + "import numpy as np",
        "data = torch.tensor(np.random.default_rng().normal(size=(8, 3))).float()\n"
        "h = actor(data).exp()\nh += 1\nh.square().mean().backward()",
    )
    assert shell.report.fixes[0].verdict == "verified"


def test_two_files_with_one_name_are_told_apart(shell, tmp_path):
    for folder, code in (("saving", "return x.exp()"), ("writing", "x += 1\n    return x")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "layers.py").write_text(f"def f(x):\n    {code}\n")
    shell.run(
        NETS + "import saving.layers, writing.layers",
        "writing.layers.f(saving.layers.f(actor(x))).sum().backward()",
    )
    labels = shell.finding.saved.label, shell.finding.written.label
    assert labels == ("saving/layers.py:2", "writing/layers.py:2")
    assert shell.report.fixes[0].edits[0].label.endswith("ing/layers.py")
