"""Combine candidate edits until the code runs, and rank what was found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ipy_inplace.core.judgement import Outcome
from ipy_inplace.core.outcomes import Declined, OutOfTime
from ipy_inplace.core.records import Finding
from ipy_inplace.core.remedies import Action
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import folded
from ipy_inplace.fixes.candidates import candidates
from ipy_inplace.fixes.context import FixContext
from ipy_inplace.fixes.plan import Plan
from ipy_inplace.fixes.proposal import UNEQUAL, Proposal, may_be_offered
from ipy_inplace.fixes.uncovered import in_users_text, is_mended, own_faults
from ipy_inplace.reproduce.reproducer import Reproducer
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source
from ipy_inplace.verify.bench import Bench
from ipy_inplace.verify.judge import has_same_losses
from ipy_inplace.verify.reach import unreached_edits
from ipy_inplace.verify.runs import Trial
from ipy_inplace.verify.stopping import WIDE

_MOST_FIXES = 3
_MOST_EDITS = 40
_MOST_TRIALS = 80
_TRIALS_FOR_OTHERS = 3
"""How many more to make, on a small model, once no other fix could be better."""
_SLOW_SECONDS = 2.0
"""A run that takes longer than this is not repeated for the sake of more steps or more fixes."""
_WIDENING_SECONDS = 3.0
_BROKEN = (Outcome.EDIT_FAILS, Outcome.RAISES, Outcome.STILL_CUT)


class Search:
    """Tries the rules' candidates in their order, for a bounded number of trials."""

    def __init__(self, bench: Bench, reproducer: Reproducer) -> None:
        self.tried: list[Action] = []
        """What the first edit of each trial did."""
        self._trials = 0
        self.stopped_by: Declined | OutOfTime | None = None
        """What kept it from checking any fix."""
        self._bench, self._reproducer = bench, reproducer
        self._sources = bench.runner.sources
        self._found: list[Proposal] = []
        self._known_texts: set[frozenset[str]] = set()
        self._most_trials = _MOST_TRIALS
        self._has_run_one = self._has_gone_wider = False
        self._wider: Bench | None = None
        self._beyond_reach: list[Proposal] = []
        """Edits to the building of the model, where that could not be re-run."""

    @property
    def best(self) -> list[Proposal]:
        """The fixes that have been found so far, best first."""
        ranked = sorted(self._found, key=lambda proposal: proposal.rank)
        ranked = [each for each in ranked if not any(map(each.is_detour_to, ranked))]
        if any(proposal.is_verified for proposal in ranked):
            ranked = [proposal for proposal in ranked if not proposal.loses_write]
        # The last place goes to a verified fix, if none is among the others.
        first, rest = ranked[: _MOST_FIXES - 1], ranked[_MOST_FIXES - 1 :]
        if not any(proposal.is_verified for proposal in first):
            rest.sort(key=lambda proposal: not proposal.is_verified)
        return [*first, *rest[:1]] or self._beyond_reach[:1]

    @property
    def further_findings(self) -> list[Finding]:
        """Faults of the user's own code that showed only once an earlier one was mended."""
        uncovered = next((found.uncovered for found in self._found if found.uncovered), ())
        return list(filter(None, (in_users_text(f, self._sources) for f in folded(uncovered))))

    def run(self) -> Iterator[None]:
        """Search on the failing step, and then on more steps. Pauses at the first good fix."""
        yield from self._search()
        narrow = self._bench
        if narrow.has_stopped_a_run and narrow.seconds <= _SLOW_SECONDS and not self.stopped_by:
            deadline = narrow.runner.budget.elapsed + _WIDENING_SECONDS
            wide = Bench(narrow.runner, narrow.reproduction, WIDE)
            if not wide.stopped_by and bool(wide.reference.run) == bool(narrow.reference.run):
                yield from self._widen(wide, deadline)

    def _search(self) -> Iterator[None]:
        faults = self._bench.reproduction.diagnosis.faults
        failing_call = self._bench.reproduction.backward_calls
        for start, bench in self._extensions(Proposal(), faults, self._bench, failing_call):
            first = start.steps[0]
            has_twin = any(found.steps[0].action == first.action for found in self._found)
            if first.is_last_resort and (has_twin or self._has_good_fix(bench)):
                continue
            self.tried.append(first.action)
            if done := next(self._completions(start, bench, faults, None), None):
                self._found.append(done)
                is_first = self._most_trials == _MOST_TRIALS
                if self._has_good_fix(bench) and not done.can_be_bettered and is_first:
                    is_slow = self._reproducer.is_large or bench.seconds > _SLOW_SECONDS
                    self._most_trials = self._trials + (0 if is_slow else _TRIALS_FOR_OTHERS)
                    yield
            if len(self._found) >= _MOST_FIXES and self._most_trials < _MOST_TRIALS:
                break
        stop = self._bench.stopped_by
        if not self._found and (isinstance(stop, OutOfTime) or not self._has_run_one):
            self.stopped_by = stop

    def _widen(self, wide: Bench, deadline: float) -> Iterator[None]:
        """Check the fixes on more steps, for a few seconds. If they fail there, search anew."""
        budget, faults = wide.runner.budget, wide.reproduction.diagnosis.faults
        earlier = [proposal for proposal in self.best if proposal.judgement]
        self._bench, self._found = wide, earlier[:]
        self._has_gone_wider, self._wider, self._known_texts = False, None, set()
        self._trials, self._most_trials = 0, _MOST_TRIALS
        has_held = False
        for proposal in earlier:
            if has_held and budget.elapsed > deadline:
                return
            bench = self._bench_from_the_start() if proposal.needed_setup else wide
            again = bench and next(self._completions(proposal, bench, faults, None), None)
            if again or (bench and not bench.stopped_by):
                at = self._found.index(proposal)
                self._found[at : at + 1] = [again] if again else []
            has_held |= bool(again)
        if not self._has_good_fix(wide) and len(self._found) < max(len(earlier), 1):
            self._known_texts = {_texts(proposal) for proposal in earlier}
            yield from self._search()

    def _has_good_fix(self, bench: Bench) -> bool:
        """Whether a fix has been found that is as well proven as any could be."""
        cannot_verify = not bench.reference.can_verify
        return any(cannot_verify or found.leads or found.is_verified for found in self._found)

    def _bench_from_the_start(self) -> Bench | None:
        """Return a bench whose program also builds the model, if there is time for one."""
        if not self._has_gone_wider:
            self._has_gone_wider, found = True, self._reproducer.from_the_start()
            if found is self._bench.reproduction:
                self._wider = self._bench
            elif found:
                self._wider = Bench(self._bench.runner, found, self._bench.window)
        return self._wider

    def _extensions(
        self, proposal: Proposal, faults: Sequence[Fault], bench: Bench, failing_call: int
    ) -> Iterator[tuple[Proposal, Bench]]:
        """Yield the proposal with one more edit, and a bench that reaches that edit."""

        def make_plan() -> Plan | None:
            routing = bench.routing(proposal.edited)
            return Plan.of(routing, failing_call, faults) if routing else None

        context = context_of(faults, self._sources, proposal.edited)
        context = replace(context, can_verify=bench.reference.can_verify, make_plan=make_plan)
        for candidate, edited in candidates(context):
            if candidate.is_floor and proposal.steps and not proposal.is_floor:
                continue  # it needs no edit before it
            steps = *proposal.steps, candidate
            longer = replace(proposal, steps=steps, edited=proposal.edited | edited)
            texts = _texts(longer)
            if self._trials >= self._most_trials or isinstance(bench.stopped_by, OutOfTime):
                return
            able = self._bench_from_the_start() if candidate.rebuilds else bench
            if not (able or proposal.steps) and candidate.may_go_unchecked:
                self._beyond_reach.append(longer)
            if texts not in self._known_texts and able:
                self._known_texts.add(texts)
                yield longer, able

    def _completions(
        self, proposal: Proposal, bench: Bench, before: Sequence[Fault], previous: Trial | None
    ) -> Iterator[Proposal]:
        """Try a proposal, and extend it for as long as each edit mends one of the faults.

        `previous` is the trial without the last edit, if an earlier edit changed the training.
        """
        self._trials += 1
        if (trial := bench.try_edits(proposal.edited)) is None:
            return
        self._has_run_one = True
        judgement = bench.judge(trial)
        if judgement.outcome in _BROKEN or (judgement.error and judgement.outcome in UNEQUAL):
            return
        has_mended = is_mended(before, trial.faults, self._sources)
        if unreached_edits(trial) and not (has_mended and trial.faults):
            wider = self._bench_from_the_start()  # the edit may lie outside the program
            if wider and wider is not bench:
                is_first = len(proposal.steps) == 1
                faults = wider.reproduction.diagnosis.faults if is_first else before
                yield from self._completions(proposal, wider, faults, None)
            return
        keeps_forward = judgement.keeps_forward
        if previous:
            keeps_forward = has_same_losses(previous.run, trial.run, bench.measure_noise())
        newest = proposal.steps[-1] if previous else proposal
        if not (keeps_forward or newest.changes_training):
            if previous or bench.reference.run:
                return
            proposal = replace(proposal, drifts=True)
        if not trial.faults:
            if may_be_offered(proposal, trial, judgement, bench.reference):
                yield replace(proposal, judgement=judgement, needed_setup=bench is not self._bench)
        elif has_mended and len(proposal.steps) < _MOST_EDITS:
            uncovered = *proposal.uncovered, *own_faults(proposal, trial, self._sources)
            proposal = replace(proposal, uncovered=uncovered)
            calls = trial.run.recording.backward_calls
            for longer, able in self._extensions(proposal, trial.faults, bench, calls):
                so_far = trial if proposal.changes_training and able is bench else None
                yield from self._completions(longer, able, trial.faults, so_far)


def _texts(proposal: Proposal) -> frozenset[str]:
    return frozenset(source.text for source in proposal.edited.values())


def context_of(
    faults: Sequence[Fault], sources: SourceIndex, edited: dict[str, Source]
) -> FixContext:
    newest = {source.key: source for source in (*sources.users_files(), *sources.cells)}
    return FixContext(faults[0], faults[1:], sources, list((newest | edited).values())[::-1])


def first_guess(fault: Fault, sources: SourceIndex) -> Proposal | None:
    """Return the likeliest edit, for when nothing can be re-run."""
    for candidate, edited in candidates(context_of([fault], sources, {})):
        if candidate.may_go_unchecked and not candidate.needs_reference:
            return Proposal((candidate,), edited)
    return None
