"""Notice a hook or a custom backward that writes to a gradient that another branch shares.

Addition hands the very same tensor to both of its inputs. So while backward runs, this keeps a
list of the gradients that wait for their node, and looks each write up in it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from ipy_inplace.observe.log import NodeOrigin, StorageHistory, origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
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


class SharedGradients:
    """It acts only on graphs with a hook or a custom Function, since nothing else can write."""

    def __init__(self, tracker: Tracker) -> None:
        self.writes: dict[Stack, SharedWrite] = {}
        self.has_hooks = False
        self._tracker = tracker
        self._waiting: dict[Node, dict[int, _Waiting | None]] = {}
        """By node and input. None stands for a sum of several gradients, which is a new tensor."""
        self._threatened: tuple[Node, _Waiting, int | None] | None = None
        self._backward: Stack | None = None
        self._was_threatened = False

    def before_backward(
        self, nodes: list[Node], stack: Stack, number: int, unhook: contextlib.ExitStack
    ) -> None:
        # A write such as `clamp_` may change nothing for a long time.
        if number > _WATCHED_BACKWARDS and (self.writes or not self._was_threatened):
            return
        if not (self.has_hooks or any(map(_runs_python, nodes))):
            return
        for node in nodes:
            hook = functools.partial(self._tracker.guarded, self._after_node, node)
            unhook.callback(node.register_hook(hook).remove)
        if self._backward is None:
            self._backward = stack
            self._tracker.write_listeners.append(self._before_write)
            unhook.callback(self._after_backward)

    def _after_backward(self) -> None:
        self._tracker.write_listeners.remove(self._before_write)
        self._waiting, self._threatened, self._backward = {}, None, None

    def _after_node(self, node: Node, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
        received = [each for each in self._waiting.pop(node, {}).values() if each]
        for (child, position), gradient in zip(node.next_functions, outgoing, strict=False):
            if child is None or gradient is None:
                continue
            inputs, history = (
                self._waiting.setdefault(child, {}),
                self._tracker.log.history(gradient),
            )
            if position in inputs or history is None or not gradients.is_readable(gradient):
                inputs[position] = None
                continue
            is_split = sum(other is not None for other in outgoing) > 1
            passed = next((each.sharer for each in received if each.history is history), None)
            sharer = origin_of(node) if is_split else passed
            form = int(gradient.storage_offset()), tuple(gradient.shape), gradient.dtype
            inputs[position] = _Waiting(history, *form, sharer)

    def _before_write(self, history: StorageHistory) -> None:
        node = gradients.current_node()
        own = [w for w in self._waiting.get(node, {}).values() if w and w.history is history]
        for other, inputs in self._waiting.items() if own else ():
            for waiting in inputs.values() if other is not node else ():
                if waiting and waiting.history is history and waiting.offset == own[0].offset:
                    self._threatened = other, own[0], _checksum(waiting)
                    self._was_threatened = True
                    return

    def after_operation(self, name: str, caller: FrameType) -> None:
        threatened, self._threatened = self._threatened, None
        if threatened is None or self._backward is None:
            return
        victim, gradient, before = threatened
        stack = self._tracker.stacks.take(caller)
        if stack not in self.writes and _checksum(gradient) != before:
            histories = map(self._tracker.log.history, graph.leaves(graph.walk([victim])))
            self.writes[stack] = SharedWrite(
                stack,
                name,
                gradient.sharer.stack if gradient.sharer else None,
                self._backward,
                victim.name(),
                [history for history in histories if history],
                gradient.shape,
                gradient.dtype,
            )


def _runs_python(node: Node) -> bool:
    return is_custom(node) or (graph.is_leaf(node) and gradients.has_hooks(node.variable))


def _checksum(gradient: _Waiting) -> int | None:
    if (storage := gradient.history()) is None:
        return None
    return checksum_of(torch.empty(0, dtype=gradient.dtype, device=storage.device).set_(storage))
