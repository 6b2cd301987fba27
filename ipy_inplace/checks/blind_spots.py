"""What the check of saved tensors has covered, and what the run met that no check sees into."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_inplace.checks.check import Check, Tools
from ipy_inplace.core.coverage import Compared, Coverage, Gap, Limit
from ipy_inplace.observe.events import Backward, Operation
from ipy_inplace.observe.log import LogEntry, StorageHistory, origin_of
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.compiler import is_opaque
from ipy_inplace.torch_api.nodes import Node, slot_names
from ipy_inplace.torch_api.operations import REFILLS, plain_name
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of

_SAVE_NOTHING = frozenset({"add", "sub", "neg", *map(plain_name, REFILLS)})


class BlindSpots(Check):
    """It finds no fault. It only keeps the all-clear from claiming too much."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._saves = 0
        self._limits: set[Limit] = set()

    def after_save(self, save: LogEntry) -> None:
        self._saves += 1

    def watches(self, name: str, reads_values: bool) -> bool:
        is_write = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        return is_write and plain_name(name) not in _SAVE_NOTHING

    def after_operation(self, operation: Operation) -> None:
        for tensor in operation.written:
            if (base := base_of(tensor)) is not tensor and grad_fn_of(base) is not None:
                self._limits.add(Limit.VIEW_WRITE)

    def before_write(self, history: StorageHistory) -> None:
        if self.tracker.stream.backwards_under_way and any(save() for save in history.saves):
            self._limits.add(Limit.WRITE_IN_BACKWARD)

    def before_backward(self, backward: Backward) -> None:
        if gradients.is_transformed() or gradients.has_dispatch_mode():
            self._limits.add(Limit.TRANSFORM)
        elif self.flow.is_new_shape or self.flow.is_traced:
            for node in backward.nodes:
                if is_opaque(node):
                    self._limits.add(Limit.OPAQUE_CODE)
                elif not graph.is_leaf(node) and not self._was_watched(node):
                    self._limits.add(Limit.UNWATCHED_GRAPH)

    def coverage(self) -> Iterator[Coverage]:
        yield Compared(self._saves, self.tracker.tally["written"])
        yield from (Gap(limit) for limit in Limit if limit in self._limits)

    def _was_watched(self, node: Node) -> bool:
        if (origin := origin_of(node)) is None:  # a checkpoint's second pass leaves no origin
            return bool(self.tracker.stream.backwards_under_way)
        return origin.epoch.checks_values or not slot_names(type(node))  # type: ignore[arg-type]
