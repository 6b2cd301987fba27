"""Record the losses, gradients and effects of a run, in a form that two runs can be compared by."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.names import LiveNames, reachable
from ipy_inplace.observe import lines
from ipy_inplace.observe.events import Backward, Step
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.sandbox.unwinding import own_frames
from ipy_inplace.source.bytecode import RESUMED, is_top_level
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, unobserved
from ipy_inplace.verify.routing import Routing, RoutingRecorder
from ipy_inplace.verify.sketch import MOST_ELEMENTS, sketch
from ipy_inplace.verify.stopping import End, StopRule, Window

_CALLS_BEFORE = 2
_MOST_CALLS_BEFORE = 64


class Gradient(NamedTuple):
    leaf: int
    values: torch.Tensor


@dataclass(eq=False)
class Optimizer:
    """What one optimizer's steps read."""

    leaves: list[int]
    shapes: tuple[tuple[int, ...], ...]
    first_values: float
    """Of its first parameter before its first step. This and the shapes identify it."""
    steps: list[list[Gradient]] = field(default_factory=list)
    most_feeders: int = 0
    """The most backward calls that went into one of its steps."""


@dataclass
class Recording:
    """Plain data: small tensors on the host, from a little before the failing backward on."""

    backward_calls: int = 0
    losses: list[list[torch.Tensor]] = field(default_factory=list)
    """What each backward started from."""
    labels: list[str] = field(default_factory=list)
    """Where each backward was called."""
    after_backward: list[list[Gradient]] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    """In an order that does not depend on which steps first."""
    turns: list[int] = field(default_factory=list)
    """Which of them took each step."""
    routing: Routing = field(default_factory=Routing)
    at_end: list[Gradient] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    """The small values that variables hold at the end, by each path that leads to one."""
    names: dict[int, str] = field(default_factory=dict)
    end: End | None = None
    """None if the run came to its own end."""

    @property
    def at_steps(self) -> list[list[list[Gradient]]]:
        return [optimizer.steps for optimizer in self.optimizers]

    def loss_after(self, calls: int) -> list[torch.Tensor] | None:
        """Return what backward started from, once it had been called this often."""
        index = calls - (self.backward_calls - len(self.losses))
        return self.losses[index] if 0 <= index < len(self.losses) else None


class Gradients(Observer[Recording]):
    """Records around backward call number `failing_call`, and ends a long run soon after it.

    It ends at `end` if that is given, and with `until_step` before an optimizer's next step.
    """

    def __init__(
        self, failing_call: int, end: End | None, window: Window, until_step: bool = False
    ) -> None:
        self._failing_call, self._end, self._window = failing_call, end, window
        self._until_step = until_step
        # A start within an iteration would take in other calls and steps once those are reordered.
        is_whole = window.by_turn and failing_call <= _MOST_CALLS_BEFORE
        self._first_recorded = 0 if is_whole else failing_call - _CALLS_BEFORE

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._live, self._recording = live, Recording()
        self._leaves: dict[int, torch.Tensor] = {}
        self._optimizers: dict[torch.optim.Optimizer, Optimizer] = {}
        self._turns: list[Optimizer] = []
        self._routes = RoutingRecorder()
        self._rule = StopRule(self._failing_call, self._window, self._end)
        self._frames: dict[str, FrameType] = {}
        self._served: dict[str, set[frozenset[int]]] = defaultdict(set)
        """For each function, the parameters that its calls' first backward reached."""
        live.tracker.zeroes_new_memory = True
        try:
            with lines.on_every_thread(self._on_line):
                yield
        except BaseException:
            self._forget()
            raise

    def _forget(self) -> None:
        """Let go of the copies."""
        del self._live
        for held in (self._leaves, self._optimizers, self._frames):
            held.clear()

    @property
    def _is_recording(self) -> bool:
        return self._recording.backward_calls >= self._first_recorded

    @property
    def _is_near(self) -> bool:
        """The routing table starts earlier, so that it has all that fed the first steps."""
        return self._recording.backward_calls >= self._first_recorded - 3 * _CALLS_BEFORE

    def _site(self, stack: Stack) -> Site | None:
        with lines.unheard():
            return self._live.sources.site(stack.instructions, self._live.cell)

    def _hold_frames(self, turn: frozenset[int]) -> None:
        """A frame that is held keeps its locals after it has returned."""
        for frame in own_frames(sys._getframe()):
            if self._frames.get(name := frame.f_code.co_qualname) is not frame:
                self._frames[name] = frame
                self._served[name].update([turn] if turn and self._window.by_turn else [])

    @contextlib.contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        recording, call, stack = self._recording, backward.call, backward.stack
        with unobserved():
            is_needed = self._is_near or self._window.by_turn
            nodes = graph.nodes_run_by(call) if is_needed else []
            leaves = graph.leaves(nodes)
        turn = frozenset(id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter))
        self._hold_frames(turn)
        if recording.end or not self._rule.allows_backward(stack, turn):
            del nodes
            self._stop()
        recording.backward_calls += 1
        if self._is_near:
            site = self._site(stack)
            with unobserved():
                self._rule.note_graph(nodes)
                self._routes.note_backward(recording.backward_calls, site, nodes)
        del nodes
        if self._is_recording:
            self._leaves.update((id(leaf), leaf) for leaf in leaves)
            shown = self._live.sources.as_written(site) or site
            recording.labels.append(shown.label if shown else "backward")
            recording.losses.append([sketch(root) for root in tensors_in(call.roots)])
        yield
        if not backward.is_nested:
            self._rule.after_backward()
        if self._is_recording:
            returned = [Gradient(0, sketch(tensor)) for tensor in tensors_in(call.results)]
            recording.after_backward.append(returned or _gradients(leaves))

    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "line" and not self._recording.end and not self._rule.allows_line(frame):
            self._stop(is_before_forward=True)

    def _stop(self, is_before_forward: bool = False) -> None:
        recording = self._recording
        recording.end = recording.end or End(recording.backward_calls, is_before_forward)
        self._live.stop()

    def before_step(self, step: Step) -> None:
        optimizer, parameters = step.optimizer, step.parameters
        if optimizer is None or step.has_closure:
            return  # it reads gradients after each call of its closure, as if it had no step
        self._recording.stepped.update(map(id, parameters))
        if optimizer not in self._optimizers:
            shapes = tuple(tuple(torch.Tensor.size(p)) for p in parameters)
            first = _identity(parameters[0])[1] if parameters else 0
            self._optimizers[optimizer] = Optimizer([*map(id, parameters)], shapes, first)
        if self._is_near:
            self._routes.note_step(self._site(step.stack), parameters)
        if self._is_recording:
            self._turns.append(own := self._optimizers[optimizer])
            own.steps.append(_gradients(parameters, in_order=True))
            own.most_feeders = max(own.most_feeders, self._routes.routing.steps[-1].most_feeders)
        if self._until_step and self._recording.backward_calls >= self._failing_call:
            self._stop()

    def result(self, live: LiveRun, error: BaseException | None) -> Recording:
        recording = self._recording
        scopes = [live.namespace, *map(_variables, self._frames.items())]
        with unobserved():
            live_names = LiveNames(scopes)
            recording.names = {
                key: name for key, leaf in self._leaves.items() if (name := live_names.name(leaf))
            }
            # What a helper was last called with depends on whose turn came last.
            own = (item for item in self._frames.items() if len(self._served[item[0]]) < 2)
            recording.state = dict(_state([live.namespace, *map(_variables, own)]))
        stepping = dict.fromkeys(self._turns)
        recording.optimizers = sorted(stepping, key=lambda each: (each.shapes, each.first_values))
        recording.turns = [*map(recording.optimizers.index, self._turns)]
        recording.routing = self._routes.routing
        recording.at_end = [] if recording.end else _gradients(self._leaves.values())
        self._forget()
        return recording


def _variables(item: tuple[str, FrameType]) -> Mapping[str, object]:
    function, frame = item
    if is_top_level(frame.f_code):
        return frame.f_globals
    name = function.rpartition(".")[2].removesuffix(RESUMED)
    return {f"{name}:{variable}": value for variable, value in frame.f_locals.items()}


def _state(scopes: list[Mapping[str, object]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the numbers, and the small arrays and tensors, that a search of the variables finds.

    They can show that a run differs, and where. That no write is lost is not for them to show.
    """
    sketches: dict[int, torch.Tensor] = {}
    for path, value in reachable(scopes, with_private=True):
        if issubclass(type(value), torch.Tensor):
            # A view or an intermediate result is no state.
            is_state = base_of(value) is value and torch_state.is_leaf(value)
            if is_state and not is_lazy(value) and value.numel() <= MOST_ELEMENTS:
                if id(value) not in sketches:
                    sketches[id(value)] = sketch(value)
                yield path, sketches[id(value)]
        elif type(value) in (int, float) and abs(value) < 1e18:
            yield path, torch.tensor([value], dtype=torch.float64, device="cpu")
        elif (
            type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= MOST_ELEMENTS
        ):
            yield path, torch.from_numpy(value.astype(float).ravel())


def _gradients(leaves: Iterable[torch.Tensor], in_order: bool = False) -> list[Gradient]:
    with unobserved():
        pairs = [(leaf, sketch(leaf.grad)) for leaf in leaves if leaf.grad is not None]
        if not in_order:  # an edit may change the order in which the graph is walked
            pairs.sort(key=lambda pair: (_identity(pair[0]), float(pair[1].abs().sum())))
    return [Gradient(id(leaf), values) for leaf, values in pairs]


def _identity(leaf: torch.Tensor) -> tuple[tuple[int, ...], float]:
    """Return what tells leaves apart across runs, in which they are different objects."""
    flat = leaf.detach().flatten() if leaf.layout is torch.strided else torch.zeros(0)
    return tuple(leaf.shape), float(flat[:64].abs().sum())
