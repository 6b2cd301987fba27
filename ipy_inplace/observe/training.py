"""The hooks for backward calls and optimizer steps."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ipy_inplace.core.journal import replaced
from ipy_inplace.observe.events import Backward, Step
from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Target, Tracker
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.backward import BackwardCall, around_backward
from ipy_inplace.torch_api.modes import push_mode, remove_mode
from ipy_inplace.torch_api.nodes import forget_parent
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.parts import has_step_hooks


def backward_calls(tracker: Tracker) -> AbstractContextManager[None]:
    stream = tracker.stream
    calls: Counter[Stack] = Counter()

    @contextlib.contextmanager
    def announced(call: BackwardCall) -> Iterator[None]:
        __tracebackhide__ = True
        stack = tracker.stacks.take(sys._getframe(2))
        calls[stack] += 1
        with contextlib.ExitStack() as at_end:
            backward = Backward(call, stack, calls[stack], stream.backwards_under_way > 0, at_end)
            for around in stream.handlers["around_backward"][::-1]:
                at_end.enter_context(around(backward))
            stream.emit("before_backward", backward)
            stream.backwards_under_way += 1
            try:
                with _logged(tracker, backward):
                    yield
            finally:
                stream.backwards_under_way -= 1
            stream.emit("after_backward", backward)

    return around_backward(announced)


@contextlib.contextmanager
def _logged(tracker: Tracker, backward: Backward) -> Iterator[None]:
    __tracebackhide__ = True
    call, saves = backward.call, tracker.saves
    entry = tracker.log.backward(backward.stack, call.keeps_graph)
    if not (backward.is_nested or call.creates_graph):
        tracker.log.end_round()
    nodes = saves and tracker.guarded(saves.before_backward, backward, entry)
    listener = tracker.anomaly.listen()
    try:
        # The mode steps aside while it calls backward, but hooks and checkpoints write too.
        with tracker.stacks.lent_to_engine(backward.stack), tracker.mode:
            yield
    except RuntimeError as error:
        tracker.guarded(tracker.anomaly.restore_hint, error)
        if saves:
            saves.forget_backward(entry)
        raise
    finally:
        tracker.anomaly.stop_listening(listener)
    if call.keeps_graph and not tracker.anomaly.is_wanted:
        tracker.guarded(_forget_parents, call, entry.step)
    if saves and nodes and not call.keeps_graph:
        saves.after_backward(nodes, entry)


def _forget_parents(call: BackwardCall, since: int) -> None:
    """Of the nodes that a backward with `create_graph` has made."""
    gradients = tensors_in(call.results)
    if not call.results:
        leaves = graph.leaves(graph.nodes_run_by(call))
        gradients = tensors_in(leaf.grad for leaf in leaves)
    for node in graph.walk(graph.root_nodes(gradients)):
        if getattr(origin_of(node), "step", 0) > since:
            forget_parent(node)


@contextlib.contextmanager
def optimizer_steps(tracker: Tracker) -> Iterator[None]:
    """Log a step of torch's own optimizers as one write per parameter, not as its many parts."""
    hidden: dict[int, tuple[str, Stack, list[Target]]] = {}
    begun: dict[int, tuple[Stack, bool]] = {}
    profiled = torch.autograd.profiler.record_function
    leave_profiled = profiled.__exit__

    def before(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        stack, parameters = tracker.stacks.take(sys._getframe(1)), _parameters(optimizer)
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        begun[id(optimizer)] = stack, has_closure
        tracker.stream.emit("before_step", Step(optimizer, parameters, stack, has_closure))
        runs_users_code = len(args) > 1 or kwargs or has_step_hooks(optimizer)
        if runs_users_code or not type(optimizer).__module__.startswith("torch.optim"):
            return
        if remove_mode(tracker.mode):
            stepped = [parameter for parameter in parameters if parameter.grad is not None]
            targets = tracker.guarded(tracker.before_writes, stepped) or []
            hidden[threading.get_ident()] = f"{type(optimizer).__name__}.step", stack, targets

    def after(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """A subclass that calls `super().step()` gets here twice, for one step."""
        if not is_compiling() and (facts := begun.pop(id(optimizer), None)):
            tracker.stream.emit("after_step", Step(optimizer, _parameters(optimizer), *facts))

    def leave(region: Any, kind: Any, *error: Any) -> None:
        """A step that raises calls no hook, but it does leave the profiler's region."""
        __tracebackhide__ = True
        leave_profiled(region, kind, *error)
        if not is_compiling() and (step := hidden.pop(threading.get_ident(), None)):
            name, stack, targets = step
            tracker.guarded(tracker.after_hidden_writes, targets, name, stack, kind is None)
            push_mode(tracker.mode)
            if tracker.refusal is not None:
                raise tracker.take_refusal()

    with (
        register_optimizer_step_pre_hook(before),
        register_optimizer_step_post_hook(after),
        replaced(profiled, "__exit__", leave),
    ):
        yield


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
