"""A report in the making: each step of an investigation adds what it learnt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ipy_inplace.apply.plan import planned_fix
from ipy_inplace.core.coverage import Compared, Coverage, Gap, Limit
from ipy_inplace.core.nonfinite import Reached
from ipy_inplace.core.outcomes import Declined, Ending, Obstacle, OutOfTime
from ipy_inplace.core.records import Finding, Fix, GradientError
from ipy_inplace.core.remedies import Action
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import Diagnosis, folded
from ipy_inplace.display.wording import coverage, notes, remedies, verdicts
from ipy_inplace.display.wording.causes import wording
from ipy_inplace.display.wording.findings import explained
from ipy_inplace.fixes.proposal import Proposal
from ipy_inplace.investigation.session import Session
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.report import Report
from ipy_inplace.reproduce.reproducer import Reproducer
from ipy_inplace.reproduce.reproduction import Reproduction
from ipy_inplace.run.cells import Cells
from ipy_inplace.source.excerpts import excerpts
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import module_name


class ReportBuilder:
    """Starts from what the user's own run showed, and can give a report at any point."""

    def __init__(
        self,
        session: Session,
        diagnosis: Diagnosis,
        sources: SourceIndex,
        tracker: Tracker | None,
        covered: Sequence[Coverage],
        ended_well: bool,
    ) -> None:
        self.diagnosis = diagnosis
        self.fixes: list[Fix] = []
        self.obstacle: Obstacle | Ending = Obstacle.UNSEEN if tracker else Obstacle.NOT_RERUN
        """Why a line is unknown."""
        self.tracked_next: Sequence[int | None] = ()
        """The cells whose next run will be tracked."""
        self.warning: str | None = None
        self._session, self._sources, self._ended_well = session, sources, ended_well
        self._seen = diagnosis
        self._further: list[Finding] = []
        self._notes: list[str] = []
        self._rerun_notes: list[str] = []
        self._no_fix: list[str] = []
        tally = tracker.tally if tracker else Counter()
        self._covered = covered or [Compared(tally["saved"], tally["written"])]
        if Gap(Limit.UNWATCHED_GRAPH) in covered:
            self._notes.append(coverage.WATCH_THE_FORWARD_PASS)
        if tracker:
            self._notes += [notes.not_tracked(*missing) for missing in tracker.missing.items()]
            self._notes += [notes.tracking_error(tracker.own_error)] if tracker.own_error else []

    @property
    def first_fault(self) -> Fault | None:
        return next(iter([*self.diagnosis.faults, *self.diagnosis.hazards]), None)

    def use(self, found: Reproduction) -> None:
        """Fill in what the user's own run left unknown."""
        seen = self._seen
        self._note_rerun(found)
        ours, theirs = seen.faults[0].finding, found.diagnosis.faults[0].finding
        if seen.is_complete:
            if ours.elements_changed is None and _line(ours) == _line(theirs):
                seen.faults[0].finding = replace(ours, elements_changed=theirs.elements_changed)
        elif theirs.written or not ours.written:
            first, *others = found.diagnosis.faults
            finding = replace(theirs, needed=ours.needed, backward=ours.backward)
            faults = [replace(first, finding=finding), *others]
            self.diagnosis = replace(found.diagnosis, faults=faults, hazards=seen.hazards)

    def take(self, found: Reproduction) -> None:
        """Report a re-run's first fault in place of one that the user's run knew nothing of."""
        self._note_rerun(found)
        faults = [*found.diagnosis.faults, *self._seen.faults[1:]]
        self.diagnosis = replace(found.diagnosis, faults=faults, hazards=self._seen.hazards)

    def _note_rerun(self, found: Reproduction) -> None:
        runs = found.program.runs if isinstance(found.program, Cells) else ()
        skipped = [
            f"{run.source.label}:{line}" for run in runs for line in run.source.plain.skipped
        ]
        self._rerun_notes = [
            notes.rerun(found.program.extent, found.match, found.is_silent),
            *map(notes.deviation, found.deviations),
            *notes.skipped_magics(skipped),
        ]

    def note_no_match(self, reproducer: Reproducer) -> None:
        """Note that no re-run is known to have had the user's fault, and what they had instead."""
        self.obstacle, first = reproducer.obstacle, self.diagnosis.faults[0]
        if first.finding.written is None:
            first.finding = replace(first.finding, candidates=tuple(reproducer.candidates))
        if self.diagnosis.is_complete:
            self._notes.append(self._obstacle_in_words())
        findings = folded([fault for fault in reproducer.look_alikes if fault.finding.written])
        self.add_further(replace(finding, latent=True, storage=None) for finding in findings)

    def note_interrupt(self) -> None:
        self.obstacle = Obstacle.INTERRUPTED
        self._notes.append(notes.INTERRUPTED)

    def note_no_fix(self, tried: Sequence[Action], stopped_by: Declined | OutOfTime | None) -> None:
        session, titles = (
            self._session,
            list(dict.fromkeys(remedies.title([each]) for each in tried)),
        )
        self._no_fix = [verdicts.no_fix(titles, stopped_by, session.budget, session.has_magics)]

    def add_left_out(self, statements: Iterable[Declined]) -> None:
        self._notes += notes.left_out(statements)

    def set_fixes(self, proposals: Iterable[Proposal], graph_cells: Sequence[int | None]) -> None:
        self.fixes = [_fix(proposal, self._sources, graph_cells) for proposal in proposals]

    def add_further(self, findings: Iterable[Finding]) -> None:
        self._further += findings

    def add_gradient_errors(self, errors: list[GradientError]) -> None:
        if errors:
            first = self.diagnosis.faults[0]
            for fault in self.diagnosis.faults:
                if fault.finding.written == first.finding.written:
                    fault.finding = replace(fault.finding, wrong_gradients=tuple(errors))

    def report(self, is_searching: bool = False) -> Report:
        diagnosis, sources = self.diagnosis, self._sources
        findings = folded(diagnosis.faults)
        lines = set(map(_line, findings))
        findings += {_line(f): f for f in self._further[::-1] if _line(f) not in lines}.values()
        if findings and not diagnosis.is_complete:
            unknown = notes.unknown(findings[0], self._obstacle_in_words(), self._next_step())
            findings[0] = replace(findings[0], unknown=unknown)
        hazards = [*(f for f in findings if f.cause.is_minor), *folded(diagnosis.hazards)]
        findings = [finding for finding in findings if not finding.cause.is_minor]
        sites = {id(event.site): event.site for event in diagnosis.events if event.site}
        is_clear = self._ended_well and not findings and not hazards
        pending = notes.CHECKING_MORE_STEPS if self.fixes else notes.LOOKING_FOR_A_FIX
        changed = map(notes.changed_file, sorted(sources.changed_files))
        return Report(
            findings=tuple(map(explained, findings)),
            hazards=tuple(map(explained, hazards)),
            fixes=tuple(self.fixes),
            warning=self.warning,
            advice=None if is_searching or self.fixes else self._advice(),
            all_clear=coverage.all_clear(self._covered) if is_clear else None,
            notes=(
                *self._rerun_notes,
                *(() if is_clear else coverage.not_checked(self._covered)),
                *self._notes,
                *changed,
                *(self._no_fix if self.fixes else ()),
            ),
            pending=pending if is_searching else None,
            stopped=self.obstacle is Obstacle.INTERRUPTED,
            events=tuple(diagnosis.events),
            changed_files=tuple(sorted(sources.changed_files)),
            dropped_events=diagnosis.dropped_events,
            gradient_history=self._seen.history,
            sources=excerpts((site for site in sites.values() if not site.library), sources),
        )

    def _obstacle_in_words(self) -> str:
        is_changed = self.obstacle is Obstacle.UNSEEN and self._sources.changed_files
        obstacle = Obstacle.CHANGED_FILE if is_changed else self.obstacle
        return notes.obstacle(obstacle, self._session.budget, self._session.has_magics)

    def _next_step(self) -> str:
        if self._sources.changed_files:
            return notes.reload(map(module_name, sorted(self._sources.changed_files)))
        if self.tracked_next:
            return notes.run_again(self.tracked_next)
        cause = self.diagnosis.faults[0].cause
        is_stopped = getattr(cause, "reached", None) in (Reached.GUARD, Reached.NO_BACKWARD)
        has_weights = cause.can_be_rerun or is_stopped
        can_help = self._session.has_magics and has_weights
        return notes.TRACK_BY_HAND if can_help else ""

    def _advice(self) -> str | None:
        fault = self.first_fault
        advice = [wording(fault.cause, fault.finding).advice] if fault else []
        return " ".join([*self._no_fix, *advice]) or None


def _line(finding: Finding) -> object:
    return finding.blamed and finding.blamed.place


def _fix(proposal: Proposal, sources: SourceIndex, graph_cells: Sequence[int | None]) -> Fix:
    """Plan how a proposal is made in the user's cells and files, and put it into words."""
    steps, judgement = proposal.steps, proposal.judgement
    edits_setup = proposal.needed_setup or any(step.rebuilds for step in steps)
    fix = replace(
        planned_fix(proposal.edited, sources, graph_cells, edits_setup),
        title=remedies.title(proposal.actions),
        check=verdicts.check(judgement, proposal.changes_training),
    )
    if judgement and proposal.is_verified:
        return replace(fix, verdict="verified", comparison=judgement.comparison)
    changes = remedies.changes(proposal.actions)
    if proposal.drifts:
        changes.append(verdicts.OTHER_FORWARD)
    if judgement:
        changes += verdicts.measured(judgement.differences)
    return replace(
        fix,
        verdict="runs" if judgement else "untested",
        changes=" ".join(changes) or None,
        changes_training=proposal.changes_training,
    )
