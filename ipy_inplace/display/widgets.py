"""The trace table as an output, and the bound on what old tables keep in the kernel."""

from __future__ import annotations

from collections import deque
from typing import Any, Protocol

from ipy_inplace.core.records import ReportData
from ipy_inplace.display.button import Buttons
from ipy_inplace.display.table import completed

WHOLE_TRACES = 5
"""The latest tables keep their whole trace in the kernel, and older ones a few rows."""
OPEN_TABLES = 200
"""ipywidgets holds every widget until it is closed, even if no output shows it any more."""


class Table(Protocol):
    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The data and metadata of the output that shows the widget."""

    def release(self) -> None:
        """Lets go of the whole trace."""

    def show_buttons(self) -> None:
        """Brings the report's buttons up to date."""

    def close(self) -> None: ...


_tables: deque[Table] = deque()


def widget_output(
    report: ReportData, kind: str, report_id: str = "", kernel: Buttons | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data and metadata of a new table."""
    table = _new_table(completed(report), kind, report_id, kernel)
    _tables.append(table)
    if len(_tables) > WHOLE_TRACES:
        _tables[-WHOLE_TRACES - 1].release()
    if len(_tables) > OPEN_TABLES:
        _tables.popleft().close()
    data, metadata = table.bundle()
    # A viewer that runs no widget has the rows in the report itself.
    return data | {"text/plain": "", "text/html": "<span></span>"}, metadata


def refresh_buttons() -> None:
    for table in list(_tables):
        table.show_buttons()


def _new_table(report: ReportData, kind: str, report_id: str, kernel: Buttons | None) -> Table:
    if kind == "basic":
        from ipy_inplace.display.basic import BasicTable

        return BasicTable(report, kernel)
    from ipy_inplace.display.rich import RichTable

    return RichTable(report, report_id, kernel)
