"""Keep a record of each leaf: which backward calls fed it, and what has updated it."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_compiling

from ipy_inplace.checks.tools.frames import running_locals
from ipy_inplace.core.journal import replaced
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.observe.events import Backward, Listener, Operation, Step
from ipy_inplace.observe.log import LogEntry, StorageHistory, tick
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.torch_api import gradients

_MOST_SEARCHES = 4
_MOST_GONE = _MOST_OPTIMIZERS = 1_000
_GLIMPSE = 32
_HOUSEKEEPING = ("torch.optim.optimizer", "torch.nn.modules.module", "torch.nn.utils.clip_grad")
"""These modules read `.grad` only to clear it or to clip it."""


@dataclass(eq=False)
class Weight:
    """A leaf of the graph, or a tensor that an optimizer holds. Times are by the log's clock."""

    tensor: weakref.ref[torch.Tensor] | None
    is_parameter: bool
    shape: tuple[int, ...]
    made: LogEntry | None
    name: str | None = None
    is_frozen: bool = False
    is_unregistered: bool = False
    """A module has it as a plain tensor, or in a plain list or dict."""
    feeds: int = 0
    """How many backward calls have added to its `.grad`."""
    first_fed: int = 0
    last_fed: int = 0
    fed_in: tuple[int, int] = (0, 0)
    """The first and the last training step in which that happened."""
    backward: Stack | None = None
    is_pending: bool = False
    """It has had a gradient since its last update."""
    is_differentiated: bool = False
    """It was among the `inputs` of `autograd.grad`."""
    read_at: int = 0
    """When code other than torch's own housekeeping last got hold of its gradient."""
    looked_at: int = 0
    """The same, through `.grad` alone. What `autograd.grad` returns is not added to that."""
    assigned_at: int = 0
    was_given: bool = False
    """Code has assigned a tensor to its `.grad`."""
    cleared_by: Stack | None = None
    """What set its gradient to None while that was pending."""
    is_held: bool = False
    """An optimizer that has stepped holds it."""
    is_updated_by_hand: bool = False
    history: StorageHistory | None = None
    first_values: torch.Tensor | None = field(default=None, repr=False)

    def live(self) -> torch.Tensor | None:
        return None if self.tensor is None else self.tensor()


@dataclass(eq=False)
class Optimizer:
    built: LogEntry | None
    """Where and when, if that was watched."""
    weights: list[Weight] = field(default_factory=list)
    name: str | None = None


class Weights(Listener):
    """Also announces an update by hand as a step: a write to a weight whose gradient was read.

    It refers to the tensors weakly. Torch refuses to swap such a tensor, so it lets go for each
    swap, and for good with `release`.
    """

    def __init__(self, tracker: Tracker, earlier: Weights | None) -> None:
        self.step = 0
        """The number of the training step. A new one begins when anything is updated again."""
        self.backward_calls = 0
        self.fed: list[Weight] = []
        """By the latest backward call."""
        self.in_order: list[Weight] = []
        """The named ones, as their models list them."""
        self.gone: list[Weight] = []
        """The first parameters that died with gradients that nothing had used, or only one."""
        self.optimizers: dict[tuple[int, Weight], Optimizer] = {}
        self._built: weakref.WeakKeyDictionary[Any, LogEntry] = (
            earlier._built if earlier else weakref.WeakKeyDictionary()
        )
        self._tracker = tracker
        self._records: dict[int, Weight] = {}
        self._read: dict[int, list[Weight]] = defaultdict(list)
        """By storage, the pending weights whose gradient has been read."""
        self._by_hand: list[Step] = []
        self._stepping: set[int] = set()
        self._updated: set[int] = set()
        self._step_began = self._searches = 0

    def __iter__(self) -> Iterator[Weight]:
        return iter(list(self._records.values()))

    def of(self, tensor: torch.Tensor) -> Weight:
        if (weight := self._records.get(key := id(tensor))) is None:
            history = self._tracker.log.known(tensor)
            weight = self._records[key] = Weight(
                weakref.ref(tensor, lambda _: self._bury(key)),
                isinstance(tensor, torch.nn.Parameter),
                gradients.size_of(tensor),
                history.origin if history else None,
            )
        return weight

    def known(self, tensor: object) -> Weight | None:
        return self._records.get(id(tensor))

    def release(self) -> None:
        for weight in self:
            weight.tensor = weight.first_values = None
        self._records.clear()

    def adopt(self, live: LiveNames) -> None:
        """Name what is known, and take in the other parameters of the models that are at work."""
        known = ((name, self.known(leaf)) for name, leaf in live.leaves.items())
        models = {model_of(name) for name, w in known if w and (w.last_fed or w.is_held)}
        self.in_order = [weight for weight in self.in_order if weight.live() is None]
        owners = {path for path, value in live.values if issubclass(type(value), torch.nn.Module)}
        for name, leaf in live.leaves.items():
            is_member = model_of(name) in models and isinstance(leaf, torch.nn.Parameter)
            if is_member or self.known(leaf):
                weight = self.of(leaf)
                weight.name, weight.is_frozen = name, not leaf.requires_grad
                holder, bracket, _ = name.partition("[")
                is_hidden = bool(bracket) or not weight.is_parameter
                weight.is_unregistered = is_hidden and holder.rpartition(".")[0] in owners
                self.in_order += [weight] if model_of(name) in models else []
        for name, (optimizer, leaves) in live.optimizers.items():
            if record := self.optimizer(optimizer, leaves):
                record.name = name

    def optimizer(self, optimizer: object, leaves: Sequence[torch.Tensor]) -> Optimizer | None:
        """Return its record; None if it holds nothing, or there are too many."""
        if not leaves:
            return None
        key = id(optimizer), self.of(leaves[0])  # an id alone may be used again
        if key not in self.optimizers and len(self.optimizers) < _MOST_OPTIMIZERS:
            self.optimizers[key] = Optimizer(self._built.get(optimizer))
        if (record := self.optimizers.get(key)) and len(record.weights) != len(leaves):
            record.weights = [*map(self.of, leaves)]
        return record

    def has_changed(self, weight: Weight) -> bool:
        """Whether anything has written to it since its first gradient, seen or unseen."""
        writes, then = weight.history.writes if weight.history else [], weight.first_values
        if writes and writes[-1].step > weight.first_fed:
            return True
        if then is None or (tensor := weight.live()) is None or not gradients.can_read_now(tensor):
            return False
        return not torch.equal(gradients.sample(tensor, _GLIMPSE).to(then), then)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        build, swap = torch.optim.Optimizer.__init__, torch.utils.swap_tensors

        def note_and_build(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if not is_compiling():
                self._tracker.guarded(self._note_optimizer, optimizer)
            build(optimizer, *args, **kwargs)

        def let_go_and_swap(t1: torch.Tensor, t2: torch.Tensor) -> None:
            __tracebackhide__ = True
            for tensor in (t1, t2):
                if weight := self._records.pop(id(tensor), None):
                    weight.tensor = None
            swap(t1, t2)

        with (
            replaced(torch.optim.Optimizer, "__init__", note_and_build),
            replaced(torch.utils, "swap_tensors", let_go_and_swap),
        ):
            yield

    def before_backward(self, backward: Backward) -> None:
        self.fed, now = [], tick()
        if gradients.is_transformed():
            return
        self.backward_calls += not backward.is_nested
        self._read.clear()
        for leaf in backward.leaves:
            weight = self.of(leaf)
            weight.is_pending, weight.last_fed, weight.backward = True, now, backward.stack
            if not backward.call.accumulates:
                weight.is_differentiated = True
                self._note_read(weight, leaf)
                continue
            if not weight.feeds:
                weight.first_fed, weight.fed_in = now, (self.step, self.step)
                weight.history = self._tracker.log.history(leaf)
                if weight.is_parameter and gradients.can_read_now(leaf):
                    weight.first_values = gradients.sample(leaf, _GLIMPSE).clone()
            weight.feeds, weight.fed_in = weight.feeds + 1, (weight.fed_in[0], self.step)
            self.fed.append(weight)
        if self.backward_calls == 1:
            self._name_by_locals()

    def watches(self, name: str, reads_values: bool) -> bool:
        return name in ("grad", "grad =", "data =") or name.endswith("_")

    def after_operation(self, operation: Operation) -> None:
        while self._by_hand:
            self._tracker.stream.emit("after_step", self._by_hand.pop())
        if not operation.name.startswith("grad") or not operation.args:
            return
        if (weight := self._records.get(id(operation.args[0]))) is None:
            return
        if operation.name == "grad =":
            weight.assigned_at = tick()
            if operation.args[1] is not None:
                weight.was_given = True
            elif weight.is_pending:
                weight.cleared_by = self._tracker.stacks.take(operation.caller)
        elif operation.caller.f_globals.get("__name__") not in _HOUSEKEEPING:
            self._note_read(weight, operation.args[0])
            weight.looked_at = weight.read_at

    def before_write(self, history: StorageHistory) -> None:
        if not self._read or self._stepping:
            return
        for weight in self._read.pop(history.number, ()):
            if weight.is_pending and not weight.is_held and (tensor := weight.live()) is not None:
                step = Step(None, [tensor], self._tracker.stacks.take(sys._getframe()))
                self._by_hand.append(step)
                self._tracker.stream.emit("before_step", step)

    def before_step(self, step: Step) -> None:
        updater = id(step.optimizer or step.parameters[0])
        if step.optimizer is not None:
            if updater in self._stepping:  # a subclass calls `super().step()`
                return
            self._stepping.add(updater)
        built = self._built.get(step.optimizer) if step.optimizer else None
        is_successor = built is not None and built.step > self._step_began
        if updater in self._updated or not self._updated or is_successor:
            self.step, self._updated, self._step_began = self.step + 1, set(), tick()
        self._updated.add(updater)

    def after_step(self, step: Step) -> None:
        self._stepping.discard(id(step.optimizer))
        weights = [*map(self.of, step.parameters)]
        if step.optimizer is not None and not all(w.is_held or w.name for w in weights):
            self._name_by_locals()
        for weight in weights:
            weight.is_pending = False
            weight.is_held |= step.optimizer is not None
            weight.is_updated_by_hand |= step.optimizer is None

    def _note_read(self, weight: Weight, tensor: torch.Tensor) -> None:
        is_first, weight.read_at = weight.read_at < weight.last_fed, tick()
        if is_first and not weight.is_held and (history := self._tracker.log.history(tensor)):
            self._read[history.number].append(weight)

    def _note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._built[optimizer] = LogEntry("made", "", self._tracker.stacks.take(sys._getframe()))

    def _name_by_locals(self) -> None:
        """A model that only a function holds has no name any more when the run has ended."""
        if self._searches < _MOST_SEARCHES and (scopes := running_locals()):
            self._searches += 1
            self.adopt(LiveNames(scopes))

    def _bury(self, key: int) -> None:
        weight = self._records.pop(key, None)
        if weight is None:
            return
        weight.tensor = weight.first_values = None
        is_unused = weight.feeds and not (weight.is_held or weight.read_at)
        if weight.is_parameter and (is_unused or weight.feeds == 1) and len(self.gone) < _MOST_GONE:
            self.gone.append(weight)


def model_of(name: str) -> str:
    """Return `model` for `model.fc.weight`."""
    return re.split(r"[.\[]", name)[0]


def names_of(weights: Iterable[Weight]) -> tuple[str, ...]:
    return tuple(sorted({weight.name for weight in weights if weight.name}))
