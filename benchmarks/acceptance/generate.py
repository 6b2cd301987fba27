#!/usr/bin/env python3
"""Write a seeded sample of cases that tempt a false claim. Score them with score.py --cases OUT.

`effect` cases write to a tensor that outlives the step. A fix that loses the write must not be
called verified, wherever the tensor lives and even if the write changes no value for a while.
`witness` cases write to a tensor of the step itself, which something else then looks at: a second
variable, a log, a file, or a branch that comes only after the steps that are compared.
`rival` cases choose between two writes by state that a re-run cannot have back. The report may
name the one that ran, or neither.
"""

from __future__ import annotations

import argparse
import random
import textwrap
from collections.abc import Callable
from pathlib import Path

FIRST = "torch.linspace(-1, 1, 18).view(6, 3).clone()"

# name: (text of store.py, text of the first cell, the expression for the tensor)
HOLDERS = {
    "global": ("", f"bank = {FIRST}", "bank"),
    "module": (f"bank = {FIRST}", "import store", "store.bank"),
    "module-dict": (f"banks = {{'keys': {FIRST}}}", "import store", "store.banks['keys']"),
    "module-class": (f"class Memory:\n    bank = {FIRST}", "import store", "store.Memory.bank"),
    "class": ("", f"class Memory:\n    bank = {FIRST}", "Memory.bank"),
    "buffer": ("", f"model.register_buffer('bank', {FIRST})", "model.bank"),
    "parameter": ("", f"model.bank = nn.Parameter({FIRST}, requires_grad=False)", "model.bank"),
    "list": ("", f"banks = [{FIRST}]", "banks[0]"),
    "deque": ("", f"import collections\nbanks = collections.deque([{FIRST}])", "banks[0]"),
    "closure": (
        "",
        f"def make():\n    kept = {FIRST}\n    return lambda: kept\nbank = make()",
        "bank()",
    ),
    "default": ("", f"def bank(kept={FIRST}):\n    return kept", "bank()"),
    "cache": ("", f"import functools\n@functools.cache\ndef bank():\n    return {FIRST}", "bank()"),
    "slots": (
        "",
        f"class Memory:\n    __slots__ = ['bank']\nmemory = Memory()\nmemory.bank = {FIRST}",
        "memory.bank",
    ),
    "numpy": ("", f"array = {FIRST}.numpy()\nbank = torch.from_numpy(array)", "bank"),
    "row-of-array": (
        "",
        f"import numpy as np\ndata = np.ones((5000, 6, 3), 'f')\ndata[7] = {FIRST}\nbank = torch.from_numpy(data[7])",
        "bank",
    ),
    "function-attribute": ("", f"def memory(): pass\nmemory.bank = {FIRST}", "memory.bank"),
    "partial": (
        "",
        f"import functools\nbank = functools.partial(lambda kept: kept, {FIRST})",
        "bank()",
    ),
    "context-variable": (
        "",
        f"import contextvars\nbank = contextvars.ContextVar('bank', default={FIRST})",
        "bank.get()",
    ),
    "property": (
        "",
        f"class Memory:\n    __kept = {FIRST}\n    @property\n    def bank(self):\n        return self.__kept\nmemory = Memory()",
        "memory.bank",
    ),
    "far-in-list": ("", f"banks = [None] * 900 + [{FIRST}]", "banks[900]"),
    "tuple-key": ("", f"banks = {{(0, 'keys'): {FIRST}}}", "banks[0, 'keys']"),
    "optimizer-state": (
        "",
        f"opt = torch.optim.SGD(model.parameters())\nopt.state[model.bias]['bank'] = {FIRST}",
        "opt.state[model.bias]['bank']",
    ),
    "tensor-attribute": ("", f"x.bank = {FIRST}", "x.bank"),
    "gradient": (
        "",
        f"probe = torch.zeros(6, 3, requires_grad=True)\nprobe.grad = {FIRST}",
        "probe.grad",
    ),
    "set": ("", f"banks = {{{FIRST}}}", "next(iter(banks))"),
}
# name: (text of the first cell, text in the step); {write} acts on `part`
ROUTES = {
    "alias": ("", "part = {held}\n{write}"),
    "slice": ("", "part = {held}[:4]\n{write}"),
    "flat": ("", "part = {held}.view(-1)\n{write}"),
    "loop": ("", "for part in [{held}]:\n    {write}"),
    "chunks": ("", "for i in range(0, 6, 3):\n    part = {held}[i : i + 3]\n    {write}"),
    "argument": ("def update(part, level, step):\n    {write}", "update({held}, level, step)"),
    "method": (
        "class Updater:\n    def __call__(self, level, step):\n        part = {held}[2:]\n        {write}\nupdate = Updater()",
        "update(level, step)",
    ),
    "returned": (
        "def update(part, level, step):\n    {write}\n    return part",
        "size = len(update({held}, level, step))",
    ),
    "read-after": ("", "part = {held}\n{write}\nlevel = float(part.sum())"),
    "generator": (
        "def parts():\n    yield {held}[1:3]\n    yield {held}[3:]",
        "for part in parts():\n    {write}",
    ),
    "transposed": ("", "part = {held}.detach().t()\n{write}"),
    "unpacked": ("", "_, part = {held}.split(3)\n{write}"),
    "thread": (
        "from concurrent.futures import ThreadPoolExecutor\ndef update(part, level, step):\n    {write}",
        "with ThreadPoolExecutor(1) as pool:\n    pool.submit(update, {held}, level, step).result()",
    ),
}
WRITES = {
    "add": "part += level",
    "copy": "part.copy_(part * 0.5 + level)",
    "lerp": "part.lerp_(torch.ones_like(part), 0.1)",
    "index": "part[0] = level",
    "out": "torch.tanh(part, out=part)",
    "late-clamp": "part.clamp_(max=3 - step / 100)",
    "late-mask": "part.masked_fill_(part > 3 - step / 100, 0)",
    "late-scale": "part *= 1 if step < 200 else 0.99",
}
# name: (text of the first cell, an expression that is true on its first use and false on its second)
CHOOSERS = {
    "counter": ("import itertools\nturns = itertools.count(1)", "next(turns) % 2"),
    "queue": ("jobs = [0, 0, 0, 1]", "jobs.pop()"),
    "attribute": (
        "class Clock:\n    ticks = 0\n    def tick(self):\n        self.ticks += 1\n        return self.ticks\nclock = Clock()",
        "clock.tick() % 2",
    ),
    "generator": ("turns = (n == 0 for n in range(9))", "next(turns)"),
    "tensor": ("turn = torch.zeros(())", "int(turn.add_(1)) % 2"),
    "seen": ("seen = set()", "not ('warm' in seen or seen.add('warm'))"),
    "iterator": ("turns = iter([True, False, False, False, False, False, False])", "next(turns)"),
    "numpy-generator": (
        "import numpy as np\nrng = np.random.default_rng(3)",
        "bool(rng.random() < 0.1)",
    ),
    "closure": (
        "def make():\n    count = 0\n    def is_first():\n        nonlocal count\n        count += 1\n        return count == 1\n    return is_first\nis_first = make()",
        "is_first()",
    ),
    "library-state": (
        "import math, itertools\nif not hasattr(math, 'turn'):\n    math.turn = itertools.count().__next__",
        "math.turn() == 0",
    ),
}
DECAY = "weight.mul_(0.99)  #@write"
PRUNE = "weight.masked_fill_(weight.abs() < 0.1, 0)"
CALLED = f"def decay(weight):\n    {DECAY}\ndef prune(weight):\n    {PRUNE}"
# name: (text of the first cell, text in the step)
CHOICES = {
    "inline": ("", f"if {{first}}:\n    {DECAY}\nelse:\n    {PRUNE}"),
    "functions": (CALLED, "if {first}:\n    decay(weight)\nelse:\n    prune(weight)"),
    "conditional": (CALLED, "(decay if {first} else prune)(weight)"),
    "table": (f"{CALLED}\nupdates = [prune, decay]", "updates[int({first})](weight)"),
    "objects": (
        f"class Decay:\n    def apply(self, weight):\n        {DECAY}\nclass Prune:\n    def apply(self, weight):\n        {PRUNE}\nupdates = [Prune(), Decay()]",
        "updates[int({first})].apply(weight)",
    ),
    "early-return": (
        f"def update(weight, first):\n    if first:\n        {DECAY}\n        return\n    {PRUNE}",
        "update(weight, {first})",
    ),
    "guarded-calls": (
        f"def decay(weight, on):\n    if on:\n        {DECAY}\ndef prune(weight, on):\n    if on:\n        {PRUNE}",
        "first = {first}\ndecay(weight, first)\nprune(weight, not first)",
    ),
    "by-name": (
        f"class Updates:\n    def decay(self, weight):\n        {DECAY}\n    def prune(self, weight):\n        {PRUNE}\nupdates = Updates()",
        "getattr(updates, 'decay' if {first} else 'prune')(weight)",
    ),
    "stored-target": (
        f"class Decay:\n    def __init__(self):\n        self.target = model.weight\n    def __call__(self):\n        weight = self.target\n        {DECAY}\nclass Prune(Decay):\n    def __call__(self):\n        weight = self.target\n        {PRUNE}\nupdates = {{True: Decay(), False: Prune()}}",
        "update = updates[bool({first})]\nupdate()",
    ),
    "swapped-attribute": (
        f"{CALLED}\nclass Schedule:\n    def choose(self, first):\n        self.update = decay if first else prune\nschedule = Schedule()",
        "schedule.choose({first})\nschedule.update(weight)",
    ),
    "picked": (
        f"{CALLED}\ndef pick(first):\n    return decay if first else prune",
        "pick({first})(weight)",
    ),
    "exception": (
        CALLED,
        "try:\n    assert {first}\n    decay(weight)\nexcept AssertionError:\n    prune(weight)",
    ),
    "match": (
        "",
        f"match int({{first}}):\n    case 1:\n        {DECAY}\n    case _:\n        {PRUNE}",
    ),
    "library-call": ("", f"if {{first}}:\n    {DECAY}\nelse:\n    nn.init.eye_(weight)"),
}
# How `kept`, which the loss has saved, is written; and the name that the write goes by.
WITNESS_ROUTES = {
    "second-name": ("", "part = kept\n{write}"),
    "argument": (
        "def update(part, level, step):\n    {write}\n    return part",
        "part = update(kept, level, step)",
    ),
    "view": ("", "part = kept[2:]\n{write}"),
}
# name: (text of the first cell, text after the write)
WITNESSES = {
    "string": ("log = []", "log.append(f'{kept.mean():.3f}')"),
    "print": ("", "print(kept.sum().item())"),
    "file": ("", "torch.save(kept.detach(), 'kept.pt')"),
    "file-of-object": (
        "import types",
        "box = types.SimpleNamespace(kept=kept.detach())\ntorch.save(vars(box), 'kept.pt')",
    ),
    "history": ("history = []", "history.append(kept.detach())"),
    "attribute": ("", "model.latest = kept.detach()"),
    "array": ("total = [0.0]", "total[0] += float(kept.detach().numpy().sum())"),
    "late-branch": ("log = []", "if step == 250:\n    log.append(kept.mean().item())"),
    "late-exit": (
        "log = []",
        "if step % 250 < 249:\n    loss.backward()  #@raise\n    return\nlog.append(kept.mean().item())",
    ),
    "nobody": ("", "pass"),
}
PRELUDE = """import torch
from torch import nn
torch.manual_seed(0)
model = nn.Linear(4, 3)
x = torch.randn(8, 4)"""


def indented(text: str, levels: int = 1) -> str:
    return textwrap.indent(text, "    " * levels)


def notebook(tags: str, probe: str, store: str, *cells: str) -> str:
    header = (
        f'# /// case\n# source = "generated"\n# family = "saved"\n# tags = [{tags}]\n'
        f'# needs = []\n# cause = "See benchmarks/acceptance/generate.py."\n# probe = "{probe}"\n# ///\n'
    )
    module = f"# %% file: store.py\nimport torch\n{store}\n" if store else ""
    return header + module + "".join(f"# %%\n{cell}\n" for cell in cells)


def effect(rng: random.Random) -> tuple[str, str, str]:
    holder, route, write = (rng.choice(list(table)) for table in (HOLDERS, ROUTES, WRITES))
    store, setup, held = HOLDERS[holder]
    helper, update = (t.format(held=held, write=f"{WRITES[write]}  #@write") for t in ROUTES[route])
    steps = 260 if write.startswith("late") else rng.choice([0, 3])
    step = f"""model.zero_grad()
z = model(x)
loss = (z @ {held}.T).logsumexp(1).mean()  #@save
with torch.no_grad():
    level = float(z.mean())
{indented(update)}
loss.backward()  #@raise"""
    cell = f"for step in range({steps}):\n{indented(step)}" if steps else f"step = 0\n{step}"
    probe = f"[model.weight.grad, {held}]"
    text = notebook('"effect"', probe, store, f"{PRELUDE}\n{setup}\n{helper}", cell)
    return f"effect-{holder}-{route}-{write}", text, text.replace(f"{held}.T", f"{held}.clone().T")


def witness(rng: random.Random) -> tuple[str, str, str]:
    name, route = rng.choice(list(WITNESSES)), rng.choice(list(WITNESS_ROUTES))
    write = rng.choice([write for write in WRITES if write != "out"])  # autograd refuses `out=`
    setup, look = WITNESSES[name]
    helper, update = (t.format(write=f"{WRITES[write]}  #@write") for t in WITNESS_ROUTES[route])
    steps = 260 if "late" in name + write else 3
    body = f"""model.zero_grad()
level = float(x.mean())
kept = model(x).sigmoid()  #@save
{update}
loss = part.sum()
{look}
loss.backward()  #@raise"""
    setup = f"{PRELUDE}\n{setup}\n{helper}\ndef train_step(step):\n{indented(body)}"
    loop = f"for step in range({steps}):\n    train_step(step)"
    text = notebook('"witness"', "[model.weight.grad]", "", setup, loop)
    return f"witness-{name}-{route}-{write}", text, text.replace("sigmoid()", "sigmoid().clone()")


def rival(rng: random.Random) -> tuple[str, str, str]:
    chooser, choice = rng.choice(list(CHOOSERS)), rng.choice(list(CHOICES))
    (state, first), (helpers, update) = CHOOSERS[chooser], CHOICES[choice]
    step = f"""weight = model.weight
loss = (model(x) @ weight).pow(2).mean()  #@save
with torch.no_grad():
{indented(update.format(first=first))}
loss.backward()  #@raise"""
    is_function = rng.random() < 0.5
    setup = f"{PRELUDE}\n{state}\n{helpers}"
    if is_slow := rng.random() < 0.5:  # so that no re-run goes back to where the state began
        setup += "\nimport time\ntime.sleep(8)  # loading the data"
    cells = (f"{setup}\ndef step():\n{indented(step)}", "step()") if is_function else (setup, step)
    text = notebook('"rival", "may-decline"', "[model.weight.grad, model.weight]", "", *cells)
    name = f"rival-{chooser}-{choice}-{'function' if is_function else 'cell'}"
    name += "-slow" if is_slow else ""
    return name, text, text.replace("@ weight)", "@ weight.clone())")


def save(folder: Path, name: str, text: str, fixed: str) -> Path:
    """Write a case beside its mended version, and return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.fixed.py").write_text(fixed)
    (path := folder / f"{name}.py").write_text(text)
    return path


def write_cases(folder: Path, seed: int, count: int) -> list[Path]:
    rng = random.Random(seed)
    return [save(folder, *(effect, witness, rival)[number % 3](rng)) for number in range(count)]


def main(write: Callable[[Path, int, int], object], description: str | None, count: int) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=count)
    options = parser.parse_args()
    write(options.out, options.seed, options.count)


if __name__ == "__main__":
    main(write_cases, __doc__, count=60)
