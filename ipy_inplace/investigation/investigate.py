"""The way from a failure, or from a tracked run, to a report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.checks.derivatives import Derivatives
from ipy_inplace.checks.suite import Checks
from ipy_inplace.core.nonfinite import EVIDENCE
from ipy_inplace.core.outcomes import Obstacle
from ipy_inplace.core.records import Evidence
from ipy_inplace.diagnosis.diagnose import diagnose
from ipy_inplace.diagnosis.errors import Recognised
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.display.wording import notes
from ipy_inplace.fixes.candidates import rules_for
from ipy_inplace.fixes.search import Search, first_guess
from ipy_inplace.investigation.builder import ReportBuilder
from ipy_inplace.investigation.session import Session, warning_of_changes
from ipy_inplace.investigation.stopped import explain_stop
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.report import Report
from ipy_inplace.reproduce.reproducer import Reproducer
from ipy_inplace.run.cells import Cells
from ipy_inplace.run.steps import block_at
from ipy_inplace.sandbox import Sandbox
from ipy_inplace.sandbox.copy.capacity import release_memory
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.verify.bench import widest_bench
from ipy_inplace.verify.weights import weight_sources


class Stage(NamedTuple):
    report: Report
    is_final: bool


def investigate(
    session: Session,
    error: Recognised | None,
    tracker: Tracker | None,
    checks: Checks | None = None,
    *,
    checked: bool = False,
    ended_well: bool = True,
) -> Iterator[Stage]:
    """Yield ever fuller reports. `checked` says that the tracker has watched the values."""
    sources = SourceIndex([run.source for run in session.history], session.namespace)
    failure = error and Failure(error)
    try:
        evidence: Evidence = "observed" if tracker else "graph"
        where = sources, session.namespace, session.cell
        checks = checks or Checks()
        warning = _check_functions(session, checks)
        seen = diagnose(
            failure, *where, tracker, checks, evidence, with_hazards=checked, ended_well=ended_well
        )
        builder = ReportBuilder(session, seen, sources, tracker, checks.coverage(), ended_well)
        builder.warning = warning
        may_guess = session.fixes
        if failure and (failure.is_guards_error or failure.is_suspected):
            if not explain_stop(session, sources, failure, builder):
                del vars(failure.error)[EVIDENCE]
                yield Stage(Report(warning=builder.warning), is_final=True)
                return
        elif failure and failure.is_strict_stop:
            failure.end_at_own_code()
        elif seen.faults and not seen.faults[0].cause.can_be_rerun:
            builder.obstacle = Obstacle.UNSEEN
        elif seen.faults and session.budget and (session.fixes or not seen.is_complete):
            rerun = _Rerun(session, sources, failure, builder, was_tracked=tracker is not None)
            yield from rerun.stages()
            may_guess &= not rerun.has_tried_fixes
        fault = builder.first_fault
        if may_guess and fault and not builder.fixes and (guess := first_guess(fault, sources)):
            builder.set_fixes([guess], [session.cell])
        yield Stage(builder.report(), is_final=True)
    finally:
        sources.close()


def _check_functions(session: Session, checks: Checks) -> str | None:
    """Check custom Functions on a copy, and return a warning if real state has changed."""
    may_rerun = session.budget or not session.has_magics
    if not (checks and checks[Derivatives].calls and may_rerun):
        return None
    sandbox = Sandbox(session.namespace, session.allowed)
    checks[Derivatives].compare_on_copies(sandbox)
    return warning_of_changes(sandbox, session)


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
        self._runner = session.runner(sources, failure)

    def stages(self) -> Iterator[Stage]:
        session, builder = self._session, self._builder
        if builder.diagnosis.is_complete and session.can_revise:
            yield Stage(builder.report(is_searching=True), is_final=False)
        try:
            block = block_at(*session.block, self._runner.sources) if session.block else None
            reproducer = Reproducer(self._runner, self._failure, builder.diagnosis, block)
            self._reproduce(reproducer)
            if reproducer.best and session.fixes and rules_for(builder.diagnosis.faults[0]):
                if session.can_revise:
                    yield Stage(builder.report(is_searching=True), is_final=False)
                yield from self._find_fixes(reproducer)
        except KeyboardInterrupt:
            builder.note_interrupt()
        finally:
            release_memory()
        builder.add_left_out(self._runner.left_out.reasons.values())
        builder.warning = builder.warning or warning_of_changes(self._runner.sandbox, session)

    def _reproduce(self, reproducer: Reproducer) -> None:
        session, builder = self._session, self._builder
        if found := reproducer.search():
            builder.use(found)
            builder.obstacle = Obstacle.UNSEEN
            return
        builder.note_no_match(reproducer)
        diagnosis = builder.diagnosis
        would_help = not (self._was_tracked or diagnosis.faults[0].cause.needs_gradient_checks)
        if session.track_next and would_help and not diagnosis.is_complete:
            session.track_next(reproducer.cells_of_graph)
            builder.tracked_next = [run.source.cell for run in reproducer.cells_of_graph]

    def _find_fixes(self, reproducer: Reproducer) -> Iterator[Stage]:
        self._runner.on_progress = self._session.status(notes.TRYING_FIXES)
        builder, bench = self._builder, widest_bench(reproducer)
        if reproducer.best and bench.reproduction.rank >= reproducer.best.rank:
            builder.use(bench.reproduction)
        if self._failure is None:
            builder.add_gradient_errors(bench.gradient_errors())
        search = Search(bench, reproducer)
        graph_cells = [run.source.cell for run in reproducer.cells_of_graph]
        try:
            for _ in search.run():
                if self._session.can_revise:
                    builder.set_fixes(search.best, graph_cells)
                    yield Stage(builder.report(is_searching=True), is_final=False)
        finally:
            builder.set_fixes(search.best, graph_cells)
            builder.add_further(search.further_findings)
        self.has_tried_fixes = search.stopped_by is None
        if search.best and self._session.has_magics:  # only Apply speaks of the weights
            first = builder.diagnosis.faults[0].finding
            cells = Cells(tuple(reproducer.cells_of_graph))
            sources = weight_sources(self._runner, cells, search.best[0].edited, first.needed)
            builder.fixes = [replace(fix, weight_sources=sources) for fix in builder.fixes]
        if not search.best:
            builder.note_no_fix(search.tried, search.stopped_by)
