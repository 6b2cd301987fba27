"""The report. Its fields and its records are described in core/records.py."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from ipy_inplace.core.records import Edit, Finding, ReportData

if TYPE_CHECKING:
    import pandas

FORMAT = 1
_PLAIN_FIELDS = (
    "warning",
    "advice",
    "all_clear",
    "notes",
    "dropped_events",
    "rank",
    "partial_gradients",
    "stopped",
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(ReportData):
    """The outcome of one investigation: plain data that holds no tensor, frame or graph.

    The renderers are imported on first use, since loading the extension has to be quick.
    """

    @property
    def trace(self) -> pandas.DataFrame:
        """One row per event."""
        from ipy_inplace.display.table import to_frame

        return to_frame(self)

    @property
    def gradients(self) -> pandas.DataFrame:
        """One row per step and parameter, from a run with the gradient checks."""
        from ipy_inplace.display.table import gradients_frame

        return gradients_frame(self.gradient_history)

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the trace and the gradients, as plain JSON."""
        records = {
            "format": FORMAT,
            "findings": [*map(_finding_as_dict, self.findings)],
            "hazards": [*map(_finding_as_dict, self.hazards)],
            "fixes": [
                asdict(replace(fix, edits=tuple(map(_without_deleted_lines, fix.edits))))
                for fix in self.fixes
            ],
        }
        return _plain(records | {name: getattr(self, name) for name in _PLAIN_FIELDS})

    def to_html(self) -> str:
        from ipy_inplace.display.html import render_html

        return render_html(self)

    def to_markdown(self) -> str:
        from ipy_inplace.display.markdown import render_markdown

        return render_markdown(self)

    def __str__(self) -> str:
        from ipy_inplace.display.text import render_text

        return render_text(self)

    __repr__ = __str__
    _repr_html_ = to_html


def _finding_as_dict(finding: Finding) -> dict[str, Any]:
    fields = asdict(finding)
    del fields["cause"]
    return {"kind": finding.kind} | fields


def _without_deleted_lines(edit: Edit) -> Edit:
    """Empty the lines of earlier runs that the user has taken out, unless the fix edits them."""

    def emptied(older: Edit) -> Edit:
        before, after = older.original.split("\n"), older.source.split("\n")
        deleted = set(before).intersection(after).difference(edit.original.split("\n"))
        original, source = (
            "\n".join("" if line in deleted else line for line in lines)
            for lines in (before, after)
        )
        return replace(older, original=original, source=source)

    return replace(edit, older=tuple(map(emptied, edit.older)))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
