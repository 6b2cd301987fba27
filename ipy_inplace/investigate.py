"""The way from a failure, or from a tracked run, to a report."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ipy_inplace.diagnosis.causes import cause_of
from ipy_inplace.diagnosis.diagnose import diagnose
from ipy_inplace.diagnosis.errors import Recognised
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.reproduce import Reproducer
from ipy_inplace.fixes.search import Search, first_guess
from ipy_inplace.fixes.verify import Verifier
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.records import Evidence
from ipy_inplace.report import Report
from ipy_inplace.report_builder import ReportBuilder
from ipy_inplace.run.bench import Bench
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.sandbox import Declined, OutOfTime, release_memory
from ipy_inplace.source.index import SourceIndex


@dataclass(frozen=True)
class Session:
    """What the shell, or a script, hands down."""

    namespace: dict[str, Any]
    history: Sequence[CellRun] = ()
    """Up to the cell under study. Without it, nothing is re-run."""
    budget: float = 0
    """Seconds for re-runs; 0 for none."""
    fixes: bool = True
    on_progress: Callable[[str], None] = lambda _: None
    can_revise: bool = True
    """Whether a finding that is already shown can still be given more detail."""


def investigate(
    session: Session, error: Recognised | None, tracker: Tracker | None, *, checked: bool = False
) -> Iterator[Report]:
    """Ever fuller reports; the last one is final. `checked` says that values were watched."""
    sources = SourceIndex([run.unit for run in session.history])
    try:
        yield from _reports(session, sources, error and Failure(error), tracker, checked)
    finally:
        sources.close()


def _reports(
    session: Session,
    sources: SourceIndex,
    failure: Failure | None,
    tracker: Tracker | None,
    checked: bool,
) -> Iterator[Report]:
    cell = session.history[-1].unit.cell if session.history else None
    evidence: Evidence = "observed" if tracker else "graph"
    seen = diagnose(
        failure, sources, session.namespace, cell, tracker, evidence, with_hazards=checked
    )
    builder = ReportBuilder(seen, sources, tracker)
    if failure and failure.variant == "strict":
        failure.end_at_own_code()
    elif seen.faults and session.budget and (session.fixes or not seen.is_complete):
        yield from _rerun(session, builder, failure)
    fault = next(iter([*builder.diagnosis.faults, *seen.hazards]), None)
    if fault and session.fixes and not builder.fixes and not builder.has_tried_fixes:
        builder.fixes = first_guess(fault, sources, cell)
    advice = cause_of(fault, sources).advice if fault and not builder.fixes else None
    yield replace(builder.report(), advice=advice)


def _rerun(session: Session, builder: ReportBuilder, failure: Failure | None) -> Iterator[Report]:
    activity = "Re-running on a copy"

    def on_progress(elapsed: float) -> None:
        session.on_progress(f"{activity} ({elapsed:.0f} s of at most {session.budget:g} s)…")

    if builder.diagnosis.is_complete and session.can_revise:
        yield builder.report("Looking for a fix…")
    bench = Bench(session.namespace, session.history, builder.sources, session.budget, on_progress)
    try:
        reproducer = Reproducer(bench, failure, builder.diagnosis)
        found = reproducer.search()
        builder.add_rerun(found, reproducer.look_alikes, reproducer.obstacle)
        if found and session.fixes:
            activity, verifier = "Checking fixes on a copy", Verifier(bench, found)
            if failure is None:
                with contextlib.suppress(OutOfTime, Declined):
                    builder.add_gradient_errors(verifier.gradient_errors())
            yield builder.report("Looking for a fix…")
            _find_fixes(builder, reproducer, verifier)
    except KeyboardInterrupt:
        builder.obstacle = "The re-run was interrupted."
        builder.notes.append("Interrupted. Your variables and files are as the cell left them.")
    finally:
        release_memory()


def _find_fixes(builder: ReportBuilder, reproducer: Reproducer, verifier: Verifier) -> None:
    @functools.cache
    def from_the_start() -> Verifier | None:
        found = reproducer.from_the_start()
        if found is None:
            return None
        return verifier if found is reproducer.best else Verifier(reproducer.bench, found)

    search = Search(verifier, from_the_start)
    try:
        search.run()
    finally:
        builder.add_fixes(search.fixes, search.uncovered, search.ran_out_of_time)
