"""A trace table of core ipywidgets, for front ends that cannot load anywidget."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import ipywidgets

from ipy_inplace.core.records import Event, ReportData
from ipy_inplace.display import story, table
from ipy_inplace.display.button import Buttons
from ipy_inplace.display.html import render_handover, render_rows
from ipy_inplace.display.wording import applying

PAGE_ROWS = 15
_MOST_CHOICES = 200
_ALL = ""


class BasicTable:
    """Filters and pages in the kernel."""

    def __init__(self, report: ReportData, kernel: Buttons | None = None) -> None:
        self._report, self._kernel = report, kernel
        self._total = len(report.events)
        self._guilty = table.guilty_storage(report)
        names = Counter(event.tensor for event in report.events if event.tensor)
        labels = Counter(_source_label(event) for event in report.events if event.site)
        tensors: list[tuple[str, int | str]] = [
            *table.suspects(report),
            ("All tensors", _ALL),
            *((name[:60], name) for name in _commonest(names)),
        ]
        cells = [("All cells", _ALL), *((label, label) for label in _commonest(labels))]
        fitted = ipywidgets.Layout(width="auto")
        opens_on = _ALL if self._guilty is None else self._guilty
        self.tensor = ipywidgets.Dropdown(options=tensors, value=opens_on, layout=fitted)
        self.cell = ipywidgets.Dropdown(options=cells, layout=fitted)
        self.previous = ipywidgets.Button(description="Previous", layout=fitted)
        self.next = ipywidgets.Button(description="Next", layout=fitted)
        self.position = ipywidgets.Label()
        self.rows = ipywidgets.HTML()
        bar = ipywidgets.HBox(
            [self.tensor, self.cell, self.previous, self.next, self.position],
            layout=ipywidgets.Layout(flex_flow="row wrap"),
        )
        self.apply = ipywidgets.Button(layout=ipywidgets.Layout(width="max-content"))
        self.outcome = ipywidgets.HTML()
        parts = [bar, self.rows] if report.events else []
        if kernel and story.can_apply(report):
            self.show_buttons()
            self.apply.on_click(lambda _: self._on_apply(kernel))
            parts[:0] = [self.apply, self.outcome]
        self._box = ipywidgets.VBox(parts)
        self._widgets = (self._box, bar, self.rows, self.apply, self.outcome, *bar.children)
        for choice in (self.tensor, self.cell):
            choice.observe(lambda _: self._filter(), "value")
        self.previous.on_click(lambda _: self._show(self._start - PAGE_ROWS))
        self.next.on_click(lambda _: self._show(self._start + PAGE_ROWS))
        self._filter()

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        # By hand, since ipywidgets 7 has no `_repr_mimebundle_`.
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}, {}

    def release(self) -> None:
        if self._total > 500:
            kept = table.telling_rows(table.history(self._report, self._guilty), 500)
            self._report = replace(self._report, events=tuple(kept), sources={})
            self._filter()

    def close(self) -> None:
        for widget in self._widgets:
            for part in (widget, widget.layout, getattr(widget, "style", widget)):
                part.close()

    def show_buttons(self) -> None:
        if self._kernel and (fixes := self._report.fixes):
            applied, is_latest = self._kernel.state(fixes)
            self.apply.description = applying.UNDO if applied else applying.button(fixes[0])
            self.apply.disabled = not (applied or is_latest)

    def _on_apply(self, kernel: Buttons) -> None:
        """Core widgets cannot reach the notebook's cells, so their new texts are shown."""
        is_undo = self.apply.description == applying.UNDO
        self.outcome.value = render_handover(kernel.click(self._report.fixes, 1, is_undo))

    def _filter(self) -> None:
        events, tensor, cell = self._report.events, self.tensor.value, self.cell.value
        # A name stands for every storage that went by it, and so for their views too.
        storages = {tensor} | {event.storage for event in events if event.tensor == tensor} - {None}
        self._matching = [
            event
            for event in events
            if (tensor == _ALL or event.tensor == tensor or event.storage in storages)
            and (cell == _ALL or _source_label(event) == cell)
        ]
        conflicts = [n for n, event in enumerate(self._matching) if event.conflict]
        last_conflict = conflicts[-1] if conflicts else 0
        self._show(last_conflict - last_conflict % PAGE_ROWS)

    def _show(self, start: int) -> None:
        count = len(self._matching)
        # A quick second click can arrive before the button is disabled.
        self._start = min(max(start, 0), max(count - 1, 0) // PAGE_ROWS * PAGE_ROWS)
        end = min(self._start + PAGE_ROWS, count)
        self.previous.disabled, self.next.disabled = self._start == 0, end == count
        self.position.value = f"{self._start + 1:,}–{end:,} of {count:,}" if count else "No rows"
        kept = len(self._report.events)
        released = (
            f"This older table keeps {kept:,} of {self._total:,} events."
            if kept < self._total
            else ""
        )
        notice = f"{released} {table.dropped_notice(self._report)}".strip()
        self.rows.value = render_rows(self._matching[self._start : end], notice)


def _source_label(event: Event) -> str | None:
    return event.site.source_label if event.site else None


def _commonest(counts: Counter[Any]) -> list[str]:
    return sorted(name for name, _ in counts.most_common(_MOST_CHOICES))
