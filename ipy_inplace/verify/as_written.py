"""The unchanged code, made to get past its error: what a fix is compared with."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch

from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.log import StorageHistory
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.torch_api.backward import keeping_graphs
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import unobserved, version_of
from ipy_inplace.verify.sketch import sketch


class _Saved:
    """A saved tensor, and once it is about to be overwritten, a copy of it instead."""

    __slots__ = ("__weakref__", "is_copy", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version, self.is_copy = tensor.detach(), version_of(tensor), False

    def keep_only(self, copy: torch.Tensor) -> None:
        self.tensor, self.is_copy = copy, True


class SavesAsTheyWere(Observer[bool]):
    """Backward reads each saved tensor as it was when saved: the reference gradient.

    A copy is taken only just before a write. Its result is False if a write came unannounced, as
    from TorchScript; then it takes an `eager` run, which copies at each save.
    """

    def __init__(self, eager: bool = False, keeps_graphs: bool = False) -> None:
        self._eager, self._keeps_graphs = eager, keeps_graphs

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        tracker = live.tracker
        waiting: dict[int, weakref.WeakSet[_Saved]] = defaultdict(weakref.WeakSet)
        self._waiting, self._is_exact = waiting, True

        def pack(tensor: torch.Tensor) -> _Saved:
            with unobserved():
                saved, history = _Saved(tensor), tracker.log.history(tensor)
                # RReLU fills its noise after saving it, and `x[1] *= x[0]` saves, then writes.
                is_early = self._eager and "rrelu" not in sys._getframe(1).f_code.co_name
                if is_early or history is None or history.number in tracker.being_written:
                    saved.keep_only(saved.tensor.clone())
                else:
                    waiting[history.number].add(saved)
                return saved

        def unpack(saved: _Saved) -> torch.Tensor:
            with unobserved():
                if saved.is_copy:  # a backward may write to what it reads, and run again
                    return saved.tensor.clone()
                self._is_exact &= version_of(saved.tensor) == saved.version
                return saved.tensor

        graphs = keeping_graphs() if self._keeps_graphs else contextlib.nullcontext()
        tracker.on_each_thread = lambda: torch.autograd.graph.saved_tensors_hooks(pack, unpack)
        with tracker.on_each_thread(), graphs:
            yield

    def before_write(self, history: StorageHistory) -> None:
        copies: dict[object, torch.Tensor] = {}
        for saved in list(self._waiting.pop(history.number, ())):
            layout = _layout(saved.tensor)
            if layout not in copies:
                copies[layout] = saved.tensor.clone()
            saved.keep_only(copies[layout])

    def result(self, live: LiveRun, error: BaseException | None) -> bool:
        return self._is_exact or self._eager


def _layout(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return id(tensor)
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj()


class LossWithoutGrad(Observer[list[torch.Tensor]]):
    """For a write that autograd refuses: the loss as written, which `no_grad` lets it compute."""

    def __init__(self, earlier_backwards: int) -> None:
        self._earlier = earlier_backwards

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._loss: list[torch.Tensor] | None = None
        self._calls, self._stop = 0, live.stop
        try:
            with torch.set_grad_enabled(self._earlier > 0):
                yield
        finally:
            del self._stop

    @contextlib.contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        if self._calls == self._earlier:
            self._loss = [sketch(root) for root in tensors_in(backward.call.roots)]
            self._stop()
        self._calls += 1
        yield
        if self._calls == self._earlier:
            torch.set_grad_enabled(False)

    def result(self, live: LiveRun, error: BaseException | None) -> list[torch.Tensor] | None:
        return self._loss
