"""The one stream of events: operations, writes, saves, backward calls and optimizer steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from ipy_inplace.observe.log import LogEntry, StorageHistory
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.backward import BackwardCall
from ipy_inplace.torch_api.nodes import Node


@dataclass(slots=True)
class Operation:
    """A torch function that has just returned, or a call whose parts were not seen."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    written: Sequence[torch.Tensor]
    caller: FrameType


@dataclass
class Backward:
    """One call of `backward` or `autograd.grad`."""

    call: BackwardCall
    stack: Stack
    number: int
    """Among the calls from its place, counted from 1."""
    is_nested: bool
    """Another is under way, as it is around a reentrant checkpoint."""
    at_end: contextlib.ExitStack
    """For what has to be undone when it ends, also if it raises."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that it runs."""
        return graph.nodes_run_by(self.call)

    @cached_property
    def leaves(self) -> list[torch.Tensor]:
        return graph.leaves(self.nodes)


@dataclass
class Step:
    """An update of weights: an optimizer's step, or without one, a write by hand."""

    optimizer: torch.optim.Optimizer | None
    parameters: Sequence[torch.Tensor]
    stack: Stack
    has_closure: bool = False
    """Its gradients are computed within it."""


class Listener:
    """Overrides the events that it wants. It keeps none of them, since they hold tensors.

    Torch does not see what a listener does, and its errors do not reach the user's code. Only
    `around_backward` is not shielded like that.
    """

    def watches(self, name: str, reads_values: bool) -> bool:
        """Whether `after_operation` wants this function. It is asked once for each."""
        return True

    def after_operation(self, operation: Operation) -> None:
        pass

    def after_error(self, operation: Operation) -> None:
        """For a torch function that has raised, under a tracker that watches values."""

    def before_write(self, history: StorageHistory) -> None:
        pass

    def after_save(self, save: LogEntry) -> None:
        pass

    def before_backward(self, backward: Backward) -> None:
        pass

    def around_backward(self, backward: Backward) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def after_backward(self, backward: Backward) -> None:
        """Not called for one that has raised, and nor is `after_step`."""

    def before_step(self, step: Step) -> None:
        pass

    def after_step(self, step: Step) -> None:
        pass


_EVENTS = [name for name in vars(Listener) if name.startswith(("before_", "around_", "after_"))]


class Stream:
    """Hands each event to the listeners that want it, in the order in which they came."""

    def __init__(self, guarded: Callable[..., object]) -> None:
        self.handlers: dict[str, list[Callable[[Any], Any]]] = {event: [] for event in _EVENTS}
        self.by_function: dict[Any, Any] = {}
        """What the mode has worked out for each function. It is void once the listeners change."""
        self.backwards_under_way = 0
        self._listeners: list[Listener] = []
        self._guarded = guarded

    @contextlib.contextmanager
    def listening(self, *listeners: Listener) -> Iterator[None]:
        self._use([*self._listeners, *listeners])
        try:
            yield
        finally:
            self._use([each for each in self._listeners if each not in listeners])

    def emit(self, event: str, subject: object) -> None:
        for handler in self.handlers[event]:
            self._guarded(handler, subject)

    def watchers(self, name: str, reads_values: bool) -> list[Callable[[Operation], None]]:
        """Return the handlers for the operations of one function."""
        wanting = self._overriding("after_operation")
        return [each.after_operation for each in wanting if each.watches(name, reads_values)]

    def emit_operation(self, operation: Operation, reads_values: bool) -> None:
        """For the few operations that the mode does not see."""
        for handler in self.watchers(operation.name, reads_values):
            self._guarded(handler, operation)

    def _use(self, listeners: list[Listener]) -> None:
        self._listeners = listeners
        self.by_function.clear()
        for event in _EVENTS:
            self.handlers[event] = [getattr(each, event) for each in self._overriding(event)]

    def _overriding(self, event: str) -> list[Listener]:
        plain = getattr(Listener, event)
        return [each for each in self._listeners if getattr(type(each), event) is not plain]
