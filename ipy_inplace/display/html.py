"""The report as HTML. The templates escape everything that they are given."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jinja2

from ipy_inplace.display import story, table
from ipy_inplace.display.diff import changed_lines, unified_diff
from ipy_inplace.display.highlight import highlight
from ipy_inplace.display.timeline import timeline
from ipy_inplace.records import Edit, Event, ReportData, prose_parts, source_label

_STATIC_ROWS = 8
"""Rows of the trace that are kept as plain HTML, for where no widget runs."""
_MOST_BYTES = 70_000
"""The report's share of the 200 kB that it may add to a saved notebook."""
_MOST_COPIED = 12_000


def render_html(report: ReportData, *, widget: str = "off") -> str:
    """A fragment. `widget` names the kind of trace table that is shown under it."""
    for most in (12, 6, 3, 1):
        html = _render("report.html", report=report, widget=widget, most=most)
        if len(html.encode(errors="replace")) <= _MOST_BYTES:
            break
    return html


def render_page(report: ReportData) -> str:
    """A document that needs no other file, in the reader's light or dark scheme."""
    from pygments.formatters.html import HtmlFormatter

    light, dark = (
        "\n".join(HtmlFormatter(style=style).get_token_style_defs(".highlight"))
        for style in ("default", "github-dark")
    )
    return _render("page.html", report=report, widget="off", most=100, light=light, dark=dark)


def render_rows(events: Sequence[Event], caption: str = "", *, folded: bool = False) -> str:
    """Events as a plain table."""
    return _render("rows.html", events=events, caption=caption, folded=folded)


def render_static_trace(report: ReportData) -> str:
    """What stands in for the widget in a static viewer."""
    return render_rows(*static_rows(report), folded=not (report.findings or report.hazards))


def static_rows(report: ReportData) -> tuple[list[Event], str]:
    """The rows that tell the most, and prose that says which they are."""
    storage = table.guilty_storage(report)
    events = table.history(report, storage)
    rows = table.telling_rows(events, _STATIC_ROWS)
    subject = "Trace" if storage is None else "Trace of the tensor and its views"
    count = f"{len(rows)} of {len(events):,}" if len(rows) < len(events) else str(len(rows))
    return rows, f"{subject}: {count} event{'s' * (len(events) != 1)}"


def _copied_text(edit: Edit) -> str | None:
    """What the Copy button gives: a cell to paste or a diff to apply, unless it is huge."""
    text = edit.source if edit.file is None else unified_diff(edit, source_label(None, edit.file))
    return text if len(text) <= _MOST_COPIED else None


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values).strip()


@functools.cache
def _environment() -> jinja2.Environment:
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
        story=story,
        table=table,
        copied_text=_copied_text,
        highlight=highlight,
        prose_parts=prose_parts,
        static_rows=static_rows,
        timeline=timeline,
        source_label=source_label,
    )
    return environment
