"""Notice saved tensors whose values change although torch raises no error.

Each save is noted as it happens. Its checksum is taken only once the memory is about to be
written or is handed to NumPy, so correct code pays for hardly any.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ipy_inplace.observe.events import Backward, Stream
from ipy_inplace.observe.log import MOST_EVENTS, Log, LogEntry, StorageHistory, origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import (
    Node,
    has_outputs,
    ignores_statistics,
    is_custom,
    slot_names,
    slots_in,
)
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import (
    checksum_of,
    grad_fn_of,
    may_be_numpys,
    unobserved,
    unwrapped,
    version_of,
)

Keeper = Literal["autograd", "hooks", "ctx", "checkpoint"]
"""Who holds a saved tensor. Only autograd checks its version."""

_SERVES_ONLY = {
    ("ConvolutionBackward0", "weight"): 0,
    ("ConvolutionBackward0", "input"): 1,
    ("AddmmBackward0", "mat2"): 1,
    ("AddmmBackward0", "mat1"): 2,
    ("MmBackward0", "mat2"): 0,
    ("MmBackward0", "self"): 1,
    ("MulBackward0", "other"): 0,
    ("MulBackward0", "self"): 1,
}
"""Slots that are read for the gradient of one input only, with the number of that input."""

_READS_SIGNS = frozenset({"ReluBackward0", "LeakyReluBackward0", "LeakyReluBackward1"})


class Save(LogEntry):
    """A node's save of a tensor, with what it takes to tell later whether the values changed."""

    __slots__ = (
        "__weakref__",
        "changed",
        "checksum",
        "culprit",
        "history",
        "keeper",
        "layout",
        "slot",
        "was_misread",
    )
    history: StorageHistory
    layout: tuple[torch.dtype, int, torch.Size, tuple[int, ...]]
    slot: tuple[str, int]
    keeper: Keeper
    checksum: int | None
    changed: bool
    was_misread: bool
    culprit: LogEntry | None
    """The write that changed the values, if it was seen."""

    def tensor(self) -> torch.Tensor | None:
        """The memory that was saved, as it is now."""
        storage = self.history()
        dtype, offset, shape, stride = self.layout
        reach = offset + 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))
        if storage is None or reach * dtype.itemsize > storage.nbytes():
            return None
        with unobserved():
            empty = torch.empty(0, dtype=dtype, device=storage.device)
            return empty.set_(storage, offset, shape, stride)

    def checksum_now(self) -> int | None:
        tensor = self.tensor()
        return None if tensor is None else self.checksum_as_read(tensor)

    def checksum_as_read(self, tensor: torch.Tensor) -> int | None:
        """Of as much as backward reads."""
        with unobserved():
            return checksum_of(tensor > 0 if self.operation in _READS_SIGNS else tensor)


class Pending:
    """The saves of a node that no backward has freed yet. It dies with the node."""

    __slots__ = ("__weakref__", "save")

    def __init__(self, save: Save) -> None:
        self.save = save


@dataclass
class SilentChange:
    """A backward read other values than were saved."""

    saves: list[Save]
    """The first of those that it has read; `count` has them all."""
    backward: LogEntry
    leaves: list[weakref.ref[torch.Tensor]]
    count: int = 1


class _Region(threading.local):
    """Checkpointed code, which reads its outside tensors a second time in backward."""

    reads: dict[int, Pending] | None = None
    inner: set[int]


class SaveWatcher:
    """Notes every save, and compares its checksum around writes and before backward."""

    def __init__(self, log: Log, stream: Stream, on_exposed: Callable[[Pending], None]) -> None:
        self.changes: dict[tuple[Stack, Stack | None], SilentChange] = {}
        self.region = _Region()
        self._log, self._stream = log, stream
        self._on_exposed = on_exposed
        self._functions: list[weakref.ref[Node]] = []

    def expect_function(self, node: Node) -> None:
        """No mode sees a custom Function end, so its saves are noted at the next event."""
        self._functions.append(weakref.ref(node))

    def note_functions(self) -> None:
        waiting, self._functions = self._functions, []
        for reference in waiting:
            if (node := reference()) is not None and has_outputs(node):
                self._note_graphs([node])
            elif node is not None:
                self._functions.append(reference)

    def note_nodes(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note the saves of the new nodes behind an operation's results."""
        if self._functions:
            self.note_functions()
        self._note_graphs([grad_fn_of(tensor) for tensor in tensors])

    def _note_graphs(self, pending: list[Node | None]) -> None:
        while pending:
            node = pending.pop()
            origin = None if node is None else origin_of(node)
            if node is None or origin is None or hasattr(origin, "saves"):
                continue
            origin.saves = []
            if slot_names(type(node)):  # type: ignore[arg-type]
                for keeper, slot, tensor in _kept_by(node):
                    if save := self._note(tensor, node.name(), origin.stack, keeper, slot):
                        origin.saves.append(save)
            if self.region.reads is not None:
                origin.saves.append(self.region.reads)
            pending += graph.children(node)

    def _note(
        self, tensor: torch.Tensor, node: str, stack: Stack, keeper: Keeper, slot: tuple[str, int]
    ) -> Pending | None:
        history = self._log.history(tensor)
        if history is None or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        version = version_of(tensor)
        save = Save("saved", node, stack, history.number, version, version)
        tensor = unwrapped(tensor)
        save.layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[assignment]
        save.history, save.slot, save.keeper = history, slot, keeper
        save.checksum = save.culprit = None
        save.changed = save.was_misread = False
        self._log.add(save)
        for handler in self._stream.handlers["after_save"]:
            handler(save)
        pending = Pending(save)
        saves = history.saves
        saves.append(weakref.ref(pending))
        if len(saves) % 256 == 0 and saves[0]() is None:
            saves[:] = [reference for reference in saves if reference()]
        if history.exported or may_be_numpys(history()):
            history.exported = True
            save.checksum = save.checksum_now()
            self._on_exposed(pending)
        return pending

    @contextlib.contextmanager
    def checkpointed(self) -> Iterator[None]:
        outer = self.region.reads
        if outer is None:
            self.region.reads, self.region.inner = {}, set()
        try:
            yield
        finally:
            self.region.reads = outer

    def note_reads(self, inputs: list[torch.Tensor], outputs: Any, stack: Stack) -> None:
        """Within a checkpoint, whatever an operation reads from outside counts as saved."""
        reads, inner = self.region.reads, self.region.inner
        assert reads is not None
        for tensor in inputs:
            history = self._log.history(tensor)
            is_new = history and history.number not in inner and history.number not in reads
            if is_new and (read := self._note(tensor, "checkpoint", stack, "checkpoint", ("", 0))):
                reads[read.save.history.number] = read
        for tensor in tensors_in([outputs]):
            if (history := self._log.history(tensor)) and history.number not in reads:
                inner.add(history.number)

    def spoilable(self, history: StorageHistory) -> list[Pending]:
        alive = [pending for reference in history.saves if (pending := reference())]
        history.saves = [weakref.ref(pending) for pending in alive]
        return alive

    def before_write(self, history: StorageHistory) -> None:
        if self._functions:
            self.note_functions()
        if self.region.reads is not None:  # the recomputation will write it again
            self.region.reads.pop(history.number, None)
            self.region.inner.add(history.number)
        if history.saves:
            self.compare(self.spoilable(history), None)

    def before_export(self, history: StorageHistory) -> None:
        self.note_functions()
        history.exported = True
        exposed = self.spoilable(history)
        self.compare(exposed, None)
        for pending in exposed:
            self._on_exposed(pending)

    def after_write(self, history: StorageHistory, write: LogEntry) -> list[Save]:
        """The saves that this write spoiled."""
        alive = self.spoilable(history)
        if write.operation == "data =":  # the old memory is intact, but the tensor has left it
            swapped = [p.save for p in alive if p.save.culprit is None]
            for save in swapped:
                save.culprit = write
            return swapped
        self.compare(alive, write)
        # From here on torch watches those whose version moved.
        caught = [p for p in alive if write.before is not None and p.save.keeper == "autograd"]
        history.saves = [weakref.ref(p) for p in alive if p.save.keeper != "autograd" or not caught]
        return [p.save for p in caught or alive if caught or p.save.culprit is write]

    def compare(self, saves: Iterable[Pending], cause: LogEntry | None) -> None:
        """Take checksums, and blame `cause` for those that now differ for the first time."""
        known: dict[Any, int | None] = {}
        for pending in saves:
            save = pending.save
            key = save.storage, save.layout, save.operation in _READS_SIGNS
            now = known[key] = known[key] if key in known else save.checksum_now()
            if save.checksum is None:
                save.checksum = now
            elif save.changed != (now != save.checksum):
                save.changed = not save.changed
                save.culprit = cause if save.changed else None

    def before_backward(self, backward: Backward, entry: LogEntry) -> list[Node]:
        self.note_functions()
        nodes = backward.nodes
        running = set(nodes)
        seen: set[int] = set()
        for node in nodes:
            for save in saves_of(node, seen):
                if save.checksum is not None and _is_silently_wrong(save, node, running):
                    key = save.stack, save.culprit.stack if save.culprit else None
                    if change := self.changes.get(key):
                        # A graph that is kept has one save read many times.
                        change.count += not save.was_misread
                        if not save.was_misread and change.count <= MOST_EVENTS:
                            change.saves.append(save)
                    else:
                        served = graph.walk([_served(save, node)])
                        behind = graph.leaves(n for n in served if n in running)
                        self.changes[key] = SilentChange([save], entry, [*map(weakref.ref, behind)])
                    save.was_misread = True
        return nodes

    def forget_backward(self, entry: LogEntry) -> None:
        """It raised, so nothing about it was silent."""
        self.changes = {key: c for key, c in self.changes.items() if c.backward is not entry}

    def after_backward(self, nodes: list[Node], entry: LogEntry) -> None:
        for node in nodes:
            origin = origin_of(node)
            if origin is not None and not hasattr(origin, "freed_by"):
                for item in getattr(origin, "saves", ()):
                    if type(item) is Pending and item.save.checksum is item.save.culprit is None:
                        del item.save.history, item.save.layout  # the trace needs neither
                origin.saves, origin.freed_by = [], entry


def saves_of(node: Node, seen: set[int] | None = None) -> Iterator[Save]:
    """The node's noted saves. The nodes of a checkpoint share theirs: `seen` avoids repeats."""
    for item in getattr(origin_of(node), "saves", ()):
        if isinstance(item, Pending):
            yield item.save
        elif seen is not None and id(item) not in seen:
            seen.add(id(item))
            yield from (pending.save for pending in item.values())


def _kept_by(node: Node) -> Iterator[tuple[Keeper, tuple[str, int], torch.Tensor]]:
    for name, position, content, hooked in slots_in(node):
        if hooked:
            for tensor in tensors_in([content]):
                yield "hooks", (name, position), tensor
        elif content is not None and not (name.startswith("running_") and ignores_statistics(node)):
            yield "autograd", (name, position), content
    if is_custom(node):
        for name, value in list(vars(node).items()):
            for position, tensor in enumerate(tensors_in([value])):
                yield "ctx", (name, position), tensor


def _served(save: Save, node: Node) -> Node | None:
    """The part of the graph whose gradients depend on the saved values."""
    position = _SERVES_ONLY.get((save.operation, save.slot[0]))
    return node if position is None else node.next_functions[position][0]


def _is_silently_wrong(save: Save, node: Node, running: set[Node]) -> bool:
    if _served(save, node) not in running:
        return False
    if save.keeper == "checkpoint":
        return save.checksum_now() not in (None, save.checksum)
    tensor = next((tensor for _, slot, tensor in _kept_by(node) if slot == save.slot), None)
    if tensor is None or (save.keeper == "autograd" and version_of(tensor) != save.after):
        return False
    return save.checksum_as_read(tensor) not in (None, save.checksum)
