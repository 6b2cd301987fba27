"""The default trace table. It filters, sorts and scrolls in the browser."""

from __future__ import annotations

import base64
import re
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from ipy_inplace.display.payload import pack, preview
from ipy_inplace.records import ReportData

_STATIC = files(__package__) / "static"


def _joined_module(*names: str) -> str:
    """anywidget loads one module from a blob, where an import of a sibling file cannot resolve."""
    source = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)
    return re.sub(r'^import .* from "\./.*\n', "", source, flags=re.MULTILINE)


class RichTable(anywidget.AnyWidget):
    """Keeps a preview in its state, which may be saved, and sends the whole trace as a message."""

    _esm = _joined_module("dom.js", "trace.js", "grid.js", "detail.js", "widget.js")
    _css = (_STATIC / "widget.css").read_text(encoding="utf-8")

    preview = traitlets.Unicode().tag(sync=True)
    complete = traitlets.Bool().tag(sync=True)

    def __init__(self, report: ReportData) -> None:
        packed, complete = preview(report)
        super().__init__(preview=base64.b64encode(packed).decode(), complete=complete)
        self._whole = None if complete else pack(report, report.events)
        # A reloaded page asks again.
        self.on_msg(lambda *_: self._send_whole())
        if not complete:
            # Unasked, because the kernel cannot answer while it runs the next cell.
            self._send_whole()

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._repr_mimebundle_() or ({}, {})

    def release(self) -> None:
        self._whole = None

    def _send_whole(self) -> None:
        self.send({"type": "trace"}, [self._whole] if self._whole else [])
