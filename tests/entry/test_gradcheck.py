"""`%%gradcheck` reports, and otherwise leaves the cell as it is."""

import sys
import traceback

import pytest
import torch
from shells import place, saved_tensors_hooks

WEIGHT = "w = torch.randn(3, requires_grad=True)"


def test_clean_cell_keeps_its_value_and_variables(shell):
    result = shell.run(f"%%gradcheck\n{WEIGHT}\nw.exp().sum().backward()\nanswer = 6\nanswer * 7")
    assert (result.result, shell.variables["answer"]) == (42, 6)
    assert shell.report.findings == shell.report.hazards == ()
    assert "No in-place fault found in 1 save" in shell.printed
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize(
    "header", ["%%gradcheck\n", "%%gradcheck\n%%time\n", "%%time\n%%gradcheck\n"]
)
def test_failing_cell_is_observed_once(shell, header):
    shell.run(WEIGHT + "\nruns = []")
    shell.run(header + "runs.append(1)\ny = w.exp()\ny += 1\ny.sum().backward()")
    assert place(shell.finding.written) == (3, header.count("\n") + 3)
    assert (shell.finding.evidence, shell.variables["runs"]) == ("observed", [1])


def test_error_and_line_number_are_the_plain_ones(shell, recwarn):
    body = "y = w.exp()\ny += 1\ny.sum().backward()"
    shell.run("%inplace off\n" + WEIGHT)
    plain, checked = (shell.run(top + body).error_in_exec for top in ("#\n", "%%gradcheck\n"))
    assert str(checked) == str(plain)
    assert [traceback.extract_tb(e.__traceback__)[1].lineno for e in (plain, checked)] == [4, 4]
    assert not [w for w in recwarn if "Error detected" in str(w.message)]


def test_users_own_anomaly_mode_still_works(shell):
    with pytest.warns(UserWarning, match="Error detected in SqrtBackward0"):
        result = shell.run(f"""
            %%gradcheck
            {WEIGHT}
            torch.autograd.set_detect_anomaly(True)
            (w * 0 - 1).sqrt().sum().backward()
        """)
    was_on = torch.is_anomaly_enabled()
    torch.set_anomaly_enabled(False)
    assert was_on
    assert "nan values" in str(result.error_in_exec)


def test_forward_only_cell_gets_a_hazard_and_tracking_carries_over(shell):
    shell.run(WEIGHT, "%%gradcheck\ny = w.exp()\ny += 1\nloss = y.sum()")
    (hazard,) = shell.report.hazards
    assert "A backward through `loss` will fail" in hazard.why
    assert (shell.report.findings, hazard.needed) == ((), None)
    shell.run("%%gradcheck\nloss.backward()")
    assert (shell.finding.evidence, place(shell.finding.written)) == ("observed", (3, 3))


def test_write_in_an_untracked_cell_is_a_gap_not_a_guess(shell):
    shell.run("%config InplaceMagics.replay = False\n" + WEIGHT, "%%gradcheck\ny = w.exp()")
    shell.run("y += 1", "%%gradcheck\ny *= 2\ny.sum().backward()")
    assert shell.finding.written is None
    assert "gap" in set(shell.report.trace.event)


def test_silent_write_is_measured(shell):
    shell.run("""
        %%gradcheck
        net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        loss = net(torch.randn(4, 3)).sum()
        net[1].weight.data *= 2
        loss.backward()
    """)
    found = shell.finding
    assert (found.kind, found.written.line, found.saved.line) == ("silent", 4, 3)
    errors = {error.name: round(error.relative_error, 3) for error in found.wrong_gradients}
    assert errors == {"net.0.weight": 1, "net.0.bias": 1}
    assert shell.printed.count("overwrites") == 1


def test_change_that_no_gradient_reads_is_quiet(shell):
    shell.run("""
        %%gradcheck
        conv = nn.Conv1d(1, 1, 2)
        loss = conv(torch.randn(1, 1, 4)).sum()
        conv.weight.data.clamp_(0, 0)
        loss.backward()
    """)
    assert shell.report.findings == ()


def test_data_write_to_other_elements_is_not_blamed(shell):
    shell.run(f"""
        %%gradcheck
        {WEIGHT}
        table = torch.randn(2, 3)
        loss = (w * table[0]).sum()
        table.data[1] = 5
        table.data[0] = 5
        loss.backward()
    """)
    assert shell.finding.written.line == 6


@pytest.mark.parametrize("write", ["y += 1", "y.data += 1"])
def test_strict_raises_in_the_guilty_frame(shell, write):
    result = shell.run(f"""
        %%gradcheck --strict
        {WEIGHT}
        def spoil(y):
            {write}
        spoil(w.exp())
        reached = True
    """)
    frames = [frame for frame, _ in traceback.walk_tb(result.error_in_exec.__traceback__)]
    assert frames[-1].f_code.co_name == "spoil"
    assert sys.last_value is result.error_in_exec
    assert "reached" not in shell.variables
    assert (shell.finding.written.line, shell.finding.saved.line) == (4, 5)


def test_strict_lets_correct_training_pass(shell):
    result = shell.run("""
        %%gradcheck --strict
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(True), nn.Linear(3, 1))
        opt = torch.optim.Adam(net.parameters())
        for _ in range(3):
            loss = net(torch.randn(4, 3)).sum() + net(torch.randn(4, 3)).sum()
            loss.backward()
            opt.step()
    """)
    assert result.success


@pytest.mark.filterwarnings("ignore")
def test_scripting_still_works(shell):
    assert shell.run("%%gradcheck\ntorch.jit.script(nn.MultiheadAttention(4, 2));").success


def test_terminal_waits_for_the_body(shell):
    assert shell.ipython.check_complete("%%gradcheck\nx = 1")[0] == "incomplete"


def test_help_says_what_it_is_not(shell):
    doc = shell.ipython.find_cell_magic("gradcheck").__doc__
    assert "not torch.autograd.gradcheck" in doc.splitlines()[0]


TRANSFORMERS = """
from transformers import GPT2Config, GPT2LMHeadModel
torch.manual_seed(0)
config = GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
model.gradient_checkpointing_enable()
opt = torch.optim.AdamW(model.parameters())
for tokens in torch.randint(20, (3, 2, 6)):
    model(tokens, labels=tokens).loss.backward()
    opt.step()
    opt.zero_grad()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(True))
    def training_step(self, batch):
        return self.net(batch).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
torch.manual_seed(0)
model = Model()
trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [TRANSFORMERS, LIGHTNING], ids=["transformers", "lightning"])
def test_correct_library_training_is_quiet_and_bit_for_bit(shell, training):
    weights = []
    for header in ("", "%%gradcheck"):
        shell.run(header + training).raise_error()
        weights.append([p.detach().clone() for p in shell.variables["model"].parameters()])
    assert shell.report.findings == ()
    assert {"saved", "written", "backward"} <= set(shell.report.trace.event)
    assert all(map(torch.equal, *weights))


SQUARE = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient
square = Square.apply
"""


@pytest.mark.parametrize("header", ["%%gradcheck\n", ""], ids=["during", "after"])
@pytest.mark.parametrize(
    "total",
    [
        "square(w).sum()",
        "torch.compile(lambda: Square.apply(w).sum() + 0 * square(w).sum(), backend='eager')()",
    ],
    ids=["plain", "compiled"],
)
def test_custom_function_made_under_tracking_keeps_working(shell, header, total):
    shell.run(WEIGHT, "%%gradcheck" + SQUARE)
    assert shell.run(f"{header}{total}.backward()\ntorch.equal(w.grad, 2 * w)").result is True


def test_error_in_checkpointed_code_passes_through(shell):
    cell = "%%gradcheck\ncheckpoint(lambda x: x.exp()[9], w, use_reentrant=False)"
    shell.run(WEIGHT, "from torch.utils.checkpoint import checkpoint")
    assert isinstance(shell.run(cell).error_in_exec, IndexError)
    shell.forget_failure()
    assert saved_tensors_hooks() is None
