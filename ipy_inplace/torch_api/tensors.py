"""A tensor's version, base, memory and node, read without side effects."""

from __future__ import annotations

import contextlib
import ctypes
import zlib
from typing import Any

import torch

from ipy_inplace.torch_api.nodes import Node

READ_ONLY = "_ipy_inplace_read_only"
"""Marks a storage that a re-run shares with the user's, and so cannot write to."""


def unobserved() -> contextlib.AbstractContextManager[object]:
    """Return a context in which looking at a tensor calls no mode and no subclass."""
    return torch._C.DisableTorchFunction()


def version_of(tensor: torch.Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # inference tensors have no counter
        return None


def set_version(tensor: torch.Tensor, number: int) -> None:
    arguments: Any = ((tensor,), (number,)) if torch.__version__ >= "2.7" else (tensor, number)
    torch._C._autograd._unsafe_set_version_counter(*arguments)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the storage: one and the same object for all tensors that share it, while it lives."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        inner = unwrapped(tensor)
        if inner is not tensor:
            return storage_of(inner)
        return storage_of(tensor._values()) if tensor.is_sparse else None


def may_be_numpys(storage: Any) -> bool:
    """Whether NumPy may share a storage. Such a one cannot be resized."""
    if storage.resizable():
        return False
    return storage.device.type == "cpu" and not getattr(storage, READ_ONLY, False)


def grad_fn_of(tensor: torch.Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd has rejected
        return None


_ROW = 4099


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_nested else tuple(tensor.shape)


def checksum_of(tensor: torch.Tensor) -> int | None:
    """Return a checksum of the elements in order, or None if they cannot be read plainly."""
    with unobserved():
        tensor = unwrapped(tensor)
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            return None
        try:
            dense = _summarised(tensor.detach().contiguous()).cpu()
            address, size = dense.data_ptr(), dense.numel() * dense.element_size()
        except RuntimeError:
            return None
        # Not through NumPy, which would leave the user's storage marked as not resizable.
        return zlib.crc32((ctypes.c_char * size).from_address(address)) if address else None


def _summarised(dense: torch.Tensor) -> torch.Tensor:
    """Reduce a large tensor on its device, to the sums of its bits by row and by column."""
    if dense.is_cpu or dense.numel() <= _ROW:
        return dense
    words = {1: torch.int8, 2: torch.int16}.get(dense.element_size(), torch.int32)
    flat = dense.flatten().view(words)
    whole = len(flat) - len(flat) % _ROW
    rows = flat[:whole].view(-1, _ROW)
    return torch.cat([rows.sum(0, dtype=words), rows.sum(1, dtype=words), flat[whole:]])
