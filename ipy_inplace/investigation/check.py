"""`%inplace check`: compare the user's own edit with the reference of the code that failed."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.apply.live import users_functions
from ipy_inplace.apply.plan import Workaround, edit_of, in_place_of
from ipy_inplace.core.judgement import Outcome
from ipy_inplace.core.records import Fix, Verdict
from ipy_inplace.display.wording import checking, notes, verdicts
from ipy_inplace.investigation.baseline import Baseline, Revision
from ipy_inplace.investigation.session import Session, warning_of_changes
from ipy_inplace.investigation.trials import Attempt, Trials
from ipy_inplace.report import Report
from ipy_inplace.run.execution import StandIns
from ipy_inplace.sandbox.copy.capacity import release_memory
from ipy_inplace.source import versions
from ipy_inplace.source.bytecode import does_the_same, nested_code
from ipy_inplace.source.hunks import Hunk, with_hunks
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.notebook import Notebook
from ipy_inplace.source.ownership import is_users_function
from ipy_inplace.source.syntax.statements import top_statements
from ipy_inplace.source.text import Source
from ipy_inplace.verify import compare
from ipy_inplace.verify.bench import Bench
from ipy_inplace.verify.runs import Trial
from ipy_inplace.verify.tolerance import all_close

_VERDICTS: dict[Outcome, Verdict] = {
    Outcome.VERIFIED: "verified",
    Outcome.STILL_FAILS: "differs",
    Outcome.RAISES: "differs",
    Outcome.DIFFERS: "differs",
    Outcome.FURTHER: "differs",
}
"""Every other outcome is "runs"."""
_CUT = re.compile(r"no_grad|inference_mode|\.detach|\.data\b")


class Checked(NamedTuple):
    report: Report
    """Its one fix is the user's edit."""
    fixes: tuple[Fix, ...]
    """The failure's own fixes, as edits of the present text that take the user's edit out."""


def check(session: Session, baseline: Baseline, revisions: Sequence[Revision]) -> Checked:
    """`session.history` has every cell so far."""
    now = Notebook([run.source for run in session.history])
    sources = SourceIndex([*baseline.notebook.runs, *baseline.later(now)], session.namespace)
    runner = replace(session, history=baseline.history()).runner(sources, None)
    try:
        stale = _holders_of_old_code(baseline, revisions, now, sources)
        runner.stand_ins = _stand_ins(baseline, revisions, now, sources)
        trials = Trials(runner, baseline, revisions)
        attempt = trials.best()
        others = [hunk for hunk in trials.hunks if attempt and hunk not in attempt.hunks]
        fix = _as_fix(revisions, others)
        if attempt:
            fix = _with_verdict(fix, attempt, baseline)
        else:
            fix = replace(fix, check=checking.not_compared(trials.ending, runner.budget.seconds))
    finally:
        sources.close()
        release_memory()
    kept = [hunk for hunk in trials.hunks if hunk not in trials.workaround]
    workarounds = [Workaround(old, new, with_hunks(old, kept)) for old, _, new in revisions]
    fixes = [in_place_of(each, workarounds, now) or each for each in baseline.report.fixes]
    is_replaceable = fixes[:1] != [*baseline.report.fixes[:1]]
    said = checking.left_aside(others), checking.offer(fix, fixes if is_replaceable else ())
    warnings = warning_of_changes(runner.sandbox, session), checking.old_code(stale)
    report = Report(
        findings=baseline.report.findings,
        fixes=(fix,),
        warning=" ".join(filter(None, warnings)) or None,
        notes=(*filter(None, said), *notes.left_out(runner.left_out.reasons.values())),
        is_check=True,
    )
    return Checked(report, tuple(fixes))


def _as_fix(revisions: Sequence[Revision], left_aside: Sequence[Hunk]) -> Fix:
    """Return the user's edit. The changes that were left aside show as no part of it."""
    edits = []
    for old, text, new in revisions:
        if (before := with_hunks(old, left_aside)).strip() != text.strip():
            is_same = old.file or versions.is_same_cell(old, new)
            before = before if is_same else versions.carried_over(old, before, new)
            edits.append(replace(edit_of(new, new.text), original=before))
    return Fix(title=checking.title(edits), edits=tuple(dict.fromkeys(edits)))


def _stand_ins(
    baseline: Baseline, revisions: Sequence[Revision], now: Notebook, sources: SourceIndex
) -> StandIns:
    """A live function may come from any later text, and each run needs all of them from one."""
    found = {run.key: baseline.replaced_by(run, now) for run in baseline.later(now)}
    for old, _, new in revisions:
        if old.file and _is_loaded(new, old):
            found[old.key] = [old]
        elif old.file:
            sources.use_file(old)
    return {key: cells for key, cells in found.items() if cells}


def _holders_of_old_code(
    baseline: Baseline, revisions: Sequence[Revision], now: Notebook, sources: SourceIndex
) -> list[str]:
    """Return the failing step's variables whose methods are not as the edited text has them."""
    texts = [sources.compile(new) for _, _, new in revisions]

    @functools.cache
    def is_outdated(bases: tuple[type, ...]) -> bool:
        members = (member for base in bases for member in vars(base).values())
        for method in filter(is_users_function, members):
            name = method.__code__.co_qualname
            written = [c for text in texts for c in nested_code(text) if c.co_qualname == name]
            if written and not any(does_the_same(method.__code__, code) for code in written):
                return True
        return False

    body = (s for cell in now.now(baseline.graph_cells) for s in top_statements(cell))
    names = set().union(*map(now.definitions.reached, body))
    holdings = Holdings(sources.namespace)
    return sorted(holdings.holding(names, lambda value: is_outdated(type(value).__mro__)))


def _with_verdict(fix: Fix, attempt: Attempt, baseline: Baseline) -> Fix:
    judgement = attempt.judgement
    fix = replace(
        fix,
        verdict=_VERDICTS.get(judgement.outcome, "runs"),
        check=checking.check(judgement),
        changes=" ".join(verdicts.measured(judgement.differences)) or None,
        comparison=judgement.comparison,
    )
    if judgement.outcome not in (Outcome.DIFFERS, Outcome.FURTHER):
        return fix
    if number := _same_as_offered(attempt.bench, attempt.trial, baseline):
        return replace(
            fix, verdict="runs", check=checking.same_as_fix(number), changes_training=True
        )
    if _cuts_old_graph(attempt):
        return replace(fix, verdict="runs", check=checking.CUTS_OLD_GRAPH, changes_training=True)
    if any(offered.changes_training for offered in baseline.report.fixes[:1]):
        return replace(fix, changes=" ".join(filter(None, [fix.changes, checking.MAY_DIFFER])))
    return fix


def _cuts_old_graph(attempt: Attempt) -> bool:
    """Whether the edit cuts a graph that an earlier step has used, and does no other harm."""
    reference, judgement = attempt.bench.reference, attempt.judgement
    if reference.run is None or not reference.cause.reuses_graph or judgement.starves:
        return False
    added = (hunk.new.lines[number] for hunk in attempt.hunks for number in hunk.added)
    recordings = reference.run.recording, attempt.trial.run.recording
    firsts = [recording.losses[0] for recording in recordings if recording.losses]
    is_same_loss = len(firsts) == 2 and all_close(firsts[0], firsts[1])
    return is_same_loss and not judgement.differences.lost and any(map(_CUT.search, added))


def _is_loaded(new: Source, old: Source) -> bool:
    """Whether some live function is from the file as it is now, and not as it was."""
    codes = [f.__code__ for f in users_functions() if f.__code__.co_filename == new.file]
    now, before = SourceIndex(), SourceIndex()  # each knows one text of a file
    try:
        return any(now.twin(code, new) and not before.twin(code, old) for code in codes)
    finally:
        now.close()
        before.close()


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
