"""`%inplace apply` and `%inplace undo`, whether they are typed or come from a button."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ipy_inplace.core.own_errors import is_debugging
from ipy_inplace.core.records import Edit, Fix, Handover, ReportData
from ipy_inplace.entry import latest
from ipy_inplace.entry.ipython.history import CellHistory
from ipy_inplace.entry.ipython.stop import StopButton

if TYPE_CHECKING:
    from ipy_inplace.apply.change import Applied

Texts = Mapping[str, str]
"""What the editor shows, by cell id."""


class Applier:
    """Keeps the fixes that are at work, latest last."""

    def __init__(
        self, namespace: dict[str, Any], history: CellHistory, is_busy: Callable[[], bool]
    ) -> None:
        self.lock = threading.Lock()
        """Held while a button is answered, which a kernel may do on another thread."""
        self._namespace, self._history, self._is_busy = namespace, history, is_busy
        self._applied: list[tuple[int, Applied]] = []

    def is_applied(self, report: ReportData) -> bool:
        return self._number_in(report.fixes) is not None

    def _number_in(self, fixes: Sequence[Fix]) -> int | None:
        return next((n for n, each in self._applied if any(each.fix is f for f in fixes)), None)

    def apply(self, report: ReportData, number: int, texts: Texts | None = None) -> Handover:
        from ipy_inplace.apply.change import apply
        from ipy_inplace.display.wording import applying

        fix = report.fixes[number - 1]
        if report.is_check:
            return Handover(applying.IS_CHECK)
        if other := self._number_in(report.fixes):
            return Handover(applying.already_applied(other))

        def work() -> Handover:
            runs = self._history.runs
            done = apply(fix, report.findings or report.hazards, runs, self._namespace)
            self._applied.append((number, done))
            left, edits = done.next_run, _of_cells(fix.edits)
            last = (run.source.cell_id for run in runs if run.source.cell in left.cells[-1:])
            steps = applying.next_step(left, edits), applying.partial_gradients(report)
            return Handover(
                applying.applied(fix, number, len(done.switched)),
                is_done=True,
                edits=edits,
                code=left.code,
                after_cell_id=next(last, None),
                next_step=" ".join(filter(None, steps)),
            )

        return _attempt(work, fix.edits, texts)

    def undo(self, texts: Texts | None = None) -> Handover:
        from ipy_inplace.display.wording import applying

        if not self._applied:
            return Handover(applying.NOTHING_TO_UNDO)
        from ipy_inplace.apply.change import reverse, undo

        number, done = self._applied[-1]
        edits = [*map(reverse, done.fix.edits)]

        def work() -> Handover:
            undo(done, self._history.runs, self._namespace)
            self._applied.pop()
            return Handover(applying.undone(done.fix, number), is_done=True, edits=_of_cells(edits))

        return _attempt(work, edits, texts)

    def on_button(
        self, fixes: Sequence[Fix], number: int, is_undo: bool, texts: Texts | None
    ) -> Handover:
        """`fixes` are those of the report that the button is in."""
        from ipy_inplace.display.wording import applying

        with self.lock:
            if self._is_busy():
                return Handover(applying.BUSY)
            if is_undo:
                if self._number_in(fixes) is None:
                    return Handover(applying.NOT_APPLIED, is_done=True)
                is_last = any(self._applied[-1][1].fix is fix for fix in fixes)
                return self.undo(texts) if is_last else Handover(applying.OLD_REPORT)
            report = latest.last_report()
            if report is None or report.fixes is not fixes:
                return Handover(applying.OLD_REPORT)
            return self.apply(report, number, texts)


def _of_cells(edits: Sequence[Edit]) -> tuple[Edit, ...]:
    return tuple(replace(e, older=()) for e in edits if not e.file and e.source != e.original)


def _attempt(work: Callable[[], Handover], edits: Sequence[Edit], texts: Texts | None) -> Handover:
    from ipy_inplace.apply.change import NotApplied
    from ipy_inplace.display.wording import applying

    for edit in edits:
        shown = (texts or {}).get(edit.cell_id or "", edit.original)
        if shown not in (edit.original, edit.source):
            return Handover(applying.has_changed(edit))
    try:
        with StopButton().taken_over():
            return work()
    except NotApplied as refusal:
        if refusal.write_error:
            return Handover(applying.cannot_write(refusal.edit, refusal.write_error))
        return Handover(applying.has_changed(refusal.edit))
    except Exception as error:
        if is_debugging():
            raise
        return Handover(applying.failed(error))
