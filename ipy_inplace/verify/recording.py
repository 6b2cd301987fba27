"""Record the losses, gradients and effects of a run, in a form that two runs can be compared by."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ipy_inplace.diagnosis.names import LiveNames, reachable
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.sandbox import ENTRY
from ipy_inplace.source.index import is_top_level
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.backward import BackwardCall, around_backward
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, unobserved, unwrapped

MOST_ELEMENTS = 1 << 16
"""A larger tensor is compared as this many sums, to which all its elements contribute."""

_ITERATIONS = 2
_FURTHER_CALLS = 30
"""A small model is followed this far past the failure, since more faults may lie ahead."""


class Gradient(NamedTuple):
    leaf: int
    values: torch.Tensor


class Held(NamedTuple):
    """A value that outlives the step."""

    values: torch.Tensor
    was_written: bool
    """Whether the log has a write to it by a line of the user's."""


@dataclass
class Recording:
    """Plain data: small tensors on the host, from two backward calls before the failing one on."""

    backward_calls: int = 0
    losses: list[list[torch.Tensor]] = field(default_factory=list)
    """What each backward started from."""
    labels: list[str] = field(default_factory=list)
    """Where each backward was called."""
    after_backward: list[list[Gradient]] = field(default_factory=list)
    at_steps: list[list[list[Gradient]]] = field(default_factory=list)
    """For each optimizer, in the order of their parameters' shapes, what each step read."""
    losses_per_step: list[int] = field(default_factory=list)
    """For each optimizer, the most backward calls that went into one of its steps."""
    at_end: list[Gradient] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)
    state: dict[str, Held] = field(default_factory=dict)
    """By each path that leads to it, at the end."""
    names: dict[int, str] = field(default_factory=dict)
    was_stopped: bool = False

    def loss_after(self, calls: int) -> list[torch.Tensor] | None:
        """Return what backward started from, once it had been called this often."""
        index = calls - (self.backward_calls - len(self.losses))
        return self.losses[index] if 0 <= index < len(self.losses) else None


class Gradients(Observer[Recording]):
    """Records around backward call number `failing_call`, and ends a long run soon after it.

    It ends at `last_call` if that is given, and with `until_step` before an optimizer's next step.
    """

    def __init__(
        self, failing_call: int, last_call: int | None, is_large: bool, until_step: bool = False
    ) -> None:
        self._failing_call, self._last_call = failing_call, last_call
        self._further = 0 if is_large else _FURTHER_CALLS
        self._until_step = until_step

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._live, self._recording = live, Recording()
        self._leaves: dict[int, torch.Tensor] = {}
        self._steps: dict[torch.optim.Optimizer, list[list[Gradient]]] = {}
        self._summed: Counter[int] = Counter()
        self._most_summed: Counter[torch.optim.Optimizer] = Counter()
        self._first_seen: dict[Stack, int] = {}
        self._repeats: Counter[Stack] = Counter()
        self._places: list[Stack] = []
        self._frames: dict[str, FrameType] = {}
        try:
            with (
                around_backward(self._backward),
                register_optimizer_step_pre_hook(self._before_step),
                _ZeroedEmpty(),
            ):
                yield
        except BaseException:
            self._forget()
            raise

    def _forget(self) -> None:
        """Let go of the copies."""
        del self._live
        for held in (self._leaves, self._steps, self._most_summed, self._frames):
            held.clear()

    @property
    def _is_recording(self) -> bool:
        return self._recording.backward_calls >= self._failing_call - _ITERATIONS

    @contextlib.contextmanager
    def _backward(self, call: BackwardCall) -> Iterator[None]:
        recording, stack = self._recording, self._live.tracker.stacks.take(sys._getframe(2))
        self._frames.update(_own_frames())
        if recording.was_stopped or self._has_enough(stack):
            self._stop()
        recording.backward_calls += 1
        with unobserved():
            is_near = recording.backward_calls >= self._failing_call - 2 * _ITERATIONS
            leaves = graph.leaves(graph.nodes_run_by(call)) if is_near else []
            for leaf in leaves:
                is_fresh = leaf.grad is None or not sketch(leaf.grad).any()
                self._summed[id(leaf)] = 1 if is_fresh else self._summed[id(leaf)] + 1
        if self._is_recording:
            self._leaves.update((id(leaf), leaf) for leaf in leaves)
            self._places.append(stack)
            recording.losses.append([sketch(root) for root in tensors_in(call.roots)])
        yield
        if self._is_recording:
            returned = [Gradient(0, sketch(tensor)) for tensor in tensors_in(call.results)]
            recording.after_backward.append(returned or _gradients(leaves))

    def _has_enough(self, stack: Stack) -> bool:
        """True only at the first backward of an iteration, where a reordered run is as far on."""
        calls = self._recording.backward_calls
        self._first_seen.setdefault(stack, calls)
        if self._last_call is not None or calls + 1 < self._failing_call:
            return calls == self._last_call
        self._repeats[stack] += 1
        repeated = [each for each, count in self._repeats.items() if count > 1]
        is_far = self._repeats[stack] > _ITERATIONS and calls >= self._failing_call + self._further
        if not is_far:
            return False
        # The first call may belong to a loop that is over.
        is_overdue = self._repeats[stack] > 2 * (_ITERATIONS + self._further)
        return is_overdue or stack is min(repeated, key=self._first_seen.__getitem__)

    def _stop(self) -> None:
        self._recording.was_stopped = True
        self._live.stop()

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if any(map(callable, [*args[1:], *kwargs.values()])):
            return  # it reads gradients after each call of its closure, as if it had no step
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._recording.stepped.update(map(id, parameters))
        if self._is_recording:
            self._steps.setdefault(optimizer, []).append(_gradients(parameters, in_order=True))
            summed = (self._summed[id(p)] for p in parameters)
            self._most_summed[optimizer] = max([self._most_summed[optimizer], *summed])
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
            recording.state = dict(_state(scopes, live))
            # A fix may change which optimizer steps first.
            firsts = {o: o.param_groups[0]["params"][:1] for o in self._steps}
            order = sorted(self._steps, key=lambda o: [*map(_identity, firsts[o])])
        sites = (live.sources.site(stack.instructions, live.cell) for stack in self._places)
        moved = (live.sources.as_written(site) or site for site in sites)
        recording.labels = [site.label if site else "backward" for site in moved]
        recording.at_steps = [self._steps[optimizer] for optimizer in order]
        recording.losses_per_step = [self._most_summed[optimizer] for optimizer in order]
        recording.at_end = [] if recording.was_stopped else _gradients(self._leaves.values())
        self._forget()
        return recording


def _own_frames() -> Iterator[tuple[str, FrameType]]:
    """A frame that is held keeps its locals after it has returned."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not ENTRY:
        if not is_library(frame.f_code.co_filename):
            yield frame.f_code.co_qualname, frame
        frame = frame.f_back


def _variables(item: tuple[str, FrameType]) -> Mapping[str, object]:
    function, frame = item
    if is_top_level(frame.f_code):
        return frame.f_globals
    name = function.rpartition(".")[2].removesuffix(" (resumed)")
    return {f"{name}:{variable}": value for variable, value in frame.f_locals.items()}


def _state(scopes: list[Mapping[str, object]], live: LiveRun) -> Iterator[tuple[str, Held]]:
    """What the log shows to be written, and whatever small values may have been made from it."""
    sketches: dict[int, torch.Tensor] = {}
    for path, value in reachable(scopes, with_private=True):
        if issubclass(type(value), torch.Tensor):
            history = live.tracker.log.known(value)
            is_written = bool(history and history.writes)
            is_variable = "." not in path and "[" not in path
            # A plain variable for a view or an intermediate result is no state.
            is_whole = base_of(value) is value and torch_state.is_leaf(value)
            is_state = is_whole or (is_written and not is_variable)
            if is_state and not is_lazy(value) and (is_written or value.numel() <= MOST_ELEMENTS):
                if id(value) not in sketches:
                    sketches[id(value)] = sketch(value)
                by_hand = history and any(not w.operation.endswith(".step") for w in history.writes)
                yield path, Held(sketches[id(value)], bool(by_hand))
        elif type(value) in (int, float) and abs(value) < 1e18:
            yield path, Held(torch.tensor([value], dtype=torch.float64, device="cpu"), False)
        elif (
            type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= MOST_ELEMENTS
        ):
            yield path, Held(torch.from_numpy(value.astype(float).ravel()), False)


def _gradients(leaves: Iterable[torch.Tensor], in_order: bool = False) -> list[Gradient]:
    with unobserved():
        pairs = [(leaf, sketch(leaf.grad)) for leaf in leaves if leaf.grad is not None]
        if not in_order:  # an edit may change the order in which the graph is walked
            pairs.sort(key=lambda pair: (_identity(pair[0]), float(pair[1].abs().sum())))
    return [Gradient(id(leaf), values) for leaf, values in pairs]


def _identity(leaf: torch.Tensor) -> tuple[tuple[int, ...], float]:
    """Tells leaves apart across runs, in which they are different objects."""
    flat = leaf.detach().flatten() if leaf.layout is torch.strided else torch.zeros(0)
    return tuple(leaf.shape), float(flat[:64].abs().sum())


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A flat copy on the host, of at most `MOST_ELEMENTS` numbers."""
    with unobserved(), torch.no_grad():
        tensor = unwrapped(tensor).detach()
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            return torch.zeros(0)
        flat = (tensor if tensor.layout is torch.strided else tensor.to_dense()).flatten()
        if len(flat) > MOST_ELEMENTS:
            whole = len(flat) - len(flat) % MOST_ELEMENTS
            sums = flat[:whole].view(-1, MOST_ELEMENTS).sum(0)
            sums[: len(flat) - whole] += flat[whole:]
            flat = sums
        return flat.to("cpu", copy=True)


class _ZeroedEmpty(TorchFunctionMode):
    """Uninitialised memory would make two runs differ."""

    _EMPTY = frozenset({torch.empty, torch.empty_like, torch.Tensor.new_empty})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._EMPTY:
            with unobserved():
                result.data.zero_()
        return result
