"""The trace table as an output, and the bound on what old tables keep in the kernel."""

from __future__ import annotations

from typing import Any

from ipy_inplace.display.html import render_static_trace, static_rows
from ipy_inplace.report import Report


def widget_bundle(report: Report, kind: str) -> dict[str, Any]:
    return {"text/plain": static_rows(report)[1], "text/html": render_static_trace(report)}
