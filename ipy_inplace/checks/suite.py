"""All the checks of one run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from ipy_inplace.checks.blind_spots import BlindSpots
from ipy_inplace.checks.broadcast import Broadcasts
from ipy_inplace.checks.check import Check, Seen, Tools
from ipy_inplace.checks.clearing import Clearing
from ipy_inplace.checks.derivatives import Derivatives
from ipy_inplace.checks.discarded import DiscardedGradients
from ipy_inplace.checks.flat import FlatOperations
from ipy_inplace.checks.leak import Leaks
from ipy_inplace.checks.loss import MisusedLosses
from ipy_inplace.checks.nonfinite import NonfiniteGradients
from ipy_inplace.checks.optimizer import Optimizers
from ipy_inplace.checks.shared import SharedGradients
from ipy_inplace.checks.starved import StarvedParameters
from ipy_inplace.checks.terms import DeadTerms
from ipy_inplace.checks.tools.flow import Flow
from ipy_inplace.checks.tools.missing_path import MissingPaths
from ipy_inplace.checks.tools.movements import Movements
from ipy_inplace.checks.tools.weights import Weights
from ipy_inplace.core.coverage import Coverage
from ipy_inplace.core.records import GradientHistory
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.diagnose import Conclusions
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.tracker import Tracker

C = TypeVar("C", bound=Check)

CHECKS: list[type[Check]] = [
    SharedGradients,
    StarvedParameters,
    DeadTerms,
    FlatOperations,
    Clearing,
    DiscardedGradients,
    Optimizers,
    Broadcasts,
    MisusedLosses,
    NonfiniteGradients,
    Derivatives,
    Leaks,
    BlindSpots,
]
"""In the order of their findings in a report: a cause goes before what it may lead to."""


class Checks:
    """Follows one run. Without a tracker it checks nothing, and only explains torch's errors."""

    def __init__(
        self,
        tracker: Tracker | None = None,
        earlier: Checks | None = None,
        only: type[Check] | None = None,
    ) -> None:
        """One cell may cut a tensor or spoil the data, and the next one train on it."""
        self._checks: list[Check] = []
        self._tools: Tools | None = None
        if tracker is None:
            return
        before = earlier._tools if earlier else None
        weights = Weights(tracker, before.weights if before else None)
        flow = before.flow if before and before.flow.has_room else Flow(tracker)
        flow.begin_cell()
        self._tools = Tools(tracker, weights, Movements(weights), flow)
        self._checks = [check(self._tools) for check in CHECKS if only in (None, check)]
        for check, old in zip(self._checks, earlier._checks if earlier else (), strict=False):
            check.take_over(old)

    def __bool__(self) -> bool:
        return bool(self._checks)

    def __getitem__(self, kind: type[C]) -> C:
        return next(check for check in self._checks if isinstance(check, kind))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self._tools:
                tracker, weights, *others = self._tools
                undo.enter_context(tracker.stream.listening(weights, *others, *self._checks))
                undo.enter_context(weights.hooks())
                for check in self._checks:
                    undo.enter_context(check.hooks())
            yield

    def close(self) -> None:
        """Call this once the conclusions are drawn; see `Weights`."""
        if self._tools:
            self._tools.weights.release()
            self._tools.movements.release()

    @property
    def faulty(self) -> set[type[Check]]:
        """Those that know of a finding without drawing all their conclusions."""
        return {type(check) for check in self._checks if check.has_faults}

    @property
    def has_seen_training(self) -> bool:
        return bool(
            self._tools and (self._tools.weights.backward_calls or self._tools.weights.step)
        )

    def fault_of_missing_path(self, context: DiagnosisContext, failure: Failure) -> Fault:
        return MissingPaths(context, self._tools and self._tools.flow).fault_of(failure)

    def conclusions(self, context: DiagnosisContext, has_failed: bool) -> Conclusions:
        if self._tools is None:
            return Conclusions([], [], GradientHistory())
        self._tools.weights.adopt(context.live)
        seen: list[Seen] = []
        for check in self._checks:
            if check.outlasts_errors or not has_failed:
                seen += check.conclusions(context)
        seen = _once_each(seen)
        if any(each.is_sure and not each.is_symptom for each in seen):
            seen = [each for each in seen if not each.is_symptom]
        return Conclusions(
            [each.fault for each in seen if each.is_sure],
            [each.fault for each in seen if not each.is_sure],
            self._tools.movements.history(context),
            [holder for check in self._checks for holder in check.piles],
        )

    def coverage(self) -> list[Coverage]:
        """Call this after `conclusions`."""
        return [each for check in self._checks for each in check.coverage()]


def _once_each(seen: list[Seen]) -> list[Seen]:
    """Keep the first conclusion of a family for each line, a finding before a hazard."""
    found: dict[object, Seen] = {}
    for each in sorted(seen, key=lambda each: not each.is_sure):
        cause, site = each.fault.cause, each.fault.finding.written
        found.setdefault((cause.family, site.place) if site else id(each), each)
    return list(found.values())
