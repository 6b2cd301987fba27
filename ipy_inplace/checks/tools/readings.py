"""Note which results hold a NaN or an infinity, and which inputs they got it from.

On the CPU each result is read at once, and only a bad one leaves a record. On a device that would
mean waiting, so there every result leaves its extremes behind, to be read if a gradient is bad.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from ipy_inplace.checks.tools.extremes import (
    Extremes,
    extremes_of,
    is_nan,
    is_read_at_once,
    may_be_bad,
    values_at_fault,
)
from ipy_inplace.observe.events import Listener, Operation
from ipy_inplace.observe.log import LogEntry, StorageHistory
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.source.syntax.writes import VIEWS
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, storage_of

_LONGEST_CHAIN = 5_000
_READING = "ipy_inplace.reading"
_NO_NEW_VALUES = (VIEWS - {"__getitem__", "contiguous", "flatten", "reshape"}) | {"grad"}
_ELEMENTWISE = frozenset(
    """acos acosh add arccos arcsin asin atan2 atanh cosh div divide exp exp2 expm1 float_power half
    log log10 log1p log2 logit mul multiply pow reciprocal rsqrt sinh sqrt square sub tan to
    true_divide truediv xlogy""".split()  # noqa: SIM905
)
_MAKE_NO_NAN = frozenset(
    {"add", "sub", "mul", "iadd", "isub", "imul", "lerp", "addcmul", "clamp", "relu"}
)
"""From finite values. So a target of theirs that holds NaN afterwards was non-finite before."""
_SPREADS = ("std", "var", "std_mean", "var_mean")
_REVERSED = {"rdiv": "div", "rtruediv": "div", "rpow": "pow", "rsub": "sub"}


@dataclass(eq=False)
class Reading:
    """One result, or with `given`, an input that no tracked operation made."""

    stack: Stack | None
    operation: str
    extremes: Extremes
    shape: tuple[int, ...]
    dtype: torch.dtype
    parents: Sequence[Reading] = ()
    inputs: Sequence[Extremes] = ()
    """Their values at the first bad element, or where that is not known, their extremes."""
    is_literal: bool = False
    """The code spells the infinity out, as it does for a mask."""
    given: StorageHistory | None = None
    has_graph: bool = False
    is_old: bool = False
    """All that is bad in it was there before any tracked operation."""
    depth: int = 0
    in_backward: bool = False
    """It stands for the operation's derivative, and the forward pass was finite."""

    element: tuple[int, ...] | None = None
    """The first bad one. On a device it is known only in a run that may wait."""
    bad_rows: int = 0
    is_of_one_element: bool = False
    is_weight: bool = False
    written_by: LogEntry | None = None
    """For a `given` weight, the step that had written it last."""

    def locate(self, tensor: torch.Tensor) -> Reading:
        """Note where the tensor is non-finite."""
        if is_read_at_once(tensor) and tensor.dim():
            is_bad = ~tensor.detach().isfinite()
            first = torch.unravel_index(is_bad.flatten().byte().argmax(), is_bad.shape)
            self.element = tuple(map(int, first))
            self.bad_rows = int(is_bad.reshape(len(is_bad), -1).any(1).sum())
        return self

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        return float(self.extremes[0]), float(self.extremes[1])

    @property
    def is_bad(self) -> bool:
        return not all(map(math.isfinite, self._bounds))

    @property
    def has_nan(self) -> bool:
        return math.isnan(self._bounds[0])

    @property
    def has_only_minus_infinity(self) -> bool:
        return self._bounds[0] == -math.inf and self._bounds[1] < math.inf

    @property
    def is_mask(self) -> bool:
        """An infinity that is there on purpose."""
        is_given_mask = self.given is not None and self.has_only_minus_infinity
        return not self.has_nan and (self.is_literal or is_given_mask)

    @property
    def is_data(self) -> bool:
        return self.given is not None or self.operation == "tensor"

    def chain(self) -> list[Reading]:
        """From this one back to the operation that made the bad value out of good ones."""
        chain = [self]
        while bad := [parent for parent in chain[-1].parents if parent.is_bad]:
            chain.append(min(bad, key=_blame_order))
        return chain

    @property
    def has_lost_parents(self) -> bool:
        return self.depth < 0


def _blame_order(reading: Reading) -> tuple[bool, ...]:
    """State may be spoiled by the very value that it meets, when a step runs a second time."""
    return not reading.has_nan, reading.is_mask, reading.is_old


def reading_of_node(node: Node) -> Reading | None:
    return node.metadata.get(_READING)


class Readings(Listener):
    """The readings of the tensors that are alive, by their storage, so that views share them."""

    def __init__(self, tracker: Tracker) -> None:
        self.is_on = True
        self._tracker = tracker
        self._by_storage: weakref.WeakKeyDictionary[Any, Reading] = weakref.WeakKeyDictionary()

    def of(self, tensor: torch.Tensor) -> Reading | None:
        storage = storage_of(tensor) if self._by_storage else None
        return None if storage is None else self._by_storage.get(storage)

    @property
    def is_empty(self) -> bool:
        return not self._by_storage

    def assign(self, tensor: torch.Tensor, reading: Reading) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._by_storage[storage] = reading

    def forget_step(self) -> None:
        """A device's readings have served their step, and an optimizer writes unseen."""
        for storage, reading in list(self._by_storage.items()):
            if isinstance(reading.extremes[0], torch.Tensor):
                del self._by_storage[storage]

    def watches(self, name: str, reads_values: bool) -> bool:
        return reads_values and name not in _NO_NEW_VALUES

    def after_operation(self, operation: Operation) -> None:
        if not self.is_on:
            return
        name, args, result = operation.name, operation.args, operation.result
        if name == "__setitem__":
            result = args[0]
            if is_read_at_once(result) and not may_be_bad(
                args[2]
            ):  # the target may be a large buffer
                if (known := self.of(result)) and "empty" in known.operation:
                    self._forget(result)
                return
        elif isinstance(result, tuple) and result:
            result = result[0]
        if not isinstance(result, torch.Tensor) or not gradients.is_readable(result):
            return
        if name in VIEWS and base_of(result) is not result:
            return
        if gradients.has_dispatch_mode():  # it may count on seeing the same operations again
            return
        if (extremes := extremes_of(result)) is not None:
            # Running statistics have been updated by now, and have no part in the result.
            updated = {id(tensor) for tensor in operation.written if tensor is not result}
            inputs = [
                each for each in (*args, *operation.kwargs.values()) if id(each) not in updated
            ]
            self._note(name, inputs, result, extremes, operation.caller)
        elif args and result is args[0] and base_of(result) is result:
            self._forget(result)

    def _forget(self, tensor: torch.Tensor) -> None:
        """It has been overwritten, as the rubbish in a new parameter is."""
        if self.of(tensor):
            del self._by_storage[storage_of(tensor)]

    def _note(
        self,
        name: str,
        args: list[Any],
        result: torch.Tensor,
        extremes: Extremes,
        caller: FrameType,
    ) -> None:
        storage = storage_of(result)
        if storage is None or (name in ("to", "float", "contiguous") and result is args[0]):
            return
        stack, operation = self._tracker.stacks.take(caller), name.strip("_")
        if operation in _REVERSED:
            operation, args = _REVERSED[operation], args[::-1]
        tensors = [t for t in tensors_in(args) if gradients.is_readable(t)]
        others = [t for t in tensors if storage_of(t) is not storage]
        parents = [parent for t in others if (parent := self._parent(t, stack, operation))]
        is_in_place = len(others) < len(tensors)
        if is_in_place and (before := self.of(result)):
            parents.append(before)
        elif is_in_place and not parents and operation in _MAKE_NO_NAN and is_nan(extremes):
            parents.append(self._given(result, stack, operation, extremes))
        carrier = min(parents, key=_blame_order) if parents and is_read_at_once(result) else None
        if carrier and carrier.has_nan and (carrier.has_graph or not result.requires_grad):
            reading = carrier  # a NaN is only handed on
        else:
            reading = Reading(
                stack, operation, extremes, tuple(result.shape), result.dtype, parents
            )
            reading.is_literal = _spells_out_mask(reading, args, result)
            reading.is_old = bool(parents) and all(parent.is_old for parent in parents)
            reading.has_graph = result.requires_grad
            reading.is_of_one_element = operation in _SPREADS and args[0].numel() == result.numel()
            # A mask comes in every step, and is rarely to blame.
            if is_read_at_once(result) and not (
                reading.is_mask or (parents and not reading.has_nan)
            ):
                reading.locate(result)
            is_elementwise = operation in _ELEMENTWISE
            if not is_read_at_once(result):
                numbers = [(a, a) for a in args if type(a) in (int, float) and is_elementwise]
                reading.inputs = [*(parent.extremes for parent in parents), *numbers]
            elif not is_in_place:
                shown = args if is_elementwise else tensors
                reading.inputs = values_at_fault(shown, result if is_elementwise else None)
            reading.depth = 1 + max((parent.depth for parent in parents), default=0)
            if reading.depth > _LONGEST_CHAIN:
                reading.parents, reading.depth = (), -1
        self._by_storage[storage] = reading
        if (node := grad_fn_of(result)) is not None:
            node.metadata[_READING] = reading

    def _parent(self, tensor: torch.Tensor, stack: Stack, operation: str) -> Reading | None:
        known = self.of(tensor)
        if known and not is_read_at_once(tensor):
            return known
        if (extremes := extremes_of(tensor)) is None:
            return None
        if known and (known.has_nan or not math.isnan(extremes[0])):
            return known
        return self._given(tensor, stack, operation, extremes)

    def _given(
        self, tensor: torch.Tensor, stack: Stack, operation: str, extremes: Extremes
    ) -> Reading:
        history = self._tracker.log.history(tensor)
        given = Reading(
            stack,
            operation,
            extremes,
            tuple(tensor.shape),
            tensor.dtype,
            given=history,
            is_old=True,
        )
        steps = [w for w in history.writes[-1:] if w.operation.endswith(".step")] if history else []
        given.written_by = next(iter(steps), None)
        given.is_weight = bool(steps) or isinstance(base_of(tensor), torch.nn.Parameter)
        return given if not is_read_at_once(tensor) or given.is_mask else given.locate(tensor)


def _spells_out_mask(reading: Reading, args: list[Any], result: torch.Tensor) -> bool:
    """An infinity that is put among data is data too, unless it is negative."""
    infinities = [each for each in args if type(each) is float and math.isinf(each)]
    if reading.operation == "tensor" and not tensors_in(args):
        return result.numel() == 1 or (is_read_at_once(result) and reading.has_only_minus_infinity)
    is_data = reading.operation == "setitem" and not result.requires_grad
    return any(each < 0 or not is_data for each in infinities)
