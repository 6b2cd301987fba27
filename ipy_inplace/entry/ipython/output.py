"""One report's place under a cell, from the first status line to the trace table."""

from __future__ import annotations

import sys
import threading
import uuid
from dataclasses import replace
from typing import Any

from IPython.core.getipython import get_ipython

from ipy_inplace.core.records import Fix
from ipy_inplace.display import story
from ipy_inplace.display.button import Buttons, UndoButton
from ipy_inplace.display.picture import has_picture
from ipy_inplace.display.text import render_text, text_blocks
from ipy_inplace.display.widgets import refresh_buttons, widget_output
from ipy_inplace.display.wording import applying
from ipy_inplace.report import Report


class ReportOutput:
    """Shows a report as it grows.

    Make it before a re-run starts: it keeps the stream and the publisher that it finds, so that
    it still reaches the user while the re-run's own output is captured.
    """

    def __init__(self, widget: str, notebook: bool, kernel: Buttons | None = None) -> None:
        shell = get_ipython() if notebook else None
        self._target = _Notebook(shell.display_pub, widget, kernel) if shell else _Terminal()
        self._lock = threading.Lock()
        self._report = Report()
        self._finished = self._has_status = False

    def progress(self, prose: str) -> None:
        """Shows a status line until the next update. Any thread may call this."""
        with self._lock:
            if not self._finished:
                self._has_status = True
                self._target.show(replace(self._report, pending=prose))

    def update(self, report: Report) -> None:
        with self._lock:
            self._report = report
            self._target.show(report)

    def finish(self, report: Report) -> None:
        with self._lock:
            self._finished = True
            self._target.finish(replace(report, pending=None))
        refresh_buttons()

    def withdraw(self) -> None:
        """End without a report, and take the status line back."""
        with self._lock:
            self._finished = True
            if self._has_status:
                self._target.show(Report())

    def aside(self, prose: str) -> None:
        """One quiet line, in place of a report."""
        self._target.aside(prose)

    def offer_undo(self, fixes: tuple[Fix, ...], number: int) -> None:
        """One quiet line with a button, for where running a cell again has cleared its report."""
        if isinstance(self._target, _Notebook):
            self._target.offer_undo(Report(fixes=fixes, has_magics=True), number)


class _Notebook:
    def __init__(self, publisher: Any, widget: str, kernel: Buttons | None) -> None:
        self._publisher, self._kernel = publisher, kernel
        self._widget = widget
        self._display_id = uuid.uuid4().hex
        self._shown = False

    def show(self, report: Report, widget: str = "off") -> None:
        from ipy_inplace.display.html import render_html

        html = render_html(report, widget=widget, report_id=self._display_id)
        self._publisher.publish(
            {"text/plain": render_text(report), "text/html": html},
            metadata={},
            transient={"display_id": self._display_id},
            update=self._shown,
        )
        self._shown = True

    def finish(self, report: Report) -> None:
        has_content = report.events or has_picture(report) or story.can_apply(report)
        widget = self._widget if has_content else "off"
        self.show(report, widget)
        self._add_widget(report, widget)

    def _add_widget(self, report: Report, widget: str) -> None:
        """A second output: in one bundle, a widget without a kernel would hide the report."""
        if widget != "off":
            data, metadata = widget_output(report, widget, self._display_id, self._kernel)
            self._publisher.publish(data, metadata=metadata)

    def aside(self, prose: str, undo: UndoButton | None = None) -> None:
        from ipy_inplace.display.html import render_aside

        html = render_aside(prose, undo)
        self._publisher.publish({"text/plain": prose, "text/html": html}, metadata={})

    def offer_undo(self, report: Report, number: int) -> None:
        undo = UndoButton(report.fixes[number - 1], number, self._display_id)
        self.aside(applying.is_at_work(number), undo if self._widget == "rich" else None)
        self._add_widget(report, self._widget)


class _Terminal:
    """Prints each part of the report once. Only the status line can be taken back."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self._printed: set[str] = set()
        self._status = ""

    def show(self, report: Report) -> None:
        new = [block for block in text_blocks(report) if block not in self._printed]
        self._printed.update(new)
        text = ("\r\x1b[K" if self._status else "") + "".join(f"{block}\n" for block in new)
        self._status = (report.pending or "")[:79] if self._stream.isatty() else ""
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write((text + self._status).encode(encoding, "replace").decode(encoding))
        self._stream.flush()

    finish = show

    def aside(self, prose: str) -> None:
        print(prose, file=self._stream)
