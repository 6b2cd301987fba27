"""From the marks on a loss to the lines that have cut its graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ipy_inplace.checks.tools import grad_mode, numbers
from ipy_inplace.checks.tools.flow import Flow, Reach
from ipy_inplace.core.causes import Cut, CutBy
from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.stacks import Stack

# A mask from a comparison, or a frozen layer, is part of most correct losses.
_LIKELIHOOD = {CutBy.LEFT_OFF: -1, CutBy.NO_GRAD: 1, CutBy.STEP_FUNCTION: 2, CutBy.FREEZE: 3}
_ASKED_FOR = (CutBy.CHECKPOINT, CutBy.SAMPLE, CutBy.GATHER, CutBy.GRADIENT)
"""These cut inside torch, because of the user's choice of a function."""


@dataclass
class CutLine:
    """The cuts of one line."""

    site: Site
    by: CutBy
    operation: str
    first: Site
    """Its first operation, which for grad mode is at another line."""
    leaves: int = 0
    marks: int = 0
    is_target: bool = True
    calls_to_show: int = 1

    @property
    def is_in_library(self) -> bool:
        """Other than torch's thin wrappers, which stand for the user's own operation."""
        inner = [f for f in self.first.library_frames if not (f.file or "").endswith("_tensor.py")]
        return bool(inner) and self.site is self.first and self.by not in _ASKED_FOR


class CutLines:
    """Ranks the cuts of a run, and makes the faults of kind `cut` from them."""

    def __init__(self, context: DiagnosisContext, flow: Flow | None) -> None:
        self._context, self._sources, self._flow = context, context.sources, flow

    def ranked(self, reach: Reach, wanted: int, needed: Site | None) -> list[CutLine]:
        """Return the lines whose cuts are part of a loss, the likeliest culprit first."""
        return self.lines_of(self._with_numbers(reach, wanted), wanted, needed)

    def lines_of(self, bits: int, wanted: int, needed: Site | None) -> list[CutLine]:
        assert self._flow is not None
        lines: dict[object, CutLine] = {}
        for mark, bit in self._flow.marks_in(bits):
            if mark.by is None or (first := self.site(mark.stack)) is None:
                continue
            by, site = mark.by, first
            if by is CutBy.NO_GRAD:
                if block := grad_mode.block_around(self._sources, first):
                    site = block
                elif switch := self.left_off(mark.switch, needed):
                    by, site = CutBy.LEFT_OFF, switch
            line = lines.setdefault((site.place, by), CutLine(site, by, mark.operation, first))
            line.leaves |= mark.leaves
            if not line.marks:
                line.calls_to_show = next(
                    (n for n, met in self._flow.arrivals.items() if met & bit), 1
                )
            line.marks |= bit
            line.is_target &= bool(bit & self._flow.targets)

        def order(line: CutLine) -> tuple[object, ...]:
            covered = (line.leaves & wanted).bit_count()
            return not covered, self.rank(line), -covered

        return sorted(lines.values(), key=order, reverse=True)[::-1]  # among equals, the latest

    def rank(self, line: CutLine) -> tuple[bool, bool, int]:
        return line.is_target, line.is_in_library, _LIKELIHOOD.get(line.by, 0)

    def _with_numbers(self, reach: Reach, wanted: int) -> int:
        """Return the marks of a loss, and those of the numbers and arrays that went into it."""
        flow, marks = self._flow, reach.marks
        assert flow is not None
        escapes = {
            stack: bits
            for stack, bits in reach.escapes.items()
            if reach is flow.latest or any(m.leaves & wanted for m, _ in flow.marks_in(bits))
        }
        while escapes:
            stacks = [*reach.operations, *(mark.stack for mark, _ in flow.marks_in(marks))]
            entries = {tuple(s.own_frames): s for s in filter(None, map(self.site, stacks))}
            flowing = [
                stack
                for stack in escapes
                if (site := self.site(stack))
                if any(numbers.flows(self._sources, site, entry) for entry in entries.values())
            ]
            if not flowing:
                break
            for stack in flowing:
                marks |= escapes.pop(stack)
        return marks

    def left_off(self, switch: Stack | None, needed: Site | None) -> Site | None:
        if (site := self.site(switch)) and grad_mode.is_for_good(self._sources, site):
            return site
        if torch.is_grad_enabled():
            return None
        return grad_mode.left_off_by(self._sources, needed, in_functions=self._flow is not None)

    def cause(
        self, line: CutLine, starved: int, needed: Site | None, forced: Frame | None = None
    ) -> Cut:
        flow = self._flow
        found = [
            n for n, t in self._context.live.leaves.items() if flow and flow.bit_of(t) & starved
        ]
        is_seen = line.by is CutBy.LEFT_OFF and line.first is not line.site
        resume_at = grad_mode.start_of_forward(line.first, needed) if is_seen else None
        return Cut(line.by, line.operation, tuple(found), forced, resume_at=resume_at)

    def silent_fault(self, line: CutLine, cause: Cut, needed: Site | None) -> Fault:
        blank = Finding(cause=cause, evidence=self._context.evidence, tensor=TensorInfo())
        return self.fault(replace(blank, needed=needed), line, cause)

    def fault(self, blank: Finding, line: CutLine, cause: Cut) -> Fault:
        name = next(iter(cause.starved), None) or self._context.assigned_name(line.site)
        tensor = TensorInfo(name or "the loss")
        finding = replace(blank, written=line.site, tensor=tensor, write_operation=line.operation)
        return Fault(replace(finding, cause=cause), line.calls_to_show, slot=line.by.name)

    def site(self, stack: Stack | None) -> Site | None:
        return self._context.site_of_stack(stack)
