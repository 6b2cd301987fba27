"""A tensor's saves and writes in order, cut down to one line around the conflict."""

from __future__ import annotations

from dataclasses import dataclass

from ipy_inplace.display.table import history, version_change
from ipy_inplace.records import Event, Finding, ReportData

_MOST_BEFORE, _MOST_BETWEEN = 14, 4


@dataclass(frozen=True)
class Mark:
    event: str
    """An event's name, or `more` for marks that were left out."""
    label: str = ""
    tooltip: str = ""


def timeline(report: ReportData, finding: Finding) -> list[Mark]:
    """Empty unless the trace holds the finding's save and the write after it."""
    if finding.kind not in ("saved", "silent") or finding.storage is None:
        return []
    events = [e for e in history(report, finding.storage) if e.event in ("saved", "written", "gap")]
    save = write = candidate = None
    for index, event in enumerate(events):
        if event.event == "saved":
            versions = (None, event.version_before, event.version_after)
            if event.conflict and finding.saved_version in versions:
                candidate = index
        elif candidate is not None and (event.conflict or event.event == "gap"):
            save, write, candidate = candidate, index, None
    if save is None or write is None:
        return []
    return [
        *_minor(events[:save], _MOST_BEFORE),
        _mark(events[save], _with_version("saved", events[save])),
        *_minor(events[save + 1 : write], _MOST_BETWEEN),
        _mark(events[write], _with_version("written", events[write])),
        *_minor(events[write + 1 :], _MOST_BETWEEN),
        Mark("needed", _outcome(finding)),
    ]


def _outcome(finding: Finding) -> str:
    if finding.kind == "silent":
        return "wrong gradient"
    return "backward fails" if finding.needed else "a backward would fail"


def _with_version(verb: str, event: Event) -> str:
    change = version_change(event)
    if event.event != "saved" and "→" in change:
        return f"{verb}, {change}"
    return f"{verb} at {change}" if change else verb


def _minor(events: list[Event], most: int) -> list[Mark]:
    left_out = [Mark("more", f"{len(events) - most:,} more")] if len(events) > most else []
    return left_out + [_mark(event) for event in events[-most:]]


def _mark(event: Event, label: str = "") -> Mark:
    place = f" at {event.site.label}" if event.site else ""
    return Mark(event.event, label, f"{event.event}{place}, version {version_change(event) or '?'}")
