"""The trace as rows, and the DataFrames of a report."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ipy_inplace.core.records import Event, Finding, GradientHistory, ReportData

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
GRADIENT_TYPES = {
    "step": "int64",
    "parameter": "object",
    "gradient_norm": "float64",
    "update_ratio": "float64",
    "state": "object",
}


class Suspect(NamedTuple):
    """The tensors that one finding or hazard is about."""

    label: str
    storages: frozenset[int]


def to_frame(report: ReportData) -> pandas.DataFrame:
    """One row per event. What was not observed is missing, and whole numbers stay whole."""
    import pandas

    events = completed(report).events

    def column(name: str) -> list[object]:
        if name in Event._fields:
            return [getattr(event, name) for event in events]
        return [getattr(event.site, name, None) for event in events]

    return pandas.DataFrame(
        {name: pandas.Series(column(name), dtype=dtype) for name, dtype in COLUMN_TYPES.items()}
    )


def gradients_frame(history: GradientHistory) -> pandas.DataFrame:
    """Return a row for each step and each parameter that had a part in it."""
    import pandas

    by_step = zip(history.steps, *history.parameters.values(), strict=False)
    rows = [
        (step, name, entry.gradient_norm, entry.update_ratio, entry.state)
        for step, *entries in by_step
        for name, entry in zip(history.parameters, entries, strict=True)
        if entry is not None
    ]
    return pandas.DataFrame(rows, columns=list(GRADIENT_TYPES)).astype(GRADIENT_TYPES)


def completed(report: ReportData) -> ReportData:
    """Return the report with a marked row at the end for each blamed line that has none.

    The rows come from the findings as they are shown, whichever check or run added them.
    """
    if not report.events:
        return report
    places = {event.site.place for event in report.events if event.conflict and event.site}
    blamed = set()
    rows = list(report.events)
    for finding in _findings(report):
        if (site := finding.blamed) is None or site.place in blamed:
            continue
        if finding.cause.has_one_line or site.place not in places:
            operation, name = finding.write_operation or finding.node or "", finding.tensor.name
            row = Event(rows[-1].step + 1, "blamed", operation, site, name, finding.storage)
            rows.append(row._replace(conflict=True))
            blamed.add(site.place)
    return replace(report, events=tuple(rows))


def suspects(report: ReportData) -> list[Suspect]:
    """Return the tensors of each finding or hazard that the trace has, the leading one first."""
    present = {event.storage for event in report.events}
    written: dict[object, set[int]] = defaultdict(set)
    for event in report.events:
        if event.conflict and event.event == "written" and event.site and event.storage is not None:
            written[event.site.place].add(event.storage)
    found: dict[frozenset[int], Suspect] = {}
    for finding in _findings(report)[:20]:
        if finding.storage is not None and finding.storage in present:
            # One line may spoil many tensors, as an optimizer's step does.
            others = written.get(finding.written and finding.written.place, ())
            storages = frozenset([finding.storage, *others])
            name = (finding.tensor.name or "The saved tensor")[:60]
            more = f", {len(storages) - 1:,} more and their" if len(storages) > 1 else " and its"
            found.setdefault(storages, Suspect(f"{name}{more} views", storages))
    return list(found.values())


def opening_suspect(report: ReportData) -> Suspect | None:
    """Return the tensors that the table opens on. With None, it opens on this cell."""
    for lead in _findings(report)[:1]:
        for suspect in suspects(report)[:1]:
            if lead.storage in suspect.storages and not lead.cause.has_one_line:
                return suspect
    return None


def is_folded(report: ReportData) -> bool:
    """Whether the table starts folded, so that an all-clear stays one line."""
    return not (report.findings or report.hazards)


def is_of_this_cell(event: Event, report: ReportData) -> bool:
    """Whether it happened while this cell ran, or is an earlier part of what went wrong there."""
    return not event.is_earlier or (event.conflict and bool(report.findings))


def opening_rows(report: ReportData) -> list[Event]:
    """Return the rows that the table opens on."""
    if suspect := opening_suspect(report):
        return [event for event in report.events if event.storage in suspect.storages]
    return [event for event in report.events if is_of_this_cell(event, report)]


def key_rows(events: Sequence[Event]) -> list[Event]:
    """Return the latest marked row of each line and kind of event, which tell the whole fault."""
    marked = (event for event in events if event.conflict)
    return list(
        {(event.event, event.site and event.site.place): event for event in marked}.values()
    )


def telling_rows(events: Sequence[Event], limit: int) -> list[Event]:
    """Return at most `limit` events: first the marked ones, then those before the last of them."""
    end = next((n for n in range(len(events), 0, -1) if events[n - 1].conflict), len(events))
    keys = key_rows(events)
    ranked = itertools.chain(
        {event.event: event for event in keys}.values(),
        keys,
        (event for event in reversed(events) if event.conflict),
        reversed(events[:end]),
        events[end:],
    )
    chosen: dict[int, Event] = {}
    for event in itertools.takewhile(lambda _: len(chosen) < limit, ranked):
        chosen[event.step] = event
    return [chosen[step] for step in sorted(chosen)]


def excerpt(report: ReportData, limit: int) -> list[Event]:
    """Return what is kept of a long trace: the marked rows, and more of those that it opens on."""
    opening = {event.step for event in opening_rows(report)}
    return telling_rows([e for e in report.events if e.conflict or e.step in opening], limit)


def version_change(event: Event) -> str:
    """`7`, `7 → 8`, or `8, not 7` where backward found another version than it expected."""
    both = (event.version_before, event.version_after)
    versions = [str(version) for version in dict.fromkeys(both) if version is not None]
    return ", not ".join(versions[::-1]) if event.event == "needed" else " → ".join(versions)


def notice(report: ReportData) -> str:
    """Return prose on what the trace lacks, or an empty string."""
    said = []
    if count := report.dropped_events:
        said.append(f"{count:,} more events were dropped to keep the trace small.")
    spoiled = (each for each in _findings(report) if each.cause.spoils_save)
    affected = sum(finding.count for finding in spoiled if finding.storage is not None)
    marked = sum(event.conflict and event.event == "saved" for event in report.events)
    if marked < affected:
        said.append(f"Affected saves that have a marked row: {marked:,} of {affected:,}.")
    return " ".join(said)


def _findings(report: ReportData) -> list[Finding]:
    """Return the findings and hazards, less those that only another run showed."""
    return [finding for finding in (*report.findings, *report.hazards) if not finding.latent]
