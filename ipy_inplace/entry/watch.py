"""Tracking without IPython: the `watch()` context manager."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from ipy_inplace.core.causes import MissingPath
from ipy_inplace.core.nonfinite import EVIDENCE
from ipy_inplace.core.own_errors import own_errors_as_one_line
from ipy_inplace.diagnosis.errors import Recognised, recognise
from ipy_inplace.entry import latest
from ipy_inplace.report import Report
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.ownership import working_folder

if TYPE_CHECKING:
    from ipy_inplace.checks.suite import Checks
    from ipy_inplace.observe.tracker import Tracker
    from ipy_inplace.run.guard import Guard


@dataclass(frozen=True)
class Options:
    tracks: bool = True
    strict: bool = False
    gradients: bool = False
    fix: bool = False
    guard: bool = False
    budget: float = 30.0
    """Seconds for the re-runs."""
    allow: Sequence[str] = ()


class Watch:
    """See `watch`."""

    def __init__(
        self,
        options: Options,
        namespace: dict[str, Any] | None = None,
        script: CellRun | None = None,
        on_finding: Callable[[Report], None] | None = None,
    ) -> None:
        """`namespace` has the names of tensors, if the code around the block does not.

        `script` is the file that the block runs, which a re-run can then take from its start.
        `on_finding` hears of each finding while the block still runs.
        """
        self.report: Report | None = None
        """Set when the block is left, unless nothing was watched and nothing went wrong."""
        self._options, self._namespace, self._script = options, namespace, script
        self._on_finding, self._line = on_finding, 0
        self._is_running = False
        self._tracker: Tracker | None = None
        self._checks: Checks | None = None
        self._guard: Guard | None = None
        self._tracking = contextlib.ExitStack()

    def __enter__(self) -> Watch:
        if self._is_running:
            raise RuntimeError("this watch() is already running")
        self._is_running, self._line = True, sys._getframe(1).f_lineno
        if self._options.guard:
            from ipy_inplace.run.guard import Guard

            self._guard = Guard()
            self._tracking.enter_context(self._guard.steps())
            with own_errors_as_one_line("follow backward calls for the guard"):
                self._tracking.enter_context(self._guard.passes())
        if self._options.tracks:
            with own_errors_as_one_line("start tracking"):
                self._start_tracking()
        return self

    def _start_tracking(self) -> None:
        from ipy_inplace.checks.suite import Checks
        from ipy_inplace.investigation.so_far import FindingsSoFar
        from ipy_inplace.observe.tracker import Tracker
        from ipy_inplace.observe.tracking import track

        tracker = Tracker()
        self._tracking.enter_context(track(tracker, values=True, strict=self._options.strict))
        self._tracker, self._checks = tracker, Checks(tracker if self._options.gradients else None)
        self._tracking.enter_context(self._checks.listening())
        if self._on_finding:
            herald = FindingsSoFar(tracker, self._checks, self._namespace or {}, self._on_finding)
            self._tracking.enter_context(tracker.stream.listening(herald))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._guard and not self._options.gradients:
            with own_errors_as_one_line("look for a NaN behind the error"):
                self._guard.claim(error)
        self._tracking.close()
        try:
            with own_errors_as_one_line("write its report"):
                self._conclude(error, sys._getframe(1))
        finally:
            if self._checks:
                self._checks.close()
            self._is_running, self._tracker, self._checks, self._guard = False, None, None, None

    def _conclude(self, error: BaseException | None, caller: FrameType) -> None:
        options, recognised = self._options, recognise(error)
        is_unwanted = recognised and isinstance(recognised.cause, MissingPath) and options.tracks
        if is_unwanted and not options.gradients:
            recognised = None
        report = (
            self._investigated(recognised, error, caller) if recognised or self._tracker else None
        )
        if self._guard and not (report and (report.findings or report.hazards)):
            report = _report_of_guard(self._guard, report, has_failed=error is not None)
        if report is None or (not self._tracker and report == Report()):
            return
        self.report = replace(report, rank=process_rank())
        latest.remember(self.report)
        if error is not None and self.report.findings:
            error.add_note(f"\n{self.report}")
        if not self._script:
            print_diff(self.report, working_folder() or os.sep)

    def _investigated(
        self, recognised: Recognised | None, error: BaseException | None, caller: FrameType
    ) -> Report:
        from ipy_inplace.entry.ipython.history import runs_of_current_shell
        from ipy_inplace.investigation.investigate import investigate
        from ipy_inplace.investigation.session import Session

        options, tracker = self._options, self._tracker
        namespace = self._namespace or {**caller.f_globals, **caller.f_locals}
        session = Session(namespace, [self._script] if self._script else runs_of_current_shell())
        session = replace(session, allowed=options.allow)
        # Without tracking, only a re-run can tell the line.
        if options.fix or not tracker or (recognised and EVIDENCE in vars(recognised.error)):
            session = replace(session, budget=options.budget)
            if not self._script:
                session = replace(session, namespace=caller.f_globals, block=(caller, self._line))
        seen = recognised, tracker, self._checks
        *_, last = investigate(session, *seen, checked=bool(tracker), ended_well=error is None)
        return last.report


def _report_of_guard(guard: Guard, tracked: Report | None, has_failed: bool) -> Report | None:
    """For a run in which nothing else was found."""
    from ipy_inplace.display.wording import coverage

    if stops := guard.caught_stops:
        from ipy_inplace.investigation.stopped import report_of_caught_stops

        return report_of_caught_stops(stops)
    if tracked or has_failed:
        return tracked
    return Report(all_clear=coverage.guarded(guard.checked_steps))


def watch(
    *, strict: bool = False, gradients: bool = False, fix: bool = False, guard: bool = False
) -> Watch:
    """Track a block of code as `%%gradcheck` tracks a cell.

        with ipy_inplace.watch() as w:
            loss = model(x).sum()
            loss.backward()
        assert not w.report.findings

    An in-place error leaves the block with the report attached as a note. With `strict`, the
    write itself raises. With `fix`, the failing step is run again on a copy, to check fixes.
    With `gradients`, it runs all the checks of `%%gradcheck`.

    With `guard`, a step that would read a non-finite gradient raises `FloatingPointError`, and is
    run again on a copy to find the line. Nothing is tracked then, unless `strict` or `gradients`
    asks for it.
    """
    tracks = strict or gradients or not guard
    return Watch(Options(tracks, strict, gradients, fix, guard))


def print_diff(report: Report, folder: str | os.PathLike[str]) -> None:
    """The first fix for `git apply` in `folder`, if it was checked. One rank speaks for all."""
    from ipy_inplace.display.diff import diff_of_files

    fix = report.fixes[0] if report.fixes and not report.rank else None
    if fix and fix.verdict != "untested" and (diff := diff_of_files(fix, folder)):
        sys.stdout.flush()
        # Bytes, since git compares them. It skips the lines before the diff.
        with open(1, "wb", closefd=False) as output:
            output.write(f"\n# Fix ({fix.verdict}): {fix.title}\n".encode() + diff)


def process_rank() -> int | None:
    """From the launcher's variables, which outlast the process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() if distributed.get_world_size() > 1 else None
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return int(rank) if rank.isdigit() and size != "1" else None
