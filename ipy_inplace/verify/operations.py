"""Record which storage each operation of a run reads, writes and makes.

Storages are followed themselves, and not the names that lead to them. So it does not matter what
holds a tensor: a class, a closure, a cache or a library.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ipy_inplace.core.judgement import Sight
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.observe import events, lines
from ipy_inplace.observe.events import Backward, Listener
from ipy_inplace.observe.observer import LiveRun
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.gradients import current_node
from ipy_inplace.torch_api.operations import EXPORTS, plain_name, tensors_in, tensors_read
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, may_be_numpys, storage_of, unobserved
from ipy_inplace.verify.alignment import Alignment, Statement
from ipy_inplace.verify.regions import Region
from ipy_inplace.verify.sketch import sketch

_MOST_OPERATIONS = 2_000_000
_SKETCH_SIZE = 256
_HANDS_OUT = EXPORTS | {"untyped_storage", "storage", "share_memory_", "__cuda_array_interface__"}
_PLAIN_INDICES = (int, slice, type(None), type(...))


class Place(NamedTuple):
    """The user's statements under which something ran, outermost first."""

    statements: tuple[Statement, ...]
    label: str
    """That of the innermost line."""


class Use(NamedTuple):
    """A tensor that an operation read, wrote or made."""

    storage: int
    region: Region | None = None
    """None for all of the storage, or where that does not matter."""
    values: torch.Tensor | None = None
    """A sketch, taken afterwards, if a write or an edited statement has set the values."""


class Operation(NamedTuple):
    place: Place
    name: str
    """Equal for the in-place and the out-of-place form."""
    reads: Sequence[Use]
    writes: Sequence[Use]
    made: Sequence[Use]
    copies: bool
    """Its result is a copy of what it read first."""


class Glimpse(NamedTuple):
    """A point at which code that did not run might have read some tensors."""

    position: int
    """How many operations came before it."""
    label: str
    sight: Sight
    uses: Sequence[Use] | None
    """None if it might have read any tensor that was alive."""


@dataclass
class Operations:
    """What a run did to memory, as plain data. Storages are numbered as they are first met."""

    log: list[Operation] = field(default_factory=list)
    before_backward: list[int] = field(default_factory=list)
    """For each backward call, how many operations came before it."""
    in_graph: set[Place] = field(default_factory=set)
    """Where autograd recorded an operation, a view included."""
    glimpses: list[Glimpse] = field(default_factory=list)
    older: set[int] = field(default_factory=set)
    """Those that were there before the run, or that it was not seen to make."""
    handed_out: set[int] = field(default_factory=set)
    """Those that NumPy or other code shares, whose reads are not seen."""
    kept: set[int] = field(default_factory=set)
    """Those that a cell which was not run again may have kept hold of."""
    died: dict[int, int] = field(default_factory=dict)
    """How many operations came before each storage was freed."""
    final_values: dict[int, torch.Tensor] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """Only for the wording."""
    is_whole: bool = True
    """False if the run was too long to record, or recording it failed."""

    def until_backward(self, earlier_calls: int) -> Operations:
        """Return only the operations before a backward call, as if all were freed by then."""
        end = next(iter(self.before_backward[earlier_calls:]), len(self.log))
        storages = (
            use.storage for op in self.log[:end] for use in (*op.reads, *op.writes, *op.made)
        )
        return Operations(self.log[:end], died=dict.fromkeys(storages, end))

    def values(self) -> dict[object, torch.Tensor]:
        """Return every sketch, under a key that is the same in another run of the same code."""
        found: dict[object, torch.Tensor] = dict(self.final_values.items())
        for position, operation in enumerate(self.log):
            for index, use in enumerate(operation.reads):
                if use.values is not None:
                    found[position, index] = use.values
        return found


class _Memory(weakref.ref[torch.UntypedStorage]):
    """A storage that is being followed. Calling it gives the storage, while that lives."""

    __slots__ = ("address", "dtype", "has_new_values", "is_gradient", "is_written", "whole")
    address: int
    dtype: torch.dtype
    whole: Use
    is_written: bool
    has_new_values: bool
    is_gradient: bool
    """Backward adds to it unseen, and what it holds is compared where a step reads it."""


class OperationRecorder(Listener):
    """Records the operations of one run.

    `alignment` tells which statements are edited. With `exports_write`, handing a tensor to NumPy
    counts as a write to it, since the writes that follow cannot be seen.
    """

    def __init__(
        self, live: LiveRun, alignment: Alignment, in_trial: bool, exports_write: bool
    ) -> None:
        self._alignment, self._in_trial, self._exports_write = alignment, in_trial, exports_write
        self._sources, self._cell, self._is_copy = live.sources, live.cell, live.is_copy
        self._stacks = live.tracker.stacks
        self._found = Operations()
        self._memories: dict[int, _Memory] = {}
        self._count = itertools.count()
        self._places: dict[Stack, tuple[Place, bool]] = {}
        self._recorded: set[Stack] = set()

    @property
    def position(self) -> int:
        return len(self._found.log)

    def around_backward(self, backward: Backward) -> AbstractContextManager[None]:
        self._found.before_backward.append(self.position)
        return contextlib.nullcontext()

    def uses(self, tensors: Iterable[torch.Tensor]) -> list[Use]:
        """Return the regions of those tensors that the run has met."""
        memories = ((self._memories.get(id(storage_of(tensor))), tensor) for tensor in tensors)
        return [Use(memory.whole.storage, Region.of(t)) for memory, t in memories if memory]

    def keep(self, tensors: Iterable[torch.Tensor] | None) -> None:
        """Note that someone may hold on to the tensors for good; with None, to any."""
        alive = (memory.whole for memory in list(self._memories.values()))
        uses = alive if tensors is None else self.uses(tensors)
        self._found.kept.update(use.storage for use in uses)

    def watches(self, name: str, reads_values: bool) -> bool:
        return reads_values

    def after_operation(self, call: events.Operation) -> None:
        found = self._found
        if len(found.log) >= _MOST_OPERATIONS:
            found.is_whole = False
            return
        if call.name == "grad" and not isinstance(call.result, tuple):  # not `autograd.grad`
            self._note_gradient(call.result)
            return
        inputs = tensors_read(call.name, call.args, call.kwargs)
        sources = [self._memory(tensor, is_made=False) for tensor in inputs]
        written = [*call.written]
        if call.name in _HANDS_OUT and sources and sources[0]:
            found.handed_out.add(sources[0].whole.storage)
            written += inputs[:1] if self._exports_write else []
        results = [] if written else tensors_in([call.result])
        new = [tensor for tensor in results if id(storage_of(tensor)) not in self._memories]
        stack = self._stacks.take(call.caller)
        if stack not in self._recorded and any(map(grad_fn_of, written or results)):
            self._recorded.add(stack)
            found.in_graph.add(self._place(stack)[0])
        if results and not new:  # a view reads nothing
            return
        place, is_edited = self._place(stack)
        copies = call.name == "clone" or (is_edited and _gives_back(new, inputs))
        # An optimizer's step is judged by the gradients that it reads.
        sets_values = not call.name.endswith(".step")
        writes = [use for t in written if (use := self._write(t, call, sets_values))]
        reads = [_read(m, t, copies) for m, t in zip(sources, inputs, strict=True) if m]
        made = [use for tensor in new if (use := self._made(tensor, is_edited))]
        found.log.append(Operation(place, _plain_name(call.name), reads, writes, made, copies))

    def _note_gradient(self, gradient: object) -> None:
        if isinstance(gradient, torch.Tensor) and (memory := self._memory(gradient, is_made=False)):
            memory.is_gradient = True

    def _write(self, tensor: torch.Tensor, call: events.Operation, sets_values: bool) -> Use | None:
        if (memory := self._memory(tensor, is_made=False)) is None:
            return None
        memory.is_written = True
        memory.has_new_values |= sets_values
        if call.name == "__setitem__" and _is_plain_index(call.args[1]):
            tensor = tensor.detach()[call.args[1]]
        values = sketch(tensor, _SKETCH_SIZE) if sets_values else None
        return Use(memory.whole.storage, Region.of(tensor), values)

    def _made(self, tensor: torch.Tensor, is_edited: bool) -> Use | None:
        memory = self._memory(tensor, is_made=True)
        if memory is None or not is_edited:
            return memory.whole if memory else None
        memory.has_new_values = True
        return Use(memory.whole.storage, None, sketch(tensor, _SKETCH_SIZE))

    def _memory(self, tensor: torch.Tensor, is_made: bool) -> _Memory | None:
        """Return None for the few kinds of tensor that have no storage."""
        storage = storage_of(tensor)
        memory = self._memories.get(id(storage))
        if memory is None and storage is not None:
            memory = self._memories[id(storage)] = _Memory(storage, self._forget)
            memory.address, memory.dtype = id(storage), tensor.dtype
            memory.whole = Use(number := next(self._count))
            memory.is_written = memory.has_new_values = memory.is_gradient = False
            if may_be_numpys(storage):
                self._found.handed_out.add(number)
                self._found.older.add(number)
            elif not (is_made or self._is_made_unseen(tensor, storage)):
                self._found.older.add(number)
        return memory

    def _is_made_unseen(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
        """Whether the run made it where no mode sees: in TorchScript, or as a passing gradient."""
        may_be = current_node() is not None or grad_fn_of(base_of(tensor)) is not None
        return may_be and not self._is_copy(storage)

    def _forget(self, memory: _Memory) -> None:
        if self._memories.pop(memory.address, None):
            self._found.died[memory.whole.storage] = self.position

    def _place(self, stack: Stack) -> tuple[Place, bool]:
        """Return where a stack is, and whether that is under an edited statement."""
        if stack not in self._places:
            sources, alignment = self._sources, self._alignment
            with lines.unheard():
                own = [f for f in sources.frames(stack.instructions, self._cell) if not f.library]
                statements = tuple(
                    alignment.statement(sources.source_of(frame), node, self._in_trial)
                    for frame in own
                    if (node := sources.node(frame))
                )
            place = Place(statements, own[-1].label if own else "?")
            self._places[stack] = place, any(map(alignment.is_edited, statements))
        return self._places[stack]

    def finish(self, live: LiveRun) -> Operations:
        """Note what is still alive, and return the record."""
        found, names = self._found, LiveNames([live.namespace])
        found.is_whole &= live.tracker.own_error is None
        memories, self._memories = list(self._memories.values()), {}
        with unobserved():
            for memory in memories:
                storage, number = memory(), memory.whole.storage
                if storage is None:
                    continue
                if named := names.find(storage):
                    found.names[number] = named[0]
                may_differ = memory.has_new_values or number in found.handed_out
                if may_differ and not memory.is_gradient:
                    found.final_values[number] = sketch(_contents(storage, memory.dtype))
        return found


_plain_name = functools.cache(plain_name)


def _read(memory: _Memory, tensor: torch.Tensor, copies: bool) -> Use:
    if not (memory.is_written or memory.has_new_values or copies):
        return memory.whole
    values = sketch(tensor, _SKETCH_SIZE) if memory.has_new_values else None
    return Use(memory.whole.storage, Region.of(tensor), values)


def _gives_back(made: Sequence[torch.Tensor], read: Sequence[torch.Tensor]) -> bool:
    """Whether an operation such as `x * 1` gave back the values that it got."""
    pair = [*made, *read[:1]]
    if len(made) != 1 or not read or not all(map(torch_state.is_dense, pair)):
        return False
    first, second = pair
    return (first.dtype, first.device) == (second.dtype, second.device) and first.equal(second)


def _is_plain_index(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(type(part) in _PLAIN_INDICES for part in parts)


def _contents(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    try:
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
    except RuntimeError:  # that of a subclass which only wraps other tensors
        return torch.zeros(0, device="cpu")
