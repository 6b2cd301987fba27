"""Find a re-run that fails as the user's run did, and diagnose that."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ipy_inplace.diagnosis import names
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import Diagnosis, diagnose
from ipy_inplace.diagnosis.errors import recognise
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.fingerprint import FailureFingerprint, MatchLevel
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.records import Site, quoted
from ipy_inplace.run.bench import Bench
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.performance import Performance, evaluate
from ipy_inplace.run.plans import Cells, Plan, loop_bodies, related_runs
from ipy_inplace.sandbox import STUB_NODE, Declined, OutOfTime, Stage
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.torch_api import internals

QUICK_SECONDS = 1.5
"""How long a re-run may take that is only a guess, or only for more certainty."""


@dataclass
class Reproduction:
    plan: Plan
    diagnosis: Diagnosis
    match: MatchLevel
    backward_calls: int
    """How many had been made when it failed."""
    notes: list[str]
    cells_to_rerun: list[int | None]
    """What the user must run after an edit. The plan may reach further back, to be certain."""
    other_paths: list[Fault] = field(default_factory=list)
    """The faults of a re-run with the same graph and other values, which may be on other lines."""

    @property
    def rank(self) -> tuple[bool, MatchLevel]:
        return self.diagnosis.is_complete, self.match


def rerun_tracker(suspects: set[object], sources: SourceIndex) -> Tracker:
    """`suspects` are the places of saves that something outside torch has changed."""
    tracker = Tracker(evaluate.__code__)

    def is_suspect(stack: Stack) -> bool:
        site = sources.as_written(sources.site(stack.instructions)) if suspects else None
        return site is not None and site.place in suspects

    tracker.is_suspect = is_suspect
    return tracker


def suspects_in(faults: list[Fault]) -> set[object]:
    return {f.finding.saved.place for f in faults if f.variant == "numpy" and f.finding.saved}


@dataclass
class Reproducer:
    bench: Bench
    failure: Failure | None
    """None if the faults are silent ones."""
    known: Diagnosis
    best: Reproduction | None = None
    look_alikes: list[Fault] = field(default_factory=list)
    """Real faults of re-runs that are not known to be the original one."""
    obstacle: str | None = None
    """Prose: why there is no reproduction."""
    _left_out: set[CellRun] = field(default_factory=set)
    _timed_out: bool = False

    def __post_init__(self) -> None:
        bench = self.bench
        with internals.unobserved():
            self._signature = self.failure and FailureFingerprint.of(
                self.failure, bench.sources, bench.cell
            )
        slow = (run for run in bench.history[:-1] if (run.seconds or 0) > bench.budget / 4)
        self._left_out.update(slow)

    def search(self) -> Reproduction | None:
        seconds = self.bench.history[-1].seconds
        is_slow = seconds is not None and seconds > QUICK_SECONDS
        if not is_slow:
            is_slow = not self._try_cells(None if seconds is not None else QUICK_SECONDS)
        for plan in self._loops():
            if not self._is_settled:
                self._try(plan, QUICK_SECONDS + self.bench.budget / 20)
        if is_slow and not self._is_settled:
            # It may fail sooner this time, since it starts from where the failure left off.
            is_hopeless = seconds is not None and seconds > max(self.bench.remaining, QUICK_SECONDS)
            if not self._try_cells(2 * QUICK_SECONDS if is_hopeless else None) and is_hopeless:
                self.obstacle = (
                    f"The cell took {seconds:.0f} s to fail, more than the budget has left; "
                    "`%inplace replay --budget SECONDS` allows more."
                )
        if self.best and self._could_be_another_line(self.best):
            self.look_alikes += self.best.diagnosis.faults
            self.best = None
            self.obstacle = (
                "The re-run failed alike, but with other values, and another branch of the code "
                "could have made the original write."
            )
        self.obstacle = self.obstacle or "The re-run did not fail in the same way."
        return self.best

    def from_the_start(self) -> Reproduction | None:
        """A reproduction that also builds the model again, for edits that only then take effect."""
        assert self.best is not None
        wanted = self.best.diagnosis.faults[0].finding.written
        while True:
            plan, count = Cells(tuple(self._related())), len(self._left_out)
            if isinstance(self.best.plan, Cells) and plan.runs == self.best.plan.runs:
                return self.best
            found = self._attempt(plan, self.bench.remaining / 4)
            if len(self._left_out) == count:
                written = found and found.diagnosis.faults[0].finding.written
                return found if written and wanted and written.place == wanted.place else None

    @property
    def _is_settled(self) -> bool:
        return self.best is not None and self.best.diagnosis.is_complete

    def _related(self) -> list[CellRun]:
        return related_runs(self.bench.history, self.bench.namespace, self._left_out)

    def _loops(self) -> Iterator[Plan]:
        if self.failure:
            bench, path = self.bench, self.failure.path
            frames = self.failure.frames
            yield from loop_bodies(frames, path, bench.sources, bench.namespace, bench.cell)

    def _try_cells(self, patience: float | None) -> bool:
        """Reach back further and further. False if the last cell itself took too long."""
        depth = self._first_depth()
        certain_by = math.inf
        while True:
            related, count = self._related(), len(self._left_out)
            runs = related[-depth:]
            if self._is_settled:  # more certainty is worth only a little more time
                certain_by = min(certain_by, self.bench.elapsed + QUICK_SECONDS)
                patience = certain_by - self.bench.elapsed
                if self.bench.copy_seconds + _noted_seconds(runs) > patience:
                    return True
            timed_out = not self._try(Cells(tuple(runs)), patience)
            if self.best and self.best.rank == (True, MatchLevel.SAME_VALUES):
                return True
            if len(self._left_out) > count:  # the same again, without the cell that was in the way
                continue
            if timed_out or len(runs) == len(related):
                return self._is_settled or not timed_out
            depth += depth if self._is_settled else (depth + 1) // 2

    def _first_depth(self) -> int:
        """Back to where the graph began, or if that is far, to the node that raised."""
        runs = self._related()
        if not self.failure or any(run.first_node is None for run in runs):
            return 1

        def depth_of(nodes: list[internals.Node]) -> int:
            made = min(map(internals.sequence_number, filter(None, nodes)), default=math.inf)
            return min(1 + sum((run.first_node or 0) > made for run in runs), len(runs))

        whole = depth_of(self.failure.nodes)
        is_near = _noted_seconds(runs[-whole:-1]) < QUICK_SECONDS
        return whole if is_near else depth_of([self.failure.raising_save.node])

    def _try(self, plan: Plan, patience: float | None) -> bool:
        """False if it ran out of time."""
        found = self._attempt(plan, patience)
        if found and found.match is MatchLevel.OTHER:
            self.look_alikes = self.look_alikes or found.diagnosis.faults
        elif found and (self.best is None or found.rank > self.best.rank):
            if self._is_settled and self.best and self.best.match is MatchLevel.SAME_GRAPH:
                found.cells_to_rerun = self.best.cells_to_rerun
                found.other_paths = self.best.diagnosis.faults
            self.best = found
        return not self._timed_out

    def _attempt(self, plan: Plan, patience: float | None) -> Reproduction | None:
        bench = self.bench
        self._timed_out = False
        try:
            return bench.run(plan, lambda s, p: self._observe(plan, s, p), patience=patience)
        except OutOfTime:
            self._timed_out = True
            if patience is None:
                self.obstacle = f"The re-run did not reach the failure in {bench.budget:g} s."
        except Declined as declined:
            site = bench.sources.site(declined.stack, bench.cell)
            where = f" at {site.label}" if site else ""
            if bench.latest in (None, bench.history[-1]) or not self.obstacle:
                self.obstacle = f"The re-run stopped{where}: {declined.reason}."
            if declined.variable:  # an earlier cell may make that object anew
                return None
        if bench.latest is not None and bench.latest is not bench.history[-1]:
            self._left_out.add(bench.latest)
        return None

    def _observe(self, plan: Plan, stage: Stage, performance: Performance) -> Reproduction | None:
        bench = self.bench
        tracker = rerun_tracker(suspects_in(self.known.faults), bench.sources)
        with tracker.track(bench.cell, values=True):
            error = performance.perform(stage)
        recognised = recognise(error)
        failure = Failure(recognised) if recognised and self.failure else None
        diagnosis = diagnose(
            failure, bench.sources, bench.namespace, bench.cell, tracker, "reproduced"
        )
        if not diagnosis.faults or (self.failure and not failure):
            if error and not recognised:
                ending = quoted(f"{type(error).__name__}: {error}"[:120])
                self.obstacle = self.obstacle or f"The re-run ended in another error, {ending}."
            return None
        calls = tracker.log.counts["backward"] if failure else 1
        cells = [run.unit.cell for run in plan.runs] if isinstance(plan, Cells) else [bench.cell]
        match = self._likeness(failure, diagnosis)
        return Reproduction(plan, diagnosis, match, calls, stage.notes, cells)

    def _likeness(self, failure: Failure | None, diagnosis: Diagnosis) -> MatchLevel:
        if failure and self._signature:
            with internals.unobserved():
                signature = FailureFingerprint.of(failure, self.bench.sources, self.bench.cell)
            return self._signature.match(signature, STUB_NODE)
        ours, theirs = (d.faults[0].finding.saved for d in (self.known, diagnosis))
        return (
            MatchLevel.SAME_VALUES
            if ours and theirs and ours.place == theirs.place
            else MatchLevel.OTHER
        )

    def _could_be_another_line(self, found: Reproduction) -> bool:
        finding = found.diagnosis.faults[0].finding
        if found.match is MatchLevel.SAME_VALUES or self.known.is_complete or not finding.written:
            return False
        # A write that autograd recorded shows in the graph, and so tells `*=` from `-=`.
        producer = (self.failure and self.failure.fields.producer) or ""
        operation = (finding.write_operation or "?").replace("_", "")
        return _has_rival(finding.written, self.bench.sources, operation in producer.lower())


def _noted_seconds(runs: list[CellRun]) -> float:
    return sum(run.seconds or 0 for run in runs)


def _has_rival(written: Site, sources: SourceIndex, operation_is_certain: bool) -> bool:
    """Whether another conditional line of the same function writes to the same variable."""
    node = sources.node(written)
    target = node and names.written_expression(node)
    if target is None:
        return False
    unit = sources.unit(written)
    statement, scope = unit.statement(node), unit.scope(node)

    def is_conditional(line: ast.AST) -> bool:
        return any(isinstance(outer, (ast.If, ast.Match)) for outer in unit.ancestors(line))

    def operation(line: ast.AST) -> object:
        call = getattr(getattr(line, "value", None), "func", None)
        return type(line.op) if isinstance(line, ast.AugAssign) else getattr(call, "attr", None)

    return is_conditional(statement) and any(
        names.variable_text(other_target) == names.variable_text(target)
        for other in ast.walk(scope)
        if isinstance(other, ast.stmt) and other is not statement and is_conditional(other)
        if (other_target := names.written_expression(other))
        if unit.block(other) is not unit.block(statement)
        if not operation_is_certain or operation(other) == operation(statement)
    )
