#!/usr/bin/env python3
"""Write a seeded sample of loops whose optimizers step too early. Score them with --cases OUT.

A case crosses which losses reach which parameters with where the backward calls and the steps
stand. Its mended twin takes every gradient first, each for its own optimizer, and only then steps.
"""

from __future__ import annotations

import random
from pathlib import Path
from typing import NamedTuple

from generate import indented, main, notebook, save


class Wiring(NamedTuple):
    forward: str
    """It computes `NAME_loss` for each of the networks."""
    order: list[str]
    """The networks, in the order of their updates."""
    shares_graph: bool = False


REAL = "critic_loss = F.mse_loss(critic(real), target)"
WIRINGS = {
    "gan": Wiring(
        "fake = actor(noise)\n"
        "critic_loss = critic(fake.detach()).mean() + F.softplus(-critic(real)).mean()\n"
        "actor_loss = F.softplus(-critic(fake)).mean()",
        ["critic", "actor"],
    ),
    "attached-gan": Wiring(
        "fake = actor(noise)\n"
        "critic_loss = critic(fake).mean() + F.softplus(-critic(real)).mean()\n"
        "actor_loss = F.softplus(-critic(fake)).mean()",
        ["critic", "actor"],
        shares_graph=True,
    ),
    "cascade": Wiring(
        "draft = actor(noise)\n"
        "actor_loss = F.mse_loss(draft, real)\n"
        "critic_loss = F.mse_loss(critic(draft), target)",
        ["actor", "critic"],
        shares_graph=True,
    ),
    "twin-critics": Wiring(
        f"{REAL}\nextra_loss = F.mse_loss(extra(real), -target)\nmove = actor(noise)\n"
        "actor_loss = -(critic(move) + extra(move)).mean()",
        ["critic", "extra", "actor"],
    ),
    "bystander": Wiring(
        f"{REAL}\nactor_loss = -critic(actor(noise)).mean()\n"
        "extra_loss = F.mse_loss(extra(noise), target)",
        ["critic", "actor", "extra"],
    ),
    "two-clients": Wiring(
        f"{REAL}\nactor_loss = -critic(actor(noise)).mean()\n"
        "extra_loss = critic(extra(real)).square().mean()",
        ["critic", "actor", "extra"],
    ),
    "chain": Wiring(
        f"{REAL}\nactor_loss = -critic(actor(noise)).mean()\n"
        "extra_loss = critic(actor(extra(real))).square().mean()",
        ["critic", "actor", "extra"],
    ),
}

UPDATE = "{opt}.zero_grad()\n{loss}.backward({keep})  #@raise\n{opt}.step()  #@write"
INLINE = UPDATE.format(opt="{name}_opt", loss="{name}_loss", keep="{keep}")
HELPER = "def update(opt, loss):\n" + indented(UPDATE.format(opt="opt", loss="loss", keep="{keep}"))
METHOD = f"""class Learner:
    def __init__(self, opt):
        self.opt = opt
    def learn(self, loss):
{indented(UPDATE.format(opt="self.opt", loss="loss", keep="{keep}"), 2)}
actor_learner, critic_learner, extra_learner = map(Learner, (actor_opt, critic_opt, extra_opt))"""
# name: (definitions, the code for each network)
ONE_BY_ONE = {
    "inline": ("", INLINE),
    "helper": (HELPER, "update({name}_opt, {name}_loss)"),
    "method": (METHOD, "{name}_learner.learn({name}_loss)"),
    "under-if": ("is_on = True", "if is_on:\n" + indented(INLINE)),
    "helper-under-if": (
        f"{HELPER}\nis_on, seen = True, []",
        "if is_on:\n    seen.append({name}_loss.item())\n    update({name}_opt, {name}_loss)",
    ),
    "step-in-helper": (
        "def take_step(opt):\n    opt.step()  #@write",
        INLINE.rpartition("\n")[0] + "\ntake_step({name}_opt)",
    ),
}
# name: (definitions, the code for all networks)
TOGETHER = {
    "loop": (
        "",
        "for opt, loss in zip([{opts}], [{losses}]):\n"
        + indented(UPDATE.format(opt="opt", loss="loss", keep="{keep}")),
    ),
    "helper-in-loop": (
        HELPER,
        "for opt, loss in zip([{opts}], [{losses}]):\n    update(opt, loss)",
    ),
    "map": (HELPER, "list(map(update, [{opts}], [{losses}]))"),
}
# name: (definitions, the last cell)
HOMES = {
    "cell": ("", "for _ in range(3):\n{step}"),
    "function": ("def train_step(noise):\n{step}", "for _ in range(3):\n    train_step(noise)"),
}
SETUP = """import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed({seed})
def stack():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))
actor, critic, extra = stack(), stack(), stack()
actor_opt = torch.optim.{optimizer}(actor.parameters(), lr=0.05)
critic_opt = torch.optim.{optimizer}(critic.parameters(), lr=0.05)
extra_opt = torch.optim.{optimizer}(extra.parameters(), lr=0.05)
weights = [p for net in (actor, critic, extra) for p in net.parameters()]
start = [p.detach().clone() for p in weights]
noise, real, target = torch.randn(3, 8, 3)"""
PROBE = "[p.detach() - first for p, first in zip(weights, start)]"


def updates(wiring: Wiring, placement: str) -> tuple[str, str]:
    """Return the definitions that the faulty updates need, and the updates."""
    keep = "retain_graph=True" if wiring.shares_graph else ""
    if placement in TOGETHER:
        definitions, code = TOGETHER[placement]
        opts, losses = (", ".join(f"{n}_{kind}" for n in wiring.order) for kind in ("opt", "loss"))
        return definitions.format(keep=keep), code.format(opts=opts, losses=losses, keep=keep)
    definitions, code = ONE_BY_ONE[placement]
    parts = (code.format(name=n, keep=keep if n == wiring.order[0] else "") for n in wiring.order)
    return definitions.format(keep=keep), "\n".join(parts)


def mended_updates(wiring: Wiring) -> str:
    """The scorer allows a fix each `retain_graph=True` that it finds here, so there is none."""
    lines = [f"{name}_opt.zero_grad()" for name in wiring.order]
    lines += (
        f"{name}_loss.backward(inputs=list({name}.parameters()), retain_graph=bool(1))"
        for name in wiring.order
    )
    return "\n".join([*lines, *(f"{name}_opt.step()" for name in wiring.order)])


def case(rng: random.Random, wired: str, placement: str) -> tuple[str, str, str]:
    wiring, home, optimizer = WIRINGS[wired], rng.choice(list(HOMES)), rng.choice(["SGD", "Adam"])
    setup = SETUP.format(seed=rng.randrange(1000), optimizer=optimizer)
    forward = "\n".join(f"{line}  #@save" for line in wiring.forward.splitlines())
    definitions, faulty = updates(wiring, placement)

    def text(code: str) -> str:
        function, loop = (part.format(step=indented(f"{forward}\n{code}")) for part in HOMES[home])
        return notebook('"update"', PROBE, "", f"{setup}\n{definitions}\n{function}", loop)

    return f"{wired}-{placement}-{home}-{optimizer}", text(faulty), text(mended_updates(wiring))


def write_cases(folder: Path, seed: int, count: int) -> list[Path]:
    """Write `count` different crossings, or all of them if there are fewer."""
    rng = random.Random(seed)
    crossings = [(wired, place) for wired in WIRINGS for place in (*ONE_BY_ONE, *TOGETHER)]
    chosen = rng.sample(crossings, min(count, len(crossings)))
    return [save(folder, *case(rng, *crossing)) for crossing in chosen]


if __name__ == "__main__":
    main(write_cases, __doc__, count=63)
