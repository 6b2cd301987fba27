"""The rows of the trace table."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

from ipy_inplace.core.records import Event
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.log import MOST_EVENTS, LogEntry, NodeOrigin, StorageHistory, origin_of
from ipy_inplace.torch_api.nodes import Node, slots_in
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import version_of


class GraphSave(LogEntry):
    """A save that was not logged as it happened, and is read from its node instead."""

    __slots__ = ("identity",)

    def __init__(
        self,
        node: Node,
        origin: NodeOrigin,
        slot: tuple[str, int] | None,
        history: StorageHistory | None,
        version: int | None,
    ) -> None:
        storage = history.number if history else None
        super().__init__("saved", node.name(), origin.stack, storage, version, version)
        self.identity = origin.step, slot
        self.step = origin.step
        # An in-place operation makes its node, then writes, and only then saves its result.
        writes = history.writes if history else []
        position = bisect.bisect(writes, origin.step, key=lambda write: write.step)
        for write in writes[position : position + 1]:
            if write.stack is origin.stack and write.after == version:
                self.step = write.step


def events(
    context: DiagnosisContext, faults: Sequence[Fault], failure: Failure | None
) -> tuple[list[Event], int]:
    """Return the rows, and how many older ones were dropped.

    A row is marked only if a fault holds that very entry, and no such entry is dropped.
    """
    marked = dict.fromkeys(entry for fault in faults for entry in (*fault.writes, *fault.saves))
    guilty = {fault.finding.storage for fault in faults}
    histories = [each for each in list(context.log.histories.values()) if each.number in guilty]
    writes = (write for history in histories for write in history.writes)
    entries = dict.fromkeys([*context.log.events, *writes, *marked])
    in_graph = [entry.identity for entry in marked if isinstance(entry, GraphSave)]
    dropped = context.log.counts.total() - (len(entries) - len(in_graph))
    ordered = [*entries, *_unlogged_saves(context, failure, set(in_graph))]
    ordered.sort(key=lambda entry: (entry.step, entry.event == "saved"))
    tensor_names = _tensor_names(context, faults, ordered)
    rows: list[Event] = []
    versions: dict[int | None, int] = {}

    def add(row: Event) -> None:
        last = versions.get(row.storage)
        reached = row.version_after if row.event == "needed" else row.version_before
        if last is not None and reached is not None and reached > last and not dropped:
            gap = ("gap", "a write that was not seen", None, row.tensor, row.storage, last, reached)
            rows.append(Event(len(rows) + 1, *gap, False, row.is_earlier))  # type: ignore[arg-type]
        if row.storage is not None and row.version_after is not None:
            versions[row.storage] = max(row.version_after, last or 0)
        rows.append(row._replace(step=len(rows) + 1))

    for entry in ordered:
        tensor = tensor_names.get(entry.storage), entry.storage, entry.before, entry.after
        flags = entry in marked, entry.stack.cell != context.cell
        add(Event(0, entry.event, entry.operation, context.site(entry), *tensor, *flags))
    for row in _needs(faults):
        add(row)
    return rows, dropped


def _needs(faults: Sequence[Fault]) -> Iterator[Event]:
    """Yield a row for each tensor that backward asked for, or that torch refused to use."""
    seen = set()
    for found in (fault.finding for fault in faults if not fault.cause.has_one_line):
        if found.needed and found.storage not in seen:
            seen.add(found.storage)
            operation = found.node or ("backward" if found.cause.has_save else "refused")
            tensor = found.tensor.name, found.storage, found.saved_version, found.found_version
            yield Event(0, "needed", operation, found.needed, *tensor, True)


def _unlogged_saves(
    context: DiagnosisContext,
    failure: Failure | None,
    known: set[tuple[int, tuple[str, int] | None]],
) -> Iterator[GraphSave]:
    """Yield the other saves in the failed graph. Without checks of values, none was logged."""
    if failure is None or context.tracker is None:
        return
    for node in failure.nodes[:MOST_EVENTS]:
        origin = origin_of(node)
        if origin is None or hasattr(origin, "saves"):
            continue
        for slot in (slot for slot in slots_in(node) if (origin.step, slot[:2]) not in known):
            for tensor in tensors_in([slot.content]):
                if history := context.log.history(tensor):
                    yield GraphSave(node, origin, slot[:2], history, version_of(tensor))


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
