"""After Apply, training goes on where it stopped, and only once."""

import pytest
from journeys import code_to_go_on, quick_reports, run_as  # noqa: F401

STEP = """def step(is_faulty):
    opt.zero_grad()
    z = model(torch.ones(2)).sigmoid()
    if is_faulty:
        z += 1
    z.sum().backward()
    opt.step()
    schedule.step()
    return z.sum()"""
MAKE = """model = nn.Linear(2, 2)
opt = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=16)"""
LOOP = """history, best = [], 9
for epoch in %s:
    for batch in range(2):
        loss = step((epoch, batch) >= (5, %d))
    history.append(loss)
    best = min(best, loss)
print('''a\n  b''')"""


def applied(shell, *cells):
    assert not shell.run(*cells).success
    shell.run("%inplace apply")
    return shell.printed


@pytest.mark.parametrize("passes", ["range(8)", "range(0, epochs, 1)", "tqdm(range(epochs))"])
@pytest.mark.parametrize("is_one_cell", [False, True])
def test_it_goes_on_from_the_epoch_with_its_history(shell, passes, is_one_cell):
    shell.run("from tqdm import tqdm\nepochs = 8", STEP)
    cells = MAKE, LOOP % (passes, 0)
    shell.run(*(["\n".join(cells)] if is_one_cell else cells), "for epoch in 'ab': pass")
    first = shell.variables["history"][0]
    shell.run("%inplace apply")
    assert "It goes on at `epoch = 5`" in shell.printed
    assert shell.run(shell.ipython.rl_next_input).success
    assert shell.printed.startswith("a\n  b\n")
    assert (len(shell.variables["history"]), shell.variables["schedule"].last_epoch) == (8, 16)
    assert shell.variables["history"][0] is first


@pytest.mark.parametrize("passes", ["range(8)", "range(1, config['epochs'] + 1)"])
def test_a_pass_that_the_schedule_has_partly_counted_is_not_repeated(shell, passes):
    loop = "from __future__ import annotations\n" + LOOP % (passes, 1)
    said = applied(shell, "config = {'epochs': 8}", STEP, MAKE, loop)
    assert "`epoch = 6`, since `schedule` has counted a part" in said
    assert shell.run(shell.ipython.rl_next_input).success


def test_a_model_that_was_built_anew_since_starts_over(shell):
    shell.run(STEP, MAKE, LOOP % ("range(8)", 0), MAKE, "%inplace apply")
    assert "Next: run In[4] again. The loop starts over." in shell.printed


@pytest.mark.parametrize(
    "loop",
    [
        LOOP % ("[0, 5, 6]", 0),
        "epoch = 3\n" + LOOP % ("range(epoch, epoch + 5)", 0),
        "def train():\n    for epoch in range(8):\n        step(epoch > 4)\ntrain()",
    ],
)
def test_any_other_loop_is_said_to_start_over(shell, loop):
    assert "The loop starts over, unlike `schedule`." in applied(shell, STEP, MAKE, loop)


def test_a_second_fault_goes_on_from_the_cell_to_go_on_with(shell):
    step = STEP.replace(
        "    z.sum().b", "    y = z.exp()\n    if late():\n        y[0] = 0\n    y.sum().b"
    )
    shell.run("%config InplaceMagics.replay = False", "late = lambda: False", "%inplace watch")
    applied(shell, step, MAKE, LOOP % ("range(8)", 0))
    code = shell.ipython.rl_next_input
    shell.run("%config InplaceMagics.replay = True", "%inplace on", "late = lambda: epoch == 7")
    applied(shell, code)
    assert shell.report.fixes[0].verdict == "verified"
    assert code_to_go_on(shell).startswith("for epoch in range(7, 8):")
    assert shell.run(shell.ipython.rl_next_input).success
    assert len(shell.variables["history"]) == 8


def test_run_all_does_not_train_in_the_cell_to_go_on_with_as_well(shell):
    loop = LOOP % ("range(8)", 0)
    applied(shell, STEP, MAKE, loop)
    code = shell.ipython.rl_next_input
    assert shell.run(MAKE, loop).success
    assert shell.run(code).success
    assert shell.printed.startswith("Skipped: no training from In[4]")
    assert len(shell.variables["history"]) == 8


def test_a_state_that_holds_the_failed_graph_starts_anew_and_the_history_does_not(shell):
    loop = """losses = []; best = 9
state = None
for t in range(4):
    out, state = rnn(torch.ones(2, 1, 3), state)
    loss = out.sum()
    loss.backward(); losses.append(loss)"""
    applied(shell, "rnn = nn.GRU(3, 2)", loop)
    assert code_to_go_on(shell).startswith("state = None\nfor t in range(1, 4):")
    assert shell.run(shell.ipython.rl_next_input).success
    assert len(shell.variables["losses"]) == 4
