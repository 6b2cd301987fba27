"""Follow marked values through the forward pass, to learn which of them a loss is made of.

A cut is an operation with an input that requires grad and a result that does not. Most are
harmless, so each only marks its result. Marks pass from inputs to results, and backward collects
those that reached it. Sets of marks and of leaves are the bits of an integer.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from ipy_inplace.checks.tools import cutting
from ipy_inplace.core.causes import CutBy
from ipy_inplace.observe.events import Backward, Listener, Operation
from ipy_inplace.observe.log import origin_of, tick
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, storage_of

_TRACED_BACKWARDS = 4
"""Steps repeat, so tracing rests after this many, until the graph changes."""
_MOST_OPERATIONS = 50_000
_MOST_MARKS = _MOST_SHAPES = 10_000
_MARKS, _LEAVES = "ipy_inplace.marks", "ipy_inplace.leaves"
DATA = 1
"""The mark on each node that takes in a tensor from outside the graph."""


class Mark(NamedTuple):
    """A cut; a check's `tag`; or with neither, an operation that may have taken a number in."""

    stack: Stack
    by: CutBy | None = None
    operation: str = ""
    leaves: int = 0
    """Those behind the tensor that was cut."""
    switch: Stack | None = None
    """What turned grad mode off."""
    tag: Hashable = None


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


class Flow(Listener):
    """Holds no tensor and no node: marks die with their storage."""

    def __init__(self, tracker: Tracker) -> None:
        self.marks: dict[Mark, int] = {}
        self.births: dict[int, int] = {}
        """When each mark was first made."""
        self.sources: dict[int, int] = {}
        """For each cut, when the node was made that it has cut off most recently."""
        self.targets = 0
        """The marks that came into a loss function as its target."""
        self.fed = 0
        """The leaves that some backward has reached."""
        self.grad_mode = cutting.GradMode(tracker.stacks)
        self._tracker = tracker
        self._is_awake: bool = True
        self._token = object()
        """Tells our notes on a node from those of another run."""
        self._marked: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
        self._leaves: dict[tuple[int, int], int] = {}
        self._escapes: dict[Stack, int] = {}

    @property
    def has_room(self) -> bool:
        """Whether it can serve another cell, which may use what this one has cut."""
        return len(self.births) + len(self._leaves) < _MOST_MARKS // 2

    def begin_cell(self) -> None:
        # What an earlier cell has trained and then cut off is a finished part.
        marks = [(m._replace(leaves=m.leaves & ~self.fed), bit) for m, bit in self.marks.items()]
        self.marks, self.fed = dict(marks), 0
        self.births = dict.fromkeys(self.births, 0)
        self.arrivals: dict[int, int] = {}
        """By the number of a backward call, the marks that it was the first to meet."""
        self._arrived = 0
        self.reaches: dict[Stack, Reach] = {}
        self.latest = Reach()
        self.is_traced = self.is_new_shape = False
        """Of the backward call that is under way."""
        self.traced_calls = 0
        self.has_overflowed = False
        self.grad_mode.reset()
        self._shapes: set[int] = set()
        self._wake()

    def marks_in(self, bits: int) -> Iterator[tuple[Mark, int]]:
        """Oldest first."""
        return ((mark, bit) for mark, bit in self.marks.items() if bits & bit)

    def marks_on(self, node: Node) -> int:
        """Return the marks that enter the graph at a node."""
        if graph.is_leaf(node):
            return self._marks_of(node.variable)
        return self._noted(node, _MARKS) or 0

    def tag(self, tensor: torch.Tensor, tag: Hashable, stack: Stack) -> None:
        """Put a check's own mark on a value. `tags_reached` tells whether it went into a loss."""
        if (mark := Mark(stack, tag=tag)) not in self.marks:
            self._wake()
        if not self._is_awake:
            return
        if (node := grad_fn_of(tensor)) is not None:
            self._add_marks(node, self._bit(mark))
        else:
            self._set_marks(tensor, self._bit(mark) | self._marks_of(tensor))

    def tags_reached(self) -> Iterator[tuple[Mark, Stack]]:
        """Yield each tag that went into a loss, with the place of that backward call."""
        for mark, bit in self.marks.items():
            places = (stack for stack, reach in self.reaches.items() if reach.marks & bit)
            if mark.tag is not None and (backward := next(places, None)):
                yield mark, backward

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
        return self.leaves_under(root)

    def leaves_under(self, root: Node) -> int:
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

    def watches(self, name: str, reads_values: bool) -> bool:
        return reads_values or name in cutting.WATCHED

    def after_operation(self, operation: Operation) -> None:
        if operation.name == gradients.GRAD_SWITCH:
            self.grad_mode.note_switch(operation.args[0], operation.caller)
            return
        if self._node_places != self._tracker.log.node_places:  # a line has its first turn
            self._wake()
        if self._is_awake and not self._tracker.stream.backwards_under_way:
            self._follow(operation)

    def before_backward(self, backward: Backward) -> None:
        self.latest, self.is_traced, self.is_new_shape = Reach(), False, False
        if gradients.is_transformed():
            return
        weights = (id(leaf) for leaf in backward.leaves if isinstance(leaf, torch.nn.Parameter))
        shape = hash((backward.stack, *map(type, backward.nodes), *weights))
        self.is_traced, self.is_new_shape = self._is_awake, shape not in self._shapes
        if (self.is_traced or self.is_new_shape) and len(self._leaves) < _MOST_MARKS:
            self.fed |= self.bits_of(backward.leaves)
        if self.is_traced:
            self._collect(backward)
            self.traced_calls += not backward.is_nested
            self._backwards_left -= 1
            self._is_awake = self._backwards_left > 0
        self._escapes = {}
        if self.is_new_shape:
            self._shapes = self._shapes if len(self._shapes) < _MOST_SHAPES else set()
            self._shapes.add(shape)
            self._wake()

    def _wake(self) -> None:
        self._backwards_left, self._operations_left = _TRACED_BACKWARDS, _MOST_OPERATIONS
        self._node_places = self._tracker.log.node_places
        self._is_awake = max(len(self.births), len(self._leaves)) < _MOST_MARKS
        self.has_overflowed |= not self._is_awake

    def _follow(self, operation: Operation) -> None:
        name, args, caller = operation.name, operation.args, operation.caller
        if name in cutting.FLAGS:
            if not args[0].requires_grad and isinstance(args[0], torch.nn.Parameter):
                cut = Mark(self._here(caller), CutBy.FREEZE, name, self.bit_of(args[0]))
                self._set_marks(args[0], self._bit(cut))
        elif name in cutting.NEW_LEAVES:
            for source in tensors_in(args[:1]):
                bits = self._marks_of(source) | self._cut(name, CutBy.REWRAP, [source], caller)
                self._set_marks(operation.result, bits | self._passage(caller))
        elif name in cutting.TO_PYTHON:
            if bits := self._marks_of(args[0]) | self._cut(name, CutBy.NUMBER, args[:1], caller):
                stack = self._here(caller)
                self._escapes[stack] = self._escapes.get(stack, 0) | bits
        elif results := cutting.results_of(operation):
            self._pass_on(name, cutting.inputs_of(operation), results, caller)
            self._operations_left -= 1
            if not self._operations_left or len(self.births) >= _MOST_MARKS:
                self._is_awake, self.has_overflowed = False, True

    def _collect(self, backward: Backward) -> None:
        call, stack = backward.call, backward.stack
        roots = tensors_in(call.roots)
        nodes = graph.walk(graph.root_nodes(call.roots)) if call.inputs else backward.nodes
        latest = self.latest = Reach(operations={stack}, escapes=self._escapes)
        latest.starts_at_leaf = not nodes and not call.inputs
        if latest.starts_at_leaf and roots and (history := self._tracker.log.known(roots[0])):
            latest.forced_by = history.origin.stack if history.origin else None
        for tensor in (*roots, *graph.leaves(nodes)):
            latest.restarted |= self._marks_of(tensor)
        latest.marks = latest.restarted
        for node in nodes:
            latest.marks |= self._noted(node, _MARKS) or 0
            if self._escapes and (origin := origin_of(node)) and not graph.is_leaf(node):
                latest.operations.add(origin.stack)
        if not call.inputs or not call.keeps_graph:  # else it is a part of a forward pass
            reach = self.reaches.setdefault(stack, Reach(starts_at_leaf=True))
            met = functools.reduce(operator.or_, latest.escapes.values(), latest.marks)
            if met & ~self._arrived:
                self.arrivals[self._tracker.tally["backward"] + 1] = met & ~self._arrived
                self._arrived |= met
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
        if len(each) > 1 and cutting.is_loss(name):
            self.targets |= each[1] & ~each[0]
        for result in results:
            node = grad_fn_of(result)
            if node is not None and name != "data =":
                has_data = any(not t.requires_grad and t.numel() > 1 for t in inputs)
                if inherited or has_data:
                    self._add_marks(node, inherited | DATA if has_data else inherited)
                continue
            is_input = any(result is tensor for tensor in inputs)
            if is_input and result.requires_grad and name not in ("data =", "copy_"):
                continue  # an update of a parameter, or a call that changes nothing
            bits = inherited
            if is_input and result.requires_grad:  # as in `p.data = p.data - step`
                own = self.bit_of(result)
                bits = sum(bit for mark, bit in self.marks_in(bits) if not mark.leaves & own)
            if sources := [t for t in inputs if t.requires_grad and t is not result]:
                by, place = cutting.means_of(name, result, caller, self.grad_mode)
                bits |= self._cut(name, by, sources, place)
            bits |= self._passage(caller)
            self._set_marks(result, bits)
            if is_input and (base := base_of(result)) is not result and name[-1] == "_":
                self._set_marks(base, bits | self._marks_of(base))  # a write through a view

    def _cut(self, name: str, by: CutBy, inputs: Iterable[torch.Tensor], caller: FrameType) -> int:
        """Return the mark for cutting off those inputs that require grad."""
        if not (sources := [tensor for tensor in inputs if tensor.requires_grad]):
            return 0
        behind = 0
        for tensor in sources:
            behind |= self.leaves_behind(tensor)
        switch = self.grad_mode.switch if by is CutBy.NO_GRAD else None
        bit = self._bit(Mark(self._here(caller), by, name, behind, switch))
        if (node := grad_fn_of(sources[0])) and (origin := origin_of(node)):
            self.sources[bit] = origin.step
        return bit

    def _passage(self, caller: FrameType) -> int:
        return self._bit(Mark(self._here(caller))) if self._escapes else 0

    def _here(self, caller: FrameType) -> Stack:
        return self._tracker.stacks.take(caller)

    def _bit(self, mark: Mark) -> int:
        if mark not in self.marks:
            bit = self.marks[mark] = DATA << 1 + len(self.births)
            self.births[bit] = tick()
        return self.marks[mark]

    def _noted(self, node: Node, key: str) -> int | None:
        token, bits = node.metadata.get(key, (None, None))
        return bits if token is self._token else None

    def _add_marks(self, node: Node, bits: int) -> None:
        node.metadata[_MARKS] = self._token, bits | (self._noted(node, _MARKS) or 0)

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
