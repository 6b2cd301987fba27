"""A column of shape `(N, 1)` meets a vector of shape `(N,)` on the way to the loss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ipy_inplace.checks.check import Check, Seen, fault_at
from ipy_inplace.checks.tools.cutting import is_loss
from ipy_inplace.core.coverage import Coverage, LookedFor, Unit
from ipy_inplace.core.training import StrayBroadcast
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Operation
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api.operations import plain_name, tensors_in
from ipy_inplace.torch_api.tensors import storage_of

_ELEMENTWISE = frozenset(
    {"add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "min", "max"}
    | {"minimum", "maximum"}
)
_ELEMENTWISE_LOSS = re.compile(r"(mse|(smooth_)?l1|huber|poisson_nll|gaussian_nll)_loss|kl_div")
_NEW_AXIS = re.compile(r"None\s*\]|newaxis|unsqueeze|-1,\s*1\s*\)")


class _Meeting(NamedTuple):
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    is_in_loss: bool
    is_constant_product: bool


class Broadcasts(Check):
    """Watches arithmetic and losses between two tensors, and tags each result that has grown."""

    def watches(self, name: str, reads_values: bool) -> bool:
        return plain_name(name) in _ELEMENTWISE or bool(_ELEMENTWISE_LOSS.fullmatch(name))

    def after_operation(self, operation: Operation) -> None:
        if len(operands := tensors_in([*operation.args, *operation.kwargs.values()])) < 2:
            return
        first, second = operands[:2]
        if first.dim() == second.dim() or first.is_nested or second.is_nested:
            return
        if first.numel() != second.numel() or not _grows(first.shape, second.shape):
            return
        is_in_loss = is_loss(operation.name)
        # `s[:, None] - s` is meant, and so is what a library does with its own tensors.
        is_foreign = is_library(operation.caller.f_code.co_filename) and not is_in_loss
        if (is_foreign and not _scores(operation)) or storage_of(first) is storage_of(second):
            return
        shapes = tuple(first.shape), tuple(second.shape)
        is_product = plain_name(operation.name) in ("mul", "div")
        has_gradient = first.requires_grad or second.requires_grad
        meeting = _Meeting(shapes, is_in_loss, is_product and not has_gradient)
        self.flow.tag(operation.result, meeting, self.tracker.stacks.take(operation.caller))

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        places = set()
        for mark, backward in self.flow.tags_reached():
            meeting, site = mark.tag, context.site_of_stack(mark.stack)
            if not isinstance(meeting, _Meeting) or site is None or site.place in places:
                continue
            places.add(site.place)
            is_table = meeting.is_constant_product and _NEW_AXIS.search(site.split()[1])
            if meeting.is_in_loss or not is_table:
                result = tuple(torch.broadcast_shapes(*meeting.shapes))
                cause = StrayBroadcast(meeting.shapes, result, not meeting.is_in_loss)
                name = context.assigned_name(site) or site.split()[1]
                yield Seen(fault_at(context, cause, site, name, backward), meeting.is_in_loss)

    def coverage(self) -> Iterator[Coverage]:
        yield LookedFor(StrayBroadcast, self.flow.traced_calls, Unit.TRACED_BACKWARD)


def _grows(first: torch.Size, second: torch.Size) -> bool:
    """Whether the shapes are equal but for axes of size one, which keep them from lining up."""
    ours, theirs = ([size for size in shape if size != 1] for shape in (first, second))
    pairs = zip(reversed(first), reversed(second), strict=False)
    return ours == theirs and any(a != b for a, b in pairs)


def _scores(operation: Operation) -> bool:
    """Whether it is the `log_prob` of a distribution, which gets the user's own tensors."""
    return operation.caller.f_code.co_name == "log_prob"
