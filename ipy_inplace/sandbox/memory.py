"""The memory behind tensors and arrays: what is copied, what is shared, and whether it fits.

Storages and arrays that overlap form one block, which is copied once, so aliases survive. A small
state without overlaps is copied in one pass. Any other is first surveyed, without copying, and
then copied by the layout that the survey gives.
"""

from __future__ import annotations

import bisect
import ctypes
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ipy_inplace.sandbox import capacity, torch_state
from ipy_inplace.sandbox.outcomes import Declined

ALLOWANCE = 32 * 2**20
"""Up to this many bytes of data are copied, smallest first. The rest is shared."""

_CPU = torch.device("cpu")
_EXACT_RESTARTS = 3

Key = tuple[torch.device, int, int]
"""A device, an address and a size. Off the CPU, the storage's identity stands for the address."""


@dataclass(eq=False)
class Block:
    device: torch.device
    start: int
    size: int
    owners: list[Any]
    """The original storages and arrays, held so that their addresses stay valid."""
    is_trained: bool = False
    is_parameter: bool = False
    is_shared: bool = False

    @property
    def key(self) -> Key:
        return self.device, self.start, self.size


@dataclass
class Written:
    """The shared blocks that earlier passes tried to write."""

    keys: set[Key] = field(default_factory=set)
    up_to_size: int = 0

    def add(self, block: Block) -> None:
        self.keys.add(block.key)
        if len(self.keys) > _EXACT_RESTARTS:  # a list of buffers must not cost one pass each
            self.up_to_size = max(self.up_to_size, block.size)

    def __contains__(self, block: Block) -> bool:
        return block.key in self.keys or block.size <= self.up_to_size


class Memory:
    """Hands out the copy of each storage and array, or None once it only surveys."""

    def __init__(self, layout: dict[Key, Block] | None = None) -> None:
        self._is_planned = layout is not None
        self._blocks = dict(layout or {})
        self._copies: dict[Block, torch.UntypedStorage] = {}
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._total = 0
        shared = {block for block in self._blocks.values() if block.is_shared}
        self.shared = sorted(shared, key=lambda block: block.start)
        self._shared_on_cpu = [block for block in self.shared if block.device == _CPU]
        self._shared_elsewhere = {
            (block.device, block.owners[0].data_ptr()): block
            for block in self.shared
            if block.device != _CPU
        }

    @property
    def is_surveying(self) -> bool:
        return not self._is_planned and self._total > ALLOWANCE

    def storage(
        self, original: torch.UntypedStorage, is_trained: bool, is_parameter: bool = False
    ) -> Any:
        identity, size, device = torch_state.identity(original), original.nbytes(), original.device
        start = original.data_ptr() if device == _CPU and size else identity
        block = self._block((device, start, size), original, is_trained)
        block.is_parameter |= is_parameter
        if self.is_surveying:
            return None
        if identity not in self._storages:
            if block.is_shared:
                copy = original[0:size]  # another storage, so that the original keeps its flags
            elif block.size == size and block not in self._copies:
                copy = self._copies[block] = original.clone()
            else:
                copy = self._copy_of(block)[start - block.start : start - block.start + size]
            self._storages[identity] = original, copy
        return self._storages[identity][1]

    def array(self, original: np.ndarray, is_trained: bool) -> np.ndarray | None:
        """A plain array with the layout of `original`, which holds no objects and is not empty."""
        address = original.__array_interface__["data"][0]
        reaches = [(n - 1) * step for n, step in zip(original.shape, original.strides, strict=True)]
        start = address + sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + original.itemsize
        block = self._block((_CPU, start, size), original, is_trained)
        if self.is_surveying:
            return None
        if block.is_shared:
            raw = np.asarray(_ReadOnly(block))
        else:
            raw = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(self._copy_of(block)).numpy()
        copy = np.ndarray(
            original.shape, original.dtype, raw, address - block.start, original.strides
        )
        if not original.flags.writeable:
            copy.flags.writeable = False
        return copy

    def shared_block(self, storage: torch.UntypedStorage) -> Block | None:
        """The shared block that `storage` lies in, however the re-run came by it."""
        address = storage.data_ptr()
        if storage.device != _CPU:
            return self._shared_elsewhere.get((storage.device, address))
        return self.shared_block_at(address)

    def shared_block_at(self, address: int) -> Block | None:
        after = bisect.bisect_right(self._shared_on_cpu, address, key=lambda block: block.start)
        block = self._shared_on_cpu[after - 1] if after else None
        return block if block and address < block.start + block.size else None

    def revised_layout(self, written: Written) -> dict[Key, Block] | None:
        """None if this pass made a true copy, and otherwise the layout for another."""
        if self._is_planned:
            return None
        layout = _merged(self._blocks)
        blocks = sorted(set(layout.values()), key=lambda block: block.size)
        if len(blocks) == len(layout) and not self.is_surveying:
            return None
        shortage = _choose_shared(blocks, written, share_frozen=False)
        if shortage and (shortage := _choose_shared(blocks, written, share_frozen=True)):
            raise Declined(shortage)
        return layout

    def _block(self, key: Key, owner: object, is_trained: bool) -> Block:
        if key not in self._blocks:
            self._blocks[key] = Block(*key, [owner])
            self._total += key[2]
        block = self._blocks[key]
        block.is_trained |= is_trained
        return block

    def _copy_of(self, block: Block) -> torch.UntypedStorage:
        if block not in self._copies:
            copy = self._copies[block] = torch.UntypedStorage(block.size, device=_CPU)
            ctypes.memmove(copy.data_ptr(), block.start, block.size)
        return self._copies[block]


class _ReadOnly:
    """A block's bytes for NumPy. Unlike a view of the original, this cannot be made writable."""

    def __init__(self, block: Block) -> None:
        self._owners = block.owners
        self.__array_interface__ = {
            "data": (block.start, True),
            "shape": (block.size,),
            "typestr": "|u1",
            "version": 3,
        }


def _choose_shared(blocks: list[Block], written: Written, share_frozen: bool) -> str | None:
    """Mark the blocks to share, and say why the others do not fit, if they do not."""
    data = 0
    needed: Counter[torch.device] = Counter()
    for block in blocks:
        is_data = not block.is_trained and (share_frozen or not block.is_parameter)
        if is_data and block not in written:
            data += block.size
            block.is_shared = data > ALLOWANCE
        needed[block.device] += 0 if block.is_shared else block.size
    large = (item for item in needed.items() if item[1] > ALLOWANCE)
    return next(filter(None, itertools.starmap(capacity.shortage, large)), None)


def _merged(blocks: dict[Key, Block]) -> dict[Key, Block]:
    layout = {key: block for key, block in blocks.items() if block.device != _CPU or not block.size}
    last = None
    for key in sorted(blocks.keys() - layout.keys(), key=lambda key: key[1]):
        block = blocks[key]
        if last is None or block.start >= last.start + last.size:
            last = Block(*key, [])
        last.size = max(last.size, block.start + block.size - last.start)
        last.owners += block.owners
        last.is_trained |= block.is_trained
        last.is_parameter |= block.is_parameter
        layout[key] = last
    return layout
