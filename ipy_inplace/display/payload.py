"""The trace and the picture, packed for the rich widget. `static/trace.js` unpacks them."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

from ipy_inplace.core.places import Frame
from ipy_inplace.core.records import Event, ReportData
from ipy_inplace.display import story, table
from ipy_inplace.display.markdown import render_markdown
from ipy_inplace.display.picture import STATES, Painter, Picture, explains_lead, has_picture
from ipy_inplace.display.wording import picture as words

Json = dict[str, Any]

_MOST_TRACE_BYTES = 26_000
_MOST_PREVIEW_ROWS = 2_000
_MOST_PICTURE_BYTES = 14_000
"""With the trace, the script and the report's HTML, it stays within 200 kB of a notebook."""
_MOST_PICTURE_CELLS = 8_000
_FEWEST_ROWS, _FEWEST_COLUMNS = 40, 20


def pack(
    report: ReportData,
    events: Sequence[Event],
    picture: Json | None = None,
    *,
    context: bool = True,
) -> bytes:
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
    columns["is_earlier"] = [not table.is_of_this_cell(event, report) for event in events]
    present = set(columns["storage"])
    payload = {
        "columns": columns,
        "sites": stacks,
        "frames": [_frame(frame) for frame in frames],
        "sources": report.sources if context else {},
        "suspects": [
            {"label": label, "storages": sorted(storages & present)}
            for label, storages in table.suspects(report)
        ],
        "opensOnSuspect": table.opening_suspect(report) is not None,
        "total": len(report.events),
        "notice": table.notice(report),
        "markdown": render_markdown(report),
        "isFolded": table.is_folded(report),
        "picture": picture,
    }
    return _packed(payload)


def payloads(report: ReportData) -> tuple[bytes, bytes | None]:
    """Return what is small enough to be saved with the notebook, and the whole if that is more."""
    events, context = _saved_events(report)
    picture, saved_picture = _pictures(report) if has_picture(report) else (None, None)
    preview = pack(report, events, saved_picture, context=context)
    is_whole = context and len(events) == len(report.events) and saved_picture is picture
    return preview, None if is_whole else pack(report, report.events, picture)


def _saved_events(report: ReportData) -> tuple[Sequence[Event], bool]:
    """Return the events that the preview has room for, and whether their context fits too."""
    is_short = len(report.events) <= _MOST_PREVIEW_ROWS
    if is_short and len(pack(report, report.events)) <= _MOST_TRACE_BYTES:
        return report.events, True
    for most, context in ((500, True), (500, False), (20, False)):
        events = table.excerpt(report, most)
        if len(pack(report, events, context=context)) <= _MOST_TRACE_BYTES:
            break
    return events, context


def _pictures(report: ReportData) -> tuple[Json, Json]:
    """Return the whole picture, and the finest one that the preview has room for."""
    painter, is_open = Painter(report.gradient_history), explains_lead(report)
    picture = painter.picture()
    whole = saved = _picture(picture) | {"isOpen": is_open}
    rows, columns = len(picture.rows), len(picture.columns)
    while rows * columns > _MOST_PICTURE_CELLS or len(_packed(saved)) > _MOST_PICTURE_BYTES:
        if columns > _FEWEST_COLUMNS:
            columns = max(columns // 2, _FEWEST_COLUMNS)
        elif rows > _FEWEST_ROWS:
            rows = max(rows // 2, _FEWEST_ROWS)
        else:
            break
        if rows * columns <= _MOST_PICTURE_CELLS:
            saved = whole | _picture(painter.picture(rows, columns)) | {"isCoarse": True}
    return whole, saved


def _picture(picture: Picture) -> Json:
    rows = [
        {
            "module": row.module,
            "name": row.name,
            "members": row.members,
            "troubles": words.troubles(row, picture),
            "states": [cell and STATES.index(cell.state) for cell in row.cells],
            "norms": [cell and _number(cell.gradient_norm) for cell in row.cells],
            "ratios": [cell and _number(cell.update_ratio) for cell in row.cells],
        }
        for row in picture.rows
    ]
    texts = {"summary": words.summary(picture), "notice": words.notice(picture)}
    return {"states": STATES, "columns": picture.columns, "rows": rows, **texts}


def _number(value: float | None) -> float | str | None:
    """Return four digits of it. JSON has no infinity and no NaN, so those become text."""
    if value is None:
        return None
    rounded = float(f"{value:.4g}")
    return rounded if math.isfinite(rounded) else str(abs(rounded))


def _packed(payload: Json) -> bytes:
    return zlib.compress(json.dumps(payload, separators=(",", ":")).encode(), level=3)


def _frame(frame: Frame) -> Json:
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
