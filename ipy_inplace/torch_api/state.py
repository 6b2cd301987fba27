"""The private names of torch that copying and restoring need."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device

from ipy_inplace.core.journal import Journal
from ipy_inplace.torch_api.modes import mode_stack, restore_modes
from ipy_inplace.torch_api.nodes import has_saved_tensors_hooks
from ipy_inplace.torch_api.tensors import storage_of, version_of

C: Any = torch._C
_WORD = ctypes.sizeof(ctypes.c_void_p)
_PER_THREAD = ("_tracing_state", "_dispatch_mode")
_HOOK_REGISTRIES = ("torch.nn.modules.module", "torch.optim.optimizer")


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Torch without the user's modes, subclass overrides and gradient settings."""
    with C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        yield


def identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view whose history autograd refuses to rebuild
        return False


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if is_leaf(tensor) or tensor.retains_grad else None


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a storage, an offset, a shape and strides say all there is to say."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and C._has_storage(tensor)
    )


def with_class_of(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    cls = type(original)
    return values if type(values) is cls else torch.Tensor._make_subclass(cls, values)


def copy_lazy_signs(original: torch.Tensor, copy: torch.Tensor) -> None:
    if original.is_conj():
        C._set_conj(copy, True)
    if original.is_neg():
        C._set_neg(copy, True)


def copy_hooks(original: Any, copy: Any, copy_value: Callable[[Any], Any]) -> None:
    if original._backward_hooks and copy.requires_grad:
        copy._backward_hooks = copy_value(original._backward_hooks)
        if not copy.is_leaf:
            copy.grad_fn._register_hook_dict(copy)
    if original._post_accumulate_grad_hooks:
        copy._post_accumulate_grad_hooks = copy_value(original._post_accumulate_grad_hooks)


def version_counter(tensor: torch.Tensor) -> object:
    """A value that is equal for tensors that share a version counter."""
    offset = _counter_offset()
    if offset is None:
        return id(storage_of(tensor)), version_of(tensor)
    return _word_at(tensor, offset)


@functools.cache
def _counter_offset() -> int | None:
    """Where a TensorImpl points to its counter: `detach()` shares that word and `.data` does not.

    The only other way to tell the two kinds of alias apart is to count the original up.
    """
    with plain_torch():
        tensor = torch.zeros(1, device="cpu")
        detached, data = tensor.detach(), tensor.data
    found = [
        offset
        for offset in range(0, 12 * _WORD, _WORD)
        if _word_at(tensor, offset) == _word_at(detached, offset) != _word_at(data, offset)
    ]
    return found[0] if len(found) == 1 else None


def _word_at(tensor: torch.Tensor, offset: int) -> int | None:
    return ctypes.c_void_p.from_address(tensor._cdata + offset).value


def global_hooks() -> list[dict[Any, Any]]:
    """Return the dicts behind `register_module_forward_hook` and its relatives."""
    return [
        value
        for module in _HOOK_REGISTRIES
        for name, value in vars(sys.modules[module]).items()
        if name.startswith("_global_") and isinstance(value, dict)
    ]


def keep_thread_state(journal: Journal) -> None:
    """Undo the contexts that an aborted or careless cell entered and never left."""
    journal.keep(torch.nn.modules.module, "_global_is_full_backward_hook")
    journal.keep_contents(vars(torch._tensor_str.PRINT_OPTS))
    journal.on_undo(restore_modes, mode_stack())
    journal.keep(torch._GLOBAL_DEVICE_CONTEXT, "device_context")
    journal.keep(torch.utils._device, "CURRENT_DEVICE")
    journal.on_undo(_restore_autocast_depth, _autocast_depth())
    _set_aside_failed_checkpoints(journal)
    journal.on_undo(_pop_saved_tensors_hooks, _saved_tensors_hooks())


def readable_switches() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Yield the owner and name of each native setter behind `torch.backends`, with its getter."""
    yield from ((C, setter, getattr(C, getter)) for setter, getter in _switch_names())
    flags = torch.backends.cudnn, torch.backends.mkldnn
    for flag in (value for module in flags for value in vars(type(module)).values()):
        if isinstance(flag, torch.backends.ContextProp):  # it holds the setter itself
            yield flag, "setter", flag.getter


@functools.cache
def _switch_names() -> list[tuple[str, str]]:
    """Pair them by their words, which `_set_sdp_use_flash` and `_get_flash_sdp_enabled` share."""

    def words(name: str) -> frozenset[str]:
        return frozenset(name.split("_")) - {"get", "getter", "set", "setter", "use", "enabled"}

    getters = {words(name): name for name in vars(C) if name.startswith(("_get_", "_jit_get_"))}
    setters = [name for name in vars(C) if name.startswith(("_set_", "_jit_set_"))]
    paired = (name for name in setters if words(name) in getters)
    return [(name, getters[words(name)]) for name in paired if not name.endswith(_PER_THREAD)]


def is_out_of_memory(error: BaseException | None) -> bool:
    """MPS and the CPU's allocator raise a plain `RuntimeError`."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    is_plain = type(error) is RuntimeError and any(each in str(error) for each in words)
    return is_plain or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def exchange_memory(storage: Any, size: int) -> None:
    """Free a storage's memory, or give it `size` bytes anew. Its tensors stay tied to it."""
    if hasattr(storage, "_swap_data_ptr_"):
        fresh = torch.empty(size, dtype=torch.uint8, device=storage.device)
        storage._swap_data_ptr_(fresh.untyped_storage())
    else:
        storage.resize_(size)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """With a version counter of its own, so that a write through it is not counted."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _restore_autocast_depth(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()  # it would hold casts of the copied weights


def _saved_tensors_hooks() -> Any:
    """Return the innermost pair. Before torch 2.8, only whether there is one."""
    if read := getattr(C._autograd, "_top_saved_tensors_default_hooks", None):
        return read(True)
    return (None, None) if has_saved_tensors_hooks() else None


def _pop_saved_tensors_hooks(top: object) -> None:
    while _saved_tensors_hooks() not in (top, None):
        C._autograd._pop_saved_tensors_default_hooks()


def _is_in_checkpoint() -> bool:
    pack, _ = _saved_tensors_hooks() or (None, None)
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def _set_aside_failed_checkpoints(journal: Journal) -> None:
    """Older torch leaves a failed checkpoint's hooks on for as long as the traceback lives.

    Under them, a backward on the copy would recompute with the user's own module.
    """
    if _is_in_checkpoint():
        gc.collect()  # a dead traceback takes its hooks off now, not during the re-run
    while _is_in_checkpoint():
        journal.on_undo(C._autograd._push_saved_tensors_default_hooks, *_saved_tensors_hooks())
        C._autograd._pop_saved_tensors_default_hooks()


def keep_queued_seeds(journal: Journal, backend: Any) -> None:
    """Until a device is initialised, its seeds wait in a queue."""
    tracker = backend._lazy_seed_tracker
    seeds = [call[0] for call in tracker.get_calls() if call]
    queue, state = list(backend._queued_calls), {**vars(tracker)}
    state["call_order"] = list(tracker.call_order)

    def restore() -> None:
        if not backend.is_initialized():
            backend._queued_calls[:] = queue
            vars(tracker).update(state)
        elif seeds:
            for seed in seeds:
                seed()
        else:
            backend.seed_all()

    journal.on_undo(restore)


def flattened(nested: object) -> list[Any]:
    """Return the values in nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_leaves(nested)
