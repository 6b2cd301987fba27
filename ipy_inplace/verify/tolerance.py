"""When two tensors count as equal."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_RELATIVE = 1e-4
_RELATIVE_LOW_PRECISION = 1e-2
_NOISE_MARGIN = 10


def is_close(expected: torch.Tensor, found: torch.Tensor, noise: float = 0) -> bool:
    if noise == float("inf"):
        return True
    if expected.shape != found.shape or expected.dtype != found.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return distance(expected, found) <= noise
    relative = _RELATIVE_LOW_PRECISION if expected.element_size() < 4 else _RELATIVE
    absolute = relative / 10 * largest(expected) + _NOISE_MARGIN * noise
    return torch.allclose(found, expected, relative, absolute, equal_nan=True)


def all_close(
    expected: Sequence[torch.Tensor], found: Sequence[torch.Tensor], noise: float = 0
) -> bool:
    pairs = zip(expected, found, strict=False)
    return len(expected) == len(found) and all(is_close(*pair, noise) for pair in pairs)


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return float("inf")
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    return largest(first.to(wide) - second.to(wide))


def largest(values: torch.Tensor) -> float:
    return float(values.abs().nan_to_num(0, 0).max()) if values.numel() else 0.0
