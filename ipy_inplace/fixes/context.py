"""What a rule is given, and what it proposes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.remedies import Action
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.fixes.plan import Plan
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.text import Source


@dataclass(frozen=True)
class Candidate:
    """An edit that a rule proposes."""

    action: Action
    replacements: Sequence[Replacement]
    also: tuple[Action, ...] = ()
    """What else the replacements do."""
    is_root_cause: bool = False
    """Matching the reference would keep the bug, so this goes before any verified fix."""
    rebuilds: bool = False
    """It takes effect only when the model is built again."""
    is_last_resort: bool = False
    """It is offered only if nothing else works."""
    needs_reference: bool = False
    """It may lose the write or a gradient, so it is offered only once it has been compared."""
    is_search: bool = False
    """It edits code that is not known to have touched the tensor, so it is never a guess."""
    is_floor: bool = False
    """It keeps copies to equal the reference, and ranks below any plain edit that was checked."""
    in_helper: bool = False
    """It reroutes gradients in a function that does only a part of the step, whoever calls it."""
    keeps_first_step: bool = False
    """It should cut only between steps. If it changes the first, a better place may exist."""
    leaves_other_arm: bool = False
    """Another arm of an `if` writes to the same variable, which only a copy at the save mends."""

    @property
    def actions(self) -> tuple[Action, ...]:
        return self.action, *self.also

    @property
    def may_go_unchecked(self) -> bool:
        return not self.is_search and not any(each.rearranges for each in self.actions)

    @property
    def changes_training(self) -> bool:
        """If not, its losses, gradients and effects must equal those of the reference."""
        return any(each.changes_training for each in self.actions)


@dataclass(frozen=True)
class FixContext:
    """A fault, with its lines as syntax. Each list runs from the cell to the innermost line."""

    fault: Fault
    others: Sequence[Fault]
    """The further faults of the same run."""
    sources: SourceIndex
    editable: Sequence[Source]
    """The cells and files to search, in their edited versions, newest first."""
    can_verify: bool = False
    make_plan: Callable[[], Plan | None] = lambda: None
    """It may take a run."""

    @cached_property
    def plan(self) -> Plan | None:
        return self.make_plan()

    def node_at(self, frame: Frame | None) -> SourceNode | None:
        node = frame and self.sources.node(frame)
        if not frame or not node:
            return None
        # The frames above a step are the user's own run's, and so point into unedited text.
        source = self.sources.source_of(frame)
        is_outdated = any(
            new.key == source.key and new.text != source.text for new in self.editable
        )
        return None if is_outdated else SourceNode(source, node)

    def nodes_on(self, site: Site | None) -> list[SourceNode]:
        return [
            located
            for frame in (site.own_frames if site else ())
            if (located := self.node_at(frame))
        ]

    @property
    def write(self) -> SourceNode | None:
        return self.node_at(self.fault.finding.written)

    @property
    def save(self) -> SourceNode | None:
        return next(reversed(self.saves), None)

    @property
    def writes(self) -> list[SourceNode]:
        return self.nodes_on(self.fault.finding.written)

    @property
    def saves(self) -> list[SourceNode]:
        """Up to the call of compiled code, inside which a copy would be optimised away."""
        stack = self.fault.finding.saved.stack if self.fault.finding.saved else ()
        outside = list(itertools.takewhile(lambda frame: not _is_compiler(frame), stack))
        is_inside = len(outside) < len(stack) and not self._is_written_under(
            stack[len(outside) - 1]
        )
        frames = [frame for frame in (outside if is_inside else stack) if not frame.library]
        return [located for frame in frames if (located := self.node_at(frame))]

    def _is_written_under(self, call: Frame) -> bool:
        written = self.fault.finding.written
        return written is not None and call in written.stack

    def about(self, fault: Fault) -> FixContext:
        return replace(self, fault=fault, others=(), make_plan=lambda: None)

    @property
    def backwards(self) -> list[SourceNode]:
        finding = self.fault.finding
        return self.nodes_on(self.fault.backward_call or finding.backward or finding.needed)

    def everywhere(self, kind: Any) -> Iterator[SourceNode]:
        return (
            SourceNode(u, node)
            for u in map(self.sources.bound, self.editable)
            for node in u.nodes
            if isinstance(node, kind)
        )


def _is_compiler(frame: Frame) -> bool:
    return frame.library and "_dynamo" in (frame.file or "")
