"""Notice a hook or a custom backward that writes to a gradient that another branch shares.

Addition hands the very same tensor to both of its inputs. So while backward runs, this keeps a
list of the gradients that wait for their node, and looks each write up in it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from ipy_inplace.checks.check import Check, Seen, Tools, gradients_of
from ipy_inplace.core.causes import SharedGradientWrite
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.events import Backward, Operation
from ipy_inplace.observe.log import NodeOrigin, StorageHistory, origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.nodes import Node, is_custom
from ipy_inplace.torch_api.tensors import checksum_of

_WATCHED_BACKWARDS = 8
"""From each place. Which gradients are shared follows from the graph, and steps repeat."""


class _Waiting(NamedTuple):
    history: StorageHistory
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    sharer: NodeOrigin | None
    """Of the node that handed it to more than one input."""


@dataclass
class SharedWrite:
    stack: Stack
    operation: str
    sharer: Stack | None
    backward: Stack
    victim: str
    """The node that reads the changed gradient."""
    leaves: list[StorageHistory]
    shape: tuple[int, ...]
    dtype: torch.dtype


class SharedGradients(Check):
    """It acts only on graphs with a hook or a custom Function, since nothing else can write."""

    outlasts_errors = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._writes: dict[Stack, SharedWrite] = {}
        self._has_hooks = False
        self._waiting: dict[Node, dict[int, _Waiting | None]] = {}
        """By node and input. None stands for a sum of several gradients, which is a new tensor."""
        self._threatened: tuple[Node, _Waiting, int | None] | None = None
        self._backward: Stack | None = None
        self._was_threatened = False

    def take_over(self, earlier: Self) -> None:
        self._has_hooks = earlier._has_hooks

    @property
    def has_faults(self) -> bool:
        return bool(self._writes)

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        return (Seen(_fault(context, write), True) for write in self._writes.values())

    def before_backward(self, backward: Backward) -> None:
        is_early = backward.number <= _WATCHED_BACKWARDS or self.flow.is_new_shape
        # A write such as `clamp_` may change nothing for a long time.
        if not is_early and (self._writes or not self._was_threatened):
            return
        if gradients.is_transformed():
            return
        if not (self._has_hooks or any(map(_runs_python, backward.nodes))):
            return
        for node in backward.nodes:
            hook = functools.partial(self.tracker.guarded, self._after_node, node)
            backward.at_end.callback(node.register_hook(hook).remove)
        if self._backward is None:
            self._backward = backward.stack
            backward.at_end.callback(self._forget_backward)

    def _forget_backward(self) -> None:
        self._waiting, self._threatened, self._backward = {}, None, None

    def _after_node(self, node: Node, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
        received = [each for each in self._waiting.pop(node, {}).values() if each]
        for (child, position), gradient in zip(node.next_functions, outgoing, strict=False):
            if child is None or gradient is None:
                continue
            inputs, history = (
                self._waiting.setdefault(child, {}),
                self.tracker.log.history(gradient),
            )
            if position in inputs or history is None or not gradients.is_readable(gradient):
                inputs[position] = None
                continue
            is_split = sum(other is not None for other in outgoing) > 1
            passed = next((each.sharer for each in received if each.history is history), None)
            sharer = origin_of(node) if is_split else passed
            form = int(gradient.storage_offset()), tuple(gradient.shape), gradient.dtype
            inputs[position] = _Waiting(history, *form, sharer)

    def before_write(self, history: StorageHistory) -> None:
        if self._backward is None:
            return
        node = gradients.current_node()
        own = [w for w in self._waiting.get(node, {}).values() if w and w.history is history]
        for other, inputs in self._waiting.items() if own else ():
            for waiting in inputs.values() if other is not node else ():
                if waiting and waiting.history is history and waiting.offset == own[0].offset:
                    self._threatened = other, own[0], _checksum(waiting)
                    self._was_threatened = True
                    return

    def watches(self, name: str, reads_values: bool) -> bool:
        return reads_values or name == "register_hook"

    def after_operation(self, operation: Operation) -> None:
        self._has_hooks |= operation.name == "register_hook"
        threatened, self._threatened = self._threatened, None
        if threatened is None or self._backward is None:
            return
        victim, gradient, before = threatened
        stack = self.tracker.stacks.take(operation.caller)
        if stack not in self._writes and _checksum(gradient) != before:
            histories = map(self.tracker.log.history, graph.leaves(graph.walk([victim])))
            self._writes[stack] = SharedWrite(
                stack,
                operation.name,
                gradient.sharer.stack if gradient.sharer else None,
                self._backward,
                victim.name(),
                [history for history in histories if history],
                gradient.shape,
                gradient.dtype,
            )


def _fault(context: DiagnosisContext, write: SharedWrite) -> Fault:
    written = context.site_of_stack(write.stack)
    name = context.written_name(written) or "the gradient"
    finding = Finding(
        cause=SharedGradientWrite(),
        evidence=context.evidence,
        tensor=TensorInfo(name, write.shape, str(write.dtype).removeprefix("torch.")),
        written=written,
        saved=context.site_of_stack(write.sharer),
        needed=context.site_of_stack(write.backward),
        node=write.victim,
        write_operation=write.operation,
        wrong_gradients=gradients_of(context, write.leaves),
    )
    return Fault(finding)


def _runs_python(node: Node) -> bool:
    return is_custom(node) or (graph.is_leaf(node) and gradients.has_hooks(node.variable))


def _checksum(gradient: _Waiting) -> int | None:
    if (storage := gradient.history()) is None:
        return None
    return checksum_of(torch.empty(0, dtype=gradient.dtype, device=storage.device).set_(storage))
