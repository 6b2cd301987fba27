"""Hooks for what a function mode does not see: new nodes and leaves, threads and checkpoints."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_compiling

from ipy_inplace.core.journal import replaced
from ipy_inplace.observe import training, transparency
from ipy_inplace.observe.events import Operation
from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.torch_api.compiler import is_tracing_graph, scripted_as
from ipy_inplace.torch_api.gradients import current_node
from ipy_inplace.torch_api.modes import without_mode
from ipy_inplace.torch_api.nodes import SHOWS_SAVES, has_saved_tensors_hooks
from ipy_inplace.torch_api.operations import BUFFER_BROADCAST
from ipy_inplace.torch_api.private import private_function

Hook = AbstractContextManager[Any]


@contextlib.contextmanager
def new_nodes(tracker: Tracker) -> Iterator[None]:
    """Anomaly mode's cost is formatting a stack per node; this formats each stack once."""
    owner, name = private_function("stack")
    original, take, origin = getattr(owner, name), tracker.stacks.take, tracker.log.origin
    stream = tracker.stream

    def format_stack() -> list[str]:
        if is_tracing_graph():
            return original()
        tracker.has_new_nodes = True
        made = origin(take(sys._getframe().f_back))
        if stream.backwards_under_way and (node := current_node()) and (of := origin_of(node)):
            made.is_derivative_of = getattr(of, "is_derivative_of", (of.stack, type(node).__name__))
        if not SHOWS_SAVES:
            made.is_plain = not has_saved_tensors_hooks()
        return made

    with replaced(owner, name, format_stack):
        yield


def buffer_broadcasts(tracker: Tracker) -> Hook:
    """DistributedDataParallel overwrites its buffers from C++, which older torch counts."""
    owner, name = private_function("broadcast")
    original = getattr(owner, name)

    def broadcast(model: Any) -> None:
        if is_compiling():
            return original(model)
        targets = tracker.guarded(tracker.before_writes, list(model.module.buffers())) or []
        original(model)
        stack = tracker.stacks.take(sys._getframe(1))
        return tracker.guarded(tracker.after_hidden_writes, targets, BUFFER_BROADCAST, stack, False)

    return replaced(owner, name, broadcast)


@contextlib.contextmanager
def new_leaves(tracker: Tracker) -> Iterator[None]:
    """`Parameter(...)` and the old `Variable(...)` make leaves without a torch function."""

    def noting(original: Callable[..., torch.Tensor], name: str) -> Callable[..., torch.Tensor]:
        def make(cls: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            leaf = original(cls, *args, **kwargs)
            if not is_compiling() and (name == "Parameter" or leaf.requires_grad):
                tracker.guarded(tracker.note_origin, leaf, name, sys._getframe(1))
            if not is_compiling():
                made = Operation(name, args, kwargs, leaf, (), sys._getframe(1))
                tracker.stream.emit_operation(made, reads_values=False)
            return leaf

        return make

    parameter, variable = torch.nn.Parameter, type(torch.autograd.Variable)
    with (
        replaced(parameter, "__new__", staticmethod(noting(parameter.__new__, "Parameter"))),
        replaced(variable, "__call__", noting(type.__call__, "Variable")),
    ):
        yield


@contextlib.contextmanager
def other_threads(tracker: Tracker) -> Iterator[None]:
    """Modes are per thread, and a thread's stack need not have a line of the user's."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
    starters: dict[threading.Thread, Stack] = {}
    mode = tracker.mode

    def on_behalf(caller: Stack | None, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracker.poller.other_threads = True
        with (
            tracker.stacks.called_from(caller),
            without_mode(mode),
            mode,
            tracker.on_each_thread(),
        ):
            return work(*args, **kwargs)

    def start_thread(thread: threading.Thread) -> None:
        starters[thread] = tracker.stacks.take(sys._getframe(1))
        start(thread)

    def run_thread(thread: threading.Thread) -> None:
        on_behalf(starters.pop(thread, None), bootstrap, thread)

    def submit_work(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, on_behalf, tracker.stacks.take(sys._getframe(1)), work, *args, **kwargs)

    with (
        replaced(threading.Thread, "start", start_thread),
        replaced(threading.Thread, "_bootstrap_inner", run_thread),
        replaced(ThreadPoolExecutor, "submit", submit_work),
    ):
        yield


@contextlib.contextmanager
def fast_paths(tracker: Tracker) -> Iterator[None]:
    """Attention layers leave their fast path under any mode, which changes their results."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if is_compiling():
            return original(arguments)
        with without_mode(tracker.mode):
            return original(arguments)

    with (
        scripted_as(has_torch_function, original),
        replaced(torch.overrides, "has_torch_function", has_torch_function),
    ):
        yield


@contextlib.contextmanager
def custom_functions(tracker: Tracker) -> Iterator[None]:
    """Meet each `ctx` as it is made. A wrapper of `apply` would live on in users' aliases of it."""
    owner, _ = private_function("function")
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
    owner, name = private_function("checkpoint")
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


@contextlib.contextmanager
def recomputations(tracker: Tracker) -> Iterator[None]:
    """Nodes that a checkpoint makes again would keep its graph alive; see `forget_parent`."""
    owner, name = private_function("recomputation")
    hook = getattr(owner, name)
    enter, leave = hook.__enter__, hook.__exit__

    def entering(self: Any) -> None:
        enter(self)
        tracker.anomaly.pause()

    def leaving(self: Any, *error: Any) -> None:
        tracker.anomaly.resume()
        leave(self, *error)

    with replaced(hook, "__enter__", entering), replaced(hook, "__exit__", leaving):
        yield


HOOKS: dict[Callable[[Tracker], Hook], str] = {
    recomputations: "when a checkpoint computes again",
    new_nodes: "the lines that save tensors",
    training.backward_calls: "what happens during backward, and so the gradients",
    training.optimizer_steps: "optimizer steps",
    buffer_broadcasts: "DistributedDataParallel's writes to buffers",
    new_leaves: "new parameters",
    other_threads: "other threads",
    fast_paths: "attention layers",
    transparency.callers_warnings: "the lines of warnings",
    transparency.compiled_code: "calls of compiled code",
}
"""Each hook, and what goes untracked without it."""

VALUE_HOOKS: dict[Callable[[Tracker], Hook], str] = {
    custom_functions: "tensors kept by custom Functions",
    checkpoints: "checkpointed code",
}
