"""Gather the faults of one run, and fold them into findings."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from ipy_inplace.core.causes import MissingPath, Overwrite, SecondBackward
from ipy_inplace.core.nonfinite import Nonfinite
from ipy_inplace.core.records import Event, Evidence, Finding, GradientHistory, TensorInfo
from ipy_inplace.diagnosis import causes, refused, silent, stale, trace
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.tracker import OverwriteError, Tracker
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.torch_api.tensors import unobserved


class Conclusions(NamedTuple):
    faults: list[Fault]
    hazards: list[Fault]
    history: GradientHistory
    piles: Collection[str] = ()
    """The variables that have been reported to keep old graphs, which are bound to go stale."""


class GradientChecks(Protocol):
    """What the checks of a run, in `checks/`, add to its diagnosis."""

    def fault_of_missing_path(self, context: DiagnosisContext, failure: Failure) -> Fault: ...

    def conclusions(self, context: DiagnosisContext, has_failed: bool) -> Conclusions: ...


@dataclass
class Diagnosis:
    """Plain data, like a report."""

    faults: list[Fault]
    hazards: list[Fault] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    dropped_events: int = 0
    history: GradientHistory = field(default_factory=GradientHistory)

    @property
    def is_complete(self) -> bool:
        """Whether both lines of the first fault are known."""
        return bool(self.faults and self.faults[0].is_complete)


def diagnose(
    failure: Failure | None,
    sources: SourceIndex,
    namespace: Mapping[str, object],
    cell: int | None,
    tracker: Tracker | None,
    checks: GradientChecks,
    evidence: Evidence,
    *,
    with_trace: bool = True,
    with_hazards: bool = False,
    ended_well: bool = True,
) -> Diagnosis:
    with unobserved():
        scopes = [namespace, *(failure.own_locals if failure else ())]
        context = DiagnosisContext(sources, scopes, tracker, evidence, cell, ended_well)
        faults = _faults_of(context, failure, checks) if failure else []
        faults += silent.silent_faults(context)
        hazards = stale.hazards(context) if with_hazards else []
        if (
            failure
            and failure.call
            and not failure.is_nested
            and (calls := context.backwards_since(0))
        ):
            for fault in faults:
                fault.backward_call = context.site(calls[-1])
        checked, doubts, history, piles = checks.conclusions(
            context, has_failed=failure is not None
        )
        if faults and isinstance(faults[0].cause, Nonfinite):  # our own stop, which was checked
            seen = [each for each in checked + doubts if isinstance(each.cause, Nonfinite)]
            faults[:1] = seen or faults[:1]
            checked, doubts = ([f for f in each if f not in seen] for each in (checked, doubts))
        items = tuple(f"{holder}[" for holder in piles)
        hazards = [h for h in hazards if not (h.finding.held_by or "").startswith(items)]
        faults, hazards = faults + checked, (doubts if with_hazards else []) + hazards
        for fault in (*faults, *hazards):
            if isinstance(fault.cause, Overwrite):
                fault.cause = causes.cause_of_overwrite(fault, sources)
        known = {_cause_key(fault) for fault in faults}
        diagnosis = Diagnosis(faults, [h for h in hazards if _cause_key(h) not in known])
        diagnosis.history = history
        if tracker and with_trace:
            everything = [*faults, *diagnosis.hazards]
            diagnosis.events, diagnosis.dropped_events = trace.events(context, everything, failure)
        return diagnosis


def _faults_of(context: DiagnosisContext, failure: Failure, checks: GradientChecks) -> list[Fault]:
    if isinstance(failure.error, OverwriteError):
        return [silent.fault_of_strict_stop(context, failure.error.save)]
    if isinstance(failure.cause, Nonfinite):
        return [Fault(replace(context.blank_finding(failure), tensor=TensorInfo("the gradient")))]
    if isinstance(failure.cause, Overwrite):
        return stale.faults_of_failure(context, failure)
    if isinstance(failure.cause, MissingPath):
        return [checks.fault_of_missing_path(context, failure)]
    if isinstance(failure.cause, SecondBackward):
        return [refused.fault_of_second_backward(context, failure)]
    return [refused.fault_of_refusal(context, failure)]


def _cause_key(fault: Fault) -> object:
    finding = fault.finding
    written = finding.written
    return (finding.cause.family, written.place) if written else (finding.tensor, finding.saved)


def folded(faults: Sequence[Fault]) -> list[Finding]:
    """Return one finding for each writing line."""
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        groups.setdefault(_cause_key(fault), []).append(fault)
    findings = []
    for first, *rest in groups.values():
        found = [fault.finding for fault in (first, *rest)]
        saves = {finding.saved.place: finding.saved for finding in found if finding.saved}
        saves.pop(first.finding.saved.place if first.finding.saved else None, None)  # type: ignore[arg-type]
        wrong = {error.name: error for finding in found for error in finding.wrong_gradients}
        merged = replace(
            first.finding,
            culprit=first.finding.blamed,
            written=None if first.cause.has_one_line else first.finding.written,
            count=sum(finding.count for finding in found),
            also_saved=tuple(saves.values()),
            wrong_gradients=tuple(wrong.values()),
            elements_changed=any(f.elements_changed for f in found) or found[0].elements_changed,
        )
        findings.append(merged)
    return findings
