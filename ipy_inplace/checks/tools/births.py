"""Notice a NaN or an infinity in the gradients, and find the operation where it was born."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ipy_inplace.checks.tools.extremes import (
    Extremes,
    extremes_of,
    is_read_at_once,
    values_at_fault,
)
from ipy_inplace.checks.tools.readings import Reading, Readings, reading_of_node
from ipy_inplace.observe.events import Backward, Listener, Operation, Step
from ipy_inplace.observe.log import StorageHistory, origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.backward import BackwardCall
from ipy_inplace.torch_api.nodes import Node, is_custom, slots_in
from ipy_inplace.torch_api.operations import tensors_in

_STEEP = re.compile(
    r"R?[sS]qrt|Pow|Log(?!Softmax|Sigmoid)|Xlog|Special|Div|Reciprocal|Exp(?!and)|A(cos|sin|tan)|Tan"
    r"Backward|Norm|Std|Linalg|Cholesky|Cdist|Pdist|Euclidean|Angle|Erfinv|[LD]i?gamma|Hypot|Prod|"
    r"Cumprod|Ctc|BinaryCross"
)
"""Nodes whose derivative can be infinite at a finite input."""
_ELEMENTWISE = re.compile(r"(R?[sS]qrt|Pow|Log\d*p?|Div|Reciprocal|A(cos|sin|tan)\w?)Backward\d")
_MASKING = re.compile(r"Relu|Threshold|Where|MaskedFill|Clamp|Hardtanh|NanToNum|Tri[lu]B|IndexPut")
"""Nodes that put zeros in the place of some gradients, however bad those are."""
_NORMALISING = re.compile(r"softmax|logsumexp|attention|cross_entropy")
_MOST_BAD_CALLS = 40
_HOPELESS = 20
"""A loss scaler that has halved its scale this many times in a row is not going to recover."""


@dataclass
class BadGradient:
    """A backward that left a gradient non-finite."""

    backward: Stack | None
    """Or the step, if the gradient turned bad after backward."""
    number: int
    """Of this call, among those from its place."""
    leaves: list[tuple[StorageHistory, torch.dtype]]
    steps: int
    """The optimizer steps before it."""
    is_loss_finite: bool
    birth: Reading | None = None
    masks: Sequence[Reading] = ()
    """Where the infinities came from that `birth` got."""
    was_left: bool = False
    """A gradient was non-finite before the run's first backward added to it."""
    read_by_step: Sequence[Reading] = ()
    """Of the gradients of the step before it, which on a device were not read then."""
    was_returned: bool = False
    """By `autograd.grad`, to code that may deal with it."""
    has_recovered: bool = False
    """A later backward from the same place was finite."""
    was_skipped: bool = False
    """Training went on, and the weights stayed finite."""


class _Passage(NamedTuple):
    """The gradients that went into a node and came out of it."""

    node: Node
    incoming: list[Extremes]
    outgoing: list[Extremes]
    saved: list[Extremes]
    made_by: Reading | None
    form: Reading
    """Of the first gradient that came out."""


class Births(Listener):
    """Reads the gradients once after each backward, which is its only wait for a device."""

    def __init__(self, tracker: Tracker, readings: Readings) -> None:
        self.readings, readings.is_on = readings, True
        self.bad: list[BadGradient] = []
        self.bad_loss: BadGradient | None = None
        """The first backward with finite gradients from a loss that is not."""
        self.steps = self.checked = 0
        self.latest: BadGradient | None = None
        """Of the latest backward call or step, if that has met one."""
        self.has_scaler = self.is_scaled = False
        """A scaler has looked at gradients, and has scaled a loss."""
        self._at_step: list[Reading] = []
        """What was known of the gradients that the latest step read."""
        self._tracker = tracker
        self._bad_in_a_row = 0
        self._number = 0
        self._was_left = False
        self._nodes: list[Node] = []
        self._passages: list[_Passage] = []

    @property
    def is_certain(self) -> bool:
        """Whether some bad gradient was neither skipped nor a loss scaler's business."""
        if self.has_scaler:
            return self._bad_in_a_row >= _HOPELESS
        return any(not bad.was_skipped for bad in self.bad)

    def watches(self, name: str, reads_values: bool) -> bool:
        return name in (gradients.UNSCALE, "mul")

    def after_operation(self, operation: Operation) -> None:
        self.has_scaler |= operation.name == gradients.UNSCALE
        self.is_scaled |= operation.caller.f_globals.get("__name__") == gradients.SCALER_MODULE

    def before_step(self, step: Step) -> None:
        """Code between backward and the step, such as clipping, may spoil the gradients too."""
        found = (self.readings.of(p.grad) for p in step.parameters if p.grad is not None)
        read = [*filter(None, found)] if not self.readings.is_empty else []
        self._at_step, self.latest = read, None
        known = (r for r in read if type(r.extremes[0]) is float and r.has_nan)
        if not self.bad and (first := next(known, None)) and (bad := self.explain_value(first)):
            bad.backward, bad.is_loss_finite = step.stack, True
            bad.leaves = [
                (h, p.dtype) for p in step.parameters if (h := self._tracker.log.history(p))
            ]
            self.bad.append(bad)
            self.latest = bad

    def after_step(self, step: Step) -> None:
        self.steps += step.optimizer is not None

    def explain_value(self, reading: Reading) -> BadGradient | None:
        """Trace a bad value back that no backward has been through."""
        bad = BadGradient(None, 1, [], self.steps, is_loss_finite=False)
        return bad if _trace_back(bad, reading) else None

    def before_backward(self, backward: Backward) -> None:
        if not self.readings.is_on or gradients.is_transformed():
            return
        call, nodes, number, unhook = (
            backward.call,
            backward.nodes,
            backward.number,
            backward.at_end,
        )
        if not backward.is_nested:
            self._number, self._was_left = number, False
            if call.accumulates and not self.checked:
                self._was_left = not _are_finite(_readable([t.grad for t in backward.leaves]))
            unhook.callback(self._nodes.clear)
            unhook.callback(self._passages.clear)
        else:
            unhook.callback(self._release_if_sound, len(self._nodes), len(self._passages))
        self._nodes += nodes
        # Any node can overflow, but most do so only in half precision.
        is_thorough = number == 1 or any(r.dtype is torch.float16 for r in tensors_in(call.roots))
        for node in nodes:
            if _is_steep(type(node)) or (is_thorough and not graph.is_leaf(node)):  # type: ignore[arg-type]
                hook = functools.partial(self._tracker.guarded, self._after_node, node)
                unhook.callback(node.register_hook(hook).remove)

    def _release_if_sound(self, first_node: int, passages: int) -> None:
        """Holding a reentrant checkpoint's input would make torch copy the gradient it hands on."""
        if len(self._passages) == passages:
            self._nodes[first_node:] = filter(_is_weight, self._nodes[first_node:])

    def _after_node(self, node: Node, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
        found = [(t, extremes) for t in _readable(outgoing) if (extremes := extremes_of(t))]
        if not found:
            return
        before = [extremes for t in _readable(incoming) if (extremes := extremes_of(t))]
        gradient, name = found[0][0], type(node).__name__
        if is_read_at_once(gradient) and before:
            return
        slots = slots_in(node) if _is_steep(type(node)) else []  # type: ignore[arg-type]
        slots.sort(key=lambda slot: (slot.name.startswith("result"), slot.name != "self"))
        saved = [slot.content for slot in slots if not slot.hooked and slot.content is not None]
        values = values_at_fault(saved[:1], gradient if _ELEMENTWISE.fullmatch(name) else None)
        made_by = self.readings.of(gradient) if is_custom(node) else None
        after = [extremes for _, extremes in found]
        form = Reading(None, name, after[0], tuple(gradient.shape), gradient.dtype).locate(gradient)
        self._passages.append(_Passage(node, before, after, values, made_by, form))

    def after_backward(self, backward: Backward) -> None:
        is_unreadable = gradients.is_transformed() or gradients.has_dispatch_mode()
        if backward.is_nested or is_unreadable or not self.readings.is_on:
            return
        call, stack = backward.call, backward.stack
        leaves = [node for node in self._nodes if graph.is_leaf(node)]
        results = _readable(call.results or [node.variable.grad for node in leaves])
        if not results or gradients.is_capturing(results[0]):
            return
        self.checked, self.latest = self.checked + 1, None
        is_sound = _are_finite([*results, *_readable(call.roots)])
        if is_sound or _are_finite(results):
            if not is_sound and self.bad_loss is None:
                self.bad_loss = self._explain(call, stack, leaves)
            self._bad_in_a_row = 0
            for earlier in self.bad:
                earlier.has_recovered |= earlier.backward is stack
        else:
            self._bad_in_a_row += 1
            if len(self.bad) < _MOST_BAD_CALLS:
                self.latest = self._explain(call, stack, leaves)
                self.bad.append(self.latest)
            self.readings.is_on = self._bad_in_a_row < _MOST_BAD_CALLS
        self.readings.forget_step()
        if (
            (bad := self.latest) and bad.birth and call.results
        ):  # the mode has not seen what made them
            for result in results:
                if not _are_finite([result]):
                    self.readings.assign(result, bad.birth)

    def settle(self) -> None:
        """At the end: which of the bad gradients have done no harm."""
        is_finite = functools.cache(_is_memory_finite)
        for bad in self.bad:
            went_on = self.steps > bad.steps
            went_on |= bad.has_recovered and bool(self.steps or bad.was_returned)
            memory = [(storage, dtype) for h, dtype in bad.leaves if (storage := h()) is not None]
            # Weights that are gone cannot be looked at.
            is_known = bool(memory) or bad.has_recovered
            bad.was_skipped = went_on and is_known and all(is_finite(*each) for each in memory)

    def _explain(self, call: BackwardCall, stack: Stack, leaves: list[Node]) -> BadGradient:
        if not call.results:
            leaves = [n for n in leaves if not _are_finite(_readable([n.variable.grad]))]
        tensors, log = graph.leaves(leaves), self._tracker.log
        histories = [(h, leaf.dtype) for leaf in tensors if (h := log.history(leaf))]
        roots = [root for root in _readable(call.roots) if not _are_finite([root])]
        bad = BadGradient(stack, self._number, histories, self.steps, is_loss_finite=not roots)
        bad.was_returned, bad.read_by_step = bool(call.results), self._at_step
        bad.was_left = self._was_left and not roots
        if not (bad.was_left or (roots and _trace_back(bad, self.readings.of(roots[0])))):
            self._search_backward(bad, [] if call.results else leaves)
        return bad

    def _search_backward(self, bad: BadGradient, leaves: list[Node]) -> None:
        """Of the nodes that made a bad gradient, the one that no mask shields the leaves from."""
        ends = leaves or self._nodes
        upstream = graph.leading_to(ends, self._nodes)
        unmasked = [n for n in self._nodes if not _MASKING.match(type(n).__name__)]
        unshielded = graph.leading_to(leaves or filter(graph.is_leaf, ends), unmasked)
        births = [
            passage
            for passage in self._passages[::-1]
            if passage.node in upstream and _any_bad(passage.outgoing)
            if not _any_bad(passage.incoming)
        ]
        # A reentrant checkpoint is a custom node, and only hands on what was born inside it.
        births.sort(key=lambda each: (each.node not in unshielded, is_custom(each.node)))
        if not births:  # a plain node that multiplies by a bad value of the forward pass
            readings = (reading_of_node(node) for node in self._nodes if node in upstream)
            any(_trace_back(bad, reading) for reading in readings)
            return
        node, _, outgoing, saved, made_by, form = births[0]
        if _trace_back(bad, made_by) or _trace_back(bad, reading_of_node(node)):
            return
        # Its result was infinite already, so what it got is to blame, or is worth naming.
        chain = own.chain() if (own := reading_of_node(node)) and own.is_bad else []
        if chain and chain[-1].is_data and not _NORMALISING.search(chain[0].operation):
            bad.birth = chain[-1]
        elif origin := origin_of(node):
            bad.masks = [each for each in chain if each.is_mask]
            stack, name = origin.stack, type(node).__name__
            # A recomputed line stands where it is. A derivative has no line but that of `grad`.
            forward = getattr(origin, "is_derivative_of", None)
            if forward and forward[1] not in gradients.RECOMPUTING and not is_custom(node):
                (stack, name), saved = forward, []
            name = name.partition("Backward")[0]
            name = name if is_custom(node) else _snake_case(name)
            extremes = next(each for each in outgoing if _any_bad([each]))
            bad.birth = replace(form, stack=stack, operation=name, extremes=extremes, inputs=saved)
            bad.birth.in_backward = True
            bad.birth.element = None if forward else form.element


def _trace_back(bad: BadGradient, reading: Reading | None) -> bool:
    """Blame the operation that made a bad value of the forward pass, unless that is a mask."""
    if reading is None or not reading.is_bad:
        return False
    chain = reading.chain()
    root, nans = chain[-1], [each for each in chain if each.has_nan]
    if root.has_lost_parents or (root.is_mask and not nans):
        return False
    bad.birth = root
    if nans and nans[-1] is not root:
        fed = chain[chain.index(nans[-1]) + 1]
        is_empty_row = _NORMALISING.search(nans[-1].operation) and fed.has_only_minus_infinity
        if root.is_mask or (is_empty_row and not root.has_graph):
            bad.birth, bad.masks = (
                nans[-1],
                [each for each in chain if each.is_mask or each is root],
            )
    return True


@functools.cache
def _is_steep(kind: type) -> bool:
    is_custom = issubclass(kind, torch.autograd.function.BackwardCFunction)
    return is_custom or bool(_STEEP.match(kind.__name__))


def _is_memory_finite(storage: torch.UntypedStorage, dtype: torch.dtype) -> bool:
    return _are_finite(
        _readable([torch.empty(0, dtype=dtype, device=storage.device).set_(storage)])
    )


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _readable(values: Sequence[Any]) -> list[torch.Tensor]:
    tensors = (gradients.dense_part(v) for v in values if isinstance(v, torch.Tensor))
    return [tensor for tensor in tensors if gradients.is_readable(tensor)]


def _any_bad(extremes: Sequence[Extremes]) -> bool:
    return not all(math.isfinite(float(bound)) for pair in extremes for bound in pair)


def _is_weight(node: Node) -> bool:
    return graph.is_leaf(node) and isinstance(node.variable, torch.nn.Parameter)


def _are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    bounds = [bound for tensor in tensors for bound in extremes_of(tensor) or ()]
    if not bounds or not all(isinstance(bound, torch.Tensor) for bound in bounds):
        return not bounds
    return bool(torch.stack([bound.to(bounds[0].device) for bound in bounds]).isfinite().all())
