"""The report as HTML. The templates escape everything that they are given."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jinja2

from ipy_inplace.core.records import Edit, Event, Handover, ReportData
from ipy_inplace.display import story, table
from ipy_inplace.display.button import UndoButton
from ipy_inplace.display.diff import changed_lines, text_to_copy
from ipy_inplace.display.highlight import highlight
from ipy_inplace.display.picture import Painter, explains_lead
from ipy_inplace.display.wording import applying, checking
from ipy_inplace.display.wording import picture as picture_words
from ipy_inplace.display.wording.prose import prose_parts

_STATIC_ROWS = 8
"""Rows of the trace that are kept as plain HTML, for where no widget runs."""
_MOST_BYTES = 70_000
"""The report's share of the 200 kB that it may add to a saved notebook."""
_MOST_COPIED = 12_000
_PLAIN_ROWS, _PLAIN_COLUMNS = 40, 20
_GLYPHS = {
    "non-finite": "✕",
    "no gradient": "○",
    "not stepped": "‖",
    "not moving": "=",
    "frozen": "/",
}


def render_html(report: ReportData, *, widget: str = "off", report_id: str = "") -> str:
    """A fragment. `widget` names the kind of table under it, which finds it by `report_id`."""
    for most in (12, 6, 3, 1):
        html = _render("report.html", report=report, widget=widget, most=most, report_id=report_id)
        if len(html.encode(errors="replace")) <= _MOST_BYTES:
            break
    return html


def render_aside(prose: str, undo: UndoButton | None = None) -> str:
    return _render("aside.html", sentence=prose, undo=undo)


def render_handover(handover: Handover) -> str:
    return _render("handover.html", handover=handover)


def render_page(report: ReportData) -> str:
    """A document that needs no other file, in the reader's light or dark scheme."""
    from pygments.formatters.html import HtmlFormatter

    light, dark = (
        "\n".join(HtmlFormatter(style=style).get_token_style_defs(".highlight"))
        for style in ("default", "github-dark")
    )
    shown = {"report": report, "widget": "off", "most": 100, "report_id": ""}
    return _render("page.html", has_cells=False, light=light, dark=dark, **shown)


def render_rows(events: Sequence[Event], caption: str = "") -> str:
    """Events as a plain table."""
    return _render("rows.html", events=events, caption=caption)


def render_picture(report: ReportData) -> str:
    """Return a small picture of the gradient norms, as a plain table."""
    picture = Painter(report.gradient_history).picture(_PLAIN_ROWS, _PLAIN_COLUMNS)
    cells = (cell for row in picture.rows for cell in row.cells if cell and cell.state == "trains")
    powers = [math.log10(cell.gradient_norm) for cell in cells if cell.gradient_norm]
    low, high = min(powers, default=0), max(powers, default=0)

    def shade(norm: float) -> float:
        return 0.15 + 0.85 * (math.log10(norm) - low) / max(high - low, 1)

    return _render(
        "picture.html",
        picture=picture,
        is_open=explains_lead(report),
        shade=shade,
        words=picture_words,
        glyphs=_GLYPHS,
    )


def static_rows(report: ReportData) -> tuple[list[Event], str]:
    """The rows that tell the most, and prose that says which they are."""
    report = table.completed(report)
    suspect, events = table.opening_suspect(report), table.opening_rows(report)
    rows = table.telling_rows(events, _STATIC_ROWS)
    subject = "Trace" if len(events) == len(report.events) else "Trace of this cell"
    if suspect:
        is_one = len(suspect.storages) == 1
        subject = f"Trace of the {'tensor and its' if is_one else 'tensors and their'} views"
    count = f"{len(rows)} of {len(events):,}" if len(rows) < len(events) else str(len(rows))
    return rows, f"{subject}: {count} event{'' if len(events) == 1 else 's'}"


def _copied_text(edit: Edit, report: ReportData) -> str | None:
    """Return what the Copy button may hold, which is saved with the notebook.

    None if that is huge, or has lines that the report does not show.
    """
    shown = report.sources.get(edit.label, {}).values()
    if not edit.file and any(s.strip() and s not in shown for s in edit.original.splitlines()):
        return None
    text = text_to_copy(edit)
    return text if len(text) <= _MOST_COPIED else None


def _render(template: str, has_cells: bool = True, **values: Any) -> str:
    return _environment(has_cells).get_template(template).render(values).strip()


@functools.cache
def _environment(has_cells: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["changed_lines"] = changed_lines
    environment.globals.update(
        applying=applying,
        checking=checking,
        story=story,
        table=table,
        cell_link=story.cell_link if has_cells else lambda _: None,
        copied_text=_copied_text,
        highlight=highlight,
        prose_parts=prose_parts,
        static_rows=static_rows,
    )
    return environment
