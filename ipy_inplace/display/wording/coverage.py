"""The all-clear: one line, built from what the checks say that they have covered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ipy_inplace.core.causes import Cause
from ipy_inplace.core.coverage import (
    Compared,
    Coverage,
    Gap,
    Limit,
    LookedFor,
    Moved,
    RightDerivatives,
    Unit,
)
from ipy_inplace.display.wording.prose import counted, listing, some_names

FAULT_NAMES: dict[type[Cause], str] = {}
"""What to call a family of faults. Each stands beside the sentences of its causes."""

WATCH_THE_FORWARD_PASS = (
    "To check a whole graph, run its forward pass under `%%gradcheck` or `watch()` too."
)
_UNITS = {
    Unit.STEP: "step",
    Unit.BACKWARD: "backward call",
    Unit.TRACED_BACKWARD: "traced backward call",
}
_LIMITS = {
    Limit.UNWATCHED_GRAPH: "a part of the graph that was built unwatched",
    Limit.OPAQUE_CODE: "the inside of compiled, scripted or C++ code",
    Limit.TRANSFORM: "what ran under `torch.func` or a dispatch mode",
    Limit.VIEW_WRITE: "what in-place operations on views have saved",
    Limit.WRITE_IN_BACKWARD: "writes to saved tensors during backward",
    Limit.TOO_MUCH_TO_TRACE: "cuts beyond the size that can be traced",
    Limit.NUMBER: "Python numbers whose way to the loss the source does not show",
    Limit.UNREADABLE: "the updates of parameters whose values cannot be read",
    Limit.UNSEEN_UPDATE: "how the weights were updated, since no step was seen",
    Limit.LIBRARY_FUNCTION: "the backward of {}, from a library",
    Limit.SURROGATE: "the backward of {}, a surrogate for a forward that rounds or is the identity",
    Limit.UNREPEATABLE_FUNCTION: "the backward of {}, whose inputs were too large or not seen, or "
    "which could not be repeated on a copy",
    Limit.NO_RERUN: "the backward of {}, since nothing was re-run",
    Limit.SECOND_DERIVATIVE: "the second derivative of {}",
}


def all_clear(covered: Sequence[Coverage]) -> str:
    clauses: list[str] = []
    sentences: list[str] = []
    by_extent: dict[str, list[str]] = defaultdict(list)
    for each in covered:
        match each:
            case Compared(saves, writes):
                extent = f"{counted(saves, 'save')} and {counted(writes, 'write')}"
                clauses.append(f"No in-place fault found in {extent}")
            case LookedFor(family, count, unit) if count:
                by_extent[counted(count, _UNITS[unit])].append(FAULT_NAMES[family])
            case Moved():
                sentences.insert(0, _moved(each))
            case RightDerivatives(names):
                verb = "agrees" if len(names) == 1 else "agree"
                sentences.append(f"{some_names(names)} {verb} with finite differences.")
    clauses += (f"no {listing(names, 'or')} in {extent}" for extent, names in by_extent.items())
    return " ".join([f"{'; '.join(clauses)}.", *sentences, *not_checked(covered)])


def guarded(steps: int) -> str:
    if not steps:
        return "The guard has seen no optimizer step."
    extent = counted(steps, "step")
    return f"The guard found no non-finite gradient in {extent}. It checks nothing else."


def not_checked(covered: Sequence[Coverage]) -> list[str]:
    """Return one sentence on the limits that the run has met, if it has met any."""
    gaps = [_LIMITS[g.limit].format(some_names(g.names)) for g in covered if isinstance(g, Gap)]
    return [f"Not checked: {'; '.join(gaps)}."] if gaps else []


def _moved(moved: Moved) -> str:
    if not moved.backward_calls and not moved.steps:
        return "No backward call was there to check."
    if not moved.steps:
        return "No weight was updated."
    said = (
        f"{counted(moved.moved, 'parameter')} followed a gradient in {counted(moved.steps, 'step')}"
    )
    if others := moved.trainable - moved.moved:
        return f"{said}, and {others:,} more with `requires_grad` did not."
    return f"{said}."
