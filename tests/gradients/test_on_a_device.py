"""On a device the checks may not wait for each operation, so they take another route."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
sys.path.insert(0, {folder!r})
import fakegpu, torch, ipy_inplace
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to("fakegpu")
x = torch.randn(5, 4).to("fakegpu")

def check(loss_of):
    with ipy_inplace.watch(gradients=True) as watched:
        for _ in range(3):
            model.zero_grad()
            loss_of(model(x)).backward()
    assert not watched.report.notes, watched.report.notes
    return [(f.culprit.split()[1], f.why) for f in watched.report.findings]

with torch.autograd.profiler.profile() as profile:
    assert check(lambda out: (out.square() + 1).sqrt().mean()) == []
print(sum(event.name == "aten::item" for event in profile.function_events))
print(check(lambda out: (out * 0).sqrt().mean()))
print(check(lambda out: (out - 50).sqrt().mean()))

model.zero_grad()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for options in ({{"gradients": True}}, {{"guard": True}}):
    with torch.autograd.profiler.profile() as profile, ipy_inplace.watch(**options) as watched:
        for _ in range(20):
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()
        profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
    assert watched.report.all_clear
    print(sum(event.name == "aten::item" for event in profile.function_events))

keep = torch.ones(9, 5)
keep[7, 3] = 0
try:
    with ipy_inplace.watch(guard=True) as watched:
        for rows in keep.to("fakegpu"):
            opt.zero_grad()
            (model(x).square().sum(1) * rows).sqrt().mean().backward()
            opt.step()
except FloatingPointError:
    print(watched.report.findings[0].why)
"""


@pytest.mark.slow
def test_one_wait_per_backward_and_the_same_lines(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(folder=str(Path(__file__).parents[1] / "simulated_gpu")))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    waits, in_backward, in_forward, *in_training, stopped = done.stdout.splitlines()
    # The guard also waits after the first backward, which may start an accumulation.
    assert (waits, in_training) == ("3", ["20", "21"])
    assert "sample 3" in stopped
    assert "'(out * 0).sqrt()', '`sqrt` got 0." in in_backward
    assert "'(out - 50).sqrt()', '`sqrt` got values from -5" in in_forward
