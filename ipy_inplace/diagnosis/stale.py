"""Pair each stale saved tensor with the write that spoiled it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ipy_inplace.core.causes import UnknownWrite
from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.eval_mode import module_left_in_eval
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.seams import note_seams
from ipy_inplace.diagnosis.trace import GraphSave
from ipy_inplace.observe.log import LogEntry, StorageHistory, origin_of
from ipy_inplace.observe.saves import saves_of
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.graph import Stale
from ipy_inplace.torch_api.nodes import Node, checkpoint_input_in, sequence_number
from ipy_inplace.torch_api.state import version_counter
from ipy_inplace.torch_api.tensors import grad_fn_of, storage_of

_ITEM_SIZES = {"bool": 1, "uint8": 1, "int8": 1, "int64": 8, "float64": 8, "float32": 4}


def faults_of_failure(context: DiagnosisContext, failure: Failure) -> list[Fault]:
    """Return a fault for each stale save. The first is about the very one that raised."""
    first, node = failure.raising_save, context.raising_node(failure)
    if node is not None and node is not first.node:
        fitting = (s for s in failure.stale if s.node is node and s.fields == failure.fields)
        first = next(fitting, Stale(node, None, failure.fields))
    others = [stale for stale in failure.stale if stale is not first]
    if slot := checkpoint_input_in(failure.frames[-1]):
        first = Stale(None, slot, failure.fields)
    faults = _faults(context, [first, *others], context.blank_finding(failure))
    if slot and node is not None:
        faults[0].finding = replace(faults[0].finding, saved=_checkpoint_call(context, node))
        faults[0].saves = _entries(first._replace(node=node), context.log.known(slot.content))
    if faults[0].outlived_backward:
        context.note_old_graph(faults[0], failure, first.node)
    if faults[0].is_optimizer_step and (made := first.node and origin_of(first.node)):
        behind = graph.leaves(graph.walk(stale.node for stale in failure.stale))
        is_stepped = (context.is_written_since(leaf, made.step) for leaf in behind)
        faults[0].serves_only_stepped = all(is_stepped)
    if first.node and (faults[0].outlived_backward or faults[0].is_optimizer_step):
        note_seams(context, faults[0], failure.nodes, first.node)
    if module := module_left_in_eval(context, faults[0], failure):
        faults[0].finding = replace(faults[0].finding, in_eval_mode=module)
    return faults


def _checkpoint_call(context: DiagnosisContext, inner: Node) -> Site | None:
    """Return the call of `checkpoint` under which a node was made."""
    origin = origin_of(inner)
    stack = origin.stack.instructions if origin else []
    calls = [depth for depth, (code, _) in enumerate(stack) if code.co_name == "checkpoint"]
    return context.sources.site(stack[: calls[-1] + 1], context.cell) if calls else None


def hazards(context: DiagnosisContext) -> list[Fault]:
    """Return the stale saves in the graphs that the user's variables still hold."""
    outputs = [(name, t, n) for name, t in context.live.tensors if (n := grad_fn_of(t))]
    # A late scalar is most likely the loss.
    outputs.sort(key=lambda item: (item[1].dim() > 0, -sequence_number(item[2])))
    # A graph that a backward has freed in part has had its use, as an equation's derivatives have.
    nodes = graph.walk(root for _, _, root in outputs)
    freed = (n for n in nodes if hasattr(origin_of(n), "freed_by") and graph.is_freed(n))
    spent = graph.leading_to(freed, nodes)
    outputs = [output for output in outputs if output[2] not in spent]
    seen: set[Node] = set()
    blank = Finding(cause=UnknownWrite(), evidence=context.evidence, tensor=TensorInfo())
    found = []
    for name, _, root in outputs:
        for fault in _faults(context, graph.stale_saves(graph.walk([root], seen)), blank):
            fault.finding = replace(fault.finding, held_by=name)
            found += [fault] if fault.finding.written else []
    return found


def _faults(context: DiagnosisContext, stale_saves: Iterable[Stale], blank: Finding) -> list[Fault]:
    writes = _Writes(context)
    faults: dict[object, Fault] = {}
    counts: dict[object, int] = defaultdict(int)
    for stale in stale_saves:
        origin = None if stale.node is None else origin_of(stale.node)
        history, write = writes.spoiler_of(stale, origin.step if origin else 0)
        node = None if stale.node is None else stale.node.name()
        slot = stale.slot and stale.slot.name
        # With no line to go by, it is the memory that tells one cause from another.
        memory = None if write or stale.tensor is None else id(storage_of(stale.tensor))
        key: object = origin and origin.stack, write and write.stack, node, slot, memory
        if key not in faults:
            finding = replace(
                blank,
                saved=context.site(origin),
                written=context.site(write),
                node=node,
                write_operation=write.operation if write else None,
                saved_version=stale.fields.expected,
                found_version=stale.fields.found,
            )
            faults[key] = context.described(Fault(finding, slot=slot), stale.tensor, history)
        fault = faults[key]
        counts[key] += 1
        fault.saves += _entries(stale, history)
        fault.writes += [write] if write else []
        if not fault.finding.elements_changed and (changed := _changed(stale, write)) is not None:
            fault.finding = replace(fault.finding, elements_changed=changed)
        if origin and blank.needed and counts[key] == 1:
            calls = [entry.stack for entry in context.backwards_since(origin.step)]
            fault.outlived_backward = bool(calls) and calls[-1] in calls[:-1]
            fault.was_built_again = bool(write and origin.stack.latest_node > write.step)
    for key, fault in faults.items():
        fault.finding = replace(fault.finding, count=counts[key])
    return list(faults.values())


def _entries(stale: Stale, history: StorageHistory | None) -> list[LogEntry]:
    """Return the one entry that stands for a stale save, or none if its node was not tracked."""
    origin = None if stale.node is None else origin_of(stale.node)
    if origin is None:
        return []
    slot, version = stale.slot[:2] if stale.slot else None, stale.fields.expected
    at_version = [save for save in saves_of(stale.node, set()) if save.after == version]
    logged = [save for save in at_version if save.slot == slot]
    # A checkpoint's input is in no slot of the node, and older torch hides a place in a list.
    logged += [save for save in at_version if save.history is history]
    return [logged[0] if logged else GraphSave(stale.node, origin, slot, history, version)]


def _changed(stale: Stale, write: LogEntry | None) -> bool | None:
    for save in saves_of(stale.node) if stale.node and write else ():
        if stale.slot and save.slot == stale.slot[:2] and save.checksum is not None:
            now = save.checksum_now()
            return None if now is None else now != save.checksum
    return None


class _Writes:
    def __init__(self, context: DiagnosisContext) -> None:
        self._context = context
        self._by_version: dict[int, dict[int, list[LogEntry]]] = {}

    def spoiler_of(self, stale: Stale, born: int) -> tuple[StorageHistory | None, LogEntry | None]:
        """Return the write that left the expected version, if only one line can have."""
        if stale.tensor is None:
            histories = self._fitting(stale) if born else []
        else:
            histories = [history] if (history := self._context.log.known(stale.tensor)) else []
        pairs = [
            (history, write)
            for history in histories
            for write in self._leaving(history, stale.fields.expected)
            if write.step > born
        ]
        if len(pairs) > 1 and stale.tensor is not None:
            counter = version_counter(stale.tensor)
            pairs = [pair for pair in pairs if pair[1].counter == counter] or pairs
        sites = {site and site.place for site in (self._context.site(write) for _, write in pairs)}
        if len(sites) == 1:
            return pairs[0]
        return histories[0] if stale.tensor is not None and histories else None, None

    def _fitting(self, stale: Stale) -> list[StorageHistory]:
        """Return the operands, or else the live storages, that may be a hidden tensor."""
        fields = stale.fields
        noted = (
            save for save in saves_of(stale.node) if stale.slot and save.slot[0] == stale.slot.name
        )
        if known := [save.history for save in noted if save.after == fields.expected]:
            return known
        if operands := getattr(origin_of(stale.node), "operands", None):
            at_version = [
                (h, shape) for h, version, shape in operands if version == fields.expected
            ]
            exact = [history for history, shape in at_version if shape == fields.shape]
            return exact or [history for history, _ in at_version]
        size = math.prod(fields.shape or ()) * _ITEM_SIZES.get(fields.dtype or "", 2)
        fitting = [
            (storage.nbytes(), history)
            for history in list(self._context.log.histories.values())
            if (storage := history()) is not None and storage.nbytes() >= size
            if any(write.after == fields.found for write in history.writes[-8:])
        ]
        return [history for _, history in sorted(fitting, key=lambda pair: pair[0])]

    def _leaving(self, history: StorageHistory, version: int | None) -> list[LogEntry]:
        if history.number not in self._by_version:
            index = self._by_version[history.number] = defaultdict(list)
            for write in history.writes:
                for passed in range(write.before or 0, write.after or 0):
                    index[passed].append(write)
        return [] if version is None else self._by_version[history.number].get(version, [])
