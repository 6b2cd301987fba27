"""Cut graphs, with and without torch's error."""

import pytest
import torch
from marked import added_lines, blamed, run
from shells import place, span

RAISING = {
    "numpy round trip": (
        """
        out = head(body(x))
        shown = out.detach().numpy().mean()
        values = out.detach().numpy()  # culprit
        smooth = np.tanh(values)
        F.mse_loss(torch.from_numpy(smooth), y).backward()
        """,
        None,
    ),
    "list made a tensor": (
        """
        terms = [F.mse_loss(head(body(row)), goal) for row, goal in zip(x, y)]
        loss = torch.tensor(terms).mean()  # culprit
        loss.backward()
        """,
        ["loss = torch.stack(terms).mean()"],
    ),
    "number returned by a helper": (
        """
        def score(out):
            size = out.abs().mean().item()
            error = F.mse_loss(out, y).item()  # culprit
            return size, error
        size, error = score(head(body(x)))
        torch.as_tensor(error).backward()
        """,
        ["error = F.mse_loss(out, y)"],
    ),
    "prediction detached beside a fixed target": (
        """
        guess = head(body(x)).data  # culprit
        goal = y + 0.9 * head(body(x.flip(0))).detach()
        F.smooth_l1_loss(guess, goal).backward()
        """,
        ["guess = head(body(x))"],
    ),
    "forward in no_grad": (
        """
        with torch.no_grad():  # culprit
            out = head(body(x))
        F.mse_loss(out, y).backward()
        """,
        ["out = head(body(x))"],
    ),
    "helper leaves grad mode off": (
        """
        def evaluate():
            torch.set_grad_enabled(False)  # culprit
            return F.mse_loss(head(body(x)), y).item()
        for epoch in range(9):
            loss = F.mse_loss(head(body(x)), y)
            loss.backward()
            if epoch == 6:
                evaluate()
        """,
        ["torch.set_grad_enabled(True)"],
    ),
    "penalty without create_graph": (
        """
        x.requires_grad_()
        (slope,) = torch.autograd.grad(head(body(x)).sum(), x)  # culprit
        (slope.norm(dim=1) - 1).square().mean().backward()
        """,
        ["(slope,) = torch.autograd.grad(head(body(x)).sum(), x, create_graph=True)"],
    ),
    "input detached before autograd.grad": (
        """
        x.requires_grad_()
        scaled = x.detach() / 2  # culprit
        torch.autograd.grad(head(body(scaled)).sum(), x)
        """,
        ["scaled = x / 2"],
    ),
    "input flagged too late": (
        """
        out = head(body(x)).sum()
        x.requires_grad_()  # culprit
        torch.autograd.grad(out, x)
        """,
        None,
    ),
    "input replaced before the loss": (
        """
        out = head(body(x.requires_grad_()))
        x = x.clone().detach().requires_grad_()  # culprit
        torch.autograd.grad(out.sum(), x)
        """,
        None,
    ),
    "everything frozen": (
        """
        for p in opt.param_groups[0]["params"]:
            p.requires_grad = False  # culprit
        F.mse_loss(head(body(x)), y).backward()
        """,
        None,
    ),
}
SILENT = {
    "one term as a number": (
        """
        def loss_of():
            fit = head(torch.ones(8, 6)).square().mean()
            spread = body(x).var()
            return fit + 0.1 * spread.item()  # culprit
        train(loss_of)
        """,
        ["return fit + 0.1 * spread"],
    ),
    "loss wrapped anew": (
        """
        def loss_of():
            error = F.mse_loss(head(body(x)), y)
            return torch.tensor(error.item(), requires_grad=True)  # culprit
        train(loss_of)
        """,
        ["return error"],
    ),
    "weight assigned through data": (
        """
        def loss_of():
            head.weight.data = body(x).mean(0, keepdim=True)  # culprit
            return head(torch.ones(8, 6)).square().mean()
        train(loss_of)
        """,
        None,
    ),
    "written through a view": (
        """
        def loss_of():
            h = torch.zeros(8, 6)
            h[:, :2].add_(body(x)[:, :2].detach())  # culprit
            return F.mse_loss(head(h), y)
        train(loss_of)
        """,
        ["h[:, :2].add_(body(x)[:, :2])"],
    ),
    "long run": (
        """
        def loss_of():
            h = body(x).data  # culprit
            return F.mse_loss(head(h), y)
        train(loss_of, steps=60)
        """,
        ["h = body(x)"],
    ),
}
CORRECT = {
    "truncated history": """
        state = torch.zeros(8, 6)
        def loss_of():
            global state
            state = (body(x) + state.detach()).tanh()
            return F.mse_loss(head(state), y)
        train(loss_of)
        """,
    "warm-up with a frozen body": """
        steps = iter(range(20))
        train(lambda: head(body(x) if next(steps) > 9 else body(x).detach()).square().mean(), 20)
        """,
    "backward in two parts": """
        h = body(x)
        joint = h.detach().requires_grad_()
        F.mse_loss(head(joint), y).backward()
        h.backward(joint.grad)
        opt.step()
        """,
    "unused part that is only logged": """
        log = []
        def loss_of():
            log.append(head(torch.ones(6)).item())
            return body(x).square().mean() * 0.5
        train(loss_of)
        """,
    "moving-average teacher in the optimizer": """
        teacher = nn.Linear(4, 6)
        opt.add_param_group({"params": teacher.parameters()})
        def loss_of():
            with torch.no_grad():
                for mine, theirs in zip(teacher.parameters(), body.parameters()):
                    mine.lerp_(theirs, 0.1)
            return (body(x) - teacher(x).detach()).square().mean()
        train(loss_of)
        """,
    "codebook replaced by its moving average": """
        class Codes(nn.Module):
            def __init__(self):
                super().__init__()
                self.book = nn.Parameter(torch.randn(5, 6))
            def forward(self, h):
                chosen = self.book[torch.cdist(h, self.book).argmin(1)]
                self.book = nn.Parameter(0.9 * self.book.detach() + 0.1 * h.detach().mean(0))
                return h + (chosen - h).detach()
        codes = Codes()
        opt.add_param_group({"params": codes.parameters()})
        train(lambda: F.mse_loss(head(codes(body(x))), y))
        """,
    "saliency of features": """
        features = body(x).detach().requires_grad_()
        head(features).sum().backward()
        """,
}


@pytest.fixture(autouse=True)
def grad_mode_restored():
    with torch.enable_grad():
        yield


@pytest.mark.parametrize("name", [*RAISING, *SILENT])
def test_names_the_cut_and_offers_the_edit(shell, name):
    code, edit = (RAISING | SILENT)[name]
    marked = run(shell, code, header="" if name in RAISING else "%%gradcheck\n")
    assert shell.result.success == (name in SILENT)
    assert blamed(shell) == marked
    assert (shell.finding.kind, shell.finding.written) == ("cut", None)
    assert [added_lines(fix) for fix in shell.report.fixes[:1]] == ([edit] if edit else [])
    assert all(fix.verdict == "runs" for fix in shell.report.fixes)


@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_is_left_alone(shell, name):
    run(shell, CORRECT[name])
    assert shell.result.success
    assert shell.report.findings == ()


def test_fix_says_which_gradients_it_brings(shell):
    run(shell, SILENT["long run"][0])
    assert "a new gradient for `body." in shell.report.fixes[0].changes
    assert "`body.weight` and `body.bias`" in shell.finding.headline


def test_no_grad_around_a_part_that_the_optimizer_holds_is_a_hazard(shell):
    (marked,) = run(
        shell,
        """
        def loss_of():
            with torch.no_grad():  # culprit
                h = body(x)
            return F.mse_loss(head(h), y)
        train(loss_of)
        """,
    )
    assert shell.report.findings == ()
    assert [place(hazard.culprit) for hazard in shell.report.hazards] == [marked]


def test_cut_in_an_earlier_checked_cell(shell):
    marked = run(shell, "features = body(x).detach()  # culprit")
    shell.run("%%gradcheck\ntrain(lambda: F.mse_loss(head(features), y))")
    assert blamed(shell) == marked


def test_part_that_an_earlier_cell_has_trained_is_finished(shell):
    run(shell, "train(lambda: body(x).square().mean())\nfeatures = body(x).detach()")
    shell.run("%%gradcheck\ntrain(lambda: F.mse_loss(head(features), y))")
    assert shell.report.all_clear


def test_unused_parameter_is_blamed_on_the_call(shell):
    marked = run(
        shell, "torch.autograd.grad(body(x).sum(), [body.weight, head.bias])  # culprit", ""
    )
    assert blamed(shell) == marked
    assert "`head.bias`" in shell.finding.headline
    assert "allow_unused" in shell.report.advice


def test_loss_that_never_required_grad_names_no_line(shell):
    run(shell, "(x * 2).sum().backward()", header="")
    assert blamed(shell) == [None]
    assert "not known" in shell.finding.unknown


def test_second_stage_on_a_trained_part_is_a_hazard(shell):
    run(shell, "train(lambda: body(x).square().mean())")
    shell.run("%%gradcheck\ntrain(lambda: F.mse_loss(head(body(x).detach()), y))")
    assert (len(shell.report.findings), len(shell.report.hazards)) == (0, 1)


def test_detach_that_silences_the_in_place_error_on_the_same_model(shell):
    step = "h = body(x).tanh(){}\nh += 1\ntrain(lambda: head(h).sum(), steps=1)"
    run(shell, step.format(""))
    assert shell.finding.kind == "saved"
    shell.run("%%gradcheck\n" + step.format(".detach()"))
    assert span(shell.finding.culprit) == "body(x).tanh().detach()"
    assert added_lines(shell.report.fixes[0]) == ["h = body(x).tanh()", "h = h + 1"]


def test_fix_for_a_model_that_no_variable_holds(shell):
    run(
        shell,
        """
        def fit(first, second):
            step = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1).step
            second(first(x).detach()).sum().backward()
            step()
        fit(nn.Linear(4, 3), nn.Linear(3, 1))
        """,
    )
    assert added_lines(shell.report.fixes[0]) == ["second(first(x)).sum().backward()"]


def test_gradients_of_a_later_optimizer_are_not_said_to_be_new(shell):
    run(
        shell,
        """
        other = nn.Linear(4, 1)
        second = torch.optim.SGD(other.parameters(), lr=0.1)
        train(lambda: head(body(x).detach()).sum(), steps=1)
        other(x).sum().backward()
        second.step()
        """,
    )
    assert "`body.weight`" in shell.report.fixes[0].changes
    assert "other" not in shell.report.fixes[0].changes
