"""Device memory of a diagnosis beside a healthy step's, and what is found on a full device."""

import sys
from functools import partial
from pathlib import Path

sys.dont_write_bytecode = True
ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "benchmarks" / "acceptance"), str(ROOT / "tests" / "simulated_gpu")]

import fakegpu
from casebook import Notebook, isolated

import ipy_inplace

SETUP = """import torch
from torch import nn
layers = [m for _ in range(10) for m in (nn.Linear({0}, {0}), nn.Tanh())]
body = nn.Sequential(*layers).to("fakegpu")
optimizer = torch.optim.Adam(body.parameters())
x = torch.randn({1}, {0}).to("fakegpu")
body(x).mean().backward()
optimizer.step()"""
STEP = """optimizer.zero_grad()
y = body(x).sigmoid()
{}
loss = y.mean()
loss.backward()
optimizer.step()"""
SHAPES = {"mostly activations": (32, 2048), "mostly weights and Adam": (256, 4)}


def run(shape: tuple[int, int], line: str, limit: int = 0) -> tuple[int, bool, str | None]:
    fakegpu.limit.value = limit
    Notebook([SETUP.format(*shape), STEP.format(line)]).run("%load_ext ipy_inplace")
    report = ipy_inplace.last_report()
    is_named = bool(report and report.findings and report.findings[0].written)
    return (
        fakegpu.peak.value,
        is_named,
        report.fixes[0].verdict if report and report.fixes else None,
    )


figures = []
for name, shape in SHAPES.items():
    (healthy, *_), _ = isolated(partial(run, shape, "y = y * 2"))
    (peak, *_), _ = isolated(partial(run, shape, "y *= 2"))
    at = {
        share: isolated(partial(run, shape, "y *= 2", int(healthy / share)))[0][1:]
        for share in (0.75, 0.6)
    }
    print(f"{name}: peak {peak / healthy:.1f} times a step")
    print(f"  (write named, fix) by share of the device: {at}")
    figures.append(at[0.75][0] and at[0.6] == (True, "verified"))
print(f"{sum(figures)} of {len(figures)} models are named at 75% of the device and verified at 60%")
sys.exit(not all(figures))
