"""The guard keeps a non-finite gradient from the weights, and a re-run names its line."""

import pickle

import pytest
import torch
from marked import MODEL, blamed, run

import ipy_inplace

DATA = """
batches = torch.rand(40, 8, 4) + 0.1
batches[26, 5] = 0
def before():
    global kept
    kept = [p.detach().clone() for group in opt.param_groups for p in group["params"]]
"""
STOPPED = {
    "forward, with a draw from a loader's iterator": """
        rows = iter(batches)
        for _ in range(40):
            before()
            x = next(rows)
            loss = head(body(x.log())).mean()  # culprit
            opt.zero_grad(); loss.backward(); opt.step()
        """,
    "an early pass of an accumulation": """
        def fit():
            for i, x in enumerate(batches):
                before()
                length = (body.weight * x[5]).square().sum(1).sqrt()  # culprit
                (length.mean() + head(F.dropout(body(x))).mean()).backward()
                if i % 5 == 4:
                    opt.step(); opt.zero_grad()
        fit()
        """,
    **{
        f"pass {number} of {passes} before the very first step": f"""
        def fit():
            for i, x in enumerate(rows):
                before()
                inverse = F.dropout(x + 1).mul(x).add(x).rsqrt()  # culprit
                head(body(inverse)).mean().backward()
                if i % {passes} == {passes} - 1:
                    opt.step(); opt.zero_grad()
        rows = (batch for batch in batches[27 - {number} :])
        fit()
        """
        for number, passes in [(1, 2), (1, 4), (3, 4)]
    },
    "an input that its own line overwrites": """
        for x in batches:
            before()
            x = x - 0.05
            h = body((x + 0.05).sqrt())
            loss = head(h).mean() / x.add(0.05).abs().min().round(decimals=3)  # culprit
            opt.zero_grad(); loss.backward(); opt.step()
        """,
    "an input that is made a line above the step's call": """
        def step(inputs):
            opt.zero_grad(); head(body(inputs)).square().mean().backward(); opt.step()
        for x in batches:
            before()
            scaled = x / x.sum(1, keepdim=True)  # culprit
            step(scaled)
        """,
    "a running average that the failed pass has spoiled": """
        average = torch.zeros(4)
        for x in batches:
            before()
            average.mul_(0.9)
            average.add_((x / x.sum(1, keepdim=True)).mean(0))  # culprit
            opt.zero_grad(); head(body(x - average)).square().mean().backward(); opt.step()
        """,
    "an infinity through batch norm": """
        norm = nn.BatchNorm1d(6)
        for x in batches:
            before()
            inverse = x.rsqrt()  # culprit
            opt.zero_grad(); head(norm(body(inverse))).square().mean().backward(); opt.step()
        """,
    "a subclass with a step that does not cope": """
        class Counting(torch.optim.Adam):
            def step(self):
                self.count = getattr(self, "count", 0) + 1
                super().step()
        opt = Counting(body.parameters())
        for x in batches:
            before()
            opt.zero_grad(); body(x.log()).mean().backward(); opt.step()  # culprit
        """,
    "state that is carried from step to step": """
        state = torch.zeros(8, 6)
        for x in batches:
            before()
            state = (state + body(x / x.sum(1, keepdim=True))).tanh()  # culprit
            opt.zero_grad(); head(state).mean().backward(); opt.step()
            state = state.detach()
        """,
    "the second of two optimizers": """
        first, opt = (torch.optim.Adam(part.parameters()) for part in (head, body))
        for x in batches:
            before()
            noise = torch.rand(8, 6)
            first.zero_grad(); head(noise).square().mean().backward(); first.step()
            spread = (body(x) * noise * x.sum(1, keepdim=True)).square().sum(1).sqrt()  # culprit
            opt.zero_grad(); spread.mean().backward(); opt.step()
        """,
    "a draw from NumPy": """
        np.random.seed(1)
        for _ in range(2000):
            before()
            noise = torch.tensor(np.random.rand() - 0.004).log()  # culprit
            opt.zero_grad(); (head(body(x)).mean() * noise * 1e-3).backward(); opt.step()
        """,
    "gradients spoiled after backward": """
        for x in batches:
            before()
            opt.zero_grad()
            (head(body(x)).mean() * x[5, 0]).backward()
            head.bias.grad /= head.bias.grad.norm()  # culprit
            opt.step()
        """,
    "a later turn of a closure": """
        point = torch.tensor([0.5], requires_grad=True)
        opt = torch.optim.LBFGS([point], lr=10)
        def closure():
            opt.zero_grad()
            loss = point.sqrt().sum()  # culprit
            loss.backward()
            return loss
        before()
        opt.step(closure)
        """,
}
COPING = {
    "a hook that cleans the gradients": """
        def clean(optimizer, args, kwargs):
            for p in optimizer.param_groups[0]["params"]:
                p.grad.nan_to_num_(0, 0, 0)
        opt.register_step_pre_hook(clean)
        train(lambda: head(body(x) * 0).sub(head.bias).sqrt().mean())
        """,
    "a subclass that cleans them in its step": """
        class Cleaning(torch.optim.Adam):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.grad.nan_to_num_(0, 0, 0)
                super().step()
        opt = Cleaning(body.parameters())
        train(lambda: body(x).mul(0).sqrt().mean())
        """,
    "a skipped pass of an accumulation": """
        for i, x in enumerate(batches):
            head(body(x.log())).mean().backward()
            if not body.weight.grad.isfinite().all():
                opt.zero_grad()
            elif i % 2:
                opt.step(); opt.zero_grad()
        """,
    "huge gradients whose norm overflows": """
        opt.param_groups[0]["lr"] = 0.0
        train(lambda: head(body(x)).sum() * 1e30)
        """,
}


def guarded(shell, code, header=""):
    shell.run(DATA, "%inplace guard")
    return run(shell, code, header)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED)
def test_the_step_is_stopped_and_the_line_named(shell, name):
    marked = guarded(shell, STOPPED[name])
    assert type(shell.result.error_in_exec) is FloatingPointError
    groups = shell.variables["opt"].param_groups
    assert all(map(torch.equal, shell.variables["kept"], groups[0]["params"]))
    assert blamed(shell) == marked, shell.report
    assert (shell.finding.kind, shell.finding.evidence) == ("nonfinite", "reproduced")


@pytest.mark.parametrize("name", COPING)
def test_code_that_copes_is_not_stopped(shell, name):
    guarded(shell, COPING[name])
    shell.result.raise_error()


def test_the_report_has_the_sample_the_spoiled_statistics_and_the_way_on(shell):
    guarded(
        shell,
        """
        norm = nn.BatchNorm1d(6)
        for x in batches:
            opt.zero_grad(); head(norm(body(x.log()))).square().mean().backward(); opt.step()
        """,
    )
    assert "`log` got 0. It is first at `[5, 0]` of `(8, 4)`: sample 5," in shell.finding.why
    assert "`norm.running_mean` and `norm.running_var`" in shell.report.advice
    assert "clear the gradients" in shell.report.advice


@pytest.mark.parametrize("header", ["%%gradcheck\n", "%inplace watch\n"])
def test_it_goes_with_tracking(shell, header):
    marked = guarded(shell, STOPPED["an early pass of an accumulation"], header)
    assert blamed(shell) == marked
    assert "The guard has stopped the step" in shell.finding.why


def test_without_a_rerun_no_line_is_claimed_until_replay(shell):
    shell.run("%config InplaceMagics.replay = False")
    marked = guarded(shell, STOPPED["the second of two optimizers"])
    assert blamed(shell) == [None]
    assert "%inplace replay" in shell.finding.unknown
    assert pickle.loads(pickle.dumps(shell.result.error_in_exec)).args
    shell.run("%inplace replay")
    assert blamed(shell) == marked


@pytest.mark.parametrize("off", ["%config InplaceMagics.guard = False", "%inplace off"])
def test_it_leaves_nothing_behind(shell, off):
    backward = torch.autograd._engine_run_backward
    shell.run(MODEL, "%inplace watch", "%inplace guard", off)
    assert shell.run("train(lambda: head(body(x)).mul(0).sqrt().mean())").success
    assert torch.autograd._engine_run_backward is backward


def test_watch_guards_a_block():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with pytest.raises(FloatingPointError), ipy_inplace.watch(guard=True) as watched:
        for scale in (1.0, 1.0, 0.0):
            optimizer.zero_grad()
            (weight * scale).sqrt().sum().backward()
            optimizer.step()
    assert watched.report.findings[0].culprit.split()[1] == "(weight * scale).sqrt()"
    assert weight.isfinite().all()
    with ipy_inplace.watch(guard=True) as watched:
        optimizer.zero_grad()
        optimizer.step()
    assert watched.report.all_clear.startswith("The guard found no non-finite gradient in 1 step.")
