"""A trace table of core ipywidgets, for front ends that cannot load anywidget."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import ipywidgets

from ipy_inplace.core.records import Event, GradientHistory, ReportData
from ipy_inplace.display import story, table
from ipy_inplace.display.button import Buttons
from ipy_inplace.display.html import render_handover, render_picture, render_rows
from ipy_inplace.display.picture import has_picture
from ipy_inplace.display.wording import applying

PAGE_ROWS = 15
_MOST_CHOICES = 200
_ALL = ""
_THIS_CELL = 0


class BasicTable:
    """Filters and pages in the kernel."""

    def __init__(self, report: ReportData, kernel: Buttons | None = None) -> None:
        self._report, self._kernel = replace(report, gradient_history=GradientHistory()), kernel
        self._total = len(report.events)
        self._suspects, self._notice = table.suspects(report), table.notice(report)
        names = Counter(event.tensor for event in report.events if event.tensor)
        labels = Counter(_source_label(event) for event in report.events if event.site)
        tensors: list[tuple[str, int | str]] = [
            *((suspect.label, number) for number, suspect in enumerate(self._suspects)),
            ("All tensors", _ALL),
            *((name[:60], name) for name in _commonest(names)),
        ]
        cells: list[tuple[str, int | str]] = [
            ("All cells", _ALL),
            ("This cell's run", _THIS_CELL),
            *((label, label) for label in _commonest(labels)),
        ]
        fitted = ipywidgets.Layout(width="auto")
        tensor, cell = (0, _ALL) if table.opening_suspect(report) else (_ALL, _THIS_CELL)
        self.tensor = ipywidgets.Dropdown(options=tensors, value=tensor, layout=fitted)
        self.cell = ipywidgets.Dropdown(options=cells, value=cell, layout=fitted)
        self.only_marked = ipywidgets.Checkbox(
            not _fits_one_page(table.opening_rows(report)),
            description="Conflicts only",
            indent=False,
            layout=fitted,
        )
        self.previous = ipywidgets.Button(description="Previous", layout=fitted)
        self.next = ipywidgets.Button(description="Next", layout=fitted)
        self.position = ipywidgets.Label()
        self.rows = ipywidgets.HTML()
        bar = ipywidgets.HBox(
            [self.tensor, self.cell, self.only_marked, self.previous, self.next, self.position],
            layout=ipywidgets.Layout(flex_flow="row wrap"),
        )
        self.apply = ipywidgets.Button(layout=ipywidgets.Layout(width="max-content"))
        self.outcome = ipywidgets.HTML()
        self.picture = ipywidgets.HTML(render_picture(report) if has_picture(report) else "")
        trace = ipywidgets.VBox([bar, self.rows])
        fold = ipywidgets.Accordion([trace])
        fold.set_title(0, "Trace")
        fold.selected_index = None
        parts = [self.picture] if self.picture.value else []
        if report.events:
            parts.append(fold if table.is_folded(report) else trace)
        if kernel and story.can_apply(report):
            self.show_buttons()
            self.apply.on_click(lambda _: self._on_apply(kernel))
            parts[:0] = [self.apply, self.outcome]
        self._box = ipywidgets.VBox(parts)
        self._widgets = [self._box, self.apply, self.outcome, self.picture, fold, trace]
        self._widgets += [*trace.children, *bar.children]
        for choice in (self.tensor, self.cell, self.only_marked):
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
            kept = table.excerpt(self._report, 500)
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
        storages = {event.storage for event in events if event.tensor == tensor} - {None}
        if isinstance(tensor, int):
            storages.update(self._suspects[tensor].storages)
        if cell == _THIS_CELL:
            events = tuple(event for event in events if table.is_of_this_cell(event, self._report))
        self._matching = [
            event
            for event in events
            if (tensor == _ALL or event.tensor == tensor or event.storage in storages)
            and (cell in (_ALL, _THIS_CELL) or _source_label(event) == cell)
            and (event.conflict or not self.only_marked.value)
        ]
        self._show(_page_of_conflict(self._matching))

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
        notice = f"{released} {self._notice}".strip()
        self.rows.value = render_rows(self._matching[self._start : end], notice)


def _page_of_conflict(events: list[Event]) -> int:
    """Return where the first page starts among those that have the most kinds of marked row."""
    pages: dict[int, set[str]] = {}
    for number, event in enumerate(events):
        if event.conflict:
            pages.setdefault(number - number % PAGE_ROWS, set()).add(event.event)
    return max(pages, key=lambda start: len(pages[start]), default=0)


def _fits_one_page(events: list[Event]) -> bool:
    """Whether one page shows the save, the write and the need together."""
    start = _page_of_conflict(events)
    on_page = {event.event for event in events[start : start + PAGE_ROWS] if event.conflict}
    return all(event.event in on_page for event in events if event.conflict)


def _source_label(event: Event) -> str | None:
    return event.site.source_label if event.site else None


def _commonest(counts: Counter[Any]) -> list[str]:
    return sorted(name for name, _ in counts.most_common(_MOST_CHOICES))
