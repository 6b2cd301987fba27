"""Which elements of a storage a tensor covers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ipy_inplace.torch_api import state as torch_state

_MOST_WORK = 10_000
_ORIGIN = 4096
"""An address to count from, since NumPy refuses 0. Nothing is ever read there."""


class Region(NamedTuple):
    """The layout of a tensor within its storage, in bytes."""

    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region | None:
        """Return None, which stands for the whole storage, if strides do not tell."""
        if not torch_state.is_dense(tensor):
            return None
        size, shape = tensor.element_size(), tuple(tensor.shape)
        strides = tuple(size * step for step in tensor.stride())
        start = size * int(tensor.storage_offset())
        reach = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        return cls(start, start + reach + size, shape, strides, size)


def overlap(first: Region | None, second: Region | None) -> bool:
    """Whether two regions of one storage may share an element."""
    if first is None or second is None or first == second:
        return True
    if first.end <= second.start or second.end <= first.start:
        return False
    outlines = _Outline(first), _Outline(second)
    return bool(np.may_share_memory(*outlines, max_work=_MOST_WORK))  # type: ignore[arg-type]


class _Outline:
    """A region in a form that NumPy takes for an array. It solves for a shared address."""

    def __init__(self, region: Region) -> None:
        self.__array_interface__ = {
            "data": (_ORIGIN + region.start, True),
            "shape": region.shape,
            "strides": region.strides,
            "typestr": f"|V{region.item_size}",
            "version": 3,
        }
