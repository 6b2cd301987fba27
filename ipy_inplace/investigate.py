"""The way from a failure, or from a tracked run, to a report."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ipy_inplace.causes import Obstacle
from ipy_inplace.diagnosis.diagnose import diagnose
from ipy_inplace.diagnosis.errors import Recognised
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.gradients.derivatives import check_derivatives
from ipy_inplace.diagnosis.gradients.faults import checks_of
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.diagnosis.reproduce import Reproducer
from ipy_inplace.display import notes, verdicts
from ipy_inplace.fixes.candidates import rules_for
from ipy_inplace.fixes.search import Search, first_guess
from ipy_inplace.fixes.verify import widest_verifier
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.records import Evidence
from ipy_inplace.report import Report
from ipy_inplace.report_builder import ReportBuilder
from ipy_inplace.run.budget import Budget
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.runner import Runner
from ipy_inplace.run.steps import block_at
from ipy_inplace.sandbox import Sandbox, release_memory
from ipy_inplace.source.index import SourceIndex


@dataclass(frozen=True)
class Session:
    """What the shell, or a script, hands down."""

    namespace: dict[str, Any]
    history: Sequence[CellRun] = ()
    """Up to the cell under study."""
    budget: float = 0
    """Seconds for re-runs; 0 for none."""
    fixes: bool = True
    allowed: Collection[str] = ()
    """Packages that a re-run may call for real."""
    on_progress: Callable[[str], None] = lambda _: None
    track_next: Callable[[Sequence[CellRun]], None] | None = None
    """Has the next run of these cells tracked live. A script has no such thing, and no magics."""
    block: tuple[FrameType, int] | None = None
    """The frame and the line of a `with watch():`."""
    can_revise: bool = True
    """Whether a finding that is already shown can still be given more detail."""

    @property
    def cell(self) -> int | None:
        return self.history[-1].unit.cell if self.history else None

    def explain(self, obstacle: Any) -> str:
        return notes.obstacle(obstacle, self.budget, has_magics=self.track_next is not None)


def investigate(
    session: Session,
    error: Recognised | None,
    tracker: Tracker | None,
    *,
    checked: bool = False,
    ended_well: bool = True,
) -> Iterator[Report]:
    """Ever fuller reports; the last one is final. `checked` says that values were watched."""
    sources = SourceIndex([run.unit for run in session.history], session.namespace)
    failure = error and Failure(error)
    try:
        evidence: Evidence = "observed" if tracker else "graph"
        where = sources, session.namespace, session.cell
        seen = diagnose(failure, *where, tracker, evidence, with_hazards=checked)
        builder = ReportBuilder(seen, sources, tracker)
        builder.is_clear = ended_well
        builder.obstacle = session.explain(Obstacle.UNSEEN if tracker else Obstacle.NOT_RERUN)
        builder.next_step = notes.TRACK_BY_HAND if session.track_next else ""
        _check_functions(session, tracker, sources, builder)
        may_guess = session.fixes
        # The run that made a NaN cannot be had again, and these kinds have no edit to try.
        is_final = bool(seen.faults) and seen.faults[0].finding.kind in ("nonfinite", "derivative")
        if is_final:
            builder.obstacle, builder.next_step = session.explain(Obstacle.UNSEEN), ""
        if failure and failure.is_strict_stop:
            failure.end_at_own_code()
        elif (
            seen.faults
            and not is_final
            and session.budget
            and (session.fixes or not seen.is_complete)
        ):
            rerun = _Rerun(session, sources, failure, builder, was_tracked=tracker is not None)
            yield from rerun.reports()
            may_guess &= not rerun.has_tried_fixes
        if may_guess and not builder.fixes and (fault := builder.first_fault):
            builder.fixes = first_guess(fault, sources, session.cell)
        yield builder.report()
    finally:
        sources.close()


def _check_functions(
    session: Session, tracker: Tracker | None, sources: SourceIndex, builder: ReportBuilder
) -> None:
    """Finite differences call the user's custom Functions, so they too run on a copy."""
    if (checks := checks_of(tracker)) and checks.functions.calls:
        sandbox = Sandbox(session.namespace, session.allowed)
        builder.add_derivatives(check_derivatives(checks.functions, sandbox, sources, session.cell))
        builder.warning = warning_of_changes(sandbox, session)


def warning_of_changes(sandbox: Sandbox, session: Session) -> str | None:
    live = LiveNames([session.namespace])
    tensors = [live.name(tensor) for tensor in sandbox.aftercheck.changed_tensors()]
    return notes.changed_state(tensors, sandbox.aftercheck.changed_files())


class _Rerun:
    """Reproduce the failure, look for fixes, and check that the real state is as it was."""

    def __init__(
        self,
        session: Session,
        sources: SourceIndex,
        failure: Failure | None,
        builder: ReportBuilder,
        was_tracked: bool,
    ) -> None:
        self.has_tried_fixes = False
        self._session, self._failure, self._builder = session, failure, builder
        self._was_tracked = was_tracked
        frames = sources.frames(failure.path, session.cell) if failure else []
        self._runner = Runner(
            session.namespace,
            session.history,
            sources,
            Budget(session.budget),
            failing=[frame for frame in frames if not frame.library],
            activations=failure.activations if failure else list,
            allowed=session.allowed,
            on_progress=lambda elapsed: session.on_progress(
                notes.progress(elapsed, session.budget)
            ),
        )

    def reports(self) -> Iterator[Report]:
        session, builder = self._session, self._builder
        if builder.diagnosis.is_complete and session.can_revise:
            yield builder.report(notes.LOOKING_FOR_A_FIX)
        try:
            block = block_at(*session.block, self._runner.sources) if session.block else None
            reproducer = Reproducer(self._runner, self._failure, builder.diagnosis, block)
            self._reproduce(reproducer)
            if reproducer.best and session.fixes and rules_for(builder.diagnosis.faults[0]):
                if session.can_revise:
                    yield builder.report(notes.LOOKING_FOR_A_FIX)
                self._find_fixes(reproducer)
        except KeyboardInterrupt:
            builder.obstacle = session.explain(Obstacle.INTERRUPTED)
            builder.notes.append(notes.INTERRUPTED)
        finally:
            release_memory()
        builder.notes += notes.left_out(self._runner.left_out.reasons.values())
        builder.warning = builder.warning or warning_of_changes(self._runner.sandbox, session)

    def _reproduce(self, reproducer: Reproducer) -> None:
        session, builder = self._session, self._builder
        if found := reproducer.search():
            builder.use(found)
            builder.obstacle = session.explain(Obstacle.UNSEEN)
            return
        builder.obstacle = session.explain(reproducer.obstacle)
        builder.add_look_alikes(reproducer.look_alikes)
        if builder.diagnosis.is_complete:
            builder.notes.append(builder.obstacle)
        elif session.track_next and not (
            self._was_tracked or builder.diagnosis.faults[0].is_of_gradients
        ):
            session.track_next(reproducer.cells_of_graph)
            builder.next_step = notes.run_again([r.unit.cell for r in reproducer.cells_of_graph])

    def _find_fixes(self, reproducer: Reproducer) -> None:
        builder, verifier = self._builder, widest_verifier(reproducer)
        if reproducer.best and verifier.reproduction.rank >= reproducer.best.rank:
            builder.use(verifier.reproduction)
        if self._failure is None:
            builder.add_gradient_errors(verifier.gradient_errors())
        search = Search(verifier, reproducer)
        try:
            search.run()
        finally:
            builder.fixes = search.fixes
            builder.add_further(search.uncovered)
        self.has_tried_fixes = search.stopped_by is None
        if not search.fixes:
            has_magics = self._session.track_next is not None
            builder.no_fix = verdicts.no_fix(search.trials, search.stopped_by, has_magics)
