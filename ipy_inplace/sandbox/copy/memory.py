"""The memory behind tensors and arrays: which of it is copied, and which is shared.

Small blocks are copied. Large ones are shared and read-only, until a write to one starts the
re-run again with that block copied. Storages and arrays that overlap form one block, so that
aliases survive.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import operator
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ipy_inplace.sandbox.copy import capacity
from ipy_inplace.sandbox.copy.parking import Parking
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.tensors import READ_ONLY

ALLOWANCE = 32 * 2**20
"""About this many bytes are copied on each device before anything is known to be written."""
SMALL = 64 * 2**10
"""Blocks up to this size, such as counters and statistics, have an allowance of their own."""

_CPU = torch.device("cpu")
_START = operator.attrgetter("start")
_EXACT_RESTARTS = 3
_USABLE_SHARE = 0.8  # the re-run needs room for its activations too

BlockKey = tuple[torch.device, int, int]
"""A device, an address and a size."""


@dataclass(eq=False)
class Block:
    """A stretch of the user's memory."""

    device: torch.device
    start: int
    size: int
    is_trained: bool
    owners: list[Any] = field(default_factory=list)
    """The original storages and arrays, held so that their addresses stay valid."""
    copy: torch.UntypedStorage | None = None
    """None if it is shared."""

    @property
    def key(self) -> BlockKey:
        return self.device, self.start, self.size


@dataclass
class Lessons:
    """What earlier passes have shown about the blocks."""

    spans: dict[torch.device, list[tuple[int, int]]] = field(default_factory=dict)
    """The start and end of each block that has several overlapping owners."""
    written: set[BlockKey] = field(default_factory=set)
    up_to_size: int = 0
    trains: bool = False

    def note_write(self, block: Block) -> None:
        self.written.add(block.key)
        if block.is_trained:  # an optimizer writes them all
            self.trains = True
        elif len(self.written) > _EXACT_RESTARTS:  # a list of buffers must not cost one pass each
            self.up_to_size = max(self.up_to_size, block.size)

    def is_written(self, block: Block) -> bool:
        is_stepped = self.trains and block.is_trained
        return is_stepped or block.key in self.written or block.size <= self.up_to_size

    def note_overlaps(self, overlaps: list[BlockKey]) -> None:
        for device in {device for device, _, _ in overlaps}:
            spans = [(start, start + size) for d, start, size in overlaps if d == device]
            merged: list[tuple[int, int]] = []
            for start, end in sorted([*spans, *self.spans.get(device, ())]):
                if merged and start < merged[-1][1]:
                    merged[-1] = merged[-1][0], max(end, merged[-1][1])
                else:
                    merged.append((start, end))
            self.spans[device] = merged


class Memory:
    """Hands out the re-run's side of each storage and array. Raises MemoryError if none fits."""

    def __init__(self, lessons: Lessons, parking: Parking) -> None:
        self.shared: list[Block] = []
        self.overlaps: list[BlockKey] = []
        """Blocks that turned out to be one. The pass has to start again."""
        self.lessons, self._parking = lessons, parking
        self._blocks: dict[torch.device, list[Block]] = {}
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._copied: Counter[torch.device] = Counter()
        self._free_at_start = functools.cache(capacity.free_bytes)

    def storage(
        self, original: torch.UntypedStorage, is_trained: bool, is_written: bool = False
    ) -> torch.UntypedStorage:
        identity = torch_state.identity(original)
        if identity not in self._storages:
            self._parking.bring_back(original)
            self._storages[identity] = original, self._storage(original, is_trained, is_written)
        return self._storages[identity][1]

    def is_copy(self, storage: torch.UntypedStorage) -> bool:
        """Whether a storage stands for one of the user's, rather than being the re-run's own."""
        return any(copy is storage for _, copy in self._storages.values())

    def _storage(self, original: Any, is_trained: bool, is_written: bool) -> torch.UntypedStorage:
        start, size = original.data_ptr(), original.nbytes()
        if not size:
            return original.clone()
        block = self._block((original.device, start, size), original, is_trained, is_written)
        if block.copy is None:
            shared = original[0:size]  # another storage, so that the original keeps its flags
            setattr(shared, READ_ONLY, True)
            return shared
        if block.size == size and len(block.owners) == 1:
            return block.copy
        return block.copy[start - block.start : start - block.start + size]

    def array(self, original: np.ndarray, is_trained: bool) -> np.ndarray:
        """A plain array with the layout of `original`, which holds no objects and is not empty."""
        address = original.__array_interface__["data"][0]
        reaches = [(n - 1) * step for n, step in zip(original.shape, original.strides, strict=True)]
        start = address + sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + original.itemsize
        block = self._block((_CPU, start, size), original, is_trained, False)
        if block.copy is None:
            # Unlike a view of the original, this cannot be made writable.
            layout = {"data": (block.start, True), "shape": (block.size,), "typestr": "|u1"}
            raw = np.asarray(SimpleNamespace(__array_interface__=layout, owners=block.owners))
        else:
            raw = torch_state.bytes_of(block.copy).numpy()
        copy = np.ndarray(
            original.shape, original.dtype, raw, address - block.start, original.strides
        )
        if not original.flags.writeable:
            copy.flags.writeable = False
        return copy

    def shared_block(self, device: torch.device, address: int) -> Block | None:
        """The shared block that an address lies in, however the re-run came by it."""
        blocks = self._blocks.get(device, [])
        after = bisect.bisect_right(blocks, address, key=_START)
        block = blocks[after - 1] if after else None
        is_inside = block and block.copy is None and address < _end(block.key)
        return block if is_inside else None

    def _block(self, key: BlockKey, owner: object, is_trained: bool, is_written: bool) -> Block:
        device, start, size = key
        spans = self.lessons.spans.get(device, [])
        after = bisect.bisect_right(spans, start, key=lambda span: span[0])
        if after and start + size <= spans[after - 1][1]:
            start, size = spans[after - 1][0], spans[after - 1][1] - spans[after - 1][0]
        blocks = self._blocks.setdefault(device, [])
        place, end = bisect.bisect_right(blocks, start, key=_START), _end((device, start, size))
        for near in blocks[max(place - 1, 0) : place + 1]:
            if near.start <= start and end <= _end(near.key):
                near.owners.append(owner)
                return near
            if near.start < end and start < _end(near.key):
                self.overlaps += [near.key, key]
        block = Block(device, start, size, is_trained, [owner])
        if is_written or self.lessons.is_written(block) or self._is_within_allowance(block):
            block.copy = self._copy(block)
        else:
            self.shared.append(block)
        blocks.insert(place, block)
        return block

    def _is_within_allowance(self, block: Block) -> bool:
        allowance = min(ALLOWANCE, self._free_at_start(block.device) / 8)
        copied = self._copied[block.device]
        if block.size <= SMALL and copied < 4 * allowance:
            return True
        return 4 * block.size <= allowance - copied  # so that no large block starves the others

    def _copy(self, block: Block) -> torch.UntypedStorage:
        self._copied[block.device] += block.size
        # On the host, running out would end the kernel and not just the re-run.
        if block.device == _CPU:
            if self._copied[_CPU] > _USABLE_SHARE * self._free_at_start(_CPU):
                raise MemoryError
            copy = torch.UntypedStorage(block.size, device=_CPU)
            ctypes.memmove(copy.data_ptr(), block.start, block.size)
            return copy
        whole = block.owners[0]
        if whole.nbytes() != block.size:  # device storages that overlap are slices of one
            raise MemoryError
        return whole.clone()


def _end(key: BlockKey) -> int:
    """Elsewhere, as on MPS, a storage's pointer may be a handle, which stands for all of it."""
    device, start, size = key
    return start + (size if device.type in ("cpu", "cuda") else 1)
