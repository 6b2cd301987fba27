"""Of the cuts that a loss is made of, name the one that keeps a gradient from being trained on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ipy_inplace.core.causes import Cause, Cut, CutBy, UnknownCut, Unused, UnusedInput
from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis import names
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.gradients import grad_mode, numbers
from ipy_inplace.observe.gradients.cuts import CutTracer, Reach
from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.sandbox.copy.tensors import STUB_NODE
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import grad_fn_of, shape_of

# A mask from a comparison, or a frozen layer, is part of most correct losses.
_LIKELIHOOD = {CutBy.LEFT_OFF: -1, CutBy.NO_GRAD: 1, CutBy.STEP_FUNCTION: 2, CutBy.FREEZE: 3}


@dataclass
class _Line:
    """The cuts of one line."""

    site: Site
    by: CutBy
    operation: str
    first: Site
    """Its first operation, which for grad mode is at another line."""
    leaves: int = 0
    marks: int = 0
    is_target: bool = True

    @property
    def is_in_library(self) -> bool:
        """Other than torch's thin wrappers, which stand for the user's own operation."""
        inner = [f for f in self.first.library_frames if not (f.file or "").endswith("_tensor.py")]
        return bool(inner) and self.site is self.first and self.by is not CutBy.CHECKPOINT


class CutFinder:
    """Makes the faults of kind `cut`, with or without an error from torch."""

    def __init__(self, context: DiagnosisContext, tracer: CutTracer | None) -> None:
        self._context, self._sources, self._tracer = context, context.sources, tracer

    def fault_of_failure(self, failure: Failure) -> Fault:
        assert isinstance(failure.cause, UnknownCut)
        finding = replace(self._context.blank_finding(failure), tensor=TensorInfo())
        if failure.cause.is_unused_input:
            found = self._unused_input(failure, finding)
        else:
            found = self._loss_without_graph(finding)
        return found or Fault(finding)

    def silent_faults(self) -> Iterator[tuple[Fault, bool]]:
        """Each with whether it is a finding rather than a hazard."""
        tracer, blamed = self._tracer, 0
        for stack, reach in tracer.reaches.items() if tracer else ():
            assert tracer is not None
            # Most runs end here: every leaf behind every cut has had a gradient.
            if not any(mark.leaves & ~tracer.fed for mark in tracer.marks):
                return
            meant, whole = self._meant_to_train
            wanted = -1 if reach.starts_at_leaf else meant or self._beside_fed_ones
            needed = self._site(stack)
            lines = self._ranked(reach, wanted & ~tracer.fed, needed) if wanted else []
            for line in lines:
                starved = line.leaves & wanted & ~tracer.fed & ~blamed
                if line.by is CutBy.FREEZE or not starved:
                    continue
                blamed |= starved
                is_plain = bool(meant) and not self._may_be_meant(line, starved, reach)
                is_sure = reach.starts_at_leaf or bool(starved & whole) or is_plain
                forced = self._site(reach.forced_by)
                cause = self._cause(line, starved, needed, forced)
                blank = Finding(cause=cause, evidence=self._context.evidence, tensor=TensorInfo())
                blank = replace(blank, needed=needed)
                yield self._fault(blank, line, replace(cause, is_doubtful=not is_sure)), is_sure

    def _may_be_meant(self, line: _Line, starved: int, reach: Reach) -> bool:
        """Whether correct code commonly cuts in this way."""
        tracer = self._tracer
        assert tracer is not None
        named = tracer.bits_of(self._named_leaves.values())
        is_replaced = named & tracer.fed and not named & starved  # only the optimizer still has it
        is_probe = line.by is CutBy.DETACH and line.marks & reach.restarted and not tracer.starved
        is_frozen = line.by is CutBy.NO_GRAD or line.is_target or line.is_in_library
        stepped = tracer.bits_of(filter(self._was_stepped, self._named_leaves.values()))
        is_second_stage = not starved & ~(tracer.trained_before | stepped)
        return bool(is_frozen or is_replaced or is_probe or is_second_stage)

    def _was_stepped(self, leaf: torch.Tensor) -> bool:
        history = self._context.log.known(leaf)
        return any(
            write.operation.endswith(".step") for write in (history.writes if history else ())
        )

    def _loss_without_graph(self, finding: Finding) -> Fault | None:
        tracer, needed = self._tracer, finding.backward or finding.needed
        trained = tracer.bits_of(self._optimized) if tracer else 0
        lines = self._ranked(tracer.latest, trained, needed) if tracer else []
        lines = [line for line in lines if line.by is not CutBy.FREEZE or line.leaves & trained]
        if not lines and not torch.is_grad_enabled():
            site = self._left_off(tracer.switch if tracer else None, needed)
            lines = [_Line(site, CutBy.LEFT_OFF, "", site)] if site else []
        if not lines:
            return None
        best, *rest = lines
        rivals = [r for r in rest if r.leaves & best.leaves and self._rank(r) == self._rank(best)]
        cause = self._cause(best, best.leaves & trained or best.leaves, needed)
        return self._fault(
            finding, best, replace(cause, others=tuple(r.site.label for r in rivals))
        )

    def _unused_input(self, failure: Failure, finding: Finding) -> Fault | None:
        tracer, call = self._tracer, failure.call
        if tracer is None or call is None or not tracer.latest.operations:
            return None
        nodes = graph.walk(graph.root_nodes(call.roots))
        used = {*nodes, *map(id, graph.leaves(nodes))}
        inputs = tensors_in(call.inputs)
        unused = next((t for t in inputs if (grad_fn_of(t) or id(t)) not in used), None)
        if unused is None:
            return None
        behind, own = tracer.leaves_behind(unused), grad_fn_of(unused)
        is_sibling = own is not None and not used.isdisjoint(graph.walk([own]))
        lines = [] if is_sibling else self._ranked(tracer.latest, behind, finding.needed)
        if lines and lines[0].leaves & behind and lines[0].by is not CutBy.FREEZE:
            return self._fault(finding, lines[0], self._cause(lines[0], behind, finding.needed))
        # A stub stands for a part of the graph that this run has not built.
        inner = [n for n in (*nodes, own) if n is not None and not graph.is_leaf(n)]
        if any(STUB_NODE in node.name() or origin_of(node) is None for node in inner):
            return None
        history = self._context.log.known(unused)
        made = origin_of(own) if own else history and history.origin
        begun = min((origin.step for n in inner if (origin := origin_of(n))), default=0)
        is_late = made and made.step > begun and not isinstance(unused, torch.nn.Parameter)
        if made and (is_sibling or is_late):
            reason, site = Unused.SIBLING if is_sibling else Unused.LATE, self._context.site(made)
        elif made and made.stack.cell == self._context.cell:  # so its every use was seen
            reason, site = Unused.APART, finding.backward or finding.needed
        else:
            return None
        if site is None:
            return None
        name = None if reason is Unused.APART else self._context.assigned_name(site)
        name = name or (self._context.live.name(unused) if own is None else None)
        tensor = TensorInfo(name or site.split()[1], shape_of(unused))
        if reason is Unused.APART:
            tensor = replace(tensor, name=name)
        return Fault(replace(finding, written=site, tensor=tensor, cause=UnusedInput(reason)))

    def _ranked(self, reach: Reach, wanted: int, needed: Site | None) -> list[_Line]:
        """Return the lines whose cuts are part of a loss, the likeliest culprit first."""
        assert self._tracer is not None
        lines: dict[object, _Line] = {}
        for mark, bit in self._tracer.marks_in(self._with_numbers(reach, wanted)):
            if mark.by is None or (first := self._site(mark.stack)) is None:
                continue
            by, site = mark.by, first
            if by is CutBy.NO_GRAD:
                if block := grad_mode.block_around(self._sources, first):
                    site = block
                elif switch := self._left_off(mark.switch, needed):
                    by, site = CutBy.LEFT_OFF, switch
            line = lines.setdefault((site.place, by), _Line(site, by, mark.operation, first))
            line.leaves |= mark.leaves
            line.marks |= bit
            line.is_target &= bool(bit & self._tracer.targets)

        def order(line: _Line) -> tuple[object, ...]:
            covered = (line.leaves & wanted).bit_count()
            return not covered, self._rank(line), -covered

        return sorted(lines.values(), key=order, reverse=True)[::-1]  # among equals, the latest

    def _rank(self, line: _Line) -> tuple[bool, bool, int]:
        return line.is_target, line.is_in_library, _LIKELIHOOD.get(line.by, 0)

    def _with_numbers(self, reach: Reach, wanted: int) -> int:
        """Return the marks of a loss, and those of the numbers and arrays that went into it."""
        tracer, marks = self._tracer, reach.marks
        assert tracer is not None
        escapes = {
            stack: bits
            for stack, bits in reach.escapes.items()
            if reach is tracer.latest or any(m.leaves & wanted for m, _ in tracer.marks_in(bits))
        }
        while escapes:
            stacks = [*reach.operations, *(mark.stack for mark, _ in tracer.marks_in(marks))]
            entries = {tuple(s.own_frames): s for s in filter(None, map(self._site, stacks))}
            flowing = [
                stack
                for stack in escapes
                if (site := self._site(stack))
                if any(numbers.flows(self._sources, site, entry) for entry in entries.values())
            ]
            if not flowing:
                break
            for stack in flowing:
                marks |= escapes.pop(stack)
        return marks

    def _left_off(self, switch: Stack | None, needed: Site | None) -> Site | None:
        if (site := self._site(switch)) and grad_mode.is_for_good(self._sources, site):
            return site
        if torch.is_grad_enabled():
            return None
        return grad_mode.left_off_by(self._sources, needed, in_functions=self._tracer is not None)

    @cached_property
    def _optimizers(self) -> list[list[torch.Tensor]]:
        values = (value for _, value in names.reachable(self._context.live.scopes))
        found = {id(v): v for v in values if issubclass(type(v), torch.optim.Optimizer)}
        groups = (vars(optimizer).get("param_groups", ()) for optimizer in found.values())
        return [[p for group in each for p in group["params"]] for each in groups]

    @property
    def _optimized(self) -> list[torch.Tensor]:
        return [parameter for parameters in self._optimizers for parameter in parameters]

    @cached_property
    def _meant_to_train(self) -> tuple[int, int]:
        """The starved leaves of the optimizers at work, and of those with no gradient at all."""
        tracer, meant, whole = self._tracer, 0, 0
        assert tracer is not None
        for bits, is_all in tracer.starved.values():
            meant, whole = meant | bits, whole | bits * is_all
        for parameters in () if tracer.starved else self._optimizers:
            if tracer.bits_of(parameters) & tracer.fed:
                meant |= tracer.bits_of(p for p in parameters if p.requires_grad and p.grad is None)
        # A weight that the code updates itself, such as a moving average, is not starved.
        by_hand = tracer.bits_of(filter(self._is_updated, self._named_leaves.values()))
        return meant & ~by_hand, whole

    def _is_updated(self, leaf: torch.Tensor) -> bool:
        history, start = self._context.log.known(leaf), self._tracer and self._tracer.first_backward
        for write in history.writes if history and start else ():
            callers = {code.co_name for code, _ in write.stack.instructions}
            is_in_training = write.step > (start or 0) or "forward" in callers
            if is_in_training and not ("__init__" in callers or write.operation.endswith(".step")):
                return True
        return False

    @cached_property
    def _beside_fed_ones(self) -> int:
        """Without any optimizer: the leaves of the models that get some gradient."""
        tracer = self._tracer
        assert tracer is not None
        if tracer.starved or self._optimizers:
            return 0
        models: dict[str, int] = {}
        for name, leaf in self._named_leaves.items():
            model = name.partition(".")[0]
            models[model] = models.get(model, 0) | tracer.bit_of(leaf)
        return sum(bits for bits in models.values() if bits & tracer.fed)

    @cached_property
    def _named_leaves(self) -> dict[str, torch.Tensor]:
        """`model.fc.weight` says more than `params[0]`, so a path of attributes goes first."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        paths = names.reachable(self._context.live.scopes)
        tensors = [(path, value) for path, value in paths if issubclass(type(value), torch.Tensor)]
        for path, tensor in sorted(tensors, key=lambda pair: "[" in pair[0] or "." not in pair[0]):
            is_trainable = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
            if is_trainable and grad_fn_of(tensor) is None:
                found.setdefault(id(tensor), (path, tensor))
        return dict(found.values())

    def _cause(
        self, line: _Line, starved: int, needed: Site | None, forced: Frame | None = None
    ) -> Cut:
        tracer = self._tracer
        found = [n for n, t in self._named_leaves.items() if tracer and tracer.bit_of(t) & starved]
        is_seen = line.by is CutBy.LEFT_OFF and line.first is not line.site
        resume_at = grad_mode.start_of_forward(line.first, needed) if is_seen else None
        return Cut(line.by, line.operation, tuple(found), forced, resume_at=resume_at)

    def _fault(self, blank: Finding, line: _Line, cause: Cause) -> Fault:
        assert isinstance(cause, Cut)
        name = next(iter(cause.starved), None) or self._context.assigned_name(line.site)
        tensor = TensorInfo(name or "the loss")
        finding = replace(blank, written=line.site, tensor=tensor, write_operation=line.operation)
        return Fault(replace(finding, cause=cause), slot=line.by.name)

    def _site(self, stack: Stack | None) -> Site | None:
        return self._context.site_of_stack(stack)
