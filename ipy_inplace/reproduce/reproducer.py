"""Find a re-run that fails as the user's run did: the smallest first, and then outward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from ipy_inplace.core.outcomes import (
    Declined,
    Ending,
    MatchLevel,
    Obstacle,
    OutOfTime,
    Raised,
)
from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import Diagnosis
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.observer import Observer
from ipy_inplace.observe.progress import BackwardLimit
from ipy_inplace.reproduce.certainty import Witness
from ipy_inplace.reproduce.fingerprint import FailureFingerprint
from ipy_inplace.reproduce.reproduction import Reproduction
from ipy_inplace.reproduce.sighting import Faults, Sighting
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.cells import Cells, is_past, related_runs, since_last_start
from ipy_inplace.run.execution import Program
from ipy_inplace.run.runner import Runner
from ipy_inplace.run.steps import Resumed, Step, steps_of
from ipy_inplace.sandbox.copy.tensors import STUB_NODE
from ipy_inplace.torch_api.nodes import sequence_number
from ipy_inplace.torch_api.tensors import unobserved

_STEP_BACKWARDS = 16
"""A step that has not failed after this many backward calls is not the failing one."""
_LAST_RESORT_PASSES = 2000
_MOST_ERRORS = 5
_SETUP_SECONDS = 1.0
_SETUP_BYTES = 3 << 30
_RUNS_PER_SEARCH = 10
"""About how often a program is run in the search for a fix."""


class Reproducer:
    """What reproduces decides how far out it goes. The clock only ends the search."""

    def __init__(
        self,
        runner: Runner,
        failure: Failure | None,
        known: Diagnosis,
        block: Resumed | None = None,
    ) -> None:
        """Without a `failure`, the `known` faults are ones that raise no error.

        Under `watch()`, its `block` is the widest program, in place of cells.
        """
        self._block = block
        self.runner, self.failure, self.known = runner, failure, known
        self.best: Reproduction | None = None
        self.look_alikes: list[Fault] = []
        """Real faults of re-runs that are not known to be the original one."""
        self.candidates: list[Site] = []
        """The lines of which one made the write, where it is not known which."""
        self._witness = Witness(runner, failure, known.faults[0].finding)
        self.obstacle: Obstacle | Ending = Obstacle.NO_MATCH
        with unobserved():
            self._original = failure and FailureFingerprint.of(failure, runner.sources, runner.cell)
        self.is_large = bool(failure and failure.is_large)
        self._slow = runner.budget.seconds / 4
        self._passed_over = {run for run in runner.history[:-1] if (run.seconds or 0) > self._slow}
        self._tried: dict[tuple[CellRun, ...], Reproduction | None] = {}

    def search(self) -> Reproduction | None:
        loops = []
        for step in self._steps():
            self._consider(self._attempt(step, _STEP_BACKWARDS))
            if self._is_named or self._is_over:
                break
            if isinstance(step, Resumed) and step.is_loop and not step.pinned:
                loops.append(step)
        self._reach_back()
        if not self._is_named:
            self._consider(self._whole_block)
        for loop in loops[-1:] if not self._is_named else ():  # it may fail only now and then
            self._consider(self._attempt(replace(loop, passes=_LAST_RESORT_PASSES)))
        if self.best and not self.best.is_certain:
            written, rivals = (
                self.best.diagnosis.faults[0].finding.written,
                self.best.certainty.rivals,
            )
            self.candidates = [written, *rivals] if written and rivals else []
            self.look_alikes, self.best = self.best.diagnosis.faults, None
            self.obstacle = Obstacle.OTHER_PATH
        return self.best

    def widest_first(self) -> Iterator[Reproduction]:
        """Yield programs with the same write, on which to try fixes.

        A wider one shows more effects.
        """
        assert self.best is not None
        share = self.runner.budget.seconds / _RUNS_PER_SEARCH
        of_graph = Cells(tuple(self._related()[-self._first_depth() :]))
        whole = None if self.is_large else self._whole_notebook()
        is_light = whole and whole.growth - of_graph.growth <= _SETUP_BYTES
        programs = [whole, of_graph] if whole and is_light else [of_graph]
        for cells in programs if of_graph.runs else ():
            found = self._cells(cells, share) if cells.seconds <= self._slow else None
            found = found and self._alone(found, share)
            if found and found.write != self.best.write:
                self._consider(found)  # its evidence may be the better one
            # What comes before the graph would be run again in every trial.
            is_quick = found and found.seconds <= _SETUP_SECONDS + 2 * of_graph.seconds
            if found and found.write == self.best.write and (is_quick or cells == of_graph):
                yield found
        if not self.is_large and self._whole_block and self._whole_block.write == self.best.write:
            yield self._whole_block
        yield self._alone(self.best, share)

    def _alone(self, found: Reproduction, limit: float) -> Reproduction:
        """Return the same without the faults of other cells, if it fails alike without those."""
        cells = found.without_other_faults()
        alone = cells and self._cells(cells, limit)
        return alone if alone and alone.write == found.write else found

    def from_the_start(self) -> Reproduction | None:
        """Return a program that also builds the model again, for edits that need that."""
        assert self.best is not None
        cells = self._whole_notebook()
        if not cells.runs or cells.seconds > self.runner.budget.remaining:
            return None
        limit = self.runner.budget.remaining / 3
        found = self._cells(cells, limit)
        return self._alone(found, limit) if found and found.write == self.best.write else None

    @cached_property
    def _whole_block(self) -> Reproduction | None:
        return self._attempt(self._block, limit=self._slow) if self._block else None

    @cached_property
    def cells_of_graph(self) -> list[CellRun]:
        """The failing cell, and the earlier ones that built its graph."""
        if self.best and isinstance(self.best.program, Cells) and not self._has_node_numbers:
            failing = [list(runs) for runs, found in self._tried.items() if found]
            return min(failing, key=len)
        return self._related()[-self._first_depth() :]

    @property
    def _is_named(self) -> bool:
        return self.best is not None and self.best.rank[:2] == (True, True)

    @property
    def _is_over(self) -> bool:
        return isinstance(self.obstacle, OutOfTime)

    @property
    def _has_node_numbers(self) -> bool:
        return bool(self.failure) and all(run.first_node is not None for run in self._related())

    def _related(self) -> list[CellRun]:
        history = self.runner.history
        return related_runs(history, self.runner.namespace, self._passed_over) if history else []

    def _whole_notebook(self) -> Cells:
        """Return the related cells, less the earlier runs that have no part in the present."""
        runs, depth, runner = self._related(), self._first_depth(), self.runner
        earlier = (run for run in runs[:-depth] if not is_past(run, runner.sources.notebook))
        present = since_last_start([*earlier, *runs[-depth:]], runner.namespace)
        return Cells(tuple(run for run in runs if run in present or run in runs[-depth:]))

    def _steps(self) -> Iterator[Step]:
        if failure := self.failure:
            end, runner = failure.backward_depth, self.runner
            frames, path = failure.frames[:end], failure.path[:end]
            yield from steps_of(
                frames, path, runner.sources, runner.cell, failure.is_in_graph, self._block
            )

    def _reach_back(self) -> None:
        """Try the failing cell, and then more and more of the earlier ones with it."""
        depth = self._first_depth()
        while self._related() and not (self.best and self.best.is_settled) and not self._is_over:
            related = self._related()
            cells = Cells(tuple(related[-depth:]))
            # More certainty is worth only a part of the budget.
            if self._is_named and cells.seconds > self._slow:
                return
            self._consider(self._cells(cells, self._slow if self._is_named else None))
            if depth >= len(related):
                return
            depth += (depth + 1) // 2

    def _first_depth(self) -> int:
        """Return how many cells, counted from the last, it takes to build the failed graph."""
        runs = self._related()
        if not self.failure or not self._has_node_numbers:
            return 1
        made = min(map(sequence_number, self.failure.nodes), default=math.inf)
        return min(1 + sum((run.first_node or 0) > made for run in runs), len(runs))

    def _cells(self, cells: Cells, limit: float | None) -> Reproduction | None:
        if self._tried.get(cells.runs):
            return self._tried[cells.runs]
        if cells.runs in self._tried and limit is not None and limit <= self._slow:
            return None
        # One that took longer than is left may fail at once, from where the failure left off.
        is_hopeless = cells.seconds > self.runner.budget.remaining
        count = len(self._passed_over)
        backwards = _STEP_BACKWARDS if is_hopeless else None
        if self.failure is None and self.known.faults[0].cause.has_one_line and not cells.runs[1:]:
            backwards = self.known.faults[0].calls_to_show + _STEP_BACKWARDS  # not all the training
        found = self._attempt(cells, backwards, limit)
        if is_hopeless and not found and self.obstacle is Obstacle.NO_MATCH:
            self.obstacle = OutOfTime()
        if len(self._passed_over) > count:  # the same again, without the cell that was in the way
            rest = tuple(run for run in cells.runs if run not in self._passed_over)
            found = self._cells(Cells(rest), limit)
        self._tried[cells.runs] = found
        return found

    def _consider(self, found: Reproduction | None) -> None:
        if found and (self.best is None or found.rank > self.best.rank):
            self.best = found

    def _attempt(
        self, program: Program, backwards: int | None = None, limit: float | None = None
    ) -> Reproduction | None:
        runner = self.runner
        faults = Faults(self.known.faults, thorough=True, is_large=self.is_large)
        observers: list[Observer[Any]] = [faults]
        if backwards:
            observers.append(BackwardLimit(backwards))
        left_out = dict(runner.left_out.reasons)
        for _ in range(_MOST_ERRORS):
            started = runner.budget.elapsed
            run = runner.run(program, observers=observers, limit=limit)
            seconds = runner.budget.elapsed - started
            seen = run[faults]
            is_other_error = isinstance(run.ending, Raised) and seen and not seen.fingerprint
            if not (is_other_error and runner.leave_out_error(run)):
                break
        match = self._match(seen) if seen else MatchLevel.OTHER
        if seen and match is not MatchLevel.OTHER:
            if not isinstance(program, Cells):
                is_training = (
                    isinstance(program, Resumed) and program.is_loop and seen.backward_calls
                )
                program = replace(program, passes=run.passes + (2 if is_training else 0))
            first = seen.diagnosis.faults[0].finding
            certainty = self._witness.certainty(first, program, match, self._is_from_start(program))
            calls = seen.backward_calls if self.failure else seen.diagnosis.faults[0].calls_to_show
            rest = calls, run.deviations, certainty, self.failure is None, seconds, run.failed_cells
            return Reproduction(program, seen.diagnosis, match, *rest)
        causes = [why for key, why in runner.left_out.reasons.items() if key not in left_out]
        runner.left_out.reasons = left_out
        if seen and seen.diagnosis.faults and isinstance(program, Cells):
            self.look_alikes = self.look_alikes or seen.diagnosis.faults
        if isinstance(run.ending, Declined) and run.last_cell not in (None, *runner.history[-1:]):
            self._passed_over.add(run.last_cell)  # type: ignore[arg-type]
        else:
            self._note_obstacle(
                run.ending, causes, is_other_error=bool(is_other_error), limit=limit
            )
        return None

    def _is_from_start(self, program: Program) -> bool:
        """Whether a program runs every cell that has a part in the state, and all of each."""
        runner = self.runner
        if not isinstance(program, Cells) or runner.left_out.reasons:
            return False
        return list(program.runs) == related_runs(runner.history, runner.namespace, ())

    def _note_obstacle(
        self, ending: Ending, causes: list[Declined], is_other_error: bool, limit: float | None
    ) -> None:
        """Keep the reason that tells most.

        That is the first refusal, the nearest to the failing step.
        """
        if isinstance(ending, OutOfTime):
            self.obstacle = ending if limit is None else self.obstacle
        elif not isinstance(self.obstacle, Declined):
            if isinstance(ending, Declined) or causes:
                self.obstacle = ending if isinstance(ending, Declined) else causes[0]
            elif is_other_error:
                self.obstacle = ending

    def _match(self, seen: Sighting) -> MatchLevel:
        if not seen.diagnosis.faults:
            return MatchLevel.OTHER
        if self._original:
            rerun = seen.fingerprint
            return self._original.match(rerun, STUB_NODE) if rerun else MatchLevel.OTHER
        firsts = (d.faults[0].finding for d in (self.known, seen.diagnosis))
        ours, theirs = (f.written if f.cause.has_one_line else f.saved for f in firsts)
        is_same = ours and theirs and ours.place == theirs.place
        return MatchLevel.SAME_VALUES if is_same else MatchLevel.OTHER
