"""The default trace table. It filters, sorts and scrolls in the browser."""

from __future__ import annotations

import base64
import re
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from ipy_inplace.core.records import ReportData
from ipy_inplace.display.button import OnButton, reply
from ipy_inplace.display.diff import text_to_copy
from ipy_inplace.display.payload import pack, preview
from ipy_inplace.display.wording import applying

_STATIC = files(__package__) / "static"


def _joined_module(*names: str) -> str:
    """anywidget loads one module from a blob, where an import of a sibling file cannot resolve."""
    source = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)
    return re.sub(r'^import .* from "\./.*\n', "", source, flags=re.MULTILINE)


class RichTable(anywidget.AnyWidget):
    """Keeps a preview in its state, which may be saved, and sends the whole trace as a message.

    It also carries the clicks on the report's buttons, which are plain HTML, to the kernel.
    """

    _esm = _joined_module("dom.js", "trace.js", "grid.js", "detail.js", "apply.js", "widget.js")
    _css = (_STATIC / "widget.css").read_text(encoding="utf-8")

    preview = traitlets.Unicode().tag(sync=True)
    complete = traitlets.Bool().tag(sync=True)
    report_id = traitlets.Unicode().tag(sync=True)
    cell_ids = traitlets.List(traitlets.Unicode()).tag(sync=True)
    """The cells that the report's fixes edit."""
    unanswered = traitlets.Unicode(applying.UNANSWERED).tag(sync=True)

    def __init__(self, report: ReportData, report_id: str, on_button: OnButton | None) -> None:
        packed, complete = preview(report)
        super().__init__(
            preview=base64.b64encode(packed).decode(),
            complete=complete,
            report_id=report_id,
            cell_ids=sorted({e.cell_id for fix in report.fixes for e in fix.edits if e.cell_id}),
        )
        self._whole = None if complete else pack(report, report.events)
        self._fixes, self._on_button = report.fixes, on_button
        self.on_msg(lambda _, message, buffers: self._answer(message))
        if not complete:
            # Unasked, because the kernel cannot answer while it runs the next cell.
            self._send_whole()

    def _answer(self, message: dict[str, Any]) -> None:
        if message.get("type") == "trace":  # a reloaded page asks again
            self._send_whole()
        elif message.get("number") not in range(1, len(self._fixes) + 1):
            return
        elif "copy" in message:
            edit = self._fixes[message["number"] - 1].edits[message["copy"]]
            self.send({"id": message["id"], "copy": text_to_copy(edit)})
        elif self._on_button:
            asked = message["number"], message["undo"], message["texts"]
            self.send({"id": message["id"], **reply(self._on_button(self._fixes, *asked))})

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._repr_mimebundle_() or ({}, {})

    def release(self) -> None:
        self._whole = None

    def _send_whole(self) -> None:
        self.send({"type": "trace"}, [self._whole] if self._whole else [])
