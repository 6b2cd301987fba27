"""`%inplace check`: compare the user's own edit with the reference of the code that failed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ipy_inplace.diagnosis.fingerprint import MatchLevel
from ipy_inplace.diagnosis.observer import Faults, is_from_gradient_checks
from ipy_inplace.diagnosis.reproduce import Reproduction
from ipy_inplace.display import checking, notes, verdicts
from ipy_inplace.fixes import compare
from ipy_inplace.fixes.baseline import Baseline, Revision
from ipy_inplace.fixes.live import users_functions
from ipy_inplace.fixes.verify import Trial, Verifier
from ipy_inplace.investigate import Session, warning_of_changes
from ipy_inplace.records import Declined, Edit, Finding, Fix, OutOfTime
from ipy_inplace.report import Report
from ipy_inplace.run.budget import Budget
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.cells import Cells, related_runs
from ipy_inplace.run.execution import Edits, Program
from ipy_inplace.run.runner import Run, Runner
from ipy_inplace.sandbox import release_memory
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source

_NONE: Edits = MappingProxyType({})
_RUNS_PER_CHECK = 5
"""To reproduce, for the reference and its noise, for the edit, and one to spare."""


class _AsItFailed(Runner):
    """Takes the user's edits out of the live functions, in a run with no edits of its own."""

    reverts = _NONE

    def run(self, program: Program, edits: Edits = _NONE, *args: Any, **options: Any) -> Run:
        return super().run(program, edits or self.reverts, *args, **options)


def check(session: Session, baseline: Baseline, revisions: Sequence[Revision]) -> Report:
    """`session.history` has every cell so far."""
    history = baseline.history()
    known = {run.unit for run in history}
    later = [run.unit for run in session.history if run.unit not in known]
    sources = SourceIndex([*(run.unit for run in history), *later], session.namespace)
    runner = _AsItFailed(
        session.namespace,
        history,
        sources,
        Budget(session.budget),
        allowed=session.allowed,
        on_progress=lambda elapsed: session.on_progress(notes.progress(elapsed, session.budget)),
    )
    try:
        edits, runner.reverts = _edits_and_reverts(revisions, sources)
        fix = _judged(_as_fix(revisions), runner, baseline, edits)
    finally:
        sources.close()
        release_memory()
    return Report(
        findings=baseline.report.findings,
        fixes=(fix,),
        warning=warning_of_changes(runner.sandbox, session),
        notes=tuple(notes.left_out(runner.left_out.reasons.values())),
        is_check=True,
    )


def _edits_and_reverts(revisions: Sequence[Revision], sources: SourceIndex) -> tuple[Edits, Edits]:
    """A live function may come from either text, and each run needs all of them from one."""
    edits, reverts = {}, {}
    for old, text, new, text_before in revisions:
        if old.file and not _is_loaded(new, old):
            sources.use_file(old)
        else:
            reverts[new.key] = new.edited(text_before)
        edits[old.key] = old.edited(text)
    return edits, reverts


def _is_loaded(new: Source, old: Source) -> bool:
    """Whether some live function is from the file as it is now, and not as it was."""
    codes = [f.__code__ for f in users_functions() if f.__code__.co_filename == new.file]
    now, before = SourceIndex(), SourceIndex()  # each knows one text of a file
    try:
        return any(now.twin(code, new) and not before.twin(code, old) for code in codes)
    finally:
        now.close()
        before.close()


def _as_fix(revisions: Sequence[Revision]) -> Fix:
    edits = dict.fromkeys(
        Edit(
            cell=new.cell,
            file=new.file,
            cell_id=new.cell_id,
            encoding=new.encoding,
            original=text_before,
            source=new.text,
        )
        for _, _, new, text_before in revisions
    )
    return Fix(verdict="untested", title=checking.title([*edits]), edits=(*edits,), check="")


def _judged(fix: Fix, runner: Runner, baseline: Baseline, edits: Edits) -> Fix:
    ending = None
    for program in _programs(runner, baseline, edits):
        faults = Faults([], thorough=True)
        faults.needs_gradients = is_from_gradient_checks(baseline.report.findings[0])
        run = runner.run(program, observers=[faults])
        seen = run[faults]
        ending = run.ending if isinstance(run.ending, (Declined, OutOfTime)) else ending
        found = [fault.finding for fault in seen.diagnosis.faults[:1]] if seen else []
        if not seen or not any(_is_same(baseline.report.findings[0], each) for each in found):
            continue
        calls = seen.backward_calls if seen.fingerprint else 1
        same = Reproduction(program, seen.diagnosis, MatchLevel.ALIKE, calls, run.notes, True)
        verifier = Verifier(runner, same, is_large=False)
        if (trial := verifier.run(edits)) and (verifier.reference or not verifier.stopped_by):
            return _with_verdict(fix, verifier, trial, baseline)
        ending = verifier.stopped_by
    return replace(fix, check=checking.not_compared(ending))


def _programs(runner: Runner, baseline: Baseline, edits: Edits) -> Iterator[Cells]:
    """From the model's making on, if that is quick; else with the edited cells; else without."""
    history, graph = runner.history, baseline.graph_cells

    def among(runs: Sequence[CellRun]) -> tuple[CellRun, ...]:
        return tuple(run for run in history if run in runs or run.unit.cell in graph)

    # The reference would get past an earlier failure, and the edited code would not.
    related = related_runs(history, runner.namespace, [run for run in history if run.failed])
    edited = [run for run in history if run.unit.key in edits and not run.failed]
    *wider, narrowest = among([*related, *edited]), among(edited), among(())
    quick = [
        runs for runs in wider if Cells(runs).seconds <= runner.budget.seconds / _RUNS_PER_CHECK
    ]
    return map(Cells, dict.fromkeys([*quick, narrowest]))


def _is_same(first: Finding, second: Finding) -> bool:
    """By the code, since a function that was taken back stands in another cell."""
    lines = (finding.culprit or finding.written for finding in (first, second))
    ours, theirs = (line and line.code for line in lines)
    return first.kind == second.kind and (ours == theirs or not (ours and theirs))


def _with_verdict(fix: Fix, verifier: Verifier, trial: Trial, baseline: Baseline) -> Fix:
    reference = verifier.reference
    if proof := verifier.proof(trial):
        return replace(fix, verdict="verified", check=verdicts.verified(proof), comparison=proof)
    if trial.faults:
        return replace(fix, verdict="differs", check=checking.still_fails(trial.faults[0].finding))
    if trial.error and not (reference and reference.error == trial.error):
        return replace(fix, verdict="differs", check=checking.other_error(trial.error))
    if reference is None:
        return replace(fix, verdict="runs", check=verdicts.NO_REFERENCE)
    if agreement := verifier.agreement(trial):
        if not verifier.can_verify:
            return replace(fix, verdict="runs", check=checking.SAME_AS_KEPT_GRAPH)
        reason = checking.PARTLY_RUN if agreement.gradients else verdicts.ALL_ZERO
        return replace(fix, verdict="runs", check=reason)
    if verifier.noise.is_too_large:
        return replace(fix, verdict="runs", check=verdicts.TOO_NOISY)
    differences = verifier.differences(trial)
    measured = verdicts.measured(differences) if differences else None
    if number := _same_as_offered(verifier, trial, baseline):
        return replace(fix, verdict="runs", check=checking.same_as_fix(number), changes=measured)
    is_expected = any(offered.changes for offered in baseline.report.fixes[:1])
    changes = [measured, checking.MAY_DIFFER * is_expected]
    said = " ".join(filter(None, changes)) or None
    return replace(fix, verdict="differs", check=checking.DIFFERS, changes=said)


def _same_as_offered(verifier: Verifier, trial: Trial, baseline: Baseline) -> int | None:
    """Where the bug is an old graph or a wrong order, the right fix is not like the reference."""
    cells = {run.unit.cell: run.unit for run in verifier.runner.history}
    for number, offered in enumerate(baseline.report.fixes, 1):
        if offered.verdict != "runs" or not offered.changes:
            continue
        edits = {}
        for edit in (part for each in offered.edits for part in (*each.older, each)):
            source = Source(edit.original, file=edit.file) if edit.file else cells[edit.cell]
            edits[source.key] = source.edited(edit.source)
        theirs = verifier.run(edits)
        if theirs and not theirs.faults and theirs.error == trial.error:
            same = compare.compare(theirs.recording, trial.recording, verifier.noise)
            if same and same.gradients:
                return number
    return None
