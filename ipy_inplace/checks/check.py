"""What a check is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

from ipy_inplace.checks.tools.flow import Flow
from ipy_inplace.checks.tools.movements import Movements
from ipy_inplace.checks.tools.weights import Weights
from ipy_inplace.core.causes import Cause
from ipy_inplace.core.coverage import Coverage
from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding, GradientError, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.events import Listener
from ipy_inplace.observe.log import StorageHistory
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker


class Tools(NamedTuple):
    """What several checks need to know. These hear each event before any check does."""

    tracker: Tracker
    weights: Weights
    movements: Movements
    flow: Flow


class Seen(NamedTuple):
    """One conclusion of a check."""

    fault: Fault
    is_sure: bool
    """Nobody does this on purpose, so it is a finding. Otherwise it is a hazard."""
    is_symptom: bool = False
    """Another finding would explain it, so it is left out if there is one."""


class Check(Listener):
    """Watches one run through the events of `Listener`, and then draws its conclusions.

    It runs none of the user's code, and keeps no tensor and no graph alive.
    """

    outlasts_errors = False
    """Its conclusions hold even if backward has raised, and so has left its work undone."""

    def __init__(self, tools: Tools) -> None:
        self.tracker, self.weights, self.movements, self.flow = tools
        self.piles: set[str] = set()
        """The variables that it has reported to keep old graphs, here or in an earlier cell."""

    def take_over(self, earlier: Self) -> None:
        """Go on from what the same check has seen in an earlier cell."""

    def hooks(self) -> AbstractContextManager[object]:
        """Return what has to be in place while the code runs, beside the events."""
        return contextlib.nullcontext()

    @property
    def has_faults(self) -> bool:
        """Whether it has a finding that is worth a report after an error of another kind."""
        return False

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        return iter(())

    def coverage(self) -> Iterator[Coverage]:
        return iter(())


def fault_at(
    context: DiagnosisContext,
    cause: Cause,
    culprit: Site | None,
    name: str | None,
    backward: Stack | None = None,
    calls: int = 1,
) -> Fault:
    """Return a fault with one line to blame. It takes `calls` backward calls to show."""
    finding = Finding(
        cause=cause,
        evidence=context.evidence,
        tensor=TensorInfo(name),
        written=culprit,
        needed=context.site_of_stack(backward),
    )
    return Fault(finding, calls_to_show=calls)


def gradients_of(
    context: DiagnosisContext, leaves: Iterable[StorageHistory]
) -> tuple[GradientError, ...]:
    """Return the names of the leaves whose gradients are wrong."""
    found = {held[0] for history in leaves if (held := context.live.find(history()))}
    return tuple(map(GradientError, sorted(found)))
