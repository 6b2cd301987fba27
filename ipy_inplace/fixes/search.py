"""Combine candidate edits until the code runs, and rank what was found."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import folded
from ipy_inplace.fixes.candidates import candidates
from ipy_inplace.fixes.compare import forward_agrees
from ipy_inplace.fixes.editing import Candidate, FixContext, SourceNode
from ipy_inplace.fixes.verify import Trial, Verifier
from ipy_inplace.records import Comparison, Edit, Finding, Fix
from ipy_inplace.sandbox import Declined, OutOfTime
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source

_MOST_FIXES = 3
_MOST_EDITS = 12
_MOST_TRIALS = 60
_SECONDS_FOR_OTHERS = 0.6
"""How long to look for other fixes once none could be better."""


@dataclass(frozen=True)
class _Chain:
    """Candidates applied one after another, each for a fault that the ones before it left."""

    steps: tuple[Candidate, ...] = ()
    edited: dict[str, Source] = field(default_factory=dict)
    uncovered: tuple[Fault, ...] = ()

    @property
    def changes(self) -> str | None:
        return " ".join(dict.fromkeys(s.changes for s in self.steps if s.changes)) or None


@dataclass
class Search:
    verifier: Verifier
    from_the_start: Callable[[], Verifier | None]
    fixes: list[Fix] = field(default_factory=list)
    uncovered: list[Finding] = field(default_factory=list)
    """Faults that showed only once an earlier one was mended."""
    ran_out_of_time: bool = False
    _tried: set[frozenset[str]] = field(default_factory=set)
    _deadline: float = float("inf")

    def run(self) -> None:
        faults = self.verifier.reproduction.diagnosis.faults
        found: list[tuple[tuple[object, ...], Fix]] = []
        try:
            for chain, verifier in self._extensions(_Chain(), faults[0], self.verifier):
                if found and chain.steps[0].is_last_resort:
                    continue
                for done, fix in self._completions(chain, verifier, faults, verifier.reference):
                    if not found:
                        self.uncovered = self._as_written(done.uncovered)
                    leads = fix.changes and any(step.is_root_cause for step in done.steps)
                    # The rules come cheapest first; only a much longer fix loses its place.
                    rank = not leads, fix.verdict != "verified", len(done.steps) // 3
                    found.append((rank, fix))
                    is_best = leads or fix.verdict == "verified" or not verifier.reference
                    if is_best and self._deadline == float("inf"):
                        self._deadline = verifier.bench.elapsed + _SECONDS_FOR_OTHERS
                    break
                if len(found) == _MOST_FIXES:
                    break
        except OutOfTime:
            self.ran_out_of_time = not found
        finally:
            self.fixes = [fix for _, fix in sorted(found, key=lambda pair: pair[0])]

    def _extensions(
        self, chain: _Chain, fault: Fault, verifier: Verifier
    ) -> Iterator[tuple[_Chain, Verifier]]:
        sources = verifier.bench.sources
        for candidate, edited in candidates(context_of(fault, sources, chain.edited)):
            longer = replace(chain, steps=(*chain.steps, candidate), edited=chain.edited | edited)
            texts = frozenset(unit.text for unit in longer.edited.values())
            if len(self._tried) >= _MOST_TRIALS or verifier.bench.elapsed > self._deadline:
                return
            able = self.from_the_start() if candidate.rebuilds else verifier
            if texts not in self._tried and able:
                self._tried.add(texts)
                yield longer, able

    def _completions(
        self, chain: _Chain, verifier: Verifier, before: Sequence[Fault], baseline: Trial | None
    ) -> Iterator[tuple[_Chain, Fix]]:
        """Unless the last edit says what it changes, the losses must equal those of `baseline`."""
        try:
            trial = verifier.run(chain.edited)
        except Declined:
            return
        agrees = not baseline or forward_agrees(baseline.recording, trial.recording)
        if not verifier.runs_on(trial) or not (agrees or chain.steps[-1].changes):
            return
        if not trial.faults:
            if fix := _fix(chain, verifier, trial):
                yield chain, fix
            return
        keys = [Counter(map(self._key, faults)) for faults in (before, trial.faults)]
        is_mended = keys[1][self._key(before[0])] < keys[0][self._key(before[0])]
        if is_mended and len(chain.steps) < _MOST_EDITS:
            chain = replace(chain, uncovered=(*chain.uncovered, *trial.faults))
            for longer, able in self._extensions(chain, trial.faults[0], verifier):
                so_far = trial if chain.changes and able is verifier else able.reference
                yield from self._completions(longer, able, trial.faults, so_far)

    def _key(self, fault: Fault) -> object:
        finding, sources = fault.finding, self.verifier.bench.sources
        sites = (sources.as_written(site) for site in (finding.saved, finding.written))
        # One line can hold several refused writes, and no node tells those apart.
        culprit = finding.node or finding.tensor.name
        return finding.kind, culprit, fault.slot, *(site and site.place for site in sites)

    def _as_written(self, faults: Sequence[Fault]) -> list[Finding]:
        sources = self.verifier.bench.sources
        findings = []
        for finding in folded(faults, sources):
            sites = {
                n: sources.as_written(getattr(finding, n)) for n in ("written", "saved", "needed")
            }
            if sites["written"]:
                apart = {"links": (), "also_saved": (), "backward": None, "storage": None}
                findings.append(replace(finding, latent=True, **sites, **apart))  # type: ignore[arg-type]
        return findings


def context_of(fault: Fault, sources: SourceIndex, edited: dict[str, Source]) -> FixContext:
    newest = {unit.key: unit for unit in (*sources.users_files(), *sources.cells)}
    return FixContext(fault, sources, list((newest | edited).values())[::-1])


def _fix(chain: _Chain, verifier: Verifier, trial: Trial) -> Fix | None:
    proof, reference = verifier.proof(trial), verifier.reference
    if proof:
        check = _verified_check(proof, trial)
    elif reference is None:
        check = "The fixed code runs on. There is no reference gradient to compare this kind with."
    elif verifier.agreement(trial):
        check = "The fixed code runs on, but all gradients are zero or NaN, which proves nothing."
    elif chain.changes:
        check = "The fixed code runs on. Its gradients differ from those of the code as written."
    elif reference.error and trial.recording.backward_calls > reference.recording.backward_calls:
        check = "The fixed code runs on, further than any reference gradient could be computed."
    else:
        return None
    rerun = verifier.reproduction.cells_to_rerun
    fix = unchecked_fix(chain.steps, chain.edited, verifier.bench.sources, rerun)
    return replace(
        fix,
        verdict="verified" if proof else "runs",
        check=check,
        changes=None if proof else chain.changes,
        comparison=proof,
    )


def _verified_check(proof: Comparison, trial: Trial) -> str:
    gradients = {1: "the gradient equals", 2: "both gradients equal"}.get(
        proof.gradients, f"all {proof.gradients} gradients equal"
    )
    steps = "in one step" if proof.steps == 1 else f"over {proof.steps} steps"
    later = f" Further on, both end in a {trial.error}." if trial.error else ""
    return (
        f"Same forward values, and {gradients} the reference {steps} "
        f"(largest difference: {proof.largest_difference:.2g}).{later}"
    )


def unchecked_fix(
    steps: Sequence[Candidate],
    edited: dict[str, Source],
    sources: SourceIndex,
    rerun: Sequence[int | None],
) -> Fix:
    titles = list(dict.fromkeys(step.title for step in steps))
    # Without cell ids, identical cells cannot be told apart, and were all edited.
    twins = [
        u.edited(edited[u.key].text) for u in sources.cells if u.key in edited and u.cell in rerun
    ]
    by_label = {unit.file or unit.cell: unit for unit in (*edited.values(), *twins)}
    units = sorted(by_label.values(), key=lambda unit: unit.cell or 0)
    cells = {*rerun, *(unit.cell for unit in units)}
    # Instances keep the class that they were made from.
    classes = {name for step in steps for name in _edited_classes(step)}
    newest = {unit.key: unit for unit in sources.cells}
    cells.update(unit.cell for unit in newest.values() if classes and classes & unit.names)
    return Fix(
        verdict="untested",
        title="; ".join([titles[0], *(title[0].lower() + title[1:] for title in titles[1:])]),
        edits=tuple(
            Edit(
                cell=u.cell, file=u.file, cell_id=u.cell_id, source=u.text, original=u.original.text
            )
            for u in units
            if u.original
        ),
        check="It was not run.",
        changes=steps[0].changes,
        rebuilds=bool(classes) or any(step.rebuilds for step in steps),
        rerun=tuple(sorted(filter(None, cells))),
    )


def _edited_classes(step: Candidate) -> Iterator[str]:
    for change in step.replacements:
        for node in (node for node in change.unit.nodes if isinstance(node, ast.ClassDef)):
            start, end = SourceNode(change.unit, node).offsets
            if start <= change.start <= end:
                yield node.name


def first_guess(fault: Fault, sources: SourceIndex, cell: int | None) -> list[Fix]:
    """For when nothing can be re-run: the likeliest edit, marked as untested."""
    for candidate, edited in candidates(context_of(fault, sources, {})):
        if not candidate.needs_reference:
            return [unchecked_fix([candidate], edited, sources, [cell])]
    return []
