"""`%inplace apply` and `%inplace undo`, whether they are typed or come from a button."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ipy_inplace.core.own_errors import is_debugging
from ipy_inplace.core.records import Edit, Fix, Handover, ReportData, Screen
from ipy_inplace.entry import going_on, latest
from ipy_inplace.entry.ipython.history import CellHistory
from ipy_inplace.entry.ipython.stop import StopButton
from ipy_inplace.source.text import Source

if TYPE_CHECKING:
    from ipy_inplace.apply.change import Applied
    from ipy_inplace.display.button import ButtonState


@dataclass(frozen=True)
class Offer:
    """The fixes that can be applied now."""

    report: ReportData
    """The failure's, which its buttons know by its own fixes."""
    fixes: tuple[Fix, ...]
    """The same fixes, as edits of the present text."""


@dataclass
class AtWork:
    fixes: tuple[Fix, ...]
    """Those of its report."""
    number: int
    done: Applied
    report_cell: Source | None
    """The failing cell, until a run of it has cleared the report with its Undo button."""


class Applier:
    """Keeps the fixes that are at work, latest last."""

    def __init__(
        self, namespace: dict[str, Any], history: CellHistory, is_busy: Callable[[], bool]
    ) -> None:
        self.lock = threading.Lock()
        """Held while a button is answered, which a kernel may do on another thread."""
        self.after_check: Offer | None = None
        self._namespace, self._history, self._is_busy = namespace, history, is_busy
        self._at_work: list[AtWork] = []

    @property
    def offer(self) -> Offer | None:
        report = latest.last_report()
        if report is None:
            return None
        return self.after_check if report.is_check else Offer(report, report.fixes)

    def applied_number(self, fixes: Sequence[Fix]) -> int:
        return next((each.number for each in self._at_work if each.fixes is fixes), 0)

    def apply(self, offer: Offer, number: int, screen: Screen = ()) -> Handover:
        from ipy_inplace.apply.change import apply
        from ipy_inplace.apply.screen import shown_cell
        from ipy_inplace.display.wording import applying

        report, fix, runs = offer.report, offer.fixes[number - 1], self._history.runs
        if other := self.applied_number(report.fixes):
            return Handover(applying.already_applied(other), is_refusal=other != number)

        def work() -> Handover:
            done = apply(fix, report.findings or report.hazards, runs, self._namespace)
            left = done.next_run
            last = next((run.source for run in runs if run.source.cell in left.cells[-1:]), None)
            self._at_work.append(AtWork(report.fixes, number, done, last))
            if last and left.code:
                going_on.interrupted[last.label] = last
            shown = shown_cell(screen, last) if last else None
            steps = applying.next_step(left, fix.edits), applying.partial_gradients(report)
            return Handover(
                applying.applied(fix, number, len(done.switched), done.mended),
                code=left.code,
                after_cell_id=shown.id if shown else None,
                next_step=" ".join(filter(None, steps)),
            )

        return _attempt(work, fix.edits, screen)

    def undo(self, screen: Screen = ()) -> Handover:
        from ipy_inplace.display.wording import applying

        if not self._at_work:
            return Handover(applying.NOTHING_TO_UNDO)
        from ipy_inplace.apply.change import reverse, undo

        last = self._at_work[-1]

        def work() -> Handover:
            undo(last.done, self._history.runs, self._namespace)
            self._at_work.pop()
            return Handover(applying.undone(last.done.fix, last.number))

        return _attempt(work, [*map(reverse, last.done.fix.edits)], screen)

    def note_run(self, cell: Source) -> AtWork | None:
        """Note that a cell has run. Return the fix whose report that has cleared, if any."""
        if not (self._at_work or going_on.interrupted):
            return None
        from ipy_inplace.source.versions import is_same_cell

        for label, failed in list(going_on.interrupted.items()):
            if is_same_cell(failed, cell) and f'resumes("{label}")' not in cell.text:
                del going_on.interrupted[label]
        for last in self._at_work[-1:]:
            if last.report_cell and is_same_cell(last.report_cell, cell):
                last.report_cell = None
                return last
        return None

    def state(self, fixes: Sequence[Fix]) -> ButtonState:
        from ipy_inplace.display.button import ButtonState

        offer = self.offer
        return ButtonState(self.applied_number(fixes), bool(offer and offer.report.fixes is fixes))

    def click(
        self, fixes: Sequence[Fix], number: int, is_undo: bool, screen: Screen = ()
    ) -> Handover:
        from ipy_inplace.display.wording import applying

        with self.lock:
            if self._is_busy():
                return Handover(applying.BUSY)
            if is_undo:
                if not self.applied_number(fixes):
                    return Handover(applying.NOT_APPLIED)
                is_last = self._at_work[-1].fixes is fixes
                return self.undo(screen) if is_last else Handover(applying.LATER_FIX_FIRST)
            if (offer := self.offer) is None or offer.report.fixes is not fixes:
                return Handover(applying.OLD_REPORT)
            return self.apply(offer, number, screen)


def _attempt(work: Callable[[], Handover], edits: Sequence[Edit], screen: Screen) -> Handover:
    """Do the work, unless the user has typed in one of the cells. Add the cells' new texts."""
    from ipy_inplace.apply.change import NotApplied
    from ipy_inplace.apply.screen import placed
    from ipy_inplace.display.widgets import refresh_buttons
    from ipy_inplace.display.wording import applying

    of_cells = []
    try:
        for edit in edits:
            if (found := placed(edit, screen)) is None:
                raise NotApplied(edit)
            if not edit.file and edit.source != edit.original:
                of_cells.append(replace(found, older=()))
        with StopButton().taken_over():
            handover = work()
    except NotApplied as refusal:
        edit, error = refusal.edit, refusal.write_error
        said = applying.cannot_write(edit, error) if error else applying.has_changed(edit)
        return Handover(said, is_refusal=True)
    except Exception as error:
        if is_debugging():
            raise
        return Handover(applying.failed(error), is_refusal=True)
    refresh_buttons()
    return replace(handover, edits=tuple(of_cells))
