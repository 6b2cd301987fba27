"""An operation takes a gradient and gives exactly zero, as `round` and `sign` do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ipy_inplace.checks.check import Check, Seen, Tools, fault_at
from ipy_inplace.checks.tools import loss_terms
from ipy_inplace.checks.tools.weights import Weight, names_of
from ipy_inplace.core.causes import Cut, CutBy, Lost
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.nodes import Node

_FLAT = re.compile(r"(Round|Floor|Ceil|Trunc|Sign|Bernoulli|Normal)Backward\d")


@dataclass
class _Flat:
    operation: str
    backward: Stack
    behind: set[Weight]
    is_whole_term: bool = False
    """Every path from one term of the loss ends at such an operation."""


class FlatOperations(Check):
    """Watches each new shape of graph. `x.sign() * x.abs()` is fine, since `x` has another path."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._flat: dict[Stack, _Flat] = {}
        self._fed: set[Weight] = set()

    def before_backward(self, backward: Backward) -> None:
        if not self.flow.is_new_shape or backward.call.creates_graph:
            return
        if not (flat := {node: name for node in backward.nodes if (name := _flat_name(node))}):
            self._fed.update(filter(_may_train, map(self.weights.of, backward.leaves)))
            return

        def open_from(roots: list[Node]) -> list[Node]:
            return loss_terms.reached(roots, lambda node: node not in flat)

        roots = graph.root_nodes(backward.call.roots)
        self._fed.update(self._weights(open_from(roots)))
        terms = (open_from([term]) for term in loss_terms.split(roots)[1])
        dead = {node for nodes in terms if not graph.leaves(nodes) for node in nodes}
        for node in open_from(roots):
            if node in flat and (origin := origin_of(node)):
                found = self._flat.setdefault(
                    origin.stack, _Flat(flat[node], backward.stack, set())
                )
                found.behind.update(self._weights(graph.walk([node])))
                found.is_whole_term |= node in dead

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        has_updates = self.weights.step > 0
        for stack, flat in self._flat.items():
            meant = {w for w in flat.behind if w.is_held or w.is_updated_by_hand or not has_updates}
            starved, site = meant - self._fed, context.site_of_stack(stack)
            if site is None or not (starved or (meant and flat.is_whole_term)):
                continue
            is_sure = has_updates and not site.library_frames
            names, lost = names_of(starved or meant), Lost.PARAMETERS if starved else Lost.TERM
            cause = Cut(CutBy.FLAT, flat.operation, names, is_doubtful=not is_sure, lost=lost)
            name = next(iter(names), "the loss")
            yield Seen(fault_at(context, cause, site, name, flat.backward), is_sure)

    def _weights(self, nodes: list[Node]) -> Iterator[Weight]:
        return filter(_may_train, map(self.weights.of, graph.leaves(nodes)))


def _may_train(weight: Weight) -> bool:
    return weight.is_parameter or not weight.is_differentiated


def _flat_name(node: Node) -> str | None:
    if match := _FLAT.fullmatch(type(node).__name__):
        return match[1].lower()
    return "div" if gradients.rounds_quotient(node) else None
