"""Which values of an operation go into which, and by what means it leaves the graph."""

from __future__ import annotations

from types import FrameType

import torch

from ipy_inplace.core.causes import CutBy
from ipy_inplace.observe.events import Operation
from ipy_inplace.observe.stacks import Stack, Stacks
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.operations import tensors_in

TO_PYTHON = frozenset({"item", "tolist", "__float__", "__int__", "numpy", "__array__"})
FLAGS = ("requires_grad_", "requires_grad =")
NEW_LEAVES = ("Parameter", "Variable")
WATCHED = frozenset({*FLAGS, *NEW_LEAVES, gradients.GRAD_SWITCH, "data", "T", "mT", "real", "imag"})
"""Beside the functions that read values."""

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_BY_NAME = {
    **dict.fromkeys(("detach", "detach_", "data", "data ="), CutBy.DETACH),
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor"), CutBy.REWRAP),
    **dict.fromkeys(_GATHERS, CutBy.GATHER),
    "grad": CutBy.GRADIENT,
}
_READ_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


class GradMode:
    """Keeps the outermost of the calls that have turned grad mode off."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self.reset()

    def reset(self) -> None:
        self.switch: Stack | None = None
        self.is_sampling = False
        """That call is the `sample` of a distribution which has `rsample` too."""
        self._depth = 0

    def note_switch(self, is_on: bool, caller: FrameType) -> None:
        names = caller.f_code.co_name, caller.f_back and caller.f_back.f_code.co_name
        self._depth = 0 if is_on else max(self._depth + (-1 if "__exit__" in names else 1), 0)
        if not self._depth:
            self.reset()
        elif self.switch is None:
            self.switch, self.is_sampling = self._stacks.take(caller), _is_sampling(caller)


def _is_sampling(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") == "torch.autograd.grad_mode":
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "sample":
        return False
    distribution = frame.f_locals.get("self")
    return isinstance(distribution, torch.distributions.Distribution) and distribution.has_rsample


def is_loss(name: str) -> bool:
    return name.endswith(_LOSSES)


def results_of(operation: Operation) -> list[torch.Tensor]:
    """Return the tensors that get values from the inputs, and not just their form."""
    name, result = operation.name, operation.result
    if name in ("__setitem__", "data =", *_GATHERS):
        return tensors_in(operation.args[:1])
    is_attribute = name == "grad" and isinstance(result, torch.Tensor)
    is_blank = name.endswith("_like") or (name.startswith("new_") and name != "new_tensor")
    return [] if is_attribute or is_blank else tensors_in([result])


def inputs_of(operation: Operation) -> list[torch.Tensor]:
    name, args = operation.name, operation.args
    if name in _READ_FIRST_ONLY:
        return tensors_in(args[:1])
    return tensors_in([*args[name in ("new_tensor", *_GATHERS) :], *operation.kwargs.values()])


def means_of(
    name: str, result: torch.Tensor, caller: FrameType, grad_mode: GradMode
) -> tuple[CutBy, FrameType]:
    """Return how an operation cuts the graph, and the frame that is to blame."""
    if name in _BY_NAME:
        return _BY_NAME[name], caller
    if not (result.is_floating_point() or result.is_complex()) or torch.is_grad_enabled():
        return CutBy.STEP_FUNCTION, caller
    if grad_mode.is_sampling:
        return CutBy.SAMPLE, caller
    frame: FrameType | None = caller
    while frame is not None:
        if frame.f_code.co_qualname == gradients.REENTRANT_FORWARD:
            return CutBy.CHECKPOINT, frame
        frame = frame.f_back
    return CutBy.NO_GRAD, caller
