"""The report and its records. The records' fields are described in records.py."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ipy_inplace.records import (
    Comparison,
    Edit,
    Event,
    EventName,
    Evidence,
    Finding,
    Fix,
    Frame,
    GradientError,
    Kind,
    Link,
    ReportData,
    Site,
    TensorInfo,
    Verdict,
    prose_parts,
    quoted,
)
from ipy_inplace.records import source_label as unit_label

if TYPE_CHECKING:
    import pandas

__all__ = [
    "FORMAT",
    "Comparison",
    "Edit",
    "Event",
    "EventName",
    "Evidence",
    "Finding",
    "Fix",
    "Frame",
    "GradientError",
    "Kind",
    "Link",
    "Report",
    "Site",
    "TensorInfo",
    "Verdict",
    "prose_parts",
    "quoted",
    "unit_label",
]

FORMAT = 1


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

    def to_dict(self) -> dict[str, Any]:
        """Everything but the trace, as plain JSON."""
        lists = {name: getattr(self, name) for name in ("findings", "hazards", "fixes")}
        rest: tuple[str, ...] = (
            "warning",
            "advice",
            "all_clear",
            "notes",
            "dropped_events",
            "rank",
        )
        rest += ("partial_gradients", "stopped")
        return _plain(
            {"format": FORMAT}
            | {name: [asdict(item) for item in items] for name, items in lists.items()}
            | {name: getattr(self, name) for name in rest}
        )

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


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
