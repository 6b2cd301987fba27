"""Hooks for what a function mode does not see: new nodes, backward, optimizers and threads."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ipy_inplace.torch_api import internals
from ipy_inplace.torch_api.operations import BUFFER_BROADCAST
from ipy_inplace.torch_api.patching import replaced

if TYPE_CHECKING:
    from ipy_inplace.observe.tracker import Tracker

Hook = AbstractContextManager[Any]


def new_nodes(tracker: Tracker) -> Hook:
    """Anomaly mode's cost is formatting a stack per node; this formats each stack once."""
    owner, name = internals.private_function("stack")
    original, take, origin = getattr(owner, name), tracker.stacks.take, tracker.log.origin

    def format_stack() -> list[str]:
        if internals.is_tracing_graph():
            return original()
        tracker.has_new_nodes = True
        return origin(take(sys._getframe().f_back))

    return replaced(owner, name, format_stack)


def backward_calls(tracker: Tracker) -> Hook:
    owner, name = internals.private_function("backward")
    original = getattr(owner, name)

    def tracked_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling() or internals.is_tracing_backward():
            return original(outputs, *args, **kwargs)
        call = internals.backward_call(outputs, args)
        entry = tracker.log.backward(tracker.stacks.take(sys._getframe(1)), call.keeps_graph)
        saves = tracker.saves
        nodes = saves and tracker.guarded(saves.before_backward, call, entry)
        listener = tracker.anomaly.listen()
        try:
            # The mode steps aside while it calls backward, but hooks and checkpoints write too.
            with tracker.mode:
                result = original(outputs, *args, **kwargs)
        except RuntimeError as error:
            tracker.guarded(tracker.anomaly.restore_hint, error)
            if saves:
                saves.forget_backward(entry)
            raise
        finally:
            tracker.anomaly.stop_listening(listener)
        if saves and nodes and not call.keeps_graph:
            saves.after_backward(nodes, entry)
        return result

    return replaced(owner, name, tracked_backward)


@contextlib.contextmanager
def optimizer_steps(tracker: Tracker) -> Iterator[None]:
    """Log a step of torch's own optimizers as one write per parameter, not as its many parts."""
    stepping: dict[int, Any] = {}

    def before(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        runs_users_code = len(args) > 1 or kwargs or internals.has_step_hooks(optimizer)
        if runs_users_code or not type(optimizer).__module__.startswith("torch.optim"):
            return
        if internals.remove_mode(tracker.mode) or threading.get_ident() in stepping:
            groups = optimizer.param_groups
            stepped = [p for group in groups for p in group["params"] if p.grad is not None]
            stepping[threading.get_ident()] = tracker.guarded(tracker.before_writes, stepped)

    def after(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        if not is_compiling() and threading.get_ident() in stepping:
            targets = stepping.pop(threading.get_ident()) or []
            name, stack = f"{type(optimizer).__name__}.step", tracker.stacks.take(sys._getframe(1))
            tracker.guarded(tracker.after_writes, targets, name, stack, True)
            internals.push_mode(tracker.mode)
            if tracker.refusal is not None:
                raise tracker.take_refusal()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def buffer_broadcasts(tracker: Tracker) -> Hook:
    """DistributedDataParallel overwrites its buffers from C++, which older torch counts."""
    owner, name = internals.private_function("broadcast")
    original = getattr(owner, name)

    def broadcast(model: Any) -> None:
        if is_compiling():
            return original(model)
        targets = tracker.guarded(tracker.before_writes, list(model.module.buffers())) or []
        original(model)
        stack = tracker.stacks.take(sys._getframe(1))
        return tracker.guarded(tracker.after_writes, targets, BUFFER_BROADCAST, stack, False)

    return replaced(owner, name, broadcast)


@contextlib.contextmanager
def new_leaves(tracker: Tracker) -> Iterator[None]:
    """`Parameter(...)` and the old `Variable(...)` make leaves without a torch function."""

    def noting(original: Callable[..., torch.Tensor], name: str) -> Callable[..., torch.Tensor]:
        def make(cls: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            leaf = original(cls, *args, **kwargs)
            if not is_compiling() and (name == "Parameter" or leaf.requires_grad):
                tracker.guarded(tracker.note_origin, leaf, name, sys._getframe(1))
            return leaf

        return make

    parameter, variable = torch.nn.Parameter, type(torch.autograd.Variable)
    with (
        replaced(parameter, "__new__", staticmethod(noting(parameter.__new__, "Parameter"))),
        replaced(variable, "__call__", noting(type.__call__, "Variable")),
    ):
        yield


def new_threads(tracker: Tracker) -> Hook:
    """Modes are per thread."""
    original = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap(thread: threading.Thread) -> None:
        tracker.poller.other_threads = True
        with tracker.mode:
            original(thread)

    return replaced(threading.Thread, "_bootstrap_inner", bootstrap)


@contextlib.contextmanager
def fast_paths(tracker: Tracker) -> Iterator[None]:
    """Attention layers leave their fast path under any mode, which changes their results."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if is_compiling():
            return original(arguments)
        with internals.without_mode(tracker.mode):
            return original(arguments)

    with (
        internals.scripted_as(has_torch_function, original),
        replaced(torch.overrides, "has_torch_function", has_torch_function),
    ):
        yield


@contextlib.contextmanager
def custom_functions(tracker: Tracker) -> Iterator[None]:
    """Meet each `ctx` as it is made. A wrapper of `apply` would live on in users' aliases of it."""
    owner, _ = internals.private_function("function")
    saves = tracker.saves
    assert saves is not None

    def made(node: Any) -> None:
        if not is_compiling():
            saves.expect_function(node)

    with replaced(owner, "__init__", made):
        try:
            yield
        finally:
            tracker.guarded(saves.note_functions)


@contextlib.contextmanager
def checkpoints(tracker: Tracker) -> Iterator[None]:
    owner, name = internals.private_function("checkpoint")
    original, reentrant, saves = getattr(owner, name), owner.CheckpointFunction, tracker.saves
    assert saves is not None

    @contextlib.contextmanager
    def region() -> Iterator[None]:
        tracker.guarded(saves.note_functions)
        with saves.checkpointed():
            yield
            tracker.guarded(saves.note_functions)

    def checkpoint_steps(*args: Any, **kwargs: Any) -> Iterator[None]:
        steps = original(*args, **kwargs)
        with contextlib.closing(steps):
            next(steps)
            try:
                with region() if torch.is_grad_enabled() else contextlib.nullcontext():
                    yield  # the checkpointed function runs here
            except Exception as error:
                steps.throw(error)
            yield from steps

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with region():
            return super(reentrant, cls).apply(*args, **kwargs)

    with replaced(owner, name, checkpoint_steps), replaced(reentrant, "apply", classmethod(apply)):
        yield


HOOKS: dict[Callable[[Tracker], Hook], str] = {
    new_nodes: "the lines that save tensors",
    backward_calls: "what happens during backward",
    optimizer_steps: "optimizer steps",
    buffer_broadcasts: "DistributedDataParallel's writes to buffers",
    new_leaves: "new parameters",
    new_threads: "other threads",
    fast_paths: "attention layers",
}
"""Each hook, and what goes untracked without it."""

VALUE_HOOKS: dict[Callable[[Tracker], Hook], str] = {
    custom_functions: "tensors kept by custom Functions",
    checkpoints: "checkpointed code",
}
