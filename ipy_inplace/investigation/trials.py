"""Run the user's changes on the program that failed: all of them, and those that matter."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.core.judgement import Judgement, Outcome
from ipy_inplace.core.outcomes import Declined, MatchLevel, OutOfTime
from ipy_inplace.core.records import Finding
from ipy_inplace.investigation.baseline import Baseline, Revision
from ipy_inplace.investigation.relevance import Graph
from ipy_inplace.reproduce.certainty import Certainty
from ipy_inplace.reproduce.reproduction import Reproduction
from ipy_inplace.reproduce.sighting import Faults
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.cells import Cells, is_past, related_runs, since_last_start
from ipy_inplace.run.execution import Edits
from ipy_inplace.run.runner import Runner
from ipy_inplace.source import versions
from ipy_inplace.source.hunks import Hunk, hunks_between, with_hunks
from ipy_inplace.source.notebook import defined_names
from ipy_inplace.verify.bench import Bench
from ipy_inplace.verify.runs import Trial
from ipy_inplace.verify.stopping import WIDE

_RUNS_PER_CHECK = 8
"""To reproduce, and twice for the reference, its noise and the edit, with one to spare."""
_MOST_SINGLE_TRIES = 4
_BROKEN = (Outcome.STILL_FAILS, Outcome.RAISES, Outcome.EDIT_FAILS)


class Attempt(NamedTuple):
    hunks: Collection[Hunk]
    bench: Bench
    trial: Trial
    judgement: Judgement

    @property
    def is_verified(self) -> bool:
        return self.judgement.outcome is Outcome.VERIFIED


class Trials:
    """A change of the epochs or the rate is no part of a workaround, and must not decide on it."""

    def __init__(self, runner: Runner, baseline: Baseline, revisions: Sequence[Revision]) -> None:
        self._runner, self._baseline = runner, baseline
        self.hunks = [
            hunk
            for old, text, new in revisions
            for hunk in hunks_between(old, replace(new, text=text, modules={}))
        ]
        self.workaround: Collection[Hunk] = ()
        """Those that were found to be the attempt to end the error."""
        self.ending: Declined | OutOfTime | None = None
        """What kept it from comparing."""
        self._ran: set[str] | None = None
        """The keys of the texts whose functions the program calls, once that is known."""

    def best(self) -> Attempt | None:
        for program in _programs(self._runner, self._baseline, self._edits(self.hunks)):
            if (found := self._reproduce(program)) and (whole := self._attempt(found, self.hunks)):
                return self._narrowed(whole)
        return None

    def _narrowed(self, whole: Attempt) -> Attempt:
        """Try only the hunks that reach the graph, and add others until the error is gone."""
        self.workaround = core = self._graph(whole).reaching(self.hunks)
        if whole.trial.faults:
            return whole
        runs = filter(None, (whole.bench.reference.run, whole.trial.run))
        places = {operation.place for run in runs for operation in run.operations.log}
        self._ran = {statement.key for place in places for statement in place.statements}
        rest = [hunk for hunk in self.hunks if hunk not in core and not hunk.is_setting]
        singles = ([*core, hunk] for hunk in rest[:_MOST_SINGLE_TRIES])
        choices = map(frozenset, (core, *singles, [*core, *rest], self.hunks))
        for hunks in filter(None, dict.fromkeys(choices)):
            is_whole = _texts(self._edits(hunks)) == _texts(whole.trial.edits)
            attempt = whole if is_whole else self._attempt(whole.bench.reproduction, hunks)
            if attempt and attempt.judgement.outcome not in _BROKEN:
                self.workaround = hunks
                return whole if whole.is_verified and not attempt.is_verified else attempt
        return whole

    def _graph(self, whole: Attempt) -> Graph:
        sources = self._runner.sources
        graph = Graph(whole.bench.reproduction.diagnosis.faults[0].finding, sources)
        texts = {each.key: each for each in (*sources.users_files(), *self._baseline.notebook.runs)}
        texts |= {hunk.old.key: hunk.old for hunk in self.hunks}
        if reference := whole.bench.reference.run:
            graph.add_run(reference.operations, texts)
        graph.add_run(whole.trial.run.operations, texts | dict(whole.trial.edits))
        return graph

    def _edits(self, hunks: Collection[Hunk]) -> Edits:
        """The model may have been made from an earlier run of an edited cell, so edit that too."""
        edits = {}
        for old in dict.fromkeys(hunk.old for hunk in hunks):
            text = with_hunks(old, hunks)
            runs = [old, *filter(defined_names, self._baseline.notebook.earlier(old))]
            used = [run for run in runs if self._ran is None or run.key in self._ran] or [old]
            for run in used:
                if (merged := versions.merged(old.text, text, run.text)) is not None:
                    edits[run.key] = run.edited(merged)
        return edits

    def _reproduce(self, program: Cells) -> Reproduction | None:
        first = self._baseline.report.findings[0]
        faults = Faults([], thorough=True, with_gradients=first.cause.needs_gradient_checks)
        run = self._runner.run(program, observers=[faults])
        if isinstance(run.ending, (Declined, OutOfTime)):
            self.ending = run.ending
        seen = run[faults]
        if not seen or not any(_is_same(first, each.finding) for each in seen.diagnosis.faults[:1]):
            return None
        if seen.fingerprint and (raised := seen.diagnosis.faults[0].finding.needed):
            self._runner.left_out.note_failure(raised.own_frames)
        calls = seen.backward_calls if seen.fingerprint else seen.diagnosis.faults[0].calls_to_show
        rest = calls, run.deviations, Certainty(True)
        found = Reproduction(
            program, seen.diagnosis, MatchLevel.ALIKE, *rest, failed_cells=run.failed_cells
        )
        alone = found.without_other_faults()
        return (alone and self._reproduce(alone)) or found

    def _attempt(self, found: Reproduction, hunks: Collection[Hunk]) -> Attempt | None:
        edits = self._edits(hunks)
        bench = Bench(self._runner, found, WIDE, planned=edits)
        if (trial := bench.try_edits(edits)) and (bench.reference.run or not bench.stopped_by):
            return Attempt(hunks, bench, trial, bench.judge(trial))
        self.ending = bench.stopped_by
        return None


def _texts(edits: Edits) -> dict[str, str]:
    return {key: edited.text for key, edited in edits.items()}


def _programs(runner: Runner, baseline: Baseline, edits: Edits) -> Iterator[Cells]:
    """Yield the programs to try, widest first.

    They start at the model's making, if that is quick; at the edited cells; and at the graph's.
    """
    history, graph = runner.history, baseline.graph_cells

    def among(runs: Sequence[CellRun]) -> tuple[CellRun, ...]:
        return tuple(run for run in history if run in runs or run.source.cell in graph)

    # The reference would get past an earlier failure, and the edited code would not.
    past = [run for run in history if is_past(run, baseline.notebook)]
    related = since_last_start(related_runs(history, runner.namespace, past), runner.namespace)
    edited = [run for run in history if run.source.key in edits and run not in past]
    *wider, narrowest = among([*related, *edited]), among(edited), among(())
    quick = [
        runs for runs in wider if Cells(runs).seconds <= runner.budget.seconds / _RUNS_PER_CHECK
    ]
    return map(Cells, dict.fromkeys([*quick, narrowest]))


def _is_same(first: Finding, second: Finding) -> bool:
    """Whether two findings blame the same code, in whichever run of its cell."""
    lines = (finding.blamed for finding in (first, second))
    ours, theirs = (line and line.code for line in lines)
    is_alike = first.cause.family is second.cause.family
    return is_alike and (ours == theirs or not (ours and theirs))
