"""Apply, undo and check in a notebook whose cells have been edited, copied and run out of order."""

import pytest
from journeys import quick_reports, run_as  # noqa: F401

WRITE, RIGHT, WRONG = "z += h", "z = z + h", "z = z.detach() + h"
NET = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        h = self.a(x) * 2
        z = torch.sigmoid(self.b(h))
        z += h
        return self.c(z)"""
METHOD = "\n\n    def predict(self, x):\n        return self(x).detach()"
MAKE = "x = torch.randn(16, 4)\nmodel = Net()\nopt = torch.optim.Adam(model.parameters(), 0.01)"
LOOP = """for epoch in range(4):
    opt.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    opt.step()"""


def run_all(shell, net=NET, make=MAKE, loop=LOOP):
    cells = {"net": net, "make": make, "loop": loop}
    return [run_as(shell, cell_id, text) for cell_id, text in cells.items()][-1].success


def checked(shell):
    shell.run("%inplace check")
    assert shell.report.is_check, shell.printed
    return shell.report.fixes[0].verdict


def test_a_late_load_edits_the_newest_text_and_the_live_model(bare):
    bare.run(bare.IMPORTS, NET, MAKE, LOOP, NET + METHOD, LOOP, "%load_ext ipy_inplace")
    bare.run("%inplace replay", "%inplace apply")
    fix = bare.report.fixes[0]
    assert ([edit.original for edit in fix.edits], fix.verdict) == ([NET + METHOD], "verified")
    assert bare.ipython.rl_next_input == NET.replace(WRITE, RIGHT) + METHOD
    assert bare.run(LOOP).success


def test_other_changes_are_listed_and_do_not_decide(shell):
    run_as(shell, "net", NET.replace("8", "32"))
    run_all(shell)
    make = MAKE.replace("Adam", "SGD").replace("0.01", "0.1")
    loop = f"seen = []\n{LOOP.replace('4', '9')}\n    seen.append(loss.item())"
    assert run_all(shell, NET.replace(WRITE, RIGHT) + METHOD, make, loop)
    assert checked(shell) == "verified"
    assert "at In[6]:11, In[7]:3, In[8]:1, In[8]:2 and In[8]:7" in shell.report.notes[0]
    assert (shell.report.fixes[0].title, shell.report.warning) == ("Your edit of In[6]", None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* 2", "* 3"),
        ("        return", "        z = h\n        return"),
        ("h))", "h))\n        h = h.detach()"),
    ],
)
def test_another_change_of_the_forward_pass_is_compared(shell, old, new):
    run_all(shell)
    run_all(shell, NET.replace(WRITE, RIGHT).replace(old, new))
    assert checked(shell) == "differs"


def test_a_change_of_the_setup_is_compared_if_it_ends_the_error(shell):
    net = "def Net():\n    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))"
    run_all(shell, net)
    run_all(shell, net.replace("True", "False"), MAKE.replace("0.01", "0.1"))
    assert checked(shell) == "verified"


def test_a_number_on_the_line_that_leads_to_backward_is_a_setting(shell):
    loop = "[model(x).sum().backward() for _ in range(%d)];"
    run_all(shell, loop=loop % 2)
    run_all(shell, NET.replace(WRITE, RIGHT), loop=loop % 3)
    assert checked(shell) == "verified"


def test_check_says_that_the_live_model_has_other_code(shell):
    run_all(shell)
    run_all(shell, NET.replace(WRITE, WRONG))
    run_as(shell, "net", NET.replace(WRITE, RIGHT))
    assert checked(shell) == "verified"
    assert shell.report.warning.startswith("`model` still has the old code")


@pytest.mark.parametrize(("cut", "verdict"), [("states", "runs"), ("head(states)", "differs")])
def test_cutting_an_old_graph_is_called_the_usual_cure_if_all_still_trains(shell, cut, verdict):
    make = "head, x = nn.Linear(2, 2), torch.ones(2)\nopt = torch.optim.SGD(head.parameters(), 0.1)"
    loop = """states = head(head(x)).tanh()
for _ in range(3):
    opt.zero_grad()
    loss = head(states).square().sum() + 0 * head.bias.sum()
    loss.backward(retain_graph=True)
    opt.step()"""
    shell.run("%config InplaceMagics.fixes = False", make, loop)
    edits = {
        "states": loop.replace("states = ", "with torch.no_grad():\n    states = "),
        "head(states)": loop.replace("head(states)", "head(states).detach()"),
    }
    assert shell.run(edits[cut]).success
    assert checked(shell) == verdict
    assert shell.printed.startswith("Your edit changes the gradients") == (verdict == "runs")


@pytest.mark.parametrize("cell_id", ["net", "a-copy", None])
def test_after_a_check_apply_replaces_the_workaround_and_keeps_the_rest(shell, cell_id):
    run_all(shell)
    run_as(shell, cell_id, NET.replace(WRITE, WRONG) + METHOD)
    shell.run(MAKE, LOOP)
    assert checked(shell) == "differs"
    assert "`%inplace apply` puts" in shell.printed
    for command in ("%inplace fix", "%inplace apply"):
        assert shell.run(command).success
        assert shell.ipython.rl_next_input == NET.replace(WRITE, RIGHT) + METHOD
    assert shell.run(LOOP).success
    assert shell.variables["model"].b.weight.grad.any()
    shell.run("%inplace undo", LOOP)
    assert shell.variables["model"].b.weight.grad is None


def test_the_same_fix_comes_again_after_an_undo(shell):
    run_all(shell)
    shell.run("%inplace apply", LOOP, "%inplace undo")
    run_as(shell, "handed-over", shell.ipython.rl_next_input)
    shell.run(MAKE, LOOP)
    (edit,) = (fix := shell.report.fixes[0]).edits
    assert (fix.verdict, edit.cell_id, RIGHT in edit.source) == ("verified", "handed-over", True)


def test_a_finding_in_another_cell_is_no_part_of_the_fix_or_the_check(shell):
    run_as(shell, "net", NET)
    run_as(shell, "make", MAKE)
    shell.run("%%gradcheck\nu = model.a(x).exp()\nu.data.add_(1)\nu.sum().backward()")
    assert shell.finding.kind == "silent"
    run_as(shell, "loop", LOOP)
    (edit,) = (fix := shell.report.fixes[0]).edits
    assert (fix.verdict, edit.cell_id, len(shell.report.findings)) == ("verified", "net", 1)
    run_all(shell, NET.replace(WRITE, RIGHT))
    assert checked(shell) == "verified"


def test_a_file_that_is_mended_on_disk_is_said_to_be(shell, tmp_path):
    text = f"import torch\nfrom torch import nn\n{NET}"
    (file := tmp_path / "net.py").write_text(text)
    run_all(shell, "from net import Net")
    assert "`import importlib, net; importlib.reload(net)`" in str(shell.report)
    file.write_text(text.replace(WRITE, RIGHT))
    shell.run("%inplace apply")
    assert "On disk, `net.py` had it already" in shell.printed
    assert shell.run(LOOP).success


def test_a_failure_of_code_that_is_mended_on_disk_says_how_to_load_it(shell, tmp_path):
    text = f"import torch\nfrom torch import nn\n{NET}"
    (file := tmp_path / "net.py").write_text(text)
    run_all(shell, "from net import Net")
    file.write_text(text.replace(WRITE, RIGHT))
    shell.run(LOOP)
    assert shell.report.advice.startswith("The fix is already in `net.py` on disk")
    assert "`import importlib, net; importlib.reload(net)`" in shell.finding.unknown


@pytest.mark.parametrize("leftover", ["apply", "apply 2", "fix", "undo", "check"])
def test_a_command_that_was_left_in_does_not_stop_run_all(shell, leftover):
    assert shell.run(f"%inplace {leftover}").success
    assert len(shell.printed.splitlines()) == 1
