"""What Colab, CUDA, MPS and Windows do, as far as Linux can imitate it. The devices need g++."""

import ctypes
import ntpath
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
from needs import require

from ipy_inplace.core.records import Edit, Fix
from ipy_inplace.display import diff
from ipy_inplace.sandbox import OUT_OF_MEMORY, RefusedError, Sandbox

FAULT = "h = torch.sigmoid(w)\nh += 1\nh.sum().backward()"
WEIGHT = "w = torch.randn(4, requires_grad=True)"
DEVICE = f"import sys; sys.path.append({str(Path(__file__).with_name('simulated_gpu'))!r})"
DEVICE += "\nimport fakegpu"


def quietly(kernel, code):
    """Run what stands for the platform, and so is no cell of the notebook."""
    kernel.value(f"exec({textwrap.dedent(code)!r}, {{}})")


def test_a_deleted_working_folder_still_gets_its_report(shell, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    os.chdir(folder)
    folder.rmdir()
    shell.run(WEIGHT, FAULT)
    assert shell.report.fixes[0].verdict == "verified"


def test_a_library_may_ask_for_the_width_of_the_screen(shell):
    pytest.importorskip("fcntl")
    ask = "with contextlib.suppress(OSError): fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8))"
    shell.run(f"import contextlib, fcntl, termios\n{WEIGHT}", f"{ask}\n{FAULT}")
    assert shell.report.fixes[0].verdict == "verified"
    assert not any("Left out" in note for note in shell.report.notes)


def test_a_progress_bar_on_windows_asks_through_ctypes(shell, monkeypatch):
    from tqdm import utils

    monkeypatch.setattr(utils, "IS_WIN", True)
    monkeypatch.setattr(utils, "IS_NIX", False)
    calls = {"GetStdHandle": lambda number: 0, "GetConsoleScreenBufferInfo": lambda *_: 0}
    windll = types.SimpleNamespace(kernel32=types.SimpleNamespace(**calls))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    loop = "for _ in tqdm(range(2), dynamic_ncols=True):\n" + textwrap.indent(FAULT, "    ")
    shell.run(f"from tqdm import tqdm\n{WEIGHT}", loop)
    assert shell.report.fixes[0].verdict == "verified"
    assert not any("Left out" in note for note in shell.report.notes)


def test_a_diff_for_a_file_on_another_drive(monkeypatch):
    path = types.SimpleNamespace(relpath=ntpath.relpath, realpath=ntpath.normpath)
    monkeypatch.setattr(diff, "os", types.SimpleNamespace(path=path, fsencode=os.fsencode))
    edit = Edit(file=r"D:\w\train.py", original="h += 1\n", source="h = h + 1\n")
    assert diff.diff_of_files(Fix(edits=(edit,)), r"C:\Users").startswith(b"--- a/w/train.py\n")


def test_mps_runs_out_of_memory_with_a_plain_runtime_error():
    def allocate():
        raise RuntimeError("MPS backend out of memory (MPS allocated: 8.89 GB).")

    with pytest.raises(RefusedError) as refused:
        Sandbox({}).run(lambda on_copy: on_copy.attempt(allocate), seconds=20)
    assert refused.value.reason == OUT_OF_MEMORY


@pytest.mark.parametrize("other", ["pass", "rnn.bias_hh_l0.mul_(0.5)"])
def test_weights_that_cudnn_keeps_in_one_storage_are_told_apart(shell, other):
    shell.run(
        """
        rnn, x = nn.GRU(4, 6), torch.randn(3, 2, 4)
        flat, start = torch.cat([p.detach().flatten() for p in rnn.parameters()]), 0
        with torch.no_grad():
            for p in rnn.parameters():
                p.set_(flat[start : start + p.numel()].view_as(p))
                start += p.numel()
        del flat, p
        """,
        f"""
        out, _ = rnn(x)
        with torch.no_grad():
            {other}
            rnn.weight_hh_l0.clamp_(-0.1, 0.1)
        out.sum().backward()
        """,
    )
    assert (shell.finding.tensor.name, shell.finding.written.line) == ("rnn.weight_hh_l0", 4)


@pytest.mark.slow
def test_a_storages_pointer_may_be_a_handle(kernel):
    quietly(kernel, f"import os; os.environ['FAKEGPU_HANDLES'] = '1'\n{DEVICE}")
    kernel.ok("""
        model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10)).to("fakegpu")
        x = torch.randn(32, 64).to("fakegpu")
    """)
    kernel.run(FAULT.replace("(w)", "(model(x))"))
    assert kernel.report()["fixes"][0]["verdict"] == "verified"


@pytest.mark.slow
def test_lightning_moves_the_model_to_the_cpu_when_it_fails(kernel):
    require("pytorch_lightning")
    quietly(kernel, DEVICE)
    kernel.ok("""
        %config InplaceMagics.budget = 90
        import pytorch_lightning as L
        class OnDevice(L.accelerators.CPUAccelerator):
            def setup_device(self, device): pass
        class Net(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(16, 4)
            def training_step(self, batch, index):
                h = torch.sigmoid(self.net(batch))
                h += 1
                return h.square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        model, loader = Net(), torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8)
    """)
    kernel.run("""
        strategy = L.strategies.SingleDeviceStrategy("fakegpu:0", accelerator=OnDevice())
        L.Trainer(strategy=strategy, max_epochs=1, enable_progress_bar=False).fit(model, loader)
    """)
    assert kernel.report()["fixes"][0]["verdict"] == "verified"


DDP = """
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from ipy_inplace.sandbox.run import Sandbox

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
ddp, x = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), torch.randn(5, 4)
ddp.module.to("fakegpu")  # as if it had been built there, with device_ids=[0]
ddp.device_ids, ddp.device_type = [0], "fakegpu"
for call in (lambda: ddp.module(x), lambda: ddp(x)):
    print(Sandbox(globals()).run(lambda on_copy: str(on_copy.attempt(call)), seconds=30))
"""


@pytest.mark.slow
def test_ddp_moves_its_inputs_to_the_device(tmp_path):
    command = [sys.executable, "-c", DEVICE + DDP]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert done.stdout.splitlines() == ["Expected all tensors to be on the same device", "None"]
