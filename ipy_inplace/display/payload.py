"""The trace, packed for the rich table. `static/trace.js` unpacks it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from typing import Any

from ipy_inplace.core.places import Frame
from ipy_inplace.core.records import Event, ReportData
from ipy_inplace.display import story, table
from ipy_inplace.display.markdown import render_markdown

_MOST_PREVIEW_BYTES = 30_000
_MOST_PREVIEW_ROWS = 2_000


def pack(report: ReportData, events: Sequence[Event], *, context: bool = True) -> bytes:
    """Compressed JSON with one list per column. `context` adds the sources and the stacks."""
    # By identity, since hashing a site means hashing its whole stack.
    sites = {id(event.site): event.site for event in events if event.site}
    site_numbers = {key: number for number, key in enumerate(sites)}
    frames: dict[Frame, int] = {}
    stacks = [
        [
            frames.setdefault(frame, len(frames))
            for frame in (site, *(site.stack if context else ()))
        ]
        for site in sites.values()
    ]
    columns = {name: [getattr(event, name) for event in events] for name in Event._fields}
    columns["site"] = [site_numbers.get(id(site)) for site in columns["site"]]
    payload = {
        "columns": columns,
        "sites": stacks,
        "frames": [_frame(frame) for frame in frames],
        "sources": report.sources if context else {},
        "suspects": table.suspects(report),
        "opensOn": table.guilty_storage(report),
        "total": len(report.events),
        "dropped": table.dropped_notice(report),
        "markdown": render_markdown(report),
    }
    return zlib.compress(json.dumps(payload, separators=(",", ":")).encode(), level=3)


def preview(report: ReportData) -> tuple[bytes, bool]:
    """What is small enough to be saved with the notebook, and whether that is everything."""
    if len(report.events) <= _MOST_PREVIEW_ROWS:
        packed = pack(report, report.events)
        if len(packed) <= _MOST_PREVIEW_BYTES:
            return packed, True
    events = table.history(report, table.guilty_storage(report))
    for most, context in ((500, True), (500, False), (20, False)):
        packed = pack(report, table.telling_rows(events, most), context=context)
        if len(packed) <= _MOST_PREVIEW_BYTES:
            break
    return packed, False


def _frame(frame: Frame) -> dict[str, Any]:
    return {
        "label": frame.label,
        "source": frame.source_label,
        "cell": frame.cell,
        "link": story.cell_link(frame.cell_id),
        "file": frame.file,
        "line": frame.line,
        "lineCount": frame.code.count("\n") + 1,
        "indent": frame.indent,
        "parts": story.excerpt(frame.split()),
        "function": frame.function,
        "library": frame.library,
    }
