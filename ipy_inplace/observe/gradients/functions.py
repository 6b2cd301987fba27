"""Keep copies of the inputs that the user's custom Functions get, to check them on later."""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from ipy_inplace.core.journal import replaced
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.private import private_function

_MOST_ELEMENTS = 1 << 23
_MOST_PLACES = 2


class FunctionCall(NamedTuple):
    arguments: tuple[Any, ...]
    """With copies of the tensors."""
    wanted: tuple[int, ...]
    """The positions of those that require grad."""


class FunctionCalls:
    """Of each place, the first call and a late one: first inputs are often all zero."""

    def __init__(self, tracker: Tracker) -> None:
        self.calls: dict[Any, dict[tuple[Stack, bool], FunctionCall]] = {}
        """A Function whose inputs were too large to copy, or out of sight, has none."""
        self._tracker = tracker
        self._counts: Counter[tuple[Any, Stack]] = Counter()

    def hook(self) -> AbstractContextManager[None]:
        """Meet each `ctx` as it is made, which is before `forward` can change an input."""
        owner, _ = private_function("function")
        earlier = vars(owner).get("__init__")

        def made(node: Node) -> None:
            if earlier:
                earlier(node)
            if not is_compiling():
                self._tracker.guarded(self._note, node, sys._getframe(1))

        return replaced(owner, "__init__", made)

    def _note(self, node: Node, caller: FrameType) -> None:
        function = gradients.function_of(node)
        module = sys.modules.get(function.__module__)
        if not (module is None or is_users_module(module)) or not torch.is_grad_enabled():
            return
        if (arguments := gradients.applied_in(caller)) is None:
            self.calls.setdefault(function, {})
            return
        wanted = tuple(i for i, value in enumerate(arguments) if _requires_grad(value))
        if not wanted or gradients.is_transformed() or gradients.has_dispatch_mode():
            return
        stack = self._tracker.stacks.take(caller)
        self._counts[function, stack] += 1
        count, calls = self._counts[function, stack], self.calls.setdefault(function, {})
        is_due = not count & (count - 1)  # a power of two
        if not is_due or len({stack, *(place for place, _ in calls)}) > _MOST_PLACES:
            return
        if sum(tensor.numel() for tensor in tensors_in(arguments)) <= _MOST_ELEMENTS:
            calls[stack, count > 1] = FunctionCall(tuple(map(_copied, arguments)), wanted)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and gradients.is_readable(value)


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
