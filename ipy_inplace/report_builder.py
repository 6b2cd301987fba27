"""A report in the making: each step of an investigation adds what it learnt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import Diagnosis, folded
from ipy_inplace.diagnosis.gradients.derivatives import Derivatives
from ipy_inplace.diagnosis.gradients.faults import checks_of
from ipy_inplace.diagnosis.reproduce import Reproduction
from ipy_inplace.display import gradients, notes
from ipy_inplace.display.causes import wording
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.records import Finding, Fix, GradientError
from ipy_inplace.report import Report
from ipy_inplace.run.cells import Cells
from ipy_inplace.source.index import SourceIndex


class ReportBuilder:
    """Starts from what the user's own run showed, and can give a report at any point."""

    def __init__(self, diagnosis: Diagnosis, sources: SourceIndex, tracker: Tracker | None) -> None:
        self.diagnosis = diagnosis
        self.fixes: list[Fix] = []
        self.notes: list[str] = []
        self.obstacle = ""
        """Prose: why a line is unknown."""
        self.next_step = ""
        self.no_fix: str | None = None
        """Prose: why the search found none."""
        self.warning: str | None = None
        self.is_clear = True
        """False if the code ended in an error, so that there is no all-clear to give."""
        self._sources = sources
        self._further: list[Finding] = []
        self._rerun_notes: list[str] = []
        self._tally = tracker.tally if tracker else Counter()
        checks = checks_of(tracker)
        self._backwards = checks.nonfinite.checked if checks else None
        self._right_functions: list[str] = []
        if tracker:
            self.notes += [notes.not_tracked(*missing) for missing in tracker.missing.items()]
            self.notes += [notes.tracking_error(tracker.own_error)] if tracker.own_error else []
        self._seen = diagnosis

    @property
    def first_fault(self) -> Fault | None:
        return next(iter([*self.diagnosis.faults, *self.diagnosis.hazards]), None)

    def use(self, found: Reproduction) -> None:
        """Fill in what the user's own run left unknown."""
        seen = self._seen
        ours, theirs = seen.faults[0].finding, found.diagnosis.faults[0].finding
        runs = found.program.runs if isinstance(found.program, Cells) else ()
        skipped = [f"{run.unit.label}:{line}" for run in runs for line in run.unit.plain.skipped]
        self._rerun_notes = [
            notes.rerun(found.program.description, found.match.name, found.is_silent),
            *found.notes,
            *notes.skipped_magics(skipped),
        ]
        if seen.is_complete:
            if ours.elements_changed is None and _line(ours) == _line(theirs):
                seen.faults[0].finding = replace(ours, elements_changed=theirs.elements_changed)
        elif theirs.written or not ours.written:
            first, *others = found.diagnosis.faults
            finding = replace(theirs, needed=ours.needed, backward=ours.backward)
            faults = [replace(first, finding=finding), *others]
            self.diagnosis = replace(found.diagnosis, faults=faults, hazards=seen.hazards)

    def add_derivatives(self, found: Derivatives) -> None:
        self.diagnosis.faults += found.faults
        self.diagnosis.hazards += found.hazards
        self._right_functions = found.right
        self.notes += gradients.derivative_notes(found.surrogates, found.unchecked)

    def add_look_alikes(self, faults: Iterable[Fault]) -> None:
        findings = folded([fault for fault in faults if fault.finding.written])
        self.add_further(replace(finding, latent=True, storage=None) for finding in findings)

    def add_further(self, findings: Iterable[Finding]) -> None:
        self._further += findings

    def add_gradient_errors(self, errors: list[GradientError] | None) -> None:
        if errors:
            first = self.diagnosis.faults[0]
            for fault in self.diagnosis.faults:
                if fault.finding.written == first.finding.written:
                    fault.finding = replace(fault.finding, wrong_gradients=tuple(errors))

    def report(self, pending: str | None = None) -> Report:
        diagnosis, sources = self.diagnosis, self._sources
        findings = folded(diagnosis.faults)
        lines = set(map(_line, findings))
        findings += {_line(f): f for f in self._further[::-1] if _line(f) not in lines}.values()
        if findings and not diagnosis.is_complete:
            unknown = notes.unknown(findings[0], self.obstacle, self.next_step)
            findings[0] = replace(findings[0], unknown=unknown)
        hazards = folded(diagnosis.hazards)
        sites = {id(event.site): event.site for event in diagnosis.events if event.site}
        shown = {sources.unit(frame) for site in sites.values() for frame in site.own_frames}
        is_clear = self.is_clear and not findings and not hazards
        changed = map(notes.changed_file, sorted(sources.changed_files))
        unchecked = [self.no_fix] if self.no_fix and self.fixes else []
        return Report(
            findings=tuple(findings),
            hazards=tuple(hazards),
            fixes=tuple(self.fixes),
            warning=self.warning,
            advice=None if pending or self.fixes else self._advice(),
            all_clear=self._all_clear() if is_clear else None,
            notes=(*self._rerun_notes, *self.notes, *changed, *unchecked),
            pending=pending,
            events=tuple(diagnosis.events),
            dropped_events=diagnosis.dropped_events,
            sources={source.file or source.label: source.text for source in shown},
        )

    def _all_clear(self) -> str:
        counts = self._tally["saved"], self._tally["written"]
        if self._backwards is None:
            return notes.all_clear(*counts)
        return gradients.all_clear(*counts, self._backwards, self._right_functions)

    def _advice(self) -> str | None:
        fault = self.first_fault
        advice = wording(fault.cause, fault.finding).advice if fault else None
        return " ".join(filter(None, [self.no_fix, advice])) or None


def _line(finding: Finding) -> object:
    blamed = finding.culprit or finding.written
    return blamed and blamed.place
