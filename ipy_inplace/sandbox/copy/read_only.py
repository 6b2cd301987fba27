"""Keep a re-run off the user's memory: real tensors that it comes by, and data that it shares."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ipy_inplace.core.journal import Journal
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy.memory import Block
from ipy_inplace.sandbox.copy.swap import Swap
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.torch_api import graph, parts
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.backward import BackwardCall, around_backward
from ipy_inplace.torch_api.operations import Targets, name_of, targets_rule, write_targets
from ipy_inplace.torch_api.tensors import storage_of, unobserved, unwrapped

_AS_ARRAY = ("numpy", "__array__")
# After these, memory can be written where no torch function sees it.
_ESCAPES = ("__dlpack__", "__cuda_array_interface__", "share_memory_", "data_ptr")
_STORAGE_WRITES = ("__setitem__", "copy_", "fill_", "resize_", "byteswap", "share_memory_")
_REFUSAL = re.compile("read-?only|write?able", re.IGNORECASE)
_CPU = torch.device("cpu")


class ReadOnly(TorchFunctionMode):
    """A real tensor is exchanged for its copy; a write to shared data starts the re-run again."""

    def __init__(self, control: Control, swap: Swap, real: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._control, self._swap, self._memory, self._real = control, swap, swap.memory, real
        self._rules: dict[Any, tuple[str, Targets | None]] = {}
        self._exported: set[Block] = set()

    def install(self, journal: Journal) -> None:
        """Guard the ways to memory that no torch function sees."""
        for script in (torch.ScriptFunction, torch.ScriptMethod):
            self._control.divert(script, "__call__", self._call_script, journal)
        for method in _STORAGE_WRITES:
            self._control.divert(torch.UntypedStorage, method, self._write_storage, journal)
        for function in {value for value in vars(np).values() if isinstance(value, np.ufunc)}:
            if hasattr(function, "__dict__"):  # from NumPy 2.2 on
                self._control.divert(function, "at", self._write_at, journal)
        journal.enter(around_backward(self._backward))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or self._memory.shared:
            return self._call(func, args, kwargs or {})
        for argument in args:  # most calls need nothing, and there may be millions
            kind = type(argument)
            if kind is list or kind is tuple or (kind is not float and id(argument) in self._real):
                return self._call(func, args, {})
        return func(*args)

    def check_error(self, error: BaseException | None) -> None:
        """NumPy refuses a write by raising, without saying to which array. Try the smallest."""
        seen = set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if isinstance(error, (ValueError, TypeError, BufferError)) and _REFUSAL.search(
                str(error)
            ):
                arrays = filter(self._is_array, self._memory.shared)
                self._copy_too(min(arrays, key=lambda block: block.size, default=None))
            error = error.__cause__ or error.__context__

    def _is_array(self, block: Block) -> bool:
        return block in self._exported or any(
            isinstance(owner, np.ndarray) and owner.flags.writeable for owner in block.owners
        )

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args = self._without_real(args)
        kwargs = {name: self._without_real(value) for name, value in kwargs.items()}
        if not self._memory.shared:
            return func(*args, **kwargs)
        if func not in self._rules:
            self._rules[func] = name_of(func), targets_rule(func)
        name, rule = self._rules[func]
        if name == "grad =":  # backward adds to it, unseen
            self._protect(args[1:])
        elif name != "data =":  # which rebinds the tensor and leaves its memory alone
            self._protect(args[:1] if name in _ESCAPES else write_targets(rule, args, kwargs))
        result = func(*args, **kwargs)
        if name in _AS_ARRAY and (block := self._block_of(args[0])):
            self._exported.add(block)
            result.flags.writeable = False
        return result

    def _without_real(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._without_real, value))
        return self._swap.take(value) if id(value) in self._real else value

    @contextlib.contextmanager
    def _backward(self, call: BackwardCall) -> Iterator[None]:
        if current() is not self._control:
            yield
            return
        self._protect(call.seeds)  # they may end up as `.grad`
        with unobserved():  # a custom Function takes its inputs past any mode
            leaves = graph.leaves(graph.walk(graph.root_nodes(call.roots)))
        if any(id(leaf) in self._real for leaf in leaves):
            self._control.give_up(Reason(Refusal.UNCOPIED_LEAF))
        with self:  # a mode is off while it handles a call, and backward runs user code
            yield

    def _call_script(self, original: Any, script: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript calls no mode, so judge by whether its graph has an in-place operation."""
        args = self._without_real(args)
        if parts.may_write(script):
            held = parts.script_tensors(script)
            if any(id(tensor) in self._real for tensor in held):
                self._control.refuse(Reason(Refusal.UNCOPIED_SCRIPT))
            self._protect([*torch_state.flattened((args, kwargs)), *held])
        return original(script, *args, **kwargs)

    def _write_storage(self, original: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
        self._copy_too(self._memory.shared_block(storage.device, storage.data_ptr()))
        return original(storage, *args, **kwargs)

    def _write_at(self, original: Any, array: Any, *args: Any) -> Any:
        """`np.add.at` and its like write to a read-only array all the same."""
        address = array.ctypes.data if isinstance(array, np.ndarray) else 0
        self._copy_too(self._memory.shared_block(_CPU, address))
        return original(array, *args)

    def _protect(self, values: Any) -> None:
        for value in values:
            self._copy_too(self._block_of(value))

    def _block_of(self, value: object) -> Block | None:
        if not isinstance(value, torch.Tensor):
            return None
        with unobserved():
            storage = storage_of(value) if torch_state.is_dense(unwrapped(value)) else None
        if storage is None or storage.resizable():  # shared memory is lent, and so never is
            return None
        return self._memory.shared_block(storage.device, storage.data_ptr())

    def _copy_too(self, block: Block | None) -> None:
        if block:
            self._control.end(Restart(functools.partial(self._memory.lessons.note_write, block)))
