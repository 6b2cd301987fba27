"""Record the losses and gradients of a run, and compute the reference gradient."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.observe.stacks import Stack, Stacks
from ipy_inplace.torch_api import graph, internals
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.patching import replaced

MOST_ELEMENTS = 1 << 16
"""A larger tensor is compared as this many sums, to which all its elements contribute."""

_LARGEST_STATE = 1 << 25
"""A larger tensor without a gradient is taken for a data set, and is not compared."""

_ITERATIONS = 2


class Gradient(NamedTuple):
    leaf: int
    values: torch.Tensor


@dataclass
class Recording:
    backward_calls: int = 0
    losses: list[list[torch.Tensor]] = field(default_factory=list)
    """What each backward started from."""
    after_backward: list[list[Gradient]] = field(default_factory=list)
    at_steps: list[list[list[Gradient]]] = field(default_factory=list)
    """For each optimizer, in the order of their parameters' shapes, what each step read."""
    at_end: list[Gradient] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    """The weights, buffers and other tensors outside graphs, by name, at the end."""
    names: dict[int, str] = field(default_factory=dict)
    was_stopped: bool = False


class Recorder:
    """Records from just before the failing backward call, and stops a long run soon after it."""

    def __init__(
        self, failing_call: int, last_call: int | None, patience: float, stop: Callable[[], Any]
    ) -> None:
        self.recording = Recording()
        self._failing_call, self._last_call = failing_call, last_call
        self._deadline, self._stop = time.monotonic() + patience, stop
        self._leaves: dict[int, torch.Tensor] = {}
        self._steps: dict[torch.optim.Optimizer, list[list[Gradient]]] = {}
        self._stacks = Stacks()
        self._repeats: Counter[Stack] = Counter()

    @property
    def _is_recording(self) -> bool:
        return self.recording.backward_calls >= self._failing_call - _ITERATIONS

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        owner, name = internals.private_function("backward")
        original = getattr(owner, name)

        def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if internals.is_tracing_backward():
                return original(outputs, *args, **kwargs)
            leaves = self._before_backward(internals.backward_call(outputs, args))
            result = original(outputs, *args, **kwargs)
            if self._is_recording:
                returned = [Gradient(0, _sketch(tensor)) for tensor in tensors_in([result])]
                self.recording.after_backward.append(returned or _gradients(leaves))
            return result

        with (
            replaced(owner, name, backward),
            register_optimizer_step_pre_hook(self._before_step),
            _ZeroedEmpty(),
        ):
            yield

    def _before_backward(self, call: internals.BackwardCall) -> list[torch.Tensor]:
        recording = self.recording
        if recording.backward_calls + 1 >= self._failing_call:
            self._repeats[stack := self._stacks.take(sys._getframe())] += 1
            has_enough = self._repeats[stack] > _ITERATIONS and time.monotonic() > self._deadline
            is_free = self._last_call is None
            if has_enough if is_free else recording.backward_calls == self._last_call:
                recording.was_stopped = True
        if recording.was_stopped:
            self._stop()
        recording.backward_calls += 1
        if not self._is_recording:
            return []
        with internals.unobserved():
            leaves = graph.leaves(graph.nodes_run_by(call))
        self._leaves.update((id(leaf), leaf) for leaf in leaves)
        recording.losses.append([_sketch(root) for root in tensors_in(call.roots)])
        return leaves

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if any(map(callable, [*args[1:], *kwargs.values()])):
            return  # it reads gradients after each call of its closure, as if it had no step
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.recording.stepped.update(map(id, parameters))
        if self._is_recording:
            self._steps.setdefault(optimizer, []).append(_gradients(parameters, in_order=True))

    def finish(self, namespace: Mapping[str, object]) -> Recording:
        recording = self.recording
        with internals.unobserved():
            named = LiveNames([namespace]).tensors
            recording.names = {id(tensor): path for path, tensor in named}
            recording.state = {
                path: _sketch(tensor)
                for path, tensor in named
                if internals.base_of(tensor) is tensor and tensor.is_leaf
                if tensor.requires_grad or tensor.numel() <= _LARGEST_STATE
            }
            # A fix may change which optimizer steps first.
            firsts = {o: o.param_groups[0]["params"][:1] for o in self._steps}
            order = sorted(self._steps, key=lambda o: [*map(_identity, firsts[o])])
        recording.at_steps = [self._steps[optimizer] for optimizer in order]
        recording.at_end = _gradients(self._leaves.values())
        return recording


def _gradients(leaves: Iterable[torch.Tensor], in_order: bool = False) -> list[Gradient]:
    with internals.unobserved():
        pairs = [(leaf, _sketch(leaf.grad)) for leaf in leaves if leaf.grad is not None]
        if not in_order:  # an edit may change the order in which the graph is walked
            pairs.sort(key=lambda pair: (_identity(pair[0]), float(pair[1].abs().sum())))
    return [Gradient(id(leaf), values) for leaf, values in pairs]


def _identity(leaf: torch.Tensor) -> tuple[tuple[int, ...], float]:
    """Tells leaves apart across runs, in which they are different objects."""
    flat = leaf.detach().flatten() if leaf.layout is torch.strided else torch.zeros(0)
    return tuple(leaf.shape), float(flat[:64].abs().sum())


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    with internals.unobserved(), torch.no_grad():
        tensor = internals.unwrapped(tensor).detach()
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

    _EMPTY = (torch.empty, torch.empty_like, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._EMPTY and not torch.compiler.is_compiling():
            with internals.unobserved():
                result.data.zero_()
        return result


def reading_saves_as_they_were(always: bool) -> contextlib.AbstractContextManager[Any]:
    """Backward reads each saved tensor as it was when saved: the reference gradient.

    Unless `always`, which is for writes that leave the version alone, the copy is used only if
    the version has moved. RReLU never gets it, since it fills its noise after saving it.
    """

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        with internals.unobserved():
            use_copy = always and "rrelu" not in _calling_function()
            version = -1 if use_copy else internals.version(tensor)
            return tensor.detach(), tensor.detach().clone(), version

    def unpack(packed: tuple[torch.Tensor, torch.Tensor, int | None]) -> torch.Tensor:
        tensor, copy, version = packed
        with internals.unobserved():
            # A backward may write to what it reads, and be run again.
            return tensor if internals.version(tensor) == version else copy.clone()

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _calling_function() -> str:
    return sys._getframe(2).f_code.co_name
