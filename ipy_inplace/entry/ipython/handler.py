"""Follow each cell: note how it starts, track it if asked to, and report how it ends."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from IPython.core.error import UsageError

from ipy_inplace.core.own_errors import is_debugging, own_errors_as_one_line
from ipy_inplace.diagnosis.errors import Recognised, recognise
from ipy_inplace.entry.ipython import gradcheck
from ipy_inplace.entry.ipython.applier import Applier
from ipy_inplace.entry.ipython.history import CellHistory
from ipy_inplace.entry.ipython.reporter import Reporter, Subject
from ipy_inplace.entry.ipython.settings import Settings
from ipy_inplace.entry.ipython.stop import StopButton
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.bytecode import instructions_of, is_top_level
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from ipy_inplace.checks.suite import Checks
    from ipy_inplace.observe.tracker import Tracker
    from ipy_inplace.run.guard import Guard

Mode = Literal["on", "off", "watch"]


class Handler:
    """Receives IPython's events around each cell."""

    def __init__(self, shell: InteractiveShell, settings: Settings) -> None:
        self.mode: Mode = "on"
        self.history = CellHistory(shell)
        self.applier = Applier(shell.user_ns, self.history, lambda: bool(self._cells))
        self.reporter = Reporter(shell, settings, self.history, self.applier, self._track_next)
        self._shell, self._settings = shell, settings
        self._tracker: Tracker | None = None
        self._checks: Checks | None = None
        """Those of the latest checked cell."""
        self._guard: Guard | None = None
        self._guarding = contextlib.ExitStack()
        self._tracking = contextlib.ExitStack()
        self._cells: list[object] = []
        """The cells now running; `%%capture` and `%run` nest them."""
        self._run: CellRun | None = None
        self._check: str | None = None
        self._is_tracked = False
        self._error_before: BaseException | None = None
        self._hidden_error: BaseException | None = None
        """The last real error, while a mistyped magic or a hidden request has taken its place."""
        self._inner_error: BaseException | None = None
        self._failed_run: tuple[int, CellRun] | None = None
        self._to_track: list[Source] = []
        """Cells whose next run is tracked, since their failure could not be re-run."""

    def before_cell(self, info: Any) -> None:
        with self.applier.lock:
            self._cells.append(info)
        if len(self._cells) > 1:
            return
        self._check = gradcheck.requested(info.raw_cell)
        with own_errors_as_one_line("note how the cell starts"):
            self._run = self.history.begin(info)
        self._error_before = getattr(sys, "last_value", None)
        self._follow_passes()
        is_awaited = self._run is not None and self._is_awaited(self._run.source)
        if self._check or is_awaited or (self.mode == "watch" and not self._is_hidden(info)):
            with own_errors_as_one_line("track the cell"):
                self._start_tracking()

    def set_guard(self, is_on: bool) -> None:
        """The hooks on optimizers stay between cells, for training that goes on in a thread."""
        self._guarding.close()
        self._guard = None
        if is_on:
            from ipy_inplace.run.guard import Guard

            self._guard = Guard()
            self._guarding.enter_context(self._guard.steps())
            self._follow_passes()

    def _follow_passes(self) -> None:
        """This patches backward as tracking does, so the two have to end in order."""
        if self._guard and self._cells:
            with own_errors_as_one_line("follow backward calls for the guard"):
                self._tracking.enter_context(self._guard.passes())

    def _is_awaited(self, cell: Source) -> bool:
        def is_same(other: Source) -> bool:
            return other.text == cell.text or bool(cell.cell_id and other.cell_id == cell.cell_id)

        count = len(self._to_track)
        self._to_track = [other for other in self._to_track if not is_same(other)]
        return len(self._to_track) < count

    def _track_next(self, runs: Sequence[CellRun]) -> None:
        self._to_track = [run.source for run in runs]

    def _start_tracking(self) -> None:
        from ipy_inplace.observe.tracker import Tracker
        from ipy_inplace.observe.tracking import track

        self._tracker = self._tracker or Tracker(type(self._shell).run_code.__code__)
        cell = self._run.source.cell if self._run else None
        values, strict = bool(self._check), self._check == "strict"
        self._tracking.enter_context(track(self._tracker, cell, values=values, strict=strict))
        self._is_tracked = True
        if self._check:
            from ipy_inplace.checks.suite import Checks

            self._checks = Checks(self._tracker, earlier=self._checks)
            self._tracking.enter_context(self._checks.listening())

    def after_cell(self, result: Any) -> None:
        # A Stop this late has nothing left to end, and IPython would print it as our bug.
        try:  # noqa: SIM105
            self._after_cell(result)
        except KeyboardInterrupt:
            pass

    def _after_cell(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        # IPython sends no start for an empty cell, and none of the cell that loads us.
        if not self._cells or (result is not None and not result.info.raw_cell.strip()):
            return
        if len(self._cells) > 1:
            self._cells.pop()
            self._inner_error = error or self._inner_error
            return
        try:
            error, self._inner_error = error or self._inner_error or self._shown_error(), None
            if self._guard and not self._check:
                with own_errors_as_one_line("look for a NaN behind the error"):
                    self._guard.claim(error)
            stop, has_work = StopButton(), error is not None or self._is_tracked
            with stop.taken_over() if has_work else contextlib.nullcontext():
                self._end_cell(result, error, stop)
        finally:
            self._cells.clear()
            self._tracking.close()
            if self._checks:
                self._checks.close()

    def _end_cell(self, result: Any, error: BaseException | None, stop: StopButton) -> None:
        run, self._run = self._run, None
        was_tracked, self._is_tracked = self._is_tracked, False
        self._tracking.close()
        before, self._error_before = self._error_before, None
        is_aside = self._is_hidden(self._cells[0]) and not recognise(error)
        if error is not None:
            is_no_news = is_aside or isinstance(error, UsageError)
            self._hidden_error = (self._hidden_error or before) if is_no_news else None
        if run is None:
            return
        if is_aside:
            self.history.runs.remove(run)
            return
        number = getattr(result, "execution_count", None)
        if number and number != run.source.cell and result.info.store_history:
            run.source = replace(run.source, cell=number)
        run.note_cost()
        run.failed = error is not None
        try:
            with own_errors_as_one_line("finish its report"):
                self._conclude(run, error, was_tracked, stop)
        finally:
            run.release()

    def _is_hidden(self, info: Any) -> bool:
        """VS Code runs code of its own like this, as for its list of variables. That is no cell."""
        return not info.store_history and self.reporter.in_notebook

    def _shown_error(self) -> BaseException | None:
        """`%run`, `widgets.Output` and older `%%time` print an error without raising it."""
        error = getattr(sys, "last_value", None)
        return None if error is self._error_before else error

    def _conclude(
        self, run: CellRun, error: BaseException | None, was_tracked: bool, stop: StopButton
    ) -> None:
        recognised = recognise(error)
        if recognised:
            self._failed_run = id(recognised.outer), run
        tracker = self._tracker if was_tracked else None
        if tracker and tracker.own_error and is_debugging():
            raise tracker.own_error
        checked = bool(self._check and tracker)
        checks = self._checks if checked else None
        # After another error, there is no all-clear to give.
        has_faults = (tracker and tracker.has_faults) or (checks and checks.faulty)
        has_news = checked and (error is None or bool(has_faults))
        if has_news or (recognised and (self.mode != "off" or checked)):
            budget = self._settings.budget if self._settings.replay else 0
            subject = Subject(run, recognised, tracker, checks)
            self.reporter.report(subject, budget, self._settings.allow, stop)
        elif self._guard and (stops := self._guard.caught_stops):
            self.reporter.report_caught_stops(stops)
        cleared = self.applier.note_run(run.source)
        if cleared and not recognised and self.mode != "off":
            self.reporter.new_output().offer_undo(cleared.fixes, cleared.number)
        if error is None and self.mode != "off":
            self.reporter.offer_check(run, checked)

    def last_failure(self) -> tuple[CellRun, Recognised] | None:
        """The error that `%debug` would open, if it is ours. Only IPython keeps it alive."""
        recognised = recognise(self._hidden_error or getattr(sys, "last_value", None))
        if recognised is None:
            return None
        if self._failed_run and self._failed_run[0] == id(recognised.outer):
            return self._failed_run[1], recognised
        runs = [run for run in self.history.runs if run.first_node is None or run.failed]
        sources = SourceIndex([run.source for run in runs])
        for code, _ in instructions_of(recognised.outer.__traceback__):
            source, _ = sources.locate(code) or (None, None)
            if is_top_level(code) and source and source.cell:
                failed = next(run for run in runs if run.source is source)
                failed.failed = True
                return failed, recognised
        # `%run` leaves its cell out of the traceback.
        magics = [run for run in runs if "%run" in run.source.text or "%time" in run.source.text]
        return (magics[-1], recognised) if magics else None

    def replay(self, run: CellRun, error: Recognised, budget: float, allow: Sequence[str]) -> None:
        with self._own_work("finish its report") as stop:
            self.reporter.report(Subject(run, error), budget, allow, stop)

    def check(self, budget: float, allow: Sequence[str]) -> None:
        with self._own_work("check the edit") as stop:
            self.reporter.check(budget, allow, stop)

    @contextlib.contextmanager
    def _own_work(self, activity: str) -> Iterator[StopButton]:
        with StopButton().taken_over() as stop, own_errors_as_one_line(activity):
            self._tracking.close()  # a re-run is no part of the cell that asks for it
            self._is_tracked = False
            yield stop

    def stop(self) -> None:
        """End tracking, and let go of its log."""
        self._tracking.close()
        self._tracker, self._is_tracked, self._to_track = None, False, []
        self._checks = None
