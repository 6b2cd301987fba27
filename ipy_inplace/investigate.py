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
from ipy_inplace.draft import Draft
from ipy_inplace.fixes.search import Search, first_guess
from ipy_inplace.fixes.verifier import Verifier
from ipy_inplace.replay.bench import Bench
from ipy_inplace.replay.notes import CellRun
from ipy_inplace.replay.sandbox import Declined, OutOfTime, release_memory
from ipy_inplace.report import Evidence, Report
from ipy_inplace.reproduce import Reproducer
from ipy_inplace.source.catalog import Catalog
from ipy_inplace.tracking.tracker import Tracker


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
    catalog = Catalog([run.unit for run in session.history])
    try:
        yield from _reports(session, catalog, error and Failure(error), tracker, checked)
    finally:
        catalog.close()


def _reports(
    session: Session,
    catalog: Catalog,
    failure: Failure | None,
    tracker: Tracker | None,
    checked: bool,
) -> Iterator[Report]:
    cell = session.history[-1].unit.cell if session.history else None
    evidence: Evidence = "observed" if tracker else "graph"
    seen = diagnose(
        failure, catalog, session.namespace, cell, tracker, evidence, with_hazards=checked
    )
    draft = Draft(seen, catalog, tracker)
    if failure and failure.variant == "strict":
        failure.end_at_own_code()
    elif seen.faults and session.budget and (session.fixes or not seen.is_complete):
        yield from _rerun(session, draft, failure)
    fault = next(iter([*draft.diagnosis.faults, *seen.hazards]), None)
    if fault and session.fixes and not draft.fixes and not draft.has_tried_fixes:
        draft.fixes = first_guess(fault, catalog, cell)
    advice = cause_of(fault, catalog).advice if fault and not draft.fixes else None
    yield replace(draft.report(), advice=advice)


def _rerun(session: Session, draft: Draft, failure: Failure | None) -> Iterator[Report]:
    activity = "Re-running on a copy"

    def on_progress(elapsed: float) -> None:
        session.on_progress(f"{activity} ({elapsed:.0f} s of at most {session.budget:g} s)…")

    if draft.diagnosis.is_complete and session.can_revise:
        yield draft.report("Looking for a fix…")
    bench = Bench(session.namespace, session.history, draft.catalog, session.budget, on_progress)
    try:
        reproducer = Reproducer(bench, failure, draft.diagnosis)
        found = reproducer.search()
        draft.add_rerun(found, reproducer.look_alikes, reproducer.obstacle)
        if found and session.fixes:
            activity, verifier = "Checking fixes on a copy", Verifier(bench, found)
            if failure is None:
                with contextlib.suppress(OutOfTime, Declined):
                    draft.add_gradient_errors(verifier.gradient_errors())
            yield draft.report("Looking for a fix…")
            _find_fixes(draft, reproducer, verifier)
    except KeyboardInterrupt:
        draft.obstacle = "The re-run was interrupted."
        draft.notes.append("Interrupted. Your variables and files are as the cell left them.")
    finally:
        release_memory()


def _find_fixes(draft: Draft, reproducer: Reproducer, verifier: Verifier) -> None:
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
        draft.add_fixes(search.fixes, search.uncovered, search.ran_out_of_time)
