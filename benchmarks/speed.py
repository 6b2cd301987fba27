"""Measure speed and memory in a real kernel: `python benchmarks/speed.py [PART ...]`."""

import argparse
import ast
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import workloads
from jupyter_client.manager import start_new_kernel

HERE = Path(__file__).resolve().parent
ROUNDS = 11
LOAD = "%load_ext ipy_inplace"
START = f"""
import sys, time, resource, torch
from torch import nn
sys.path.insert(0, {str(HERE)!r})
import workloads
torch.set_num_threads(1)
torch.manual_seed(0);
"""


class Kernel:
    def __init__(self, client: Any) -> None:
        self._client = client
        self.shown: list[tuple[float, str]] = []
        """Each output of the latest cell, with when the kernel sent it."""

    def run(self, code: str) -> float:
        """The seconds that the cell took, report included."""
        self.shown = []
        start = time.perf_counter()
        self._client.execute_interactive(code, output_hook=self._note, timeout=900)
        return time.perf_counter() - start

    def _note(self, message: Any) -> None:
        content, sent = message["content"], message["header"]["date"].timestamp()
        text = content.get("data", {}).get("text/plain") or content.get("ename")
        self.shown += [(sent, text)] * bool(text)

    def value(self, expression: str) -> Any:
        reply = self._client.execute_interactive("", user_expressions={"v": f"repr({expression})"})
        text = reply["content"]["user_expressions"]["v"]["data"]["text/plain"]
        return ast.literal_eval(ast.literal_eval(text))


@contextlib.contextmanager
def kernel(*setup: str) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        manager, client = start_new_kernel(cwd=folder, stderr=subprocess.DEVNULL)
        try:
            started = Kernel(client)
            for code in setup:
                started.run(code)
            yield started
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def timed_loop(steps: int) -> str:
    return f"t = time.perf_counter()\nfor _ in range({steps}): step()\nt = time.perf_counter() - t"


def overhead() -> None:
    """Step time over plain torch; the modes take turns, and each figure is a median."""
    anomaly = "torch.autograd.set_detect_anomaly({}, check_nan=False);"
    modes = {
        "plain": ("", "", ""),
        "anomaly mode": (anomaly.format(True), "", anomaly.format(False)),
        "%inplace guard": ("%inplace guard", "", "%inplace guard off"),
        "%inplace watch": ("%inplace watch", "", "%inplace on"),
        "%%gradcheck": ("", "%%gradcheck\n", "%inplace on"),
    }
    ratios: dict[str, list[float]] = {mode: [] for mode in modes}
    for name in workloads.ALL:
        with kernel(START, LOAD, f"step = workloads.{name}()", timed_loop(5), timed_loop(5)) as k:
            steps = max(10, round(0.2 * 5 / k.value("t")))
            times: dict[str, list[float]] = {mode: [] for mode in modes}
            for _ in range(ROUNDS):
                for mode, (before, header, after) in modes.items():
                    for code in (before, header + timed_loop(steps), after):
                        k.run(code)
                    times[mode].append(k.value("t"))
        for mode in modes:
            pairs = zip(times[mode], times["plain"], strict=True)
            ratios[mode].append(statistics.median(ours / plain for ours, plain in pairs))
    print(f"{'':16}", *(f"{name:>12}" for name in [*workloads.ALL, "geom. mean"]))
    for mode, found in list(ratios.items())[1:]:
        print(f"{mode:16}", *(f"{r:12.2f}" for r in [*found, statistics.geometric_mean(found)]))


def idle() -> None:
    """Loading, and the cost per cell with a large namespace."""
    load = "t = time.perf_counter(); get_ipython().run_line_magic('load_ext', 'ipy_inplace')"
    times = []
    for _ in range(5):
        with kernel("import time, sys", f"{load}; t = time.perf_counter() - t") as k:
            times.append(k.value("t"))
            heavy = k.value("sorted({'torch', 'pandas', 'ipywidgets'} & set(sys.modules))")
    print(f"%load_ext: {1000 * statistics.median(times):.0f} ms; heavy imports: {heavy}")
    timing = """
shell, spent = get_ipython(), []
def timed(callback):
    def call(argument):
        start = time.perf_counter(); callback(argument); spent.append(time.perf_counter() - start)
    return call
for callbacks in shell.events.callbacks.values():
    callbacks[:] = [timed(c) if "ipy_inplace" in c.__module__ else c for c in callbacks]
"""
    many = "import numpy.random; globals().update({f'v{i}': torch.ones(3) for i in range(100_000)})"
    with kernel(START, LOAD, many, timing) as k:
        for _ in range(100):
            k.run("total = v1 + v2 * v3\nmean = total.mean()")
        spent = k.value("spent[1:201]")
    per_cell = statistics.median(a + b for a, b in zip(spent[::2], spent[1::2], strict=True))
    print(f"per cell, with 100,000 variables: {1000 * per_cell:.2f} ms")


def _delays(k: Kernel) -> tuple[float, float]:
    """From the error to the first output that names the write, and to the final report."""
    error = next(sent for sent, text in k.shown if text == "RuntimeError")
    named = [sent for sent, text in k.shown if "Written" in text and "not observed" not in text]
    return named[0] - error, named[-1] - error


def _first_fix(k: Kernel) -> float:
    """From the error to the first output with a fix that has been run."""
    error = next(sent for sent, text in k.shown if text == "RuntimeError")
    return next(sent for sent, text in k.shown if "Verified:" in text or "Runs:" in text) - error


def latency() -> None:
    """The forum cases, each in a fresh kernel."""
    sys.path.insert(0, str(HERE / "acceptance"))
    from casebook import CASES, Notebook

    delays = []
    cases = (CASES / "core").glob("forum-*.fixed.py")
    for path in sorted(case.with_name(case.name.replace(".fixed", "")) for case in cases):
        case = Notebook.read(path)
        files = [f"%%writefile {name}\n{code}" for name, code in case.files.items()]
        with kernel(*files, LOAD, *case.cells) as k:
            delays.append((*_delays(k), _first_fix(k)))
    labels = "named write", "final report", "first checked fix"
    for label, found in zip(labels, zip(*delays, strict=True), strict=True):
        print(f"{label}: median {statistics.median(found):.2f} s, most {max(found):.2f} s", end="")
        print(f" of {len(found)} cases")


def scaling() -> None:
    """Ten times the steps under tracking, each in a fresh kernel."""
    for mode, setup, header in (
        ("%inplace watch", "%inplace watch", ""),
        ("%%gradcheck", "", "%%gradcheck\n"),
    ):
        found = []
        for steps in (1_000, 10_000):
            with kernel(START, LOAD, "step = workloads.rnn()", setup, header + timed_loop(5)) as k:
                seconds = k.run(header + timed_loop(steps))
                peak = k.value("resource.getrusage(resource.RUSAGE_SELF).ru_maxrss")
                found.append((seconds, peak))
        (short, small), (long, large) = found
        print(f"{mode}: {long / short:.1f} times the time, {large / small:.2f} times the memory")


LARGE = {
    "100,000 nodes": (
        "w = torch.ones(3, requires_grad=True)",
        "y = w.exp(); y += 1\nfor _ in range(50_000): y = (y * 0.999).add(0.001)\n"
        "y.sum().backward()",
    ),
    "100M parameters with Adam": (
        "net = nn.Sequential(*(nn.Linear(5000, 5000) for _ in range(4)))\n"
        "opt = torch.optim.Adam(net.parameters(), lr=1e-5); x = torch.randn(4, 5000)\n"
        "net(x).sum().backward(); opt.step()",
        "opt.zero_grad()\ny = net(x).tanh(); y += 1\ny.square().mean().backward()\nopt.step()",
    ),
    "step 3,000 of a long loop": (
        "net = nn.Linear(8, 8); opt = torch.optim.SGD(net.parameters(), lr=0.01)",
        "for i in range(5000):\n    time.sleep(0.007)\n    y = net(torch.randn(4, 8)).tanh()\n"
        "    if i == 3000: y *= 2\n    opt.zero_grad(); y.square().mean().backward(); opt.step()",
    ),
    "4 GB of data": (
        "data = torch.ones(1 << 20, 1 << 10); net = nn.Linear(1 << 10, 2)",
        "y = net(data[:8]).sigmoid(); y += 1\ny.sum().backward()",
    ),
}


def large() -> None:
    """Large graphs, models, loops and data, within the default budget."""
    peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
    for name, (setup, cell) in LARGE.items():
        with kernel(START, LOAD, setup) as k:
            before, seconds = k.value(peak), k.run(cell)
            named, done = _delays(k)
            fixes = _verdicts(k)
            print(
                f"{name}: the cell failed after {seconds - done:.1f} s; write named in "
                f"{named:.1f} s; fixes {fixes} in {done:.1f} s; "
                f"peak memory {k.value(peak) / before:.2f} times"
            )


SLOW_SETUP = """
def stack(width): return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
actor, critic = stack(512), stack(512)
actor_opt, critic_opt = (torch.optim.Adam(net.parameters()) for net in (actor, critic))
def update(opt, loss): opt.zero_grad(); loss.backward(); opt.step()
def healthy():
    update(critic_opt, critic(x).square().mean())
    update(actor_opt, critic(actor(x)).exp().mean())
"""
# The batch is sized so that a step takes half a second.
SLOW_BATCH = """
x = torch.randn(1024, 512)
for _ in range(4):
    t = time.perf_counter(); healthy(); t = time.perf_counter() - t
    x = torch.randn(int(len(x) * 0.5 / t), 512)
t = time.perf_counter(); healthy(); t = time.perf_counter() - t
"""
SLOW_FAULTS = {
    "a write": "update(critic_opt, critic(x).square().mean())\n"
    "    score = critic(actor(x)).exp(); score += 1\n    update(actor_opt, score.mean())",
    "an early step": "score = critic(actor(x)).exp().mean()\n"
    "    update(critic_opt, critic(x).square().mean())\n    update(actor_opt, score)",
}


def first_fix() -> None:
    """With a step of half a second: the time to the first verified fix, in steps."""
    with kernel(START, SLOW_SETUP, SLOW_BATCH) as k:
        step, batch = k.value("(t, len(x))")
    for name, body in SLOW_FAULTS.items():
        with kernel(START, LOAD, SLOW_SETUP, f"x = torch.randn({batch}, 512)") as k:
            k.run(f"for _ in range(1000):\n    {body}")
            first, done = _first_fix(k), _delays(k)[1]
            print(
                f"{name}, at {step:.2f} s a step: {_verdicts(k)[0]} after {first / step:.1f} "
                f"steps, done after {done / step:.1f}"
            )


TRAINERS = {
    "transformers": (
        """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
class Smoothing(Trainer):
    def compute_loss(self, model, inputs, **options):
        tokens = inputs["input_ids"]
        probs = model(tokens).logits.softmax(-1)
        if self.state.global_step >= last_step:
            probs += 1e-3
        return nn.functional.nll_loss(probs[:, :-1].log().mT, tokens[:, 1:])
config = GPT2Config(vocab_size=500, n_embd=64, n_layer=2, n_head=2, n_positions=32)
data = [{"input_ids": row} for row in torch.randint(500, (2000, 32))]
args = TrainingArguments("out", max_steps=10**6, report_to="none", use_cpu=True)
trainer = Smoothing(model=GPT2LMHeadModel(config), args=args, train_dataset=data)
""",
        "trainer.train()",
    ),
    "Lightning": (
        """
import lightning
class Smoothing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    def training_step(self, batch):
        probs = self.net(batch).softmax(-1)
        if self.global_step >= last_step:
            probs += 1e-3
        loss = -probs[:, 0].log().mean()
        self.log("loss", loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model, loader = Smoothing(), torch.utils.data.DataLoader(torch.randn(20_000, 64), 32)
trainer = lightning.Trainer(max_epochs=-1, accelerator="cpu", enable_progress_bar=False)
""",
        "trainer.fit(model, loader)",
    ),
}
# After a minute, every further step is a failing one.
ALARM = """import threading; last_step = 10**9
threading.Timer(60, globals().update, [{'last_step': 0}]).start()"""


def trainers() -> None:
    """A failure after a minute in a library's own loop, with its logger and checkpoints on."""
    for name, (setup, cell) in TRAINERS.items():
        with kernel(START, LOAD, setup, ALARM) as k:
            k.run(cell)
            named, done = _delays(k)
            print(f"{name}: write named in {named:.1f} s; fixes {_verdicts(k)} in {done:.1f} s")


def _verdicts(k: Kernel) -> list[str]:
    return k.value("[fix.verdict for fix in sys.modules['ipy_inplace'].last_report().fixes]")


def script() -> None:
    """Leaving `watch()` after a failure in a file of 2,000 lines, each of which runs."""
    lines = ["import time, torch, ipy_inplace", "y = torch.ones(3, requires_grad=True)", "try:"]
    lines += [" with ipy_inplace.watch():", *["  y = (y * 0.999).add(0.001).tanh()"] * 2000]
    lines += ["  y += 1", "  try: y.sum().backward()", "  finally: start = time.perf_counter()"]
    lines += ["except RuntimeError: print(f'{time.perf_counter() - start:.2f} s')"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "long.py").write_text("\n".join(lines))
        subprocess.run([sys.executable, "long.py"], cwd=folder, check=True)


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part
    for part in (overhead, idle, latency, first_fix, scaling, large, trainers, script)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for part in chosen:
        print(f"\n# {PARTS[part].__doc__}", flush=True)
        PARTS[part]()
