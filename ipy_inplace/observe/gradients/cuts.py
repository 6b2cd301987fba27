"""Follow the values that have left the graph, to learn which of them a loss is made of.

A cut is an operation with an input that requires grad and a result that does not. Most are
harmless, so each only marks its result. Marks pass from inputs to results, and backward collects
those that reached it. Sets of cuts and of leaves are the bits of an integer.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from ipy_inplace.core.causes import CutBy
from ipy_inplace.observe.log import origin_of, tick
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.backward import BackwardCall
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, storage_of

_TRACED_BACKWARDS = 4
"""Steps repeat, so tracing rests after this many, until a new backward call or optimizer comes."""
_MOST_OPERATIONS = 50_000
_MOST_MARKS = 10_000

_TO_PYTHON = frozenset({"item", "tolist", "__float__", "__int__", "numpy", "__array__"})
_BY_NAME = {
    "detach": CutBy.DETACH,
    "detach_": CutBy.DETACH,
    "data": CutBy.DETACH,
    "data =": CutBy.DETACH,
    "tensor": CutBy.REWRAP,
    "as_tensor": CutBy.REWRAP,
    "asarray": CutBy.REWRAP,
    "new_tensor": CutBy.REWRAP,
    "grad": CutBy.GRADIENT,
}
_FLAGS = ("requires_grad_", "requires_grad =")
_READ_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")
_CUTS, _LEAVES = "ipy_inplace.cuts", "ipy_inplace.leaves"


class Mark(NamedTuple):
    """A cut; or with no `by`, an operation outside the graph that may have taken a number in."""

    stack: Stack
    by: CutBy | None = None
    operation: str = ""
    leaves: int = 0
    """Those behind the tensor that was cut."""
    switch: Stack | None = None
    """What turned grad mode off."""


@dataclass
class Reach:
    """What has gone into the backward calls from one place."""

    marks: int = 0
    operations: set[Stack] = field(default_factory=set)
    """Those of its graph, and the call itself: each may have taken a Python number in."""
    escapes: dict[Stack, int] = field(default_factory=dict)
    """Where marked values became numbers or arrays during its forward pass."""
    starts_at_leaf: bool = False
    """The loss has no graph, and requires grad only because it was told to."""
    forced_by: Stack | None = None
    restarted: int = 0
    """The marks on its leaves: values that were cut, and then told to require grad."""


class CutTracer:
    """Holds no tensor and no node: marks die with their storage."""

    def __init__(self, tracker: Tracker) -> None:
        self.is_awake = True
        self.marks: dict[Mark, int] = {}
        self.targets = 0
        """The marks that came into a loss function as its target."""
        self.fed = 0
        """The leaves that some backward has reached."""
        self._tracker = tracker
        self._token = object()
        """Tells our notes on a node from those of another tracer."""
        self._marked: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
        self._mark_count = 0
        self._leaves: dict[tuple[int, int], int] = {}
        self._escapes: dict[Stack, int] = {}
        self.begin_cell()

    @property
    def has_room(self) -> bool:
        """Whether it can serve another cell, which may use what this one has cut."""
        return self._mark_count + len(self._leaves) < _MOST_MARKS // 2

    def begin_cell(self) -> None:
        # What an earlier cell has trained and then cut off is a finished part.
        self.marks = {m._replace(leaves=m.leaves & ~self.fed): bit for m, bit in self.marks.items()}
        self.fed = 0
        self.reaches: dict[Stack, Reach] = {}
        self.latest = Reach()
        self.starved: dict[int, tuple[int, bool]] = {}
        """By optimizer: the leaves that had no gradient at any step, and whether that is all."""
        self.trained_before = 0
        """The starved leaves that their optimizer has a state for."""
        self.first_backward: int | None = None
        self.switch: Stack | None = None
        self._switches = 0
        self._wake()

    def marks_in(self, bits: int) -> Iterator[tuple[Mark, int]]:
        """Oldest first."""
        return ((mark, bit) for mark, bit in self.marks.items() if bits & bit)

    def bit_of(self, leaf: torch.Tensor) -> int:
        history = self._tracker.log.history(leaf)
        key = id(leaf), history.number if history else 0  # an id alone may be used again
        return self._leaves.setdefault(key, 1 << len(self._leaves))

    def bits_of(self, leaves: Iterable[torch.Tensor]) -> int:
        return sum({self.bit_of(leaf) for leaf in leaves})

    def leaves_behind(self, tensor: torch.Tensor) -> int:
        root = grad_fn_of(tensor)
        if root is None:  # a view that was taken without grad still says that it requires grad
            base = tensor if torch.is_grad_enabled() else base_of(tensor)
            if (root := grad_fn_of(base)) is None:
                return self.bit_of(base)
        pending = [root]
        while pending:
            node = pending[-1]
            if self._noted(node, _LEAVES) is None:
                children = graph.children(node)
                if unknown := [c for c in children if self._noted(c, _LEAVES) is None]:
                    pending += unknown
                    continue
                bits = self.bit_of(node.variable) if graph.is_leaf(node) else 0
                for child in children:
                    bits |= self._noted(child, _LEAVES) or 0
                node.metadata[_LEAVES] = self._token, bits
            pending.pop()
        return self._noted(root, _LEAVES) or 0

    def note_switch(self, is_on: bool, caller: FrameType) -> None:
        """Keep the outermost of the calls that have turned grad mode off."""
        names = caller.f_code.co_name, caller.f_back and caller.f_back.f_code.co_name
        if is_on:
            self._switches = 0
        else:
            self._switches = max(self._switches + (-1 if "__exit__" in names else 1), 0)
        if not self._switches:
            self.switch = None
        elif self.switch is None:
            self.switch = self._tracker.stacks.take(caller)

    def after_operation(
        self, name: str, args: Sequence[Any], kwargs: Any, result: Any, caller: FrameType
    ) -> None:
        if name in _FLAGS:
            if not args[0].requires_grad and isinstance(args[0], torch.nn.Parameter):
                cut = Mark(self._here(caller), CutBy.FREEZE, name, self.bit_of(args[0]))
                self._set_marks(args[0], self._bit(cut))
            return
        is_assignment = name in ("__setitem__", "data =")
        results = [args[0]] if is_assignment else tensors_in([result])
        if name in _TO_PYTHON:
            self._note_escape(name, args[0], caller)
        elif results and not _ignores_values(name, result):
            inputs = tensors_in(args[:1] if name in _READ_FIRST_ONLY else [*args, *kwargs.values()])
            if name.startswith("new_"):
                inputs = inputs[1:]
            self._pass_on(name, inputs, results, caller)
            self._operations_left -= 1
            self.is_awake = self._operations_left > 0 and self._mark_count < _MOST_MARKS

    def after_new_leaf(
        self, name: str, source: torch.Tensor, leaf: torch.Tensor, caller: FrameType
    ) -> None:
        bits = self._marks_of(source)
        if source.requires_grad:
            behind = self.leaves_behind(source)
            bits |= self._bit(Mark(self._here(caller), CutBy.REWRAP, name, behind))
        self._set_marks(leaf, bits | self._passage(caller))

    def before_backward(
        self, call: BackwardCall, nodes: list[Node], stack: Stack, number: int
    ) -> None:
        self.latest, self.first_backward = Reach(), self.first_backward or tick()
        if self.is_awake:
            self._collect(call, stack)
            self.fed |= self.bits_of(graph.leaves(nodes))
            self._backwards_left -= 1
            self.is_awake = self._backwards_left > 0
        self._escapes = {}
        if number == 1:
            self._wake()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (known := self.starved.get(id(optimizer))) is None:
            self._wake()
        elif not known[0]:
            return
        trained = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        starved = [p for p in trained if p.grad is None]
        self.trained_before |= self.bits_of(p for p in starved if optimizer.state.get(p))
        bits, is_all = known or (-1, True)
        is_all &= len(starved) == len(trained)
        self.starved[id(optimizer)] = bits & self.bits_of(starved), is_all

    def _wake(self) -> None:
        self._backwards_left, self._operations_left = _TRACED_BACKWARDS, _MOST_OPERATIONS
        self.is_awake = self._mark_count < _MOST_MARKS

    def _collect(self, call: BackwardCall, stack: Stack) -> None:
        roots, nodes = tensors_in(call.roots), graph.walk(graph.root_nodes(call.roots))
        latest = self.latest = Reach(operations={stack}, escapes=self._escapes)
        latest.starts_at_leaf = not nodes and not call.inputs
        if latest.starts_at_leaf and roots and (history := self._tracker.log.known(roots[0])):
            latest.forced_by = history.origin.stack if history.origin else None
        for tensor in (*roots, *graph.leaves(nodes)):
            latest.restarted |= self._marks_of(tensor)
        latest.marks = latest.restarted
        for node in nodes:
            latest.marks |= self._noted(node, _CUTS) or 0
            if self._escapes and (origin := origin_of(node)) and not graph.is_leaf(node):
                latest.operations.add(origin.stack)
        if not call.inputs or not call.keeps_graph:  # else it is a part of a forward pass
            reach = self.reaches.setdefault(stack, Reach(starts_at_leaf=True))
            reach.marks |= latest.marks
            reach.restarted |= latest.restarted
            reach.operations |= latest.operations
            reach.forced_by = latest.forced_by
            reach.starts_at_leaf &= latest.starts_at_leaf
            for place, bits in latest.escapes.items():
                reach.escapes[place] = reach.escapes.get(place, 0) | bits

    def _pass_on(
        self, name: str, inputs: list[torch.Tensor], results: list[torch.Tensor], caller: FrameType
    ) -> None:
        each = [*map(self._marks_of, inputs)]
        inherited = 0
        for bits in each:
            inherited |= bits
        if len(each) > 1 and name.endswith(_LOSSES):
            self.targets |= each[1] & ~each[0]
        for result in results:
            node = grad_fn_of(result)
            if node is not None and name != "data =":
                if inherited:
                    node.metadata[_CUTS] = self._token, inherited | (self._noted(node, _CUTS) or 0)
                continue
            is_input = any(result is tensor for tensor in inputs)
            if is_input and result.requires_grad and name not in ("data =", "copy_"):
                continue  # an update of a parameter, or a call that changes nothing
            bits, behind = inherited, 0
            if is_input and result.requires_grad:  # as in `p.data = p.data - step`
                own = self.bit_of(result)
                bits = sum(bit for mark, bit in self.marks_in(bits) if not mark.leaves & own)
            for tensor in inputs:
                if tensor.requires_grad and tensor is not result:
                    behind |= self.leaves_behind(tensor)
            if behind:
                by, place = _means_of(name, result, caller)
                switch = self.switch if by is CutBy.NO_GRAD else None
                bits |= self._bit(Mark(self._here(place), by, name, behind, switch))
            bits |= self._passage(caller)
            self._set_marks(result, bits)
            if is_input and (base := base_of(result)) is not result and name[-1] == "_":
                self._set_marks(base, bits | self._marks_of(base))  # a write through a view

    def _note_escape(self, name: str, tensor: torch.Tensor, caller: FrameType) -> None:
        stack, bits = self._here(caller), self._marks_of(tensor)
        if tensor.requires_grad:
            bits |= self._bit(Mark(stack, CutBy.NUMBER, name, self.leaves_behind(tensor)))
        if bits:
            self._escapes[stack] = self._escapes.get(stack, 0) | bits

    def _passage(self, caller: FrameType) -> int:
        return self._bit(Mark(self._here(caller))) if self._escapes else 0

    def _here(self, caller: FrameType) -> Stack:
        return self._tracker.stacks.take(caller)

    def _bit(self, mark: Mark) -> int:
        if mark not in self.marks:
            self.marks[mark] = 1 << self._mark_count
            self._mark_count += 1
        return self.marks[mark]

    def _noted(self, node: Node, key: str) -> int | None:
        token, bits = node.metadata.get(key, (None, None))
        return bits if token is self._token else None

    def _marks_of(self, tensor: torch.Tensor) -> int:
        # By storage and id, since torch refuses to swap a tensor that has a weak reference.
        storage = storage_of(tensor) if self._marked else None
        bits = 0 if storage is None else self._marked.get(storage, {}).get(id(tensor), 0)
        return bits if bits and grad_fn_of(tensor) is None else 0

    def _set_marks(self, tensor: torch.Tensor, bits: int) -> None:
        if (storage := storage_of(tensor)) is None:
            return
        if bits:
            self._marked.setdefault(storage, {})[id(tensor)] = bits
        elif storage in self._marked:
            self._marked[storage].pop(id(tensor), None)


def _ignores_values(name: str, result: Any) -> bool:
    """Whether the result takes no more than its form from the inputs."""
    if name.startswith("new_"):
        return name != "new_tensor"
    return name.endswith("_like") or (name == "grad" and isinstance(result, torch.Tensor))


def _means_of(name: str, result: torch.Tensor, caller: FrameType) -> tuple[CutBy, FrameType]:
    """How an operation cuts the graph, and the frame that is to blame."""
    if name in _BY_NAME:
        return _BY_NAME[name], caller
    if not (result.is_floating_point() or result.is_complex()) or torch.is_grad_enabled():
        return CutBy.STEP_FUNCTION, caller
    frame: FrameType | None = caller
    while frame is not None:
        if frame.f_code.co_qualname == gradients.REENTRANT_FORWARD:
            return CutBy.CHECKPOINT, frame
        frame = frame.f_back
    return CutBy.NO_GRAD, caller
