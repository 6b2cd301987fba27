"""The default widget: the trace table and the heat map, which both work in the browser."""

from __future__ import annotations

import base64
import re
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from ipy_inplace.core.records import ReportData, ShownCell
from ipy_inplace.display.button import Buttons, reply
from ipy_inplace.display.diff import text_to_copy
from ipy_inplace.display.payload import payloads
from ipy_inplace.display.wording import applying

_STATIC = files(__package__) / "static"


def _joined(*names: str) -> str:
    """Return the files as one text, without indents, since it is saved with each report.

    anywidget loads one module from a blob, where an import of a sibling file cannot resolve.
    """
    source = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)
    return re.sub(r'^import .* from "\./.*\n|^ +', "", source, flags=re.MULTILINE)


class RichTable(anywidget.AnyWidget):
    """Keeps a preview in its state, which may be saved, and sends the whole trace as a message.

    It also carries the clicks on the report's buttons, which are plain HTML, to the kernel.
    """

    _esm = _joined(
        "dom.js",
        "trace.js",
        "grid.js",
        "detail.js",
        "scale.js",
        "heatmap.js",
        "apply.js",
        "widget.js",
    )
    _css = _joined("widget.css", "heatmap.css")

    preview = traitlets.Unicode().tag(sync=True)
    complete = traitlets.Bool().tag(sync=True)
    report_id = traitlets.Unicode().tag(sync=True)
    buttons = traitlets.Dict().tag(sync=True)
    """A `ButtonState`. A page that is loaded again gets it from the kernel."""
    unanswered = traitlets.Unicode(applying.UNANSWERED).tag(sync=True)

    def __init__(self, report: ReportData, report_id: str, kernel: Buttons | None) -> None:
        preview, whole = payloads(report)
        complete = whole is None
        super().__init__(
            preview=base64.b64encode(preview).decode(),
            complete=complete,
            report_id=report_id,
        )
        self._whole = whole
        self._fixes, self._kernel = report.fixes, kernel
        self.show_buttons()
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
        elif self._kernel:
            screen = [ShownCell(*cell) for cell in message["screen"]]
            handover = self._kernel.click(self._fixes, message["number"], message["undo"], screen)
            self.send({"id": message["id"], **reply(handover)})

    def show_buttons(self) -> None:
        if self._kernel:
            self.buttons = self._kernel.state(self._fixes)._asdict()

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._repr_mimebundle_() or ({}, {})

    def release(self) -> None:
        self._whole = None

    def _send_whole(self) -> None:
        self.send({"type": "trace"}, [self._whole] if self._whole else [])
