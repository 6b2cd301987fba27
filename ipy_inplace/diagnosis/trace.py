"""The rows of the trace table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ipy_inplace.core.records import Event
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.log import MOST_EVENTS, LogEntry, origin_of
from ipy_inplace.torch_api.nodes import slots_in
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import version_of


def events(
    context: DiagnosisContext, faults: Sequence[Fault], failure: Failure | None
) -> tuple[list[Event], int]:
    """Return the rows, and how many older ones were dropped."""
    log = context.log
    guilty = {fault.finding.storage for fault in faults}
    entries = {id(entry): entry for entry in log.events}
    dropped = log.counts.total() - len(entries)
    for history in list(log.histories.values()):
        if history.number in guilty:
            entries.update((id(write), write) for write in history.writes)
    ordered = sorted([*entries.values(), *_unnoted_saves(context, failure)], key=lambda e: e.step)
    tensor_names = _tensor_names(context, faults, ordered)
    writes = {step for fault in faults for step in fault.write_steps}
    saves = {save for fault in faults for save in fault.saves}
    rows: list[Event] = []
    versions: dict[int | None, int] = {}

    def add(row: Event) -> None:
        last = versions.get(row.storage)
        reached = row.version_after if row.event == "needed" else row.version_before
        if last is not None and reached is not None and reached > last and not dropped:
            gap = ("gap", "a write that was not seen", None, row.tensor, row.storage, last, reached)
            rows.append(Event(len(rows) + 1, *gap))  # type: ignore[arg-type]
        if row.storage is not None and row.version_after is not None:
            versions[row.storage] = max(row.version_after, last or 0)
        rows.append(row._replace(step=len(rows) + 1))

    for entry in ordered:
        is_spoiled = entry.event == "saved" and (entry.storage, entry.after, entry.stack) in saves
        tensor = tensor_names.get(entry.storage), entry.storage, entry.before, entry.after
        conflict = is_spoiled or entry.step in writes
        add(Event(0, entry.event, entry.operation, context.site(entry), *tensor, conflict))
    needs = {fault.finding.storage: fault.finding for fault in faults[::-1] if fault.finding.needed}
    for found in list(needs.values())[::-1]:
        tensor = found.tensor.name, found.storage, found.saved_version, found.found_version
        add(Event(0, "needed", found.node or "refused", found.needed, *tensor, True))
    return rows, dropped


def _unnoted_saves(context: DiagnosisContext, failure: Failure | None) -> Iterator[LogEntry]:
    """Yield the saves in the failed graph. Without checks of values, they were not logged."""
    if failure is None or context.tracker is None:
        return
    expected = {(s.node, s.slot[:2]): s.fields.expected for s in failure.stale if s.slot}
    for node in failure.nodes[:MOST_EVENTS]:
        origin = origin_of(node)
        if origin is None or hasattr(origin, "saves"):
            continue
        for slot in slots_in(node):
            for tensor in tensors_in([slot.content]):
                if history := context.log.history(tensor):
                    version = expected.get((node, slot[:2]), version_of(tensor))
                    entry = LogEntry(
                        "saved", node.name(), origin.stack, history.number, version, version
                    )
                    entry.step = origin.step
                    yield entry


def _tensor_names(
    context: DiagnosisContext, faults: Sequence[Fault], entries: list[LogEntry]
) -> dict[int | None, str | None]:
    found: dict[int | None, str | None] = {}
    spelt = {}
    for entry in entries:
        if entry.event == "written" and not found.get(entry.storage):
            if entry.stack not in spelt:
                spelt[entry.stack] = context.written_name(context.site(entry))
            found[entry.storage] = spelt[entry.stack]
    for history in list(context.log.histories.values()):
        if live := context.live.find(history()):
            found[history.number] = live[0]
    found.update((fault.finding.storage, fault.finding.tensor.name) for fault in faults[::-1])
    return found | {None: None}
