"""Stop a write to large data that the copy shares with the original, before it happens."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ipy_inplace.sandbox import torch_state
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.memory import Block, Memory, Written
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.torch_api.operations import Targets, name_of, targets_rule, write_targets

_AS_ARRAY = ("numpy", "__array__")
# After these, memory can be written where no torch function sees it.
_ESCAPES = ("__dlpack__", "__cuda_array_interface__", "share_memory_")
_STORAGE_WRITES = ("__setitem__", "copy_", "fill_", "resize_", "byteswap", "share_memory_")


class SharedData:
    def __init__(self, control: Control, memory: Memory, written: Written) -> None:
        self._control = control
        self._memory = memory
        self._written = written
        self._rules: dict[Any, tuple[str, Targets | None]] = {}
        self._exported: set[Block] = set()

    def install(self) -> None:
        # A mode is off while it handles a call, and `backward` is a call that runs user code.
        self._control.divert(torch.autograd, "_engine_run_backward", self._guarded_backward)
        for script in (torch.ScriptFunction, torch.ScriptMethod):
            self._control.divert(script, "__call__", self._call_script)
        for method in _STORAGE_WRITES:
            self._control.divert(torch.UntypedStorage, method, self._write_storage)
        for function in {value for value in vars(np).values() if isinstance(value, np.ufunc)}:
            if hasattr(function, "__dict__"):  # from NumPy 2.2 on
                self._control.divert(function, "at", self._write_at)

    def copy_all_to_compile(self, control: Control, converter: Any) -> None:
        """Compiled code writes unseen, and the guard cannot be compiled."""
        written = self._written
        restart = Restart(lambda: setattr(written, "up_to_size", sys.maxsize))
        control.divert(converter, torch_state.COMPILE, lambda *args, **kw: control.end(restart))

    def guard(self) -> TorchFunctionMode:
        return _Guard(self._call)

    def check_error(self, error: BaseException | None) -> None:
        """NumPy refuses a write by raising, without saying to which array. Try the smallest."""
        seen = set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if isinstance(error, (ValueError, TypeError, BufferError)) and _is_refusal(error):
                arrays = [block for block in self._memory.shared if self._is_array(block)]
                if arrays:
                    self._copy_too(min(arrays, key=lambda block: block.size))
            error = error.__cause__ or error.__context__

    def _is_array(self, block: Block) -> bool:
        return block in self._exported or any(
            isinstance(owner, np.ndarray) and owner.flags.writeable for owner in block.owners
        )

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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

    def _guarded_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        # The gradients that are passed in may end up as `.grad`.
        self._protect(torch_state.leaves((args[1:2], kwargs.get("grad_tensors"))))
        with self.guard():
            return original(*args, **kwargs)

    def _call_script(self, original: Any, script: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript calls no mode, so judge by whether its graph has an in-place operation."""
        if torch_state.may_write(script):
            self._protect(torch_state.leaves((args, kwargs)))
        return original(script, *args, **kwargs)

    def _write_storage(self, original: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
        if block := self._memory.shared_block(storage):
            self._copy_too(block)
        return original(storage, *args, **kwargs)

    def _write_at(self, original: Any, array: Any, *args: Any) -> Any:
        """`np.add.at` and its like write to a read-only array all the same."""
        address = array.ctypes.data if isinstance(array, np.ndarray) else 0
        if block := self._memory.shared_block_at(address):
            self._copy_too(block)
        return original(array, *args)

    def _protect(self, values: Any) -> None:
        for value in values:
            if block := self._block_of(value):
                self._copy_too(block)

    def _block_of(self, value: object) -> Block | None:
        storage = torch_state.storage_of(value) if isinstance(value, torch.Tensor) else None
        return None if storage is None else self._memory.shared_block(storage)

    def _copy_too(self, block: Block) -> NoReturn:
        written = self._written
        self._control.end(Restart(lambda: written.add(block)))


class _Guard(TorchFunctionMode):
    def __init__(self, call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


def _is_refusal(error: BaseException) -> bool:
    return any(
        words in str(error).lower() for words in ("read-only", "readonly", "writeable", "writable")
    )
