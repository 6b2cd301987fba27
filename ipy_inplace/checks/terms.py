"""A term of the loss was computed from trained weights, and has no gradient.

The other terms may feed every parameter, so nothing is starved. What gives it away is where the cut
value enters the graph again: a target or a weight goes into a formula, but a term is only added.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from ipy_inplace.checks.check import Check, Seen, Tools
from ipy_inplace.checks.tools import loss_terms, numbers
from ipy_inplace.checks.tools.cut_lines import CutLine, CutLines
from ipy_inplace.core.causes import CutBy, Lost
from ipy_inplace.core.coverage import Coverage, Gap, Limit
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Backward, Operation, Step
from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.operations import plain_name, tensors_in

_LAYER = re.compile(r"Addmm|Mm|Bmm|Mv|Linear|Conv|Embedding|\w*Rnn|\w*Attention|Compiled")


@dataclass
class _Entries:
    """Where marks have entered the graphs of the backward calls from one place."""

    added: int = 0
    subtracted: int = 0
    """Those two are single numbers in the sum of the terms."""
    elsewhere: int = 0
    in_layers: int = 0
    """On their way to the loss, they pass a layer."""
    samples: int = 0
    scored: int = 0
    """They meet the leaves that they were cut from, as a sample does in `log_prob`."""
    takers: int = 0
    """The leaves of the layers that take in a sample without scoring it."""
    stepped: int = 0
    """The leaves that were updated before the next backward call."""
    operations: dict[Stack, bool] = field(default_factory=dict)
    """In the order of the forward pass, each with whether it adds a constant to the sum."""
    escapes: dict[Stack, int] = field(default_factory=dict)
    own_numbers: set[Stack] = field(default_factory=set)
    """Where the terms of the sum itself have become numbers, mostly for the log."""
    leaves: int = 0


class DeadTerms(Check):
    """Watches the graphs whose forward pass was traced."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._entries: dict[Stack, _Entries] = {}
        self._latest: _Entries | None = None
        self._input_gradients: set[Stack] = set()
        """The calls of `autograd.grad` that differentiate by data, as an equation's terms do."""
        self._adds_only_zero: dict[Stack, bool] = {}
        """Python's `sum` starts from 0, which is no term."""
        self._has_lost_number = False

    def watches(self, name: str, reads_values: bool) -> bool:
        return name == "grad" or plain_name(name) == "add"

    def after_operation(self, operation: Operation) -> None:
        if operation.name != "grad":
            self._note_sum(operation)
        elif isinstance(operation.result, tuple) and not operation.kwargs.get("create_graph"):
            inputs = tensors_in([*operation.args[1:2], operation.kwargs.get("inputs")])
            weights = (self.weights.known(tensor) for tensor in inputs)
            if all(weight and not (weight.is_parameter or weight.is_held) for weight in weights):
                self._input_gradients.add(self.tracker.stacks.take(operation.caller))

    def _note_sum(self, operation: Operation) -> None:
        result = operation.result
        if not isinstance(result, torch.Tensor) or result.dim() or not result.requires_grad:
            return
        for term in operation.args:
            if not (isinstance(term, torch.Tensor) and term.requires_grad):
                stack, is_zero = self.tracker.stacks.take(operation.caller), _is_zero(term)
                self._adds_only_zero[stack] = self._adds_only_zero.get(stack, True) and is_zero

    def before_backward(self, backward: Backward) -> None:
        flow, call, self._latest = self.flow, backward.call, None
        if not flow.is_traced or not call.accumulates or backward.is_nested:
            return
        cuts = {bit: mark for mark, bit in flow.marks_in(flow.latest.marks) if mark.by}
        if not cuts and not flow.latest.escapes:
            return
        roots = graph.root_nodes(call.roots)
        spine = set(loss_terms.split(roots)[0])
        met = loss_terms.reached(roots, spine.__contains__)
        sums = {node for node in met if _adds_constant(node) and loss_terms.is_scalar(node)}
        # `loss - loss.detach() + value` gives a loss another value on purpose.
        times = {origin.step for node in met if (origin := origin_of(node))}
        added = [flow.marks_on(node) for node in sums]
        if any(flow.sources.get(bit) in times for bit in cuts if any(b & bit for b in added)):
            sums = set()
        entries = self._latest = self._entries.setdefault(backward.stack, _Entries())
        entries.leaves |= flow.bits_of(backward.leaves)
        self._note_numbers(entries, backward.nodes, sums, times)
        layers = (node for node in backward.nodes if _LAYER.match(type(node).__name__))
        behind_layers = set(graph.walk(layers))
        for node in backward.nodes:
            if not (bits := flow.marks_on(node)):
                continue
            if node in spine:  # the leaf itself stands for those
                bits &= ~flow.latest.restarted
            if node not in sums:
                entries.elsewhere |= bits
            elif "ub" in type(node).__name__:
                entries.subtracted |= bits
            else:
                entries.added |= bits
            scored = 0
            for bit, mark in cuts.items():
                if bit & bits and mark.by is CutBy.SAMPLE:
                    entries.samples |= bit
                    scored |= bit if flow.leaves_under(node) & mark.leaves else 0
            entries.scored |= scored
            if node in behind_layers:
                entries.in_layers |= bits & ~scored
                if bits & entries.samples & ~scored:
                    entries.takers |= flow.leaves_under(node)

    def after_step(self, step: Step) -> None:
        if self._latest and self._latest.takers:
            self._latest.stepped |= self.flow.bits_of(step.parameters)

    def _note_numbers(
        self, entries: _Entries, nodes: list[Node], sums: set[Node], times: set[int]
    ) -> None:
        flow = self.flow
        for stack, bits in flow.latest.escapes.items():
            if any(flow.sources.get(bit) not in times for _, bit in flow.marks_in(bits)):
                entries.escapes[stack] = entries.escapes.get(stack, 0) | bits
            else:
                entries.own_numbers.add(stack)
        made = ((origin_of(node), node) for node in nodes if not graph.is_leaf(node))
        known = [(origin, node) for origin, node in made if origin] if entries.escapes else []
        for origin, node in sorted(known, key=lambda pair: pair[0].step):
            is_sum = node in sums and not self._adds_only_zero.get(origin.stack)
            entries.operations[origin.stack] = entries.operations.get(origin.stack) or is_sum

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        flow, lines = self.flow, CutLines(context, self.flow)
        trained = self._trained(context)
        for stack, entries in self._entries.items():
            needed = context.site_of_stack(stack)
            in_sum = (entries.added | entries.subtracted) & ~entries.elsewhere
            in_sum |= self._added_numbers(context, entries)
            # A comparison of constants, or a draw from them, only hands an earlier cut on.
            wanted = trained or -1
            for line in lines.lines_of(in_sum, wanted, needed)[:1]:
                if line.leaves & wanted and line.by is not CutBy.FREEZE and not line.is_in_library:
                    is_baseline = line.marks & entries.subtracted and line.by is CutBy.DETACH
                    is_sure = bool(trained) and not is_baseline and line.by is not CutBy.NO_GRAD
                    yield self._seen(lines, line, wanted, stack, is_sure)
            in_formula = 0
            for mark, bit in flow.marks_in(entries.elsewhere & ~entries.in_layers):
                if mark.by is CutBy.GRADIENT and mark.stack in self._input_gradients:
                    in_formula |= bit
            own = trained & entries.leaves
            # A policy gradient scores its sample, and needs no path through it.
            samples = entries.samples & (~entries.scored | entries.in_layers)
            for line in lines.lines_of(in_formula | samples, own, needed):
                if line.leaves & own and not _is_in_library(line):
                    # A critic that is not stepped is in the loss only to guide the sampler.
                    is_guide = (
                        line.leaves & entries.stepped and not entries.takers & entries.stepped
                    )
                    is_sure = bool(is_guide) or not line.marks & entries.scored
                    yield self._seen(lines, line, own, stack, is_sure)

    def coverage(self) -> Iterator[Coverage]:
        if self._has_lost_number:
            yield Gap(Limit.NUMBER)

    def _trained(self, context: DiagnosisContext) -> int:
        """Return the leaves that are updated, or else those that some optimizer holds."""
        updated = (w.live() for w in self.weights if w.is_held or w.is_updated_by_hand)
        held = (leaf for _, leaves in context.live.optimizers.values() for leaf in leaves)
        flow = self.flow
        if bits := flow.bits_of(leaf for leaf in updated if leaf is not None):
            return bits
        return bits if (bits := flow.bits_of(held)) & flow.fed else 0

    def _added_numbers(self, context: DiagnosisContext, entries: _Entries) -> int:
        """Return the marks of the Python numbers whose first way into the graph is the sum."""
        sites = {stack: context.site_of_stack(stack) for stack in entries.operations}
        sums = [site for stack, site in sites.items() if site and entries.operations[stack]]
        own = filter(None, map(context.site_of_stack, entries.own_numbers))
        if any(numbers.flows(context.sources, escape, site) for escape in own for site in sums):
            return 0  # as in `loss - loss.item() + value`
        found = 0
        for stack, bits in entries.escapes.items():
            if (escape := context.site_of_stack(stack)) is None or escape.library_frames:
                continue
            if any(numbers.flows(context.sources, escape, site) for site in sums):
                known = ((each, site) for each, site in sites.items() if site)
                first = next(s for s, site in known if numbers.flows(context.sources, escape, site))
                found |= bits if entries.operations[first] else 0
            elif sums:
                self._has_lost_number = True
        return found

    def _seen(
        self, lines: CutLines, line: CutLine, leaves: int, backward: Stack, is_sure: bool
    ) -> Seen:
        needed = lines.site(backward)
        cause = lines.cause(line, line.leaves & leaves, needed)
        cause = replace(cause, is_doubtful=not is_sure, lost=Lost.TERM)
        return Seen(lines.silent_fault(line, cause, needed), is_sure)


def _adds_constant(node: Node) -> bool:
    """Whether a node adds something without a gradient, or is a leaf that stands for such."""
    has_constant = any(child is None for child, _ in node.next_functions)
    is_unary = len(node.next_functions) == 1
    return graph.is_leaf(node) or (loss_terms.is_sum(node) and (has_constant or is_unary))


def _is_zero(term: object) -> bool:
    return type(term) in (int, float) and term == 0


def _is_in_library(line: CutLine) -> bool:
    """Whether a library other than torch has made the call."""
    frames = line.first.library_frames
    return bool(frames) and "torch" not in re.split(r"[\\/]", frames[0].file or "")
