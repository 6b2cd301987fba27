"""A report in the making: each step of an investigation adds what it learnt."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import Diagnosis, folded
from ipy_inplace.diagnosis.fingerprint import MatchLevel
from ipy_inplace.diagnosis.reproduce import Reproduction
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.records import Finding, Fix, GradientError, quoted
from ipy_inplace.report import Report
from ipy_inplace.run.plans import Cells
from ipy_inplace.source.index import SourceIndex

_LIKENESS = {
    MatchLevel.SAME_VALUES: "it failed in the same way, with the same values",
    MatchLevel.SAME_GRAPH: "it failed with the same graph, but other values",
    MatchLevel.ALIKE: "it failed with the same operations; sizes, versions or repeats may differ",
}
_COUNTED = (("saved", "save"), ("written", "write"))
_TRACK_LIVE = (
    "Put `%%gradcheck` at the top of the cells from the forward pass on, and run them again."
)
_UNSEEN = (
    "Tracking does not see cells that ran without it, older threads, TorchScript, compiled code, "
    "C++ or, the first time, NumPy."
)


class ReportBuilder:
    def __init__(self, diagnosis: Diagnosis, sources: SourceIndex, tracker: Tracker | None) -> None:
        self.diagnosis = diagnosis
        self.fixes: list[Fix] = []
        self.has_tried_fixes = False
        self.notes = list(tracker.notes) if tracker else []
        self.obstacle = _UNSEEN if tracker else "Nothing was re-run; `%inplace replay` does that."
        self.sources = sources
        self._further: list[Finding] = []
        self._tally = tracker.tally if tracker else Counter()
        self._was_tracked = tracker is not None
        if tracker and tracker.own_error:
            self.notes.append(
                f"Some operations were not tracked: {quoted(repr(tracker.own_error))}."
            )

    def add_rerun(
        self, found: Reproduction | None, look_alikes: list[Fault], obstacle: str | None
    ) -> None:
        seen = self.diagnosis
        if found is None:
            self.obstacle = obstacle or self.obstacle
            self.notes += [self.obstacle] * seen.is_complete
            self._add_further(look_alikes)
            return
        self.obstacle = _UNSEEN
        is_silent = seen.faults[0].finding.kind == "silent"
        outcome = "the same save was spoiled" if is_silent else _LIKENESS[found.match]
        self.notes.append(f"Re-ran {found.plan.description} on a copy: {outcome}.")
        self.notes += [*found.notes, *_skipped(found)]
        self._add_further(found.other_paths)
        ours, theirs = seen.faults[0].finding, found.diagnosis.faults[0].finding
        if seen.is_complete:
            if ours.elements_changed is None and _line(ours) == _line(theirs):
                seen.faults[0].finding = replace(ours, elements_changed=theirs.elements_changed)
        elif theirs.written or not ours.written:
            first, *others = found.diagnosis.faults
            finding = replace(theirs, needed=ours.needed, backward=ours.backward)
            faults = [replace(first, finding=finding), *others]
            self.diagnosis = replace(found.diagnosis, faults=faults, hazards=seen.hazards)

    def _add_further(self, faults: list[Fault]) -> None:
        findings = folded([fault for fault in faults if fault.finding.written], self.sources)
        self._further += [replace(finding, latent=True, storage=None) for finding in findings]

    def add_gradient_errors(self, errors: list[GradientError] | None) -> None:
        if errors:
            first = self.diagnosis.faults[0]
            for fault in self.diagnosis.faults:
                if fault.finding.written == first.finding.written:
                    fault.finding = replace(fault.finding, wrong_gradients=tuple(errors))

    def add_fixes(self, fixes: list[Fix], uncovered: list[Finding], ran_out_of_time: bool) -> None:
        self.fixes, self.has_tried_fixes = fixes, not ran_out_of_time
        self._further += uncovered
        if ran_out_of_time:
            self.notes.append(
                "No fix could be checked in time; `%inplace replay --budget 120` allows more."
            )

    def report(self, pending: str | None = None) -> Report:
        diagnosis, sources = self.diagnosis, self.sources
        findings = folded(diagnosis.faults, sources)
        lines = set(map(_line, findings))
        findings += {_line(f): f for f in self._further[::-1] if _line(f) not in lines}.values()
        if findings and not (findings[0].written and findings[0].saved):
            findings[0] = replace(findings[0], unknown=self._unknown(findings[0]))
        hazards = folded(diagnosis.hazards, sources)
        sites = {id(event.site): event.site for event in diagnosis.events if event.site}
        units = {sources.unit(frame) for site in sites.values() for frame in site.own_frames}
        return Report(
            findings=tuple(findings),
            hazards=tuple(hazards),
            fixes=tuple(self.fixes),
            all_clear=None if findings or hazards else self._all_clear(),
            notes=(*self.notes, *_changed_files(sources)),
            pending=pending,
            events=tuple(diagnosis.events),
            dropped_events=diagnosis.dropped_events,
            sources={unit.file or unit.label: unit.text for unit in units},
        )

    def _unknown(self, finding: Finding) -> str:
        origin = "saved" if finding.kind in ("saved", "silent", "twice") else "made"
        missing = [
            name
            for name, site in (("wrote to", finding.written), (origin, finding.saved))
            if not site
        ]
        step = "" if self._was_tracked and not self.sources.cells else f" {_TRACK_LIVE}"
        return f"It is not known which line {' or '.join(missing)} it. {self.obstacle}{step}"

    def _all_clear(self) -> str:
        saves, writes = (_many(self._tally[event], noun) for event, noun in _COUNTED)
        return f"No in-place fault found in {saves} and {writes}."


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _line(finding: Finding) -> object:
    return finding.written and finding.written.place


def _skipped(found: Reproduction) -> list[str]:
    units = (
        [run.unit for run in found.plan.runs]
        if isinstance(found.plan, Cells)
        else [found.plan.unit]
    )
    lines = [f"{unit.label}:{line}" for unit in units for line in unit.plain.skipped]
    return [f"Shell commands and magics were skipped, at {', '.join(lines)}."] if lines else []


def _changed_files(sources: SourceIndex) -> list[str]:
    return [
        f"{quoted(name)} has changed since it was imported; its line numbers are the old ones."
        for name in sorted(sources.changed_files)
    ]
