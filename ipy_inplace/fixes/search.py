"""Combine candidate edits until the code runs, and rank what was found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import folded
from ipy_inplace.diagnosis.reproduce import Reproducer
from ipy_inplace.display import verdicts
from ipy_inplace.fixes import compare
from ipy_inplace.fixes.candidates import candidates
from ipy_inplace.fixes.editing import Candidate, FixContext
from ipy_inplace.fixes.handover import unchecked_fix
from ipy_inplace.fixes.verify import Trial, Verifier
from ipy_inplace.records import Declined, Finding, Fix, OutOfTime
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source

_MOST_FIXES = 3
_MOST_EDITS = 40
_MOST_TRIALS = 80
_TRIALS_FOR_OTHERS = 3
"""How many more to make, on a small model, once no other fix could be better."""


@dataclass(frozen=True)
class _Chain:
    """Candidates applied one after another, each for a fault that the ones before it left."""

    steps: tuple[Candidate, ...] = ()
    edited: dict[str, Source] = field(default_factory=dict)
    uncovered: tuple[Fault, ...] = ()
    drifts: bool = False
    """The loss is not that of the code as written, although no edit meant to change it."""

    @property
    def changes(self) -> str | None:
        return " ".join(dict.fromkeys(s.changes for s in self.steps if s.changes)) or None


class Search:
    """Tries the rules' candidates in their order. It counts trials, so its result is repeatable."""

    def __init__(self, verifier: Verifier, reproducer: Reproducer) -> None:
        self.fixes: list[Fix] = []
        self.uncovered: list[Finding] = []
        """Faults that showed only once an earlier one was mended."""
        self.trials = 0
        self.stopped_by: Declined | OutOfTime | None = None
        """What kept it from checking any fix."""
        self._verifier, self._reproducer = verifier, reproducer
        self._sources = verifier.runner.sources
        self._tried: set[frozenset[str]] = set()
        self._most_trials = _MOST_TRIALS
        self._has_run_one = False
        self._beyond_reach: list[_Chain] = []
        """Edits to the building of the model, where that could not be re-run."""

    def run(self) -> None:
        faults = self._verifier.reproduction.diagnosis.faults
        found: list[tuple[tuple[object, ...], Fix]] = []
        try:
            for chain, verifier in self._extensions(_Chain(), faults, self._verifier):
                if found and chain.steps[0].is_last_resort:
                    continue
                for done, fix in self._completions(chain, verifier, faults, verifier.reference):
                    if not found:
                        self.uncovered = self._as_written(done.uncovered)
                    leads = fix.changes and any(step.is_root_cause for step in done.steps)
                    # The rules come cheapest first; only a much longer fix loses its place.
                    rank = not leads, fix.verdict != "verified", done.drifts, len(done.steps) // 3
                    found.append((rank, fix))
                    is_best = leads or fix.verdict == "verified"
                    if is_best or not (verifier.can_verify or done.drifts):
                        further = 0 if self._reproducer.is_large else _TRIALS_FOR_OTHERS
                        self._most_trials = min(self._most_trials, self.trials + further)
                    break
                if len(found) >= _MOST_FIXES and self._most_trials < _MOST_TRIALS:
                    break
        finally:
            ranked = sorted(found, key=lambda pair: pair[0])
            self.fixes = [fix for _, fix in ranked[:_MOST_FIXES]]
        if not found and self._beyond_reach:
            chain = self._beyond_reach[0]
            self.fixes = [unchecked_fix(chain.steps, chain.edited, self._sources, self._cells)]
        stop = self._verifier.stopped_by
        if not found and (isinstance(stop, OutOfTime) or not self._has_run_one):
            self.stopped_by = stop

    @property
    def _cells(self) -> list[int | None]:
        return [run.unit.cell for run in self._reproducer.cells_of_graph]

    @cached_property
    def _from_the_start(self) -> Verifier | None:
        found = self._reproducer.from_the_start()
        if found is None or found is self._verifier.reproduction:
            return self._verifier if found else None
        return Verifier(self._verifier.runner, found, self._reproducer.is_large)

    def _extensions(
        self, chain: _Chain, faults: Sequence[Fault], verifier: Verifier
    ) -> Iterator[tuple[_Chain, Verifier]]:
        for candidate, edited in candidates(context_of(faults, self._sources, chain.edited)):
            longer = replace(chain, steps=(*chain.steps, candidate), edited=chain.edited | edited)
            texts = frozenset(unit.text for unit in longer.edited.values())
            if self.trials >= self._most_trials or isinstance(verifier.stopped_by, OutOfTime):
                return
            able = self._from_the_start if candidate.rebuilds else verifier
            if not (able or chain.steps or candidate.is_search):
                self._beyond_reach.append(longer)
            if texts not in self._tried and able:
                self._tried.add(texts)
                yield longer, able

    def _completions(
        self, chain: _Chain, verifier: Verifier, before: Sequence[Fault], baseline: Trial | None
    ) -> Iterator[tuple[_Chain, Fix]]:
        """Unless the last edit says what it changes, the losses must equal those of `baseline`."""
        self.trials += 1
        trial = verifier.run(chain.edited)
        self._has_run_one |= trial is not None
        if trial is None or not verifier.runs_on(trial):
            return
        keys = [Counter(map(self._key, faults)) for faults in (before, trial.faults)]
        is_mended = keys[1][self._key(before[0])] < keys[0][self._key(before[0])]
        if not trial.edits_ran and not (is_mended and trial.faults):
            wider = self._from_the_start  # the edit may lie outside the program
            if wider and wider is not verifier:
                faults = wider.reproduction.diagnosis.faults if len(chain.steps) == 1 else before
                yield from self._completions(chain, wider, faults, wider.reference)
            return
        if not chain.steps[-1].changes and not verifier.keeps_forward(trial, baseline):
            if baseline:
                return
            chain = replace(chain, drifts=True)
        if not trial.faults:
            if fix := self._fix(chain, verifier, trial):
                yield chain, fix
        elif is_mended and len(chain.steps) < _MOST_EDITS:
            chain = replace(chain, uncovered=(*chain.uncovered, *trial.faults))
            for longer, able in self._extensions(chain, trial.faults, verifier):
                so_far = trial if chain.changes and able is verifier else able.reference
                yield from self._completions(longer, able, trial.faults, so_far)

    def _fix(self, chain: _Chain, verifier: Verifier, trial: Trial) -> Fix | None:
        proof, reference = verifier.proof(trial), verifier.reference
        check = verdicts.verified(proof) if proof else _unproven(chain, verifier, trial)
        if check is None:
            return None
        if reference and compare.takes_foreign_loss(reference.recording, trial.recording):
            return None
        differences = None if proof or not chain.changes else verifier.differences(trial)
        drift = verdicts.OTHER_FORWARD if chain.drifts else None
        changes = [chain.changes, drift, verdicts.measured(differences) if differences else None]
        is_wider = verifier is not self._verifier
        return replace(
            unchecked_fix(chain.steps, chain.edited, self._sources, self._cells, is_wider),
            verdict="verified" if proof else "runs",
            check=check,
            changes=None if proof else " ".join(filter(None, changes)) or None,
            comparison=proof,
        )

    def _key(self, fault: Fault) -> object:
        finding, sources = fault.finding, self._sources
        sites = (sources.as_written(site) for site in (finding.saved, finding.written))
        # One line can hold several refused writes, and no node tells those apart.
        culprit = finding.node or finding.tensor.name
        return finding.kind, culprit, fault.slot, *(site and site.place for site in sites)

    def _as_written(self, faults: Sequence[Fault]) -> list[Finding]:
        sources = self._sources
        findings = []
        for finding in folded(faults):
            sites = {
                n: sources.as_written(getattr(finding, n))
                for n in ("culprit", "written", "saved", "needed")
            }
            if sites["culprit"]:
                apart = {"links": (), "also_saved": (), "backward": None, "storage": None}
                findings.append(replace(finding, latent=True, **sites, **apart))  # type: ignore[arg-type]
        return findings


def context_of(
    faults: Sequence[Fault], sources: SourceIndex, edited: dict[str, Source]
) -> FixContext:
    newest = {unit.key: unit for unit in (*sources.users_files(), *sources.cells)}
    return FixContext(faults[0], faults[1:], sources, list((newest | edited).values())[::-1])


def _unproven(chain: _Chain, verifier: Verifier, trial: Trial) -> str | None:
    """What can be said of a fix that runs and is not verified; None if it is not to be offered."""
    reference = verifier.reference
    if reference is None or not verifier.can_verify:
        if any(step.needs_reference for step in chain.steps):
            return None
        is_same = not chain.drifts and trial.recording.losses and verifier.loss_as_written
        return verdicts.SAME_FORWARD if is_same and not chain.changes else verdicts.NO_REFERENCE
    if verifier.agreement(trial):
        return verdicts.ALL_ZERO
    if chain.changes:
        return verdicts.DIFFERS
    if any(step.needs_reference for step in chain.steps):
        return None
    if verifier.noise.is_too_large:
        return verdicts.TOO_NOISY
    is_further = trial.recording.backward_calls > reference.recording.backward_calls
    return verdicts.FURTHER if reference.error and is_further else None


def first_guess(fault: Fault, sources: SourceIndex, cell: int | None) -> list[Fix]:
    """For when nothing can be re-run: the likeliest edit, marked as untested."""
    for candidate, edited in candidates(context_of([fault], sources, {})):
        if not candidate.needs_reference and not candidate.is_search:
            return [unchecked_fix([candidate], edited, sources, [cell])]
    return []
