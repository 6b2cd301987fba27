"""A softmax over one element, or probabilities given to a function that expects logits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ipy_inplace.checks.check import Check, Seen, Tools, fault_at
from ipy_inplace.core.coverage import Coverage, LookedFor, Unit
from ipy_inplace.core.places import Site
from ipy_inplace.core.training import LossFault, SoftmaxOfOne, SquashedTwice
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Operation
from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.tensors import grad_fn_of

_SOFTMAXES = ("softmax", "log_softmax", "gumbel_softmax", "cross_entropy")
_REFUSES = {
    "cross_entropy": ("softmax", "sigmoid"),
    "binary_cross_entropy_with_logits": ("softmax", "sigmoid"),
    "log_softmax": ("softmax",),
    "Categorical": ("softmax",),
    "softmax": ("softmax",),
    "sigmoid": ("sigmoid",),
    "nll_loss": ("softmax", "sigmoid"),
    "kl_div": ("softmax", "sigmoid"),
    "ctc_loss": ("softmax",),
}
"""For each function, those whose results it has no use for."""
_EXPECTS_LOGARITHMS = ("nll_loss", "kl_div", "ctc_loss")
_MAY_BE_MEANT = ("softmax", "sigmoid", "nll_loss")
_SQUASHING = re.compile(r"(Softmax|Sigmoid)Backward\d")
_KEEPS_VALUES = re.compile(
    r"(\w*View|Reshape\w*|Squeeze|Unsqueeze|Permute|Transpose|T|Clone|ToCopy|Slice|Select|Index"
    r"|Alias)Backward\d"
)


class _OverOne(NamedTuple):
    operation: str
    shape: tuple[int, ...]
    dimension: int


class _Twice(NamedTuple):
    operation: str
    squashed_at: Stack
    consumer: str


class MisusedLosses(Check):
    """Watches softmaxes and losses, and tags the result of each that got the wrong thing."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._wider: set[Stack] = set()
        """The softmaxes that have had several elements, as attention has after the first token."""

    def watches(self, name: str, reads_values: bool) -> bool:
        return name in _REFUSES or name in _SOFTMAXES or name == "logsumexp"

    def after_operation(self, operation: Operation) -> None:
        name, given = operation.name, next(iter(operation.args), operation.kwargs.get("input"))
        if name == "logsumexp" and operation.caller.f_code.co_qualname == "Categorical.__init__":
            name = "Categorical"  # it normalises what it got as `logits`
        if not isinstance(given, torch.Tensor) or grad_fn_of(operation.result) is None:
            return
        if name in _SOFTMAXES and given.dim() and not given.is_nested:
            dimension = _dimension(operation, given)
            stack = self.tracker.stacks.take(operation.caller)
            if given.shape[dimension] > 1:
                self._wider.add(stack)
            elif stack not in self._wider:
                self.flow.tag(
                    operation.result, _OverOne(name, tuple(given.shape), dimension), stack
                )
        node = grad_fn_of(given)
        while node is not None and _KEEPS_VALUES.fullmatch(type(node).__name__):
            node = next(iter(graph.children(node)), None)
        match = _SQUASHING.fullmatch(type(node).__name__)
        if match and match[1].lower() in _REFUSES.get(name, ()) and (origin := origin_of(node)):
            twice = _Twice(match[1].lower(), origin.stack, name)
            self.flow.tag(operation.result, twice, self.tracker.stacks.take(operation.caller))

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        cause: LossFault
        for mark, backward in self.flow.tags_reached():
            seen, site = mark.tag, context.site_of_stack(mark.stack)
            if isinstance(seen, _OverOne) and site and not self._has_been_wider(context, site):
                cause, is_sure = SoftmaxOfOne(*seen), True
            elif isinstance(seen, _Twice):
                logarithms = seen.consumer in _EXPECTS_LOGARITHMS
                cause = SquashedTwice(seen.operation, seen.consumer, site, logarithms)
                site = context.site_of_stack(seen.squashed_at)
                is_sure = seen.consumer not in _MAY_BE_MEANT
            else:
                continue
            if site and not _is_a_librarys_own(site):
                name = context.assigned_name(site) or site.split()[1]
                yield Seen(fault_at(context, cause, site, name, backward), is_sure)

    def coverage(self) -> Iterator[Coverage]:
        yield LookedFor(LossFault, self.flow.traced_calls, Unit.TRACED_BACKWARD)

    def _has_been_wider(self, context: DiagnosisContext, site: Site) -> bool:
        """Whether the same line has had several elements, for whichever caller."""
        others = filter(None, map(context.site_of_stack, self._wider))
        return any((o.place, o.column) == (site.place, site.column) for o in others)


def _dimension(operation: Operation, given: torch.Tensor) -> int:
    if operation.name == "cross_entropy":
        return min(given.dim() - 1, 1)
    dimension = next(iter(operation.args[1:2]), operation.kwargs.get("dim"))
    if operation.name == "gumbel_softmax":
        return operation.kwargs.get("dim", -1)
    implicit = 0 if given.dim() in (1, 3) else 1  # torch's choice where none is given
    return dimension if isinstance(dimension, int) else implicit


def _is_a_librarys_own(site: Site) -> bool:
    """Whether a library other than torch has written the call, as one with a single expert may."""
    frames = site.library_frames
    ours = (n for n, frame in enumerate(frames) if frame.function == "Sequential.forward")
    inner = frames[max(ours, default=0) :]  # the user has chosen the layers of a `Sequential`
    return any("torch" not in re.split(r"[\\/]", frame.file or "") for frame in inner)
