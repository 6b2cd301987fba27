"""Hand each operation, backward and optimizer step to the gradient checks."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ipy_inplace.observe.gradients.cuts import CutTracer
from ipy_inplace.observe.gradients.functions import FunctionCalls
from ipy_inplace.observe.gradients.nonfinite import NonfiniteWatcher
from ipy_inplace.observe.gradients.readings import Readings
from ipy_inplace.observe.gradients.shared import SharedGradients
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Checks, Tracker
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.backward import BackwardCall, around_backward
from ipy_inplace.torch_api.private import MissingInternal


class GradientChecks(Checks):
    """The four checks of one `track`. None of them runs the user's code, or keeps a graph alive."""

    def __init__(self, tracker: Tracker) -> None:
        earlier = tracker.checks if isinstance(tracker.checks, GradientChecks) else None
        # One cell may cut a tensor or spoil the data, and the next one train on it.
        self.cuts: CutTracer = (
            earlier.cuts if earlier and earlier.cuts.has_room else CutTracer(tracker)
        )
        self.cuts.begin_cell()
        readings = earlier.nonfinite.readings if earlier else Readings(tracker)
        self.nonfinite: NonfiniteWatcher = NonfiniteWatcher(tracker, readings)
        self.shared: SharedGradients = SharedGradients(tracker)
        self.shared.has_hooks = bool(earlier and earlier.shared.has_hooks)
        self.functions = FunctionCalls(tracker)
        self._calls: Counter[Stack] = Counter()
        """The backward calls from each place."""
        self._tracker = tracker
        self._depth = 0

    @property
    def has_faults(self) -> bool:
        return bool(self.shared.writes or self.nonfinite.is_certain)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        tracker = self._tracker
        with contextlib.ExitStack() as undo:
            undo.callback(tracker.guarded, self.nonfinite.settle)
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            for feature, hook in (
                ("gradients", lambda: around_backward(self._backward)),
                ("the derivatives of custom Functions", self.functions.hook),
            ):
                try:
                    undo.enter_context(hook())
                except MissingInternal as missing:
                    tracker.missing[feature] = str(missing)
            yield

    def after_operation(
        self, name: str, args: Sequence[Any], kwargs: Any, result: Any, caller: FrameType
    ) -> None:
        if name == gradients.GRAD_SWITCH:
            self.cuts.note_switch(args[0], caller)
            return
        if name == "register_hook":
            self.shared.has_hooks = True
        elif name == gradients.UNSCALE:
            self.nonfinite.has_scaler = True
        if self._depth:
            self.shared.after_operation(name, caller)
        elif self.cuts.is_awake:
            self.cuts.after_operation(name, args, kwargs, result, caller)
        self.nonfinite.readings.after_operation(name, args, kwargs, result, caller)

    def after_new_leaf(self, name: str, source: Any, leaf: torch.Tensor, caller: FrameType) -> None:
        if self.cuts.is_awake and isinstance(source, torch.Tensor):
            self.cuts.after_new_leaf(name, source, leaf, caller)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.nonfinite.steps += 1
            self._tracker.guarded(self.cuts.before_step, optimizer)

    @contextlib.contextmanager
    def _backward(self, call: BackwardCall) -> Iterator[None]:
        __tracebackhide__ = True
        guarded, stack = self._tracker.guarded, self._tracker.stacks.take(sys._getframe(2))
        with contextlib.ExitStack() as unhook:
            guarded(self._before_backward, call, stack, unhook)
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
            if not self._depth:  # a reentrant checkpoint calls backward within backward
                guarded(self.nonfinite.after_backward, call, stack)

    def _before_backward(
        self, call: BackwardCall, stack: Stack, unhook: contextlib.ExitStack
    ) -> None:
        if gradients.is_transformed():
            return
        self._calls[stack] += 1
        number, nodes = self._calls[stack], graph.nodes_run_by(call)
        self.cuts.before_backward(call, nodes, stack, number)
        self.nonfinite.before_backward(call, nodes, number, unhook, is_nested=self._depth > 0)
        self.shared.before_backward(nodes, stack, number, unhook)
