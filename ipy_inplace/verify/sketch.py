"""A small stand-in for a tensor, by which two runs are compared."""

from __future__ import annotations

import torch

from ipy_inplace.torch_api.tensors import unobserved, unwrapped

MOST_ELEMENTS = 1 << 16
"""A larger tensor is compared as this many sums, to which all its elements contribute."""


def sketch(tensor: torch.Tensor, size: int = MOST_ELEMENTS) -> torch.Tensor:
    """Return a flat copy on the host, of at most `size` numbers."""
    with unobserved():
        tensor = unwrapped(tensor).detach()
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            return torch.zeros(0, device="cpu")
        flat = (tensor if tensor.layout is torch.strided else tensor.to_dense()).flatten()
        if len(flat) > size:
            whole = len(flat) - len(flat) % size
            sums = flat[:whole].view(-1, size).sum(0)
            sums[: len(flat) - whole] += flat[whole:]
            flat = sums
        return flat.to("cpu", copy=True)
