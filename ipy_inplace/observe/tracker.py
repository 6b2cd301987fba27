"""Follow running code: where each node is made, and each write, view and backward."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ipy_inplace.observe.anomaly import HiddenAnomalyMode
from ipy_inplace.observe.events import Operation, Stream
from ipy_inplace.observe.log import Log, LogEntry, StorageHistory
from ipy_inplace.observe.polling import LinePoller
from ipy_inplace.observe.saves import Pending, Save, SaveWatcher
from ipy_inplace.observe.stacks import Stack, Stacks
from ipy_inplace.torch_api.compiler import is_jit_tracing
from ipy_inplace.torch_api.private import require_internals
from ipy_inplace.torch_api.state import version_counter
from ipy_inplace.torch_api.tensors import base_of, unobserved, version_of

T = TypeVar("T")

Target = tuple[torch.Tensor, StorageHistory, int | None]
"""A tensor that may be written, with its history and its version beforehand."""


class OverwriteError(RuntimeError):
    """Strict tracking stops at the write to a tensor that is saved for backward."""

    save: Save


class Tracker:
    """What the mode and the hooks report to. Its log carries over from one `track` to the next.

    It does not see threads older than itself, except a pool's, nor TorchScript, compiled
    code or C++ extensions.
    """

    def __init__(self, outermost: CodeType | None = None) -> None:
        require_internals()
        self.log = Log()
        self.stream = Stream(self.guarded)
        self.stacks = Stacks(outermost)
        self.anomaly = HiddenAnomalyMode()
        self.mode = TorchFunctionMode()
        """The mode that feeds this tracker, while `track` lasts."""
        self.poller = LinePoller(self.log, self.stacks, self._spoiled)
        self.saves: SaveWatcher | None = None
        self.is_suspect: Callable[[Stack], bool] = lambda _: False
        """Whether saves from this place are worth polling for writes outside torch."""
        self.on_each_thread: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
        """Entered for the work that tracked code gives to another thread."""
        self.zeroes_new_memory = False
        """For runs that are compared: what `torch.empty` leaves there would make them differ."""
        self.being_written: set[int] = set()
        """The storages that the running operation may write to."""
        self.missing: dict[str, str] = {}
        """What goes untracked on this release of torch, with the reason."""
        self.own_error: Exception | None = None
        self.running = self.has_new_nodes = False
        self.refusal: Save | None = None
        self.is_strict = False
        self._counts_before: Counter[str] = Counter()

    @property
    def tally(self) -> Counter[str]:
        """The events of the latest `track`."""
        return self.log.counts - self._counts_before

    @property
    def has_faults(self) -> bool:
        """Whether the latest `track` saw a write that spoils a save and raises no error."""
        return bool(self.saves and self.saves.changes)

    def begin(self, cell: int | None, values: bool, strict: bool) -> None:
        self.stacks.enter_cell(cell)
        self.log.begin_cell(values)
        self._counts_before = self.log.counts.copy()
        self.saves = SaveWatcher(self.log, self.stream, self._exposed) if values else None
        self.missing, self.own_error, self.is_strict = {}, None, strict
        self.poller.other_threads = False

    def guarded(self, work: Callable[..., T], *args: Any) -> T | None:
        """Do our own part of an operation so that neither it nor its failure reaches the user."""
        try:
            with unobserved():
                return None if is_jit_tracing() else work(*args)
        except Exception as error:
            self.own_error = self.own_error or error.with_traceback(None)
            return None

    def note_origin(self, tensor: torch.Tensor, operation: str, caller: FrameType) -> None:
        if history := self.log.history(tensor):
            entry = LogEntry("made", operation, self.stacks.take(caller), history.number)
            history.origin = self.log.add(entry)

    def before_writes(self, tensors: list[torch.Tensor]) -> list[Target]:
        targets = []
        for tensor in tensors:
            if (history := self.log.history(tensor)) is not None:
                if self.saves:
                    self.saves.before_write(history)
                for handler in self.stream.handlers["before_write"]:
                    handler(history)
                    self.being_written.add(history.number)
                targets.append((tensor, history, version_of(tensor)))
        return targets

    def after_writes(
        self, targets: list[Target], operation: str, stack: Stack, may_be_unversioned: bool
    ) -> list[torch.Tensor]:
        """Log the writes that took place, and return the tensors that got one."""
        self.being_written.clear()
        written = []
        for tensor, history, before in targets:
            after = version_of(tensor)
            if after == before and not may_be_unversioned:
                continue
            written.append(tensor)
            if after == before or (history.aliases and _is_data_alias(tensor, history)):
                before = after = None
            if tensor.is_sparse or operation == "set_":  # it has moved to other memory
                history = self.log.history(tensor) or history
            elif operation == "data =" and history.origin and (moved := self.log.history(tensor)):
                moved.origin = moved.origin or history.origin  # as in `model.to(device)`
            write = self.log.write(history, operation, stack, before, after)
            write.counter = version_counter(tensor)
            if self.saves and history.saves:
                for save in self.saves.after_write(history, write):
                    self._spoiled(save)
        return written

    def after_hidden_writes(
        self, targets: list[Target], operation: str, stack: Stack, may_be_unversioned: bool
    ) -> None:
        """Log the writes of a call whose parts the mode did not see."""
        written = self.after_writes(targets, operation, stack, may_be_unversioned)
        whole = Operation(operation, (written,), {}, None, written, sys._getframe())
        self.stream.emit_operation(whole, reads_values=True)

    def take_refusal(self) -> OverwriteError:
        save, self.refusal = self.refusal, None
        assert save is not None
        error = OverwriteError(f"this writes to a tensor that {save.operation} saved for backward")
        error.save = save
        return error

    def _spoiled(self, save: Save) -> None:
        if self.is_strict:
            self.refusal = save

    def _exposed(self, pending: Pending) -> None:
        stack = pending.save.stack
        escaped_before = self.saves is not None and (stack, None) in self.saves.changes
        if self.is_strict or escaped_before or self.is_suspect(stack):
            self.poller.watch(pending)


def _is_data_alias(tensor: torch.Tensor, history: StorageHistory) -> bool:
    base = base_of(tensor)
    return any(alias() is base for alias in history.aliases)
