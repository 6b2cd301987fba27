"""The trace as rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipy_inplace.core.records import Event, ReportData

if TYPE_CHECKING:
    import pandas

COLUMN_TYPES = {
    "step": "int64",
    "cell": "Int64",
    "line": "Int64",
    "event": "object",
    "operation": "object",
    "tensor": "object",
    "version_before": "Int64",
    "version_after": "Int64",
    "code": "object",
    "file": "object",
}


def to_frame(report: ReportData) -> pandas.DataFrame:
    """One row per event. What was not observed is missing, and whole numbers stay whole."""
    import pandas

    def column(name: str) -> list[object]:
        if name in Event._fields:
            return [getattr(event, name) for event in report.events]
        return [getattr(event.site, name, None) for event in report.events]

    return pandas.DataFrame(
        {name: pandas.Series(column(name), dtype=dtype) for name, dtype in COLUMN_TYPES.items()}
    )


def guilty_storage(report: ReportData) -> int | None:
    """The storage that the report leads with, if the trace has any row of it."""
    for finding in (*report.findings, *report.hazards)[:1]:
        storage = finding.storage
        if storage is not None and any(event.storage == storage for event in report.events):
            return storage
    return None


def suspects(report: ReportData) -> list[tuple[str, int]]:
    """A label for each storage that a finding or hazard is about, the leading one first."""
    labels: dict[int, str] = {}
    for finding in (*report.findings, *report.hazards)[:20]:
        if finding.storage is not None:
            name = finding.tensor.name or "The saved tensor"
            labels.setdefault(finding.storage, f"{name[:60]} and its views")
    return [(label, storage) for storage, label in labels.items()]


def history(report: ReportData, storage: int | None) -> list[Event]:
    """What happened to one tensor and its views; with None, the whole trace."""
    return [event for event in report.events if storage is None or event.storage == storage]


def telling_rows(events: list[Event], limit: int) -> list[Event]:
    """At most `limit` consecutive events, ending at the last conflict or else at the end."""
    end = next((n for n in range(len(events), 0, -1) if events[n - 1].conflict), len(events))
    start = max(end - limit, 0)
    return events[start : start + limit]


def version_change(event: Event) -> str:
    """`7`, `7 → 8`, or `8, not 7` where backward found another version than it expected."""
    both = (event.version_before, event.version_after)
    versions = [str(version) for version in dict.fromkeys(both) if version is not None]
    return ", not ".join(versions[::-1]) if event.event == "needed" else " → ".join(versions)


def dropped_notice(report: ReportData) -> str:
    count = report.dropped_events
    return f"{count:,} more events were dropped to keep the trace small." if count else ""
