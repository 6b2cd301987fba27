"""The least and the greatest value of a tensor that may be non-finite, without waiting for it."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ipy_inplace.torch_api import gradients

Extremes = tuple[Any, Any]
"""The least and the greatest value, as numbers or as tensors that have not been read yet."""
_may_wait = contextvars.ContextVar("may_wait", default=False)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Read a device's results at once too. That is slow, and tells the very elements."""
    token = _may_wait.set(True)
    try:
        yield
    finally:
        _may_wait.reset(token)


def is_read_at_once(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or _may_wait.get()


def extremes_of(tensor: torch.Tensor) -> Extremes | None:
    """None for a tensor that is known to be finite."""
    values = tensor.detach()
    if not is_read_at_once(values):
        bounds = torch.aminmax(values)
        return bounds.min, bounds.max
    # A sum is quicker, but may overflow, as it does for a mask of the least finite number.
    if math.isfinite(values.sum().item()):
        return None
    low, high = (bound.item() for bound in torch.aminmax(values))
    return None if math.isfinite(low) and math.isfinite(high) else (low, high)


def values_at_fault(inputs: Sequence[Any], result: torch.Tensor | None) -> list[Extremes]:
    """Each input where an elementwise `result` is first bad; without one, its extremes."""
    found: list[Extremes] = []
    for value in inputs:
        if type(value) in (int, float):
            found.append((value, value))
        elif isinstance(value, torch.Tensor) and gradients.is_readable(value):
            values = value.detach()
            if result is not None and is_read_at_once(result) and _broadcasts(values, result):
                position = int((~result.detach().isfinite()).flatten().byte().argmax())
                values = values.expand(result.shape).flatten()[position]
            low, high = torch.aminmax(values)
            found.append((low.item(), high.item()) if is_read_at_once(values) else (low, high))
    return found


def _broadcasts(values: torch.Tensor, result: torch.Tensor) -> bool:
    sizes = zip(values.shape[::-1], result.shape[::-1], strict=False)
    return values.dim() <= result.dim() and all(ours in (1, theirs) for ours, theirs in sizes)


def is_nan(extremes: Extremes) -> bool:
    """False for a device's result that has not been read."""
    return isinstance(extremes[0], float) and math.isnan(extremes[0])


def may_be_bad(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return gradients.is_readable(value) and extremes_of(value) is not None
    return type(value) is float and not math.isfinite(value)
