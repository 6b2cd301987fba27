"""The one way to run the user's code again. It returns plain data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from ipy_inplace.core.outcomes import (
    Declined,
    Deviation,
    Ending,
    Finished,
    OutOfTime,
    Raised,
    Reason,
    Refusal,
)
from ipy_inplace.core.own_errors import is_debugging
from ipy_inplace.core.places import Frame, Site
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.observe.tracking import track
from ipy_inplace.run.budget import Budget
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.cells import Cells
from ipy_inplace.run.execution import NO_EDITS, Edits, Execution, Program, StandIns
from ipy_inplace.run.leaving_out import LeftOut
from ipy_inplace.run.room import too_large
from ipy_inplace.sandbox.outcomes import OutOfTimeError, RefusedError
from ipy_inplace.sandbox.run import OnCopy, Sandbox
from ipy_inplace.sandbox.unwinding import ENTRY
from ipy_inplace.source.bytecode import instructions_of
from ipy_inplace.source.index import SourceIndex

T = TypeVar("T")

_LEAST_SECONDS = 0.05
_MOST_LEFT_OUT = 60


@dataclass(frozen=True)
class Run:
    """How a run ended, and what its observers made of it: `run[observer]`."""

    ending: Ending
    results: dict[Observer[Any], Any] = field(default_factory=dict)
    deviations: tuple[Deviation, ...] = ()
    raised_at: Site | None = None
    last_cell: CellRun | None = None
    failed_cells: frozenset[CellRun] = frozenset()
    passes: int = 0
    ended_early: bool = False

    def __getitem__(self, observer: Observer[T]) -> T | None:
        """Return an observer's result, or None if the run was declined or out of time."""
        return self.results.get(observer)


class Runner:
    """Runs programs on copies of one session, within one budget.

        run = runner.run(program, edits, [Faults(), Lines()], limit=seconds)

    It holds the user's tensors, so it must not outlive the investigation.
    """

    def __init__(
        self,
        namespace: dict[str, object],
        history: Sequence[CellRun],
        sources: SourceIndex,
        budget: Budget,
        *,
        failing: Iterable[Frame] = (),
        activations: Callable[[], list[torch.UntypedStorage]] = list,
        allowed: Collection[str] = (),
        on_progress: Callable[[float], None] = lambda elapsed: None,
    ) -> None:
        """`history` ends with the cell under study, and `failing` is its part of the traceback.

        `activations` are the failed graph's, which may leave a full device during a run.
        """
        self.namespace, self.history, self.sources = namespace, history, sources
        self.budget = budget
        self.left_out = LeftOut(sources, failing)
        self.stand_ins: StandIns = {}
        self._cut_short: set[Program] = set()
        self._activations, self._allowed, self.on_progress = activations, allowed, on_progress

    @property
    def cell(self) -> int | None:
        return self.history[-1].source.cell if self.history else None

    @cached_property
    def sandbox(self) -> Sandbox:
        return Sandbox(self.namespace, self._allowed)

    def run(
        self,
        program: Program,
        edits: Edits = NO_EDITS,
        observers: Sequence[Observer[Any]] = (),
        limit: float | None = None,
        may_end_early: bool = False,
    ) -> Run:
        """Run a program on a copy, for at most `limit` seconds and within the budget.

        With `may_end_early`, a refusal that cannot be left out ends the run as if it had finished.
        So a library's loop runs up to where it saves a checkpoint.
        """
        runs = program.runs if isinstance(program, Cells) else ()
        if runs and (largest := too_large(runs, self.history, self.sources.notebook)):
            return Run(Declined(Reason(Refusal.OUT_OF_MEMORY)), last_cell=largest)
        sandbox = self.sandbox
        deadline = self.budget.elapsed + min(self.budget.remaining, limit or self.budget.seconds)
        reasons, outermost = dict(self.left_out.reasons), False
        while True:
            run = self._once(program, edits, observers, deadline - self.budget.elapsed)
            ending = run.ending
            if not isinstance(ending, Declined):
                return run
            if ending.refusal is Refusal.OUT_OF_MEMORY and not sandbox.to_park:
                sandbox.to_park = self._activations()
                if sandbox.to_park:
                    continue
            first = next((d for k, d in self.left_out.reasons.items() if k not in reasons), ending)
            if outermost or not _uses_what_a_callee_lost(ending, first):
                is_few = len(self.left_out.reasons) < _MOST_LEFT_OUT
                if is_few and self.left_out.add(ending, outermost):
                    continue
                if may_end_early and ending.site and program not in self._cut_short:
                    self._cut_short.add(program)
                    continue
            # What was left out on the way is no part of any run that is kept.
            self.left_out.reasons = dict(reasons)
            if ending.refusal is not Refusal.LEFT_OUT_RESULT:
                return run
            if outermost:
                return replace(run, ending=first)
            outermost = True  # a caller may have the result from the user's own run

    def leave_out_error(self, run: Run) -> bool:
        """Leave out the statement at which a run raised. False if the failure needs it."""
        assert isinstance(run.ending, Raised)
        declined = Declined(Reason(Refusal.RAISED, run.ending.name), run.raised_at)
        return self.left_out.add(declined, outermost=False)

    def _once(
        self, program: Program, edits: Edits, observers: Sequence[Observer[Any]], seconds: float
    ) -> Run:
        if seconds < _LEAST_SECONDS:
            return Run(OutOfTime())
        if self.budget.elapsed > 1:  # many short runs add up
            self.on_progress(self.budget.elapsed)
        where = self.namespace, self.history, self.sources
        execution = Execution(program, edits, self.stand_ins, self.left_out, *where)
        try:
            run = self.sandbox.run(
                lambda on_copy: self._observe(execution, observers, on_copy),
                seconds=seconds,
                bindings=execution.bindings(self.sandbox.real_tensors),
                on_function=execution.edit_function,
                on_progress=lambda _: self.on_progress(self.budget.elapsed),
            )
        except OutOfTimeError:
            run = Run(OutOfTime())
        except RefusedError as refused:
            path = [*execution.callers, *refused.stack] if refused.stack else []
            site = self.sources.site(path, self.cell)
            run = Run(Declined(refused.reason, site, refused.package))
        failed = frozenset(execution.failed_cells)
        return replace(run, last_cell=execution.cell, failed_cells=failed, passes=execution.passes)

    def _observe(
        self, execution: Execution, observers: Sequence[Observer[Any]], on_copy: OnCopy
    ) -> Run:
        tracker = Tracker(ENTRY)
        tracker.stacks.callers = execution.callers
        control = on_copy.control
        control.stops_at_refusal = execution.program in self._cut_short
        live = LiveRun(
            self.namespace, self.sources, self.cell, tracker, control.stop, on_copy.memory.is_copy
        )
        values = any(observer.needs_values for observer in observers)
        with contextlib.ExitStack() as watching:
            watching.enter_context(track(tracker, self.cell, values=values))
            for observer in observers:
                watching.enter_context(observer.watch(live))
                watching.enter_context(tracker.stream.listening(observer))
            error = execution.perform(on_copy, live)
        if tracker.own_error and is_debugging():
            raise tracker.own_error
        results = {observer: observer.result(live, error) for observer in observers}
        execution.returned = None
        deviations = tuple(each for each in Deviation if each in control.deviations)
        if error is None:
            return Run(Finished(), results, deviations, ended_early=control.was_refused)
        ending = Raised(type(error).__name__, str(error).partition("\n")[0])
        site = self.sources.site(instructions_of(error.__traceback__), self.cell)
        return Run(ending, results, deviations, site)


def _uses_what_a_callee_lost(use: Declined, refusal: Declined) -> bool:
    """Whether a function's result is missing because a statement in it was left out.

    Leaving out the use could lose the step, where leaving out the call keeps its result.
    """
    if use.refusal is not Refusal.LEFT_OUT_RESULT or use.site is None or refusal.site is None:
        return False
    return len(use.site.own_frames) < len(refusal.site.own_frames)
