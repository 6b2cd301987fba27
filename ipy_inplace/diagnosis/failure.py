"""What an error itself tells: its traceback, and the graph that backward was working through."""

from __future__ import annotations

import traceback
from functools import cached_property
from types import FrameType

import torch

from ipy_inplace.diagnosis.errors import Recognised
from ipy_inplace.source.index import instructions_of
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api import graph, internals
from ipy_inplace.torch_api.graph import ErrorFields, Stale
from ipy_inplace.torch_api.internals import BackwardCall, Node
from ipy_inplace.torch_api.operations import tensors_in


class Failure:
    """It holds frames and tensors, so it must not outlive the investigation."""

    def __init__(self, recognised: Recognised) -> None:
        self.error, self.outer, self.kind, self.variant = recognised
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
            if call := internals.backward_call_in(self.frames[depth]):
                return depth, call
        return len(self.frames), None

    @property
    def call(self) -> BackwardCall | None:
        """The innermost backward call, if the error came from one."""
        return self._backward[1]

    @property
    def backward_depth(self) -> int:
        return self._backward[0]

    @cached_property
    def nodes(self) -> list[Node]:
        return graph.nodes_run_by(self.call) if self.call and self.is_in_backward else []

    @property
    def is_in_backward(self) -> bool:
        return self.kind in ("saved", "twice")

    @cached_property
    def stale(self) -> list[Stale]:
        return graph.stale_saves(self.nodes) if self.kind == "saved" else []

    @cached_property
    def raising_save(self) -> Stale:
        """Backward runs later nodes first, so the first that fits the message is the one."""
        fitting = (stale for stale in self.stale if stale.fields == self.fields)
        return next(fitting, Stale(None, None, self.fields))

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
