"""The torch function mode that sees each operation, and logs the writes and views."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import is_inference_mode_enabled
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ipy_inplace.observe.events import Operation
from ipy_inplace.observe.log import LogEntry, origin_of
from ipy_inplace.observe.tracker import Target, Tracker
from ipy_inplace.source.syntax.writes import BROADCASTS, VIEWS
from ipy_inplace.torch_api import graph, operations
from ipy_inplace.torch_api.compiler import is_jit_tracing
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, shape_of, storage_of, version_of

_MANY_VIEWS = frozenset(
    {"chunk", "dsplit", "hsplit", "split", "split_with_sizes", "unbind", "vsplit"}
)
_UNINITIALISED = (torch.empty, torch.empty_like, torch.Tensor.new_empty)
_TELLING_KEYWORDS = frozenset({"inplace", "out", "requires_grad"})
_NO_KEYWORDS: dict[str, Any] = {}


class _Traits(NamedTuple):
    name: str
    targets: operations.Targets | None
    is_view: bool
    is_export: bool
    is_unversioned: bool
    makes_leaf: bool
    detaches: bool
    is_uninitialised: bool


class _Known(NamedTuple):
    traits: _Traits
    is_plain: bool
    """Without keywords, it neither writes nor makes a view or a leaf."""
    watchers: list[Callable[[Operation], None]]
    is_ignored: bool
    """Without keywords, there is nothing to do about it."""


def _look_up(func: Any, tracker: Tracker) -> _Known:
    name = operations.name_of(func)
    traits = _Traits(
        name,
        operations.targets_rule(func),
        name in VIEWS,
        name in operations.EXPORTS,
        bool(operations.UNVERSIONED.fullmatch(name)),
        name in ("requires_grad_", "requires_grad ="),
        name == "detach_",
        any(func is each for each in _UNINITIALISED),
    )
    is_plain = not any(traits[1:])
    watchers = tracker.stream.watchers(name, operations.reads_values(func))
    return _Known(traits, is_plain, watchers, is_plain and not watchers and tracker.saves is None)


class TrackingMode(TorchFunctionMode):
    """Compares versions around each call that may write, and tells the tracker."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker
        self._known: dict[Any, _Known] = tracker.stream.by_function
        self._known.clear()
        self._stacks = tracker.stacks
        self._stacks.dispatch = TrackingMode.__torch_function__.__code__

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or _NO_KEYWORDS
        if is_compiling():
            return func(*args, **kwargs)
        tracker, self._stacks.latest_dispatch = self.tracker, None
        try:
            traits, is_plain, watchers, is_ignored = self._known[func]
        except KeyError:
            traits, is_plain, watchers, is_ignored = self._known[func] = _look_up(func, tracker)
        except TypeError:
            traits, is_plain, watchers, is_ignored = _look_up(func, tracker)
        if is_ignored and not is_inference_mode_enabled():
            # Most calls end here, so this is the time that tracking costs.
            if not kwargs:
                return func(*args)
            if _TELLING_KEYWORDS.isdisjoint(kwargs):
                return func(*args, **kwargs)
        # `torch.jit.trace` would record our own look at a tensor, and crashes on some.
        if not tracker.running or is_jit_tracing():
            return func(*args, **kwargs)
        if kwargs and (kwargs.get("inplace") or "out" in kwargs or "requires_grad" in kwargs):
            is_plain = False
        may_write = not is_plain and (kwargs or traits.targets or traits.is_export)
        targets = tracker.guarded(self._before, traits, args, kwargs) if may_write else None
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            tracker.stream.emit(
                "after_error", Operation(traits.name, args, kwargs, None, (), sys._getframe(1))
            )
            raise
        written = None
        if not is_plain:
            written = tracker.guarded(self._after, traits, targets or [], args, kwargs, result)
        if watchers:
            done = Operation(traits.name, args, kwargs, result, written or (), sys._getframe(1))
            tracker.guarded(_tell, watchers, done)
        if tracker.saves is not None:
            if tracker.has_new_nodes or tracker.saves.region.reads is not None:
                tracker.guarded(self._note_saves, args, kwargs, result, sys._getframe(1))
            if tracker.refusal is not None:
                raise tracker.take_refusal()
        if is_inference_mode_enabled():
            tracker.guarded(self._note_inference, traits.name, result, sys._getframe(1))
        return result

    def _before(self, traits: _Traits, args: Sequence[Any], kwargs: Any) -> list[Target]:
        tracker = self.tracker
        if traits.is_export and tracker.saves and (history := tracker.log.history(args[0])):
            tracker.saves.before_export(history)
        written = operations.write_targets(traits.targets, args, kwargs)
        if traits.name == "data =" and args[0].is_set_to(args[1]):  # the end of `p.data -= x`
            return []
        return tracker.before_writes(written) if written else []

    def _after(
        self,
        traits: _Traits,
        targets: list[Target],
        args: Sequence[Any],
        kwargs: Any,
        result: Any,
    ) -> list[torch.Tensor]:
        """Log what the operation did, and return the tensors that it wrote to."""
        tracker, written = self.tracker, []
        caller = sys._getframe(2)  # past `guarded`; the stack is the same as its caller's
        if traits.is_uninitialised and tracker.zeroes_new_memory:
            result.data.zero_()
        if targets:
            stack = tracker.stacks.take(caller)
            written = tracker.after_writes(targets, traits.name, stack, traits.is_unversioned)
            if tracker.has_new_nodes and torch.is_grad_enabled():
                self._note_operands(targets, tensors_in([*args[1:], *kwargs.values()]))
            if tracker.has_new_nodes and tracker.saves:  # `x[i] = y` returns nothing
                tracker.saves.note_nodes(tensor for tensor, _, _ in targets)
        elif traits.name in BROADCASTS:
            for source, view in zip(tensors_in(args), result, strict=False):
                self._note_view(traits.name, source, view, caller)
        elif traits.is_view and args:
            self._note_view(traits.name, args[0], result, caller)
        elif traits.detaches and (history := tracker.log.history(args[0])):
            entry = LogEntry("written", traits.name, tracker.stacks.take(caller), history.number)
            history.detached = tracker.log.add(entry)
        elif traits.makes_leaf or kwargs.get("requires_grad"):
            tensor = args[0] if traits.makes_leaf else result
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf:
                tracker.note_origin(tensor, traits.name, caller)
        return written

    def _note_operands(self, targets: list[Target], others: list[torch.Tensor]) -> None:
        """The node of a write to a view does not show what it has saved."""
        target, written, before = targets[0]
        node = grad_fn_of(base_of(target))
        origin = origin_of(node) if type(node).__name__ == "CopySlices" else None
        if origin is not None and not hasattr(origin, "operands"):
            graph.children(node)
            origin.operands = [(written, version_of(target), None)]
            for other in others:
                if history := self.tracker.log.history(other):
                    version = before if history is written else version_of(other)
                    origin.operands.append((history, version, shape_of(other)))

    def _note_view(self, name: str, source: Any, result: Any, caller: FrameType) -> None:
        view = result[0] if isinstance(result, (tuple, list)) and result else result
        if not isinstance(view, torch.Tensor) or not isinstance(source, torch.Tensor):
            return
        log = self.tracker.log
        if storage_of(view) is not storage_of(source):
            return
        if (history := log.history(view)) is None:
            return
        stack, version = self.tracker.stacks.take(caller), version_of(source)
        entry = log.add(LogEntry("view", name, stack, history.number, version, version))
        history.views[stack] = entry
        if name == "data":
            history.aliases = [*(a for a in history.aliases if a() is not None), weakref.ref(view)]
        elif name in _MANY_VIEWS or (name != "detach" and not torch.is_grad_enabled()):
            history.restriction = entry
        if history.restriction:
            known = history.restricted_views
            inherited = known.get(id(source)) if name not in ("data", "detach") else None
            origin = entry if history.restriction is entry else inherited
            for each in tensors_in([result]):
                if origin:
                    known[id(each)] = origin
                else:  # the id may have been another view's
                    known.pop(id(each), None)

    def _note_saves(self, args: Sequence[Any], kwargs: Any, result: Any, caller: FrameType) -> None:
        tracker, saves = self.tracker, self.tracker.saves
        assert saves is not None
        results = tensors_in([result])
        if saves.region.reads is not None and results:
            inputs = tensors_in([*args, *kwargs.values()])
            saves.note_reads(inputs, result, tracker.stacks.take(caller))
        if results:
            tracker.has_new_nodes = False
            saves.note_nodes(results)

    def _note_inference(self, name: str, result: Any, caller: FrameType) -> None:
        for tensor in tensors_in([result]):
            history = self.tracker.log.history(tensor) if tensor.is_inference() else None
            if history is not None and history.origin is None:
                self.tracker.note_origin(tensor, name, caller)


def _tell(watchers: list[Callable[[Operation], None]], operation: Operation) -> None:
    for watcher in watchers:
        watcher(operation)
