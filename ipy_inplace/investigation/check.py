"""`%inplace check`: compare the user's own edit with the reference of the code that failed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ipy_inplace.apply.live import users_functions
from ipy_inplace.core.judgement import Outcome
from ipy_inplace.core.outcomes import Declined, MatchLevel, OutOfTime
from ipy_inplace.core.records import Edit, Finding, Fix, Verdict
from ipy_inplace.display.wording import checking, notes, verdicts
from ipy_inplace.investigation.baseline import Baseline, Revision
from ipy_inplace.investigation.session import Session, warning_of_changes
from ipy_inplace.report import Report
from ipy_inplace.reproduce.certainty import Certainty
from ipy_inplace.reproduce.reproducer import Reproduction
from ipy_inplace.reproduce.sighting import Faults
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.cells import Cells, related_runs
from ipy_inplace.run.execution import Edits
from ipy_inplace.run.runner import Runner
from ipy_inplace.sandbox.copy.capacity import release_memory
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source
from ipy_inplace.verify import compare
from ipy_inplace.verify.bench import Bench
from ipy_inplace.verify.runs import Trial
from ipy_inplace.verify.stopping import WIDE

_VERDICTS: dict[Outcome, Verdict] = {
    Outcome.VERIFIED: "verified",
    Outcome.STILL_FAILS: "differs",
    Outcome.RAISES: "differs",
    Outcome.DIFFERS: "differs",
    Outcome.FURTHER: "differs",
}
"""Every other outcome is "runs"."""
_RUNS_PER_CHECK = 5
"""To reproduce, for the reference and its noise, for the edit, and one to spare."""


def check(session: Session, baseline: Baseline, revisions: Sequence[Revision]) -> Report:
    """Return a report whose one fix is the user's edit. `session.history` has every cell so far."""
    history = baseline.history()
    known = {run.source for run in history}
    later = [run.source for run in session.history if run.source not in known]
    sources = SourceIndex([*(run.source for run in history), *later], session.namespace)
    runner = replace(session, history=history).runner(sources, None)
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
    """Return the edits that give the new text, and those that give the old one back.

    A live function may come from either text, and each run needs all of them from one.
    """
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
    return Fix(title=checking.title([*edits]), edits=(*edits,))


def _judged(fix: Fix, runner: Runner, baseline: Baseline, edits: Edits) -> Fix:
    ending = None
    for program in _programs(runner, baseline, edits):
        faults = Faults([], thorough=True)
        faults.needs_gradients = baseline.report.findings[0].cause.needs_gradient_checks
        run = runner.run(program, observers=[faults])
        seen = run[faults]
        ending = run.ending if isinstance(run.ending, (Declined, OutOfTime)) else ending
        found = [fault.finding for fault in seen.diagnosis.faults[:1]] if seen else []
        if not seen or not any(_is_same(baseline.report.findings[0], each) for each in found):
            continue
        calls = seen.backward_calls if seen.fingerprint else 1
        same = Reproduction(
            program, seen.diagnosis, MatchLevel.ALIKE, calls, run.deviations, Certainty(True)
        )
        bench = Bench(runner, same, WIDE, planned=edits)
        if (trial := bench.try_edits(edits)) and (bench.reference.run or not bench.stopped_by):
            return _with_verdict(fix, bench, trial, baseline)
        ending = bench.stopped_by
    return replace(fix, check=checking.not_compared(ending, runner.budget.seconds))


def _programs(runner: Runner, baseline: Baseline, edits: Edits) -> Iterator[Cells]:
    """Yield the programs to try, widest first.

    They start at the model's making, if that is quick; at the edited cells; and at the graph's.
    """
    history, graph = runner.history, baseline.graph_cells

    def among(runs: Sequence[CellRun]) -> tuple[CellRun, ...]:
        return tuple(run for run in history if run in runs or run.source.cell in graph)

    # The reference would get past an earlier failure, and the edited code would not.
    related = related_runs(history, runner.namespace, [run for run in history if run.failed])
    edited = [run for run in history if run.source.key in edits and not run.failed]
    *wider, narrowest = among([*related, *edited]), among(edited), among(())
    quick = [
        runs for runs in wider if Cells(runs).seconds <= runner.budget.seconds / _RUNS_PER_CHECK
    ]
    return map(Cells, dict.fromkeys([*quick, narrowest]))


def _is_same(first: Finding, second: Finding) -> bool:
    """Whether two findings blame the same code. A reverted function stands in another cell."""
    lines = (finding.blamed for finding in (first, second))
    ours, theirs = (line and line.code for line in lines)
    is_alike = first.cause.family is second.cause.family
    return is_alike and (ours == theirs or not (ours and theirs))


def _with_verdict(fix: Fix, bench: Bench, trial: Trial, baseline: Baseline) -> Fix:
    judgement = bench.judge(trial)
    verdict = _VERDICTS.get(judgement.outcome, "runs")
    check, changes = checking.check(judgement), verdicts.measured(judgement.differences)
    if judgement.outcome in (Outcome.DIFFERS, Outcome.FURTHER):
        if number := _same_as_offered(bench, trial, baseline):
            verdict, check = "runs", checking.same_as_fix(number)
        elif any(offered.changes_training for offered in baseline.report.fixes[:1]):
            changes.append(checking.MAY_DIFFER)
    said = " ".join(changes) or None
    return replace(fix, verdict=verdict, check=check, changes=said, comparison=judgement.comparison)


def _same_as_offered(bench: Bench, trial: Trial, baseline: Baseline) -> int | None:
    """Return the number of an offered fix that changes the training just as the trial does.

    Where the bug is an old graph or a wrong order, the right fix is not like the reference.
    """
    cells = {run.source.cell: run.source for run in bench.runner.history}
    for number, offered in enumerate(baseline.report.fixes, 1):
        if offered.verdict != "runs" or not offered.changes_training:
            continue
        edits = {}
        for edit in (part for each in offered.edits for part in (*each.older, each)):
            source = Source(edit.original, file=edit.file) if edit.file else cells[edit.cell]
            edits[source.key] = source.edited(edit.source)
        theirs = bench.try_edits(edits)
        if theirs and not theirs.faults and theirs.run.error == trial.run.error:
            recordings = theirs.run.recording, trial.run.recording
            same = compare.compare(*recordings, bench.measure_noise())
            if same and same.gradients:
                return number
    return None
