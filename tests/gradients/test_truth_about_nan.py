"""A non-finite value is blamed on the line that made it, and the advice fits its values."""

import pytest
from marked import blamed, run

UNREACHED = {
    "break": "if not loss.isfinite(): break",
    "skip": "if np.isnan(loss.item()): continue",
    "assert": "assert not torch.isnan(out).any()",
    "loss function": "F.binary_cross_entropy(out.sigmoid(), torch.ones(8, 1))",
    "distribution": "torch.distributions.Normal(out, 1.0, validate_args=True)",
}
ADVICE = {
    "x[:1, 0].std()": "One element has no spread",
    "(x - 50).sqrt()": "well below 0",
    "torch.tensor([float('nan')])": "Clean the data",
    "(x * 1e30) * 1e30": "lower the learning rate",
}
POISON = "train(lambda: head(body(x)).mul(0).sqrt().mean())"


@pytest.mark.parametrize("name", UNREACHED)
def test_a_nan_that_never_reaches_backward(shell, name):
    code = f"""
        for shift in (50, -50, 50):
            out = (head(body(x)) + shift).log()  # culprit
            loss = out.mean()
            {UNREACHED[name]}
            opt.zero_grad(); loss.backward(); opt.step()
        """
    assert run(shell, code) == blamed(shell)
    assert "no backward went through it" in shell.finding.why


@pytest.mark.parametrize("test", ["np.isnan(loss.detach().item())", "out.isnan().any()"])
@pytest.mark.parametrize("way_out", ["break", "continue"])
def test_a_nan_from_the_labels_that_the_loop_goes_around(shell, test, way_out):
    code = f"""
        for shift in (50, -50, 50):
            target = (y + shift).log()  # culprit
            out = head(body(x)) - target
            loss = out.square().mean()
            if {test}: {way_out}
            opt.zero_grad(); loss.backward(); opt.step()
        """
    assert run(shell, code) == blamed(shell)


def test_a_nan_that_is_tested_and_cleaned_before_backward_is_no_finding(shell):
    code = """
        def loss_of():
            out = head(body(x)) + y.log()
            return (out.nan_to_num() if out.isnan().any() else out).mean()
        train(loss_of)
        """
    run(shell, code)
    assert shell.report.all_clear


@pytest.mark.parametrize("infinity", ["np.inf", "-np.inf"])
def test_an_infinity_in_a_list_is_data(shell, infinity):
    code = f"""
        rewards = torch.tensor([[1.0]] * 7 + [[{infinity}]])  # culprit
        F.mse_loss(head(body(x)), rewards + 1).backward()
        """
    assert run(shell, code) == blamed(shell)


def test_an_infinity_that_is_put_into_the_data_is_no_mask(shell):
    code = """
        x[5, 1] = np.inf  # culprit
        F.layer_norm(body(x), (6,)).square().sum().backward()
        """
    assert run(shell, code) == blamed(shell)


def test_every_mask_of_an_empty_row_is_named(shell):
    code = """
        scores = body(x).masked_fill(torch.arange(6) > 2, -np.inf)
        scores = scores.masked_fill(torch.arange(6) <= 2, -np.inf)
        scores.softmax(1).square().sum().backward()  # culprit
        """
    ((cell, _),) = run(shell, code)
    assert f"come from In[{cell}]:2 and In[{cell}]:3." in shell.report.hazards[0].why


def test_a_nan_term_that_is_left_out_of_the_loss_is_a_hazard(shell):
    code = """
        def loss_of():
            out = head(body(x))
            extra = out[:0].mean()
            return out.mean() if extra.isnan() else out.mean() + extra
        train(loss_of)
        """
    run(shell, code)
    assert not shell.report.findings and shell.report.hazards[0].kind == "nonfinite"


def test_a_nan_that_a_metric_copes_with_is_no_finding(shell):
    run(shell, "ratio = torch.zeros(3) / 0\nprint(ratio[~ratio.isnan()], ratio[0].item())")
    assert shell.report.all_clear


@pytest.mark.parametrize("spoiling", [POISON, f"%%gradcheck\n{POISON}"])
def test_weights_that_were_spoiled_before_the_cell(shell, spoiling):
    run(shell, "pass")
    shell.run(spoiling, "%%gradcheck\ntrain(lambda: head(body(x)).mean())")
    assert blamed(shell) == [None]
    assert "already held NaN" in shell.finding.headline and not shell.finding.unknown
    assert "`%inplace guard`" in shell.report.advice


def test_a_step_is_blamed_if_it_read_finite_gradients(shell):
    code = """
        opt.param_groups[0]["lr"] = 1e30
        for _ in range(3):
            opt.zero_grad(); (body(x).square().sum() * 1e15).backward()
            opt.step()  # culprit
        """
    assert run(shell, code) == blamed(shell)
    assert "Lower the learning rate" in shell.report.advice


def test_a_step_is_not_blamed_for_what_clipping_did(shell):
    code = """
        def loss_of():
            return head(body(x)).mean()
        for _ in range(3):
            opt.zero_grad(); loss_of().backward()
            head.bias.grad = head.bias.grad * 0 / 0  # culprit
            opt.step()
        """
    assert run(shell, code) == blamed(shell)


@pytest.mark.parametrize("value", ADVICE)
def test_the_advice_follows_from_the_values(shell, value):
    run(shell, f"(body(x).sum() * ({value})).sum().backward()")
    assert ADVICE[value] in shell.report.advice


def test_strict_stops_at_the_first_bad_gradient(shell):
    marked = run(shell, f"{POISON}  # culprit", "%%gradcheck --strict\n")
    assert type(shell.result.error_in_exec) is FloatingPointError
    assert blamed(shell) == marked
    assert shell.variables["body"].weight.isfinite().all()


def test_strict_lets_a_loss_scaler_overflow(shell):
    code = """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126)
        scaler.scale(head(body(x)).sum() * 1e4).backward()
        scaler.step(opt)
        """
    run(shell, code, "%%gradcheck --strict\n")
    shell.result.raise_error()
