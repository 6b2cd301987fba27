"""What an error itself tells: its traceback, and the graph that backward was working through."""

from __future__ import annotations

import traceback
from functools import cached_property
from types import FrameType

import torch

from ipy_inplace.core.causes import Overwrite
from ipy_inplace.core.nonfinite import Nonfinite, Reached
from ipy_inplace.diagnosis.errors import STRICT_PHRASE, Recognised
from ipy_inplace.source.bytecode import instructions_of
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.backward import BackwardCall, backward_call_in
from ipy_inplace.torch_api.compiler import is_compiler
from ipy_inplace.torch_api.graph import ErrorFields, Stale
from ipy_inplace.torch_api.nodes import Node, slots_in
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, storage_of, unobserved

_MANY_NODES, _MANY_WEIGHTS = 5_000, 5_000_000


class Failure:
    """An in-place error, read from its traceback.

    It holds frames and tensors, so it must not outlive the investigation.
    """

    def __init__(self, recognised: Recognised) -> None:
        self.error, self.outer, self.cause = recognised
        self.message = str(self.error)
        self.fields = ErrorFields.parse(self.message)
        self.frames: list[FrameType] = [f for f, _ in traceback.walk_tb(self.error.__traceback__)]
        self.raised_at = instructions_of(self.outer.__traceback__)
        self.path = instructions_of(self.error.__traceback__)
        if self.outer is not self.error and self.frames:
            # A wrapped error's traceback starts where it was caught.
            outer = [frame for frame, _ in traceback.walk_tb(self.outer.__traceback__)]
            depth = outer.index(self.frames[0]) if self.frames[0] in outer else 0
            self.frames[:0], self.path[:0] = outer[:depth], self.raised_at[:depth]

    def end_at_own_code(self) -> None:
        """Cut the traceback after the user's innermost frame, so that a debugger opens there."""
        last, link = None, self.error.__traceback__
        while link:
            last = last if is_library(link.tb_frame.f_code.co_filename) else link
            link = link.tb_next
        if last:
            last.tb_next = None

    @cached_property
    def _backward(self) -> tuple[int, BackwardCall | None]:
        for depth in reversed(range(len(self.frames))):
            if call := backward_call_in(self.frames[depth]):
                return depth, call
        return len(self.frames), None

    @property
    def call(self) -> BackwardCall | None:
        """The innermost backward call, if the error came from one."""
        return self._backward[1]

    @property
    def is_nested(self) -> bool:
        """Whether it comes from a backward inside another, as a reentrant checkpoint makes."""
        return any(map(backward_call_in, self.frames[: self.backward_depth]))

    @property
    def backward_depth(self) -> int:
        return self._backward[0]

    @cached_property
    def nodes(self) -> list[Node]:
        return graph.nodes_run_by(self.call) if self.call and self.is_in_backward else []

    @property
    def is_in_backward(self) -> bool:
        """Whether a node of the graph raised, rather than a line of Python."""
        return self.cause.raises_in_backward or self.backward_depth == len(self.frames) - 1

    @property
    def is_strict_stop(self) -> bool:
        return STRICT_PHRASE in self.message or self.cause == Nonfinite()

    @property
    def is_guards_error(self) -> bool:
        return self.cause == Nonfinite(Reached.GUARD)

    @property
    def is_suspected(self) -> bool:
        """Whether it is an error of guarded code, behind which there may be a NaN."""
        return self.cause == Nonfinite(Reached.NO_BACKWARD)

    @property
    def is_from_compiler(self) -> bool:
        """`torch.compile` meets the error while it traces, on stand-ins for the tensors."""
        return any(is_compiler(frame) for frame in self.frames[: self.backward_depth])

    @cached_property
    def stale(self) -> list[Stale]:
        return graph.stale_saves(self.nodes) if isinstance(self.cause, Overwrite) else []

    @cached_property
    def raising_save(self) -> Stale:
        """Backward runs later nodes first, so the first that fits the message is the one."""
        fitting = (stale for stale in self.stale if stale.fields == self.fields)
        return next(fitting, Stale(None, None, self.fields))

    def is_in_graph(self, value: object) -> bool:
        """Whether a value is a tensor that the failed forward pass made."""
        if not issubclass(type(value), torch.Tensor):
            return False
        with unobserved():
            return grad_fn_of(value) in self._node_set  # type: ignore[arg-type]

    @cached_property
    def _node_set(self) -> set[Node]:
        return set(self.nodes)

    @cached_property
    def is_large(self) -> bool:
        """Whether a step is so much work that a re-run should make as few as it can."""
        with unobserved():
            weights = sum(leaf.numel() for leaf in graph.leaves(self.nodes))
        return len(self.nodes) > _MANY_NODES or weights > _MANY_WEIGHTS

    def activations(self) -> list[torch.UntypedStorage]:
        """Return the device memory that the failed forward pass filled, and that its graph keeps
        alive.
        """
        found = {}
        with unobserved():
            for slot in (slot for node in self.nodes for slot in slots_in(node)):
                tensor = slot.content
                if isinstance(tensor, torch.Tensor) and not tensor.is_cpu and not slot.hooked:
                    is_made = slot.name.startswith("result")
                    is_made |= grad_fn_of(base_of(tensor)) is not None
                    if is_made and (storage := storage_of(tensor)) is not None:
                        found[id(storage)] = storage
            for leaf in graph.leaves(self.nodes):
                found.pop(id(storage_of(leaf)), None)
        return list(found.values())

    @property
    def operands(self) -> list[torch.Tensor]:
        """The tensors in the innermost frame that has any, which the refused operation got."""
        for frame in self.frames[::-1]:
            variables = frame.f_locals
            if is_library(frame.f_code.co_filename) and (found := _tensors(variables)):
                return found
        return []

    @property
    def own_locals(self) -> list[dict[str, object]]:
        """Of the user's functions and scripts in the traceback, innermost first."""
        return [f.f_locals for f in self.frames[::-1] if not is_library(f.f_code.co_filename)]


def _tensors(variables: dict[str, object]) -> list[torch.Tensor]:
    keywords = variables.get("kwargs")
    return tensors_in([*variables.values(), *(keywords.values() if type(keywords) is dict else ())])
