"""The record of what happened to each storage. It is bounded, and keeps no tensor alive."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections import Counter, deque
from typing import Any

import torch

from ipy_inplace.core.records import EventName
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api.nodes import Node, anomaly_record
from ipy_inplace.torch_api.tensors import storage_of

MOST_EVENTS = 100_000
_FEWEST_WRITES = 64

tick = itertools.count(1).__next__
"""The clock that orders all entries and nodes."""


class LogEntry:
    """One event. `before` and `after` are versions, or None where the counter was bypassed."""

    __slots__ = ("after", "before", "counter", "event", "operation", "stack", "step", "storage")

    def __init__(
        self,
        event: EventName,
        operation: str,
        stack: Stack,
        storage: int | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> None:
        self.step = tick()
        self.event = event
        self.operation = operation
        self.stack = stack
        self.storage = storage
        self.before = before
        self.after = after
        self.counter: object = None
        """Of a write: whose versions those are, since one storage may have several counters."""


class Epoch:
    """A stretch without writes or backward calls. It lives as long as any of its nodes."""

    __slots__ = ("__weakref__", "checks_values", "round", "step")
    step: int
    round: int
    checks_values: bool
    """The saves of its nodes were noted."""


class NodeOrigin(list[str]):
    """Where and when a node was made. Anomaly mode stores it, and insists on a list of str."""

    __slots__ = (
        "epoch",
        "freed_by",
        "is_derivative_of",
        "is_plain",
        "operands",
        "saves",
        "stack",
        "step",
    )
    epoch: Epoch
    freed_by: LogEntry
    is_derivative_of: tuple[Stack, str]
    """For a node that a backward has made: the place and the type of the forward pass's node."""
    is_plain: bool
    """Before torch 2.10: no saved-tensor hook was on when it was made."""
    operands: list[tuple[StorageHistory, int | None, Any]]
    """For a node that hides its saves: the memory, version and shape of what it may have saved."""
    saves: list[Any]
    stack: Stack
    step: int


def origin_of(node: Node) -> NodeOrigin | None:
    record = anomaly_record(node)
    return record if isinstance(record, NodeOrigin) else None


class StorageHistory(weakref.ref[torch.UntypedStorage]):
    """What happened to one storage. Calling it gives the storage, while that lives."""

    __slots__ = (
        "address",
        "aliases",
        "detached",
        "exported",
        "limit",
        "number",
        "origin",
        "restricted_views",
        "restriction",
        "saves",
        "views",
        "writes",
    )
    address: int
    number: int
    writes: list[LogEntry]
    limit: int
    views: dict[Stack, LogEntry]
    """The latest view taken at each place."""
    aliases: list[weakref.ref[torch.Tensor]]
    """Results of `.data`, which share the memory but have a version counter of their own."""
    origin: LogEntry | None
    """What made it a leaf that requires grad, or an inference tensor."""
    restriction: LogEntry | None
    """The latest view that autograd forbids writing to."""
    restricted_views: dict[int, LogEntry]
    """By the id of each such view, and of each view of one, what made it so."""
    detached: LogEntry | None
    """The latest `detach_`."""
    saves: list[Any]
    """Weak references to the saves that a write would spoil."""
    exported: bool


class Log:
    def __init__(self) -> None:
        self.events: deque[LogEntry] = deque(maxlen=MOST_EVENTS)
        self.counts: Counter[str] = Counter()
        """Of each kind of event, dropped ones included."""
        self.backwards: dict[Stack, deque[LogEntry]] = {}
        """The latest two backward calls from each place."""
        self.histories: dict[int, StorageHistory] = {}
        self.round = 0
        """How many backward calls have ended a forward pass."""
        self.node_places = 0
        """At how many places nodes have been made."""
        self._checks_values = False
        self._epoch: Epoch | None = None
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        histories = self.histories
        self._forget = lambda history: histories.pop(history.address, None)

    def known(self, tensor: torch.Tensor) -> StorageHistory | None:
        return self.histories.get(id(storage_of(tensor)))

    def history(self, tensor: torch.Tensor) -> StorageHistory | None:
        """None for the few kinds of tensor that have no storage."""
        storage = storage_of(tensor)
        history = self.histories.get(id(storage))
        if history is None and storage is not None:
            history = self.histories[id(storage)] = StorageHistory(storage, self._forget)
            history.address, history.number, history.limit = id(storage), tick(), _FEWEST_WRITES
            history.writes, history.views, history.aliases, history.saves = [], {}, [], []
            history.origin = history.restriction = history.detached = None
            history.restricted_views = {}
            history.exported = False
        return history

    def add(self, entry: LogEntry) -> LogEntry:
        self.events.append(entry)
        self.counts[entry.event] += 1
        return entry

    def origin(self, stack: Stack) -> NodeOrigin:
        if not stack.latest_node:
            self.node_places += 1
        step = stack.latest_node = tick()
        # The number comes back in anomaly mode's warning, and tells which node raised.
        origin = NodeOrigin((stack.text, f"  (node {step})\n"))
        epoch = self._epoch
        if epoch is None:
            epoch = self._epoch = Epoch()
            epoch.step, epoch.round, epoch.checks_values = step, self.round, self._checks_values
            self._epochs.add(epoch)
        origin.step, origin.stack, origin.epoch = step, stack, epoch
        return origin

    def backward(self, stack: Stack, keeps_graph: bool) -> LogEntry:
        entry = LogEntry("backward", "backward, graph kept" if keeps_graph else "backward", stack)
        self.backwards.setdefault(stack, deque(maxlen=2)).append(entry)
        return self.add(entry)

    def begin_cell(self, checks_values: bool) -> None:
        self._checks_values, self._epoch = checks_values, None

    def end_round(self) -> None:
        self.round += 1
        self._epoch = None

    def live_rounds(self) -> set[int]:
        """Return the rounds of which some node is still alive."""
        return {epoch.round for epoch in self._epochs}

    def write(
        self,
        history: StorageHistory,
        operation: str,
        stack: Stack,
        before: int | None,
        after: int | None,
    ) -> LogEntry:
        entry = self.add(LogEntry("written", operation, stack, history.number, before, after))
        self._epoch = None
        history.writes.append(entry)
        if len(history.writes) > history.limit:
            self._prune(history)
        return entry

    def _prune(self, history: StorageHistory) -> None:
        """Drop old writes, except each place's first two after a node that is still alive.

        Two, because an in-place operation makes its node before its own write is logged.
        """
        alive = sorted(epoch.step for epoch in self._epochs)
        recent = history.writes[-_FEWEST_WRITES // 2].step
        earlier: dict[Stack, tuple[int, int]] = {}
        kept = []
        for entry in history.writes:
            older, newer = earlier.get(entry.stack, (0, 0))
            earlier[entry.stack] = newer, entry.step
            follows_node = bisect.bisect(alive, older) < bisect.bisect(alive, entry.step)
            if follows_node or not older or entry.step >= recent:
                kept.append(entry)
        history.writes = kept
        history.limit = max(_FEWEST_WRITES, 2 * len(kept))
