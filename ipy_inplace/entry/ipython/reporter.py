"""Run a diagnosis or a check, and show it under the cell as it grows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ipy_inplace.core.nonfinite import CaughtStops
from ipy_inplace.core.records import Finding
from ipy_inplace.diagnosis.errors import Recognised
from ipy_inplace.entry import latest
from ipy_inplace.entry.ipython.applier import Applier, Offer
from ipy_inplace.entry.ipython.history import CellHistory
from ipy_inplace.entry.ipython.settings import Settings
from ipy_inplace.entry.ipython.stop import StopButton
from ipy_inplace.report import Report
from ipy_inplace.run.cell_snapshot import CellRun

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from ipy_inplace.checks.suite import Checks
    from ipy_inplace.entry.ipython.output import ReportOutput
    from ipy_inplace.investigation.baseline import Baseline
    from ipy_inplace.investigation.session import Session
    from ipy_inplace.observe.tracker import Tracker


@dataclass(frozen=True)
class Subject:
    """A cell that has ended, and what is known of it."""

    run: CellRun
    error: Recognised | None
    tracker: Tracker | None = None
    checks: Checks | None = None
    """Under `%%gradcheck`."""


class Reporter:
    """Between reports it keeps texts and records, and none of the user's objects."""

    def __init__(
        self,
        shell: InteractiveShell,
        settings: Settings,
        history: CellHistory,
        applier: Applier,
        track_next: Callable[[Sequence[CellRun]], None],
    ) -> None:
        self._shell, self._settings, self._history = shell, settings, history
        self._applier, self._track_next = applier, track_next
        self._baseline: Baseline | None = None
        self._has_offered_check = False
        self._shown_hazards: set[object] = set()

    @property
    def in_notebook(self) -> bool:
        return hasattr(self._shell, "kernel")

    def new_output(self) -> ReportOutput:
        from ipy_inplace.entry.ipython.output import ReportOutput

        return ReportOutput(self._settings.widget, self.in_notebook, self._applier)

    def report(
        self, subject: Subject, budget: float, allow: Sequence[str], stop: StopButton
    ) -> None:
        from ipy_inplace.investigation.investigate import investigate

        output, history = self.new_output(), self._history.up_to(subject.run)
        session = self._session(history, budget, allow, output, stop)
        report, is_final = None, False
        try:
            # After a Stop that came before anything was known, the graph alone still tells much.
            for each in (session, replace(session, budget=0, fixes=False)):
                seen = subject.error, subject.tracker, subject.checks
                reports = investigate(
                    each,
                    *seen,
                    checked=subject.checks is not None,
                    ended_well=not subject.run.failed,
                )
                with contextlib.suppress(KeyboardInterrupt), contextlib.closing(reports):  # type: ignore[type-var]
                    while not is_final:
                        with stop.interruptible():
                            report, is_final = next(reports)
                        if not is_final:
                            latest.remember(report := replace(report, has_magics=True))
                            output.update(report)
                if report is not None:
                    break
            if is_final and report == Report():  # an error that was suspected is none of ours
                report = None
                output.withdraw()
                return
            report = report or Report()
            stopped = report.stopped or each is not session or not is_final
            report = replace(report, pending=None, stopped=stopped, has_magics=True)
            report = self._completed(report, subject)
            self._keep_baseline(report, history, subject)
        finally:
            if report is not None:
                output.finish(_remembered(report, subject))

    def report_caught_stops(self, stops: CaughtStops) -> None:
        from ipy_inplace.investigation.stopped import report_of_caught_stops

        latest.remember(report := replace(report_of_caught_stops(stops), has_magics=True))
        self.new_output().finish(report)

    def _session(
        self,
        history: Sequence[CellRun],
        budget: float,
        allow: Sequence[str],
        output: ReportOutput,
        stop: StopButton,
    ) -> Session:
        from ipy_inplace.investigation.session import Session

        def on_progress(prose: str) -> None:
            with stop.held():
                output.progress(prose)

        return Session(
            self._shell.user_ns,
            history,
            budget,
            fixes=self._settings.fixes,
            allowed=allow,
            on_progress=on_progress,
            track_next=self._track_next,
            can_revise=self.in_notebook,
        )

    def _completed(self, report: Report, subject: Subject) -> Report:
        if subject.error and report.fixes and not report.stopped:
            from ipy_inplace.apply.holdings import partial_gradients
            from ipy_inplace.diagnosis.failure import Failure

            names = partial_gradients(Failure(subject.error), self._shell.user_ns)
            report = replace(report, partial_gradients=names)
        if self._baseline and (mended := self._baseline.mended_files(report)):
            from ipy_inplace.display.wording import notes

            said = notes.mended_on_disk(mended)
            report = replace(report, advice=" ".join(filter(None, [said, report.advice])))
        return self._without_old_hazards(report, subject)

    def _without_old_hazards(self, report: Report, subject: Subject) -> Report:
        """A graph stays spoiled for as long as a variable holds it, but that is said once."""
        from ipy_inplace.display.wording import coverage

        def is_news(hazard: Finding) -> bool:
            if hazard.cause.has_one_line:  # it is about this run, wherever its line stands
                return True
            cells = [frame.cell for frame in hazard.culprit.stack[:1]] if hazard.culprit else []
            return subject.run.source.cell in cells or _place(hazard) not in self._shown_hazards

        hazards = tuple(filter(is_news, report.hazards))
        self._shown_hazards.update(map(_place, hazards))
        if report.findings or hazards[:1] == report.hazards[:1]:
            return replace(report, hazards=hazards)
        # The fix and the advice were for the first hazard.
        report = replace(report, hazards=hazards, fixes=(), advice=None)
        if hazards or subject.checks is None or subject.run.failed:
            return report
        gaps = coverage.not_checked(covered := subject.checks.coverage())
        others = tuple(note for note in report.notes if note not in gaps)
        return replace(report, all_clear=coverage.all_clear(covered), notes=others)

    def _keep_baseline(self, report: Report, history: Sequence[CellRun], subject: Subject) -> None:
        from ipy_inplace.investigation.baseline import Baseline

        causes = [finding.cause for finding in report.findings[:1]]
        # Silent faults in an edit of the failing cell are what a check is there to measure.
        is_workaround = self._baseline and self._baseline.is_failing_cell(subject.run.source)
        if causes and causes[0].can_be_rerun and (subject.error or not is_workaround):
            self._baseline = Baseline(history, report, self._baseline, bool(subject.error))
            self._has_offered_check = False

    def offer_check(self, run: CellRun, was_checked: bool) -> None:
        """After a cell that ended well. It costs nothing unless a failure is still open."""
        baseline = self._baseline
        if baseline is None or self._has_offered_check or not baseline.is_failing_cell(run.source):
            return
        from ipy_inplace.display.wording import checking

        cause = baseline.report.findings[0].cause
        if cause.has_one_line and not baseline.has_raised and was_checked:
            return  # the all-clear has said it, and the gradients were meant to change
        if was_checked and (shown := latest.last_report()) and shown.findings:
            return
        revisions = baseline.revisions(self._history.notebook())
        offered = {edit.source.strip() for fix in baseline.report.fixes for edit in fix.edits}
        is_own = any(revision.text.strip() not in offered for revision in revisions)
        if is_own and not self._applier.applied_number(baseline.report.fixes):
            self._has_offered_check = True
            self.new_output().aside(checking.offer_of_check(was_checked or baseline.has_raised))

    def check(self, budget: float, allow: Sequence[str], stop: StopButton) -> None:
        from ipy_inplace.display.wording import checking

        if (baseline := self._baseline) is None:
            print(checking.NO_FAILURE)
            return
        if not (revisions := baseline.revisions(self._history.notebook())):
            print(checking.no_edit(baseline.cell.label))
            return
        from ipy_inplace.investigation.check import check

        output = self.new_output()
        session = self._session(self._history.runs, budget, allow, output, stop)
        try:
            with stop.interruptible():
                report, fixes = check(session, baseline, revisions)
            # The user's own runs have dealt with the gradients that the failure left.
            self._applier.after_check = Offer(replace(baseline.report, partial_gradients=()), fixes)
            latest.remember(report := replace(report, has_magics=True))
        except KeyboardInterrupt:
            report = Report(stopped=True, is_check=True)
        output.finish(report)


def _remembered(report: Report, subject: Subject) -> Report:
    """Make it the latest report, unless that would hide a fault which was not looked for again."""
    from ipy_inplace.display.wording import notes

    earlier, checks = latest.last_report(), subject.checks
    faults = (*earlier.findings, *earlier.hazards) if earlier else ()
    is_idle = checks and not (checks.has_seen_training or report.findings or report.hazards)
    if is_idle and faults and faults[0].cause.has_one_line:
        return replace(report, notes=(*report.notes, notes.not_looked_for(faults[0])))
    latest.remember(report)
    return report


def _place(hazard: Finding) -> object:
    sites = filter(None, (hazard.saved, hazard.culprit))
    return tuple(frame.place for site in sites for frame in site.own_frames)
