"""Fixes keep the user's text, and only a right one is called verified."""

import subprocess

import pytest

WEIGHT = "w = torch.randn(4, requires_grad=True)"


@pytest.mark.parametrize(
    ("write", "mended"),
    [
        ("y  -=  w - 1   # centre", "y = y - (w - 1)   # centre"),
        ("y += 2 * w", "y = y + 2 * w"),
        ("y.mul_( 2 ).add_(1)", "y = y.mul( 2 ).add(1)"),
        ("y[y > 1] = -1", "y = y.masked_fill(y > 1, -1)"),
        ("nn.functional.relu(y, inplace=True)", "y = nn.functional.relu(y)"),
        ("y[0] = 5", "y = y.clone()\ny[0] = 5"),
        ("if True: y[0] = 5", "if True: y = y.clone(); y[0] = 5"),
    ],
)
def test_edit_keeps_formatting_and_comments(shell, write, mended):
    cell = "y = w.exp()  # rates\n{}\n(y * w).sum().backward()"
    shell.run(WEIGHT, cell.format(write))
    fix = shell.report.fixes[0]
    assert (fix.verdict, fix.edits[0].source) == ("verified", cell.format(mended))


def test_fix_that_loses_an_update_of_state_is_not_verified(shell):
    shell.run(
        WEIGHT + "\nmemory = {'bank': torch.randn(4)}",
        """
        def score():
            bank = memory["bank"]
            loss = (w * bank).sum()
            bank *= 0.5
            return loss
        score().backward()
        """,
    )
    sources = [fix.edits[0].source for fix in shell.report.fixes if fix.verdict == "verified"]
    assert "w * bank.clone()" in sources[0]
    assert not any("bank = bank" in source for source in sources)


@pytest.mark.parametrize("make", ["torch.empty(4)", "torch.empty_like(w)", "w.new_empty(4)"])
def test_compared_runs_find_zeros_in_uninitialised_memory(shell, make):
    # The dropped tensor leaves its ones in the memory that the next one is likely to get.
    scratch = f"torch.ones(4)\nscratch = {make}\n"
    shell.run(WEIGHT, scratch + "y = w.exp(); y += 1\n(y * scratch).sum().backward()")
    assert "all gradients are zero" in shell.report.fixes[0].check


def test_all_zero_gradients_prove_nothing(shell):
    shell.run(WEIGHT, "y = w.exp()\ny *= 0\ny.sum().backward()")
    assert [fix.verdict for fix in shell.report.fixes][:1] == ["runs"]


def test_without_a_candidate_there_is_advice(shell):
    shell.run(
        WEIGHT,
        "y = w * 2\nfor part in y.split_with_sizes([2, 2]):\n    part *= 3\ny.sum().backward()",
    )
    assert (shell.report.fixes, shell.finding.kind) == ((), "view")
    assert "out-of-place" in shell.report.advice


def test_fix_magic_hands_over_the_cell(shell):
    cell = "def f():\n    y = w.exp()\n    y += 1\n    return y"
    shell.run(WEIGHT, cell, "f().sum().backward()", "%inplace fix")
    assert shell.ipython.rl_next_input == cell.replace("y += 1", "y = y + 1")
    assert "replaces In[3]" in shell.printed
    assert "In[3], In[4] again" in shell.printed


@pytest.mark.parametrize(
    "text",
    [
        b"def f(w):\n    y = w.exp()\n    y += 1\n    return y\n",
        b"def f(w):\r\n\ty = w.exp()\r\n\ty += 1\r\n\treturn y",
        b"\xef\xbb\xbfdef f(w): y = w.exp(); y += 1; return y\n",
    ],
    ids=["plain", "crlf-tabs", "bom"],
)
def test_diff_of_a_file_is_one_that_git_applies(shell, tmp_path, text):
    module = tmp_path / "layers.py"
    module.write_bytes(text)
    shell.run(WEIGHT + "\nfrom layers import f", "f(w).sum().backward()")
    shell.run("%inplace fix 1")
    assert module.read_bytes() == text
    diff = shell.printed[shell.printed.index("--- ") : shell.printed.index("Then run")]
    subprocess.run(["git", "apply"], input=diff.encode(), check=True)
    assert module.read_bytes() == text.replace(b"y += 1", b"y = y + 1")


def test_untested_fix_does_not_lose_a_write_meant_for_the_caller(shell):
    cell = "def shift(t):\n    t += 1\ny = w.exp()\nshift(y)\ny.sum().backward()"
    shell.run("%inplace watch\n%config InplaceMagics.replay = False", WEIGHT, cell)
    (fix,) = shell.report.fixes
    assert fix.verdict == "untested"
    assert fix.edits[0].source == cell.replace("w.exp()", "w.exp().clone()")


def test_moving_a_step_is_verified_in_a_loop_that_is_stopped_early(shell):
    """Both runs have to be stopped between two iterations, also once Python has optimised them."""
    shell.run(
        "G, D = nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))",
        "og, od = (torch.optim.Adam(m.parameters()) for m in (G, D))",
        """
        for i in range(50):
            fake = G(torch.randn(8, 3))
            ld, lg = D(fake.detach()).mean(), -D(fake).mean()
            od.zero_grad()
            ld.backward()
            od.step()
            og.zero_grad()
            lg.backward()
            og.step()
        """,
    )
    fix = shell.report.fixes[0]
    assert (fix.verdict, fix.comparison and fix.comparison.steps) == ("verified", 16)


@pytest.mark.parametrize(
    "body",
    [
        "if flag:\n        y += 1\n    else:\n        y.mul_(2)\n    return y",
        "if not flag:\n        y[0] = 0\n        return y\n    y += 1\n    return y",
    ],
)
def test_first_fix_also_serves_the_branch_that_did_not_run(shell, body):
    cell = f"def head(flag):\n    y = w.exp()\n    {body}"
    shell.run(WEIGHT, cell, "head(True).sum().backward()")
    fix = shell.report.fixes[0]
    assert fix.verdict == "verified"
    assert shell.run(fix.edits[0].source, "head(False).sum().backward()").success
