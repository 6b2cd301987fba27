"""Saved values that changed without an error from torch."""

from __future__ import annotations

from ipy_inplace.core.causes import Cause, SilentWrite, UnknownWrite, Unnoticed
from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding, GradientError, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.log import LogEntry
from ipy_inplace.observe.polling import OUTSIDE_TORCH
from ipy_inplace.observe.saves import Save


def silent_faults(context: DiagnosisContext) -> list[Fault]:
    watcher = context.tracker and context.tracker.saves
    changes = watcher.changes if watcher else {}
    pinned = {saved for saved, written in changes if written}
    faults = []
    for (saved, written), change in changes.items():
        if written is None and saved in pinned:  # a later pass of the loop showed the line
            continue
        leaves = (leaf for reference in change.leaves if (leaf := reference()) is not None)
        wrong = sorted(filter(None, map(context.live.name, leaves)))
        first = change.saves[0]
        fault = _fault(
            context,
            SilentWrite(_why_unnoticed(first, first.culprit)),
            change.saves,
            first.culprit,
            context.site(change.backward),
            count=change.count,
            wrong=tuple(map(GradientError, wrong)),
        )
        faults.append(fault)
    return faults


def fault_of_strict_stop(context: DiagnosisContext, save: Save) -> Fault:
    write = save.culprit or save.history.writes[-1]
    is_checked = save.keeper == "autograd" and write.before is not None
    cause = UnknownWrite() if is_checked else SilentWrite(_why_unnoticed(save, write))
    return _fault(context, cause, [save], write, None)


def _fault(
    context: DiagnosisContext,
    cause: Cause,
    saves: list[Save],
    write: LogEntry | None,
    needed: Site | None,
    count: int = 1,
    wrong: tuple[GradientError, ...] = (),
) -> Fault:
    save, written = saves[0], context.site(write)
    if written and write and write.operation == OUTSIDE_TORCH:  # only its line is known
        written = context.sources.whole_line(written)
    finding = Finding(
        cause=cause,
        evidence=context.evidence,
        tensor=TensorInfo(),
        saved=context.site(save),
        written=written,
        needed=needed,
        node=save.operation,
        write_operation=write.operation if write else None,
        saved_version=save.after,
        found_version=write.after if write and write.after is not None else save.after,
        elements_changed=save.changed or cause.is_silent,
        count=count,
        wrong_gradients=wrong,
    )
    writes = filter(None, [write, *(each.culprit for each in saves[1:])])
    fault = Fault(finding, slot=save.slot[0], saves=[*saves], writes=[*writes])
    return context.described(fault, save.tensor(), save.history)


def _why_unnoticed(save: Save, write: LogEntry | None) -> Unnoticed:
    if write is None or write.operation == OUTSIDE_TORCH:
        return Unnoticed.NUMPY
    if save.keeper != "autograd" and (write.before is not None or save.keeper == "checkpoint"):
        return Unnoticed[save.keeper.upper()]
    if write.operation.endswith(".step") or write.operation.startswith("_fused"):
        return Unnoticed.FUSED
    return Unnoticed.STATISTICS if write.operation.endswith("_norm") else Unnoticed.DATA
