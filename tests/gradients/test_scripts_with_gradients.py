"""Scripts get the gradient checks only when they ask for them."""

import subprocess
import sys

import pytest
import torch

import ipy_inplace


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return 2 * value

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


LOSSES = {
    "cut": lambda w: w.detach().sum().requires_grad_(),
    "nonfinite": lambda w: (w - 1).sqrt().sum(),
    "derivative": lambda w: Double.apply(w).sum(),
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("kind", LOSSES)
def test_watch(kind, gradients):
    w = torch.ones(3, requires_grad=True)
    with ipy_inplace.watch(gradients=gradients) as watched:
        LOSSES[kind](w).backward()
    assert [finding.kind for finding in watched.report.findings] == [kind] * gradients


@pytest.mark.parametrize("gradients", [False, True])
def test_watch_explains_torchs_error_only_on_request(gradients):
    w = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError), ipy_inplace.watch(gradients=gradients) as watched:
        w.detach().sum().backward()
    culprits = [finding.culprit.split()[1] for finding in watched.report.findings]
    assert culprits == ["w.detach()"] * gradients


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--gradients"], 3)])
def test_exit_status(tmp_path, flags, status):
    script = tmp_path / "train.py"
    script.write_text("import torch\ntorch.zeros(2, requires_grad=True).sqrt().sum().backward()\n")
    command = [sys.executable, "-m", "ipy_inplace", *flags, str(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status
    assert ("train.py:2" in done.stderr) == bool(flags)
