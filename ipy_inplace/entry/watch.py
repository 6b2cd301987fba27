"""Tracking without IPython: the `watch()` context manager."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from ipy_inplace.core.own_errors import own_errors_as_one_line
from ipy_inplace.diagnosis.errors import recognise
from ipy_inplace.entry import latest
from ipy_inplace.report import Report
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.ownership import working_folder

if TYPE_CHECKING:
    from ipy_inplace.checks.suite import Checks
    from ipy_inplace.observe.tracker import Tracker

BUDGET = 30.0
"""Seconds for the re-runs of `fix=True`."""


class Watch:
    """See `watch`."""

    def __init__(
        self,
        strict: bool = False,
        namespace: dict[str, Any] | None = None,
        *,
        gradients: bool = False,
        fix: bool = False,
        script: CellRun | None = None,
    ) -> None:
        """`namespace` has the names of tensors, if the code around the block does not.

        `script` is the file that the block runs, which a re-run can then take from its start.
        """
        self._fix, self._script, self._line = fix, script, 0
        self.report: Report | None = None
        """Set when the block is left."""
        self._namespace = namespace
        self._strict, self._gradients = strict, gradients
        self._tracker: Tracker | None = None
        self._checks: Checks | None = None
        self._tracking = contextlib.ExitStack()

    def __enter__(self) -> Watch:
        if self._tracker is not None:
            raise RuntimeError("this watch() is already running")
        self._line = sys._getframe(1).f_lineno
        with own_errors_as_one_line("start tracking"):
            from ipy_inplace.checks.suite import Checks
            from ipy_inplace.observe.tracker import Tracker
            from ipy_inplace.observe.tracking import track

            tracker = Tracker()
            self._tracking.enter_context(track(tracker, values=True, strict=self._strict))
            self._tracker, self._checks = tracker, Checks(tracker if self._gradients else None)
            self._tracking.enter_context(self._checks.listening())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._tracking.close()
        tracker, checks, self._tracker, self._checks = self._tracker, self._checks, None, None
        if tracker is not None and checks is not None:
            with own_errors_as_one_line("write its report"), contextlib.closing(checks):
                self._conclude(tracker, checks, error, sys._getframe(1))

    def _conclude(
        self, tracker: Tracker, checks: Checks, error: BaseException | None, caller: FrameType
    ) -> None:
        from ipy_inplace.entry.ipython.history import runs_of_current_shell
        from ipy_inplace.investigation.investigate import investigate
        from ipy_inplace.investigation.session import Session

        namespace = self._namespace or {**caller.f_globals, **caller.f_locals}
        recognised = recognise(error)
        if recognised and recognised.cause.needs_gradient_checks and not self._gradients:
            recognised = None
        session = Session(namespace, [self._script] if self._script else runs_of_current_shell())
        if self._fix and self._script:
            session = replace(session, budget=BUDGET)
        elif self._fix:
            session = replace(session, namespace=caller.f_globals, budget=BUDGET)
            session = replace(session, block=(caller, self._line))
        *_, (report, _) = investigate(
            session, recognised, tracker, checks, checked=True, ended_well=error is None
        )
        self.report = replace(report, rank=process_rank())
        latest.remember(self.report)
        if error is not None and self.report.findings:
            error.add_note(f"\n{self.report}")
        if not self._script:
            print_diff(self.report, working_folder() or os.sep)


def watch(*, strict: bool = False, gradients: bool = False, fix: bool = False) -> Watch:
    """Track a block of code as `%%gradcheck` tracks a cell.

        with ipy_inplace.watch() as w:
            loss = model(x).sum()
            loss.backward()
        assert not w.report.findings

    An in-place error leaves the block with the report attached as a note. With `strict`, the
    write itself raises. With `fix`, the failing step is run again on a copy, to check fixes.
    With `gradients`, it runs all the checks of `%%gradcheck`.
    """
    return Watch(strict, gradients=gradients, fix=fix)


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
