"""The routing table: which backward calls fed which optimizer's step, and in what order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ipy_inplace.core.places import Site
from ipy_inplace.observe.log import origin_of, tick
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.verify.sketch import sketch


@dataclass(frozen=True, eq=False)
class Backward:
    """One backward call. Times are those of the log's clock, and parameters go by their id."""

    number: int
    time: int
    site: Site | None
    nodes: frozenset[int]
    """When each node that it ran was made."""
    uses: Mapping[int, int]
    """When its graph first used each parameter."""
    adds_to: frozenset[int]
    """The numbers of the earlier calls whose gradients had not been cleared."""

    def reaches(self, step: Step) -> bool:
        return not step.parameters.isdisjoint(self.uses)

    def is_spoiled_by(self, step: Step) -> bool:
        times = (self.uses[parameter] for parameter in step.parameters & self.uses.keys())
        return min(times, default=self.time) < step.time < self.time


@dataclass(frozen=True, eq=False)
class Step:
    """One step of an optimizer."""

    time: int
    site: Site | None
    parameters: frozenset[int]
    """They also tell one optimizer from another."""
    feeders: frozenset[int]
    """The numbers of the backward calls whose gradients it read."""
    most_feeders: int
    """Of any one parameter."""


@dataclass
class Routing:
    backwards: list[Backward] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def backward(self, number: int) -> Backward | None:
        return next((each for each in self.backwards if each.number == number), None)

    def fed_by(self, backward: Backward) -> list[Step]:
        """Return the first step of each optimizer that read a backward call's gradients."""
        steps = (step for step in self.steps[::-1] if backward.number in step.feeders)
        return sorted({step.parameters: step for step in steps}.values(), key=lambda s: s.time)


class RoutingRecorder:
    """Goes by what is in `.grad`, and not by whether `zero_grad` was called."""

    def __init__(self) -> None:
        self.routing = Routing()
        self._feeders: dict[int, frozenset[int]] = {}

    def note_backward(self, number: int, site: Site | None, nodes: Sequence[Node]) -> None:
        born = {node: origin.step for node in nodes if (origin := origin_of(node))}
        leaves = {node: node.variable for node in nodes if graph.is_leaf(node)}
        uses: dict[int, int] = {}
        for node, time in born.items():
            for key in (id(leaves[child]) for child, _ in node.next_functions if child in leaves):
                uses[key] = min(time, uses.get(key, time))
        earlier = {id(leaf): self._feeders_of(leaf) for leaf in leaves.values()}
        self._feeders.update((key, numbers | {number}) for key, numbers in earlier.items())
        made = frozenset(time for node, time in born.items() if node not in leaves)
        adds_to = frozenset[int]().union(*earlier.values())
        self.routing.backwards.append(Backward(number, tick(), site, made, uses, adds_to))

    def note_step(self, site: Site | None, parameters: Sequence[torch.Tensor]) -> None:
        feeders = [*map(self._feeders_of, parameters)]
        step = Step(
            tick(),
            site,
            frozenset(map(id, parameters)),
            frozenset[int]().union(*feeders),
            max(map(len, feeders), default=0),
        )
        self.routing.steps.append(step)

    def _feeders_of(self, leaf: torch.Tensor) -> frozenset[int]:
        is_clear = leaf.grad is None or not sketch(leaf.grad).any()
        return frozenset() if is_clear else self._feeders.get(id(leaf), frozenset())
