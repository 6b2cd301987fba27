"""Read an autograd graph without changing it."""

from __future__ import annotations

import contextlib
import gc
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ipy_inplace.torch_api.backward import BackwardCall
from ipy_inplace.torch_api.nodes import (
    SHOWS_SAVES,
    Node,
    Slot,
    sequence_number,
    slots_in,
    unpack_error,
)
from ipy_inplace.torch_api.tensors import grad_fn_of, shape_of, version_of

STALE_PHRASE = "modified by an inplace operation"
FREED_PHRASE = "backward through the graph a second time"

_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class ErrorFields(NamedTuple):
    """What torch's message says of a stale tensor. Every field is optional."""

    dtype: str | None
    shape: tuple[int, ...] | None
    producer: str | None
    found: int | None
    expected: int | None

    @classmethod
    def parse(cls, message: str) -> ErrorFields:
        def field(pattern: str) -> str | None:
            match = re.search(pattern, message)
            return match[1] if match else None

        kind, shape = field(r"\[\S*?([A-Za-z0-9]+?)(?:Tensor|Type) \["), field(r" \[([\d, ]*)\]\]")
        found, expected = field(r"is at version (\d+)"), field(r"expected version (\d+)")
        return cls(
            _DTYPES.get(re.sub("^(CPU|CUDA|MPS|XPU)", "", kind or "")),
            None if shape is None else tuple(map(int, re.findall(r"\d+", shape))),
            field(r"which is output \d+ of (\S+),"),
            None if found is None else int(found),
            None if expected is None else int(expected),
        )


class Stale(NamedTuple):
    """A saved tensor whose version has moved on. Some nodes hide the tensor and its slot."""

    node: Node | None
    slot: Slot | None
    fields: ErrorFields

    @property
    def tensor(self) -> torch.Tensor | None:
        return self.slot.content if self.slot else None


def root_nodes(roots: Iterable[Any]) -> list[Node]:
    nodes = (grad_fn_of(r) if isinstance(r, torch.Tensor) else r.node for r in roots)
    return [node for node in nodes if node is not None]


def children(node: Node) -> list[Node]:
    """Always reach a node's children through this, or freeing a deep graph crashes the process.

    Torch frees nodes without recursion only until they have been seen from Python. Once each
    holds its children in a tuple, it is Python that frees them, and Python bounds the depth.
    """
    edges = node.next_functions
    if edges:
        node.metadata["ipy_inplace.children"] = edges
    return [child for child, _ in edges if child is not None]


def walk(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Node]:
    """Return the nodes behind `roots`, except those in `seen`, to which they are added."""
    seen = set() if seen is None else seen
    nodes = [node for node in dict.fromkeys(roots) if node not in seen]
    seen.update(nodes)
    with collector_paused():
        for node in nodes:
            for child in children(node):
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
    return nodes


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Every node that Python sees is a new object, and many of them set off full collections."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def leaves(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if is_leaf(node)]


def nodes_run_by(call: BackwardCall) -> list[Node]:
    """Return the nodes that a backward call reaches: with `inputs`, only those leading there."""
    nodes = walk(root_nodes(call.roots))
    if not call.inputs:
        return nodes
    wanted, inner = {id(tensor) for tensor in call.inputs}, set(root_nodes(call.inputs))
    ends = [n for n in nodes if n in inner or (is_leaf(n) and id(n.variable) in wanted)]
    needed = leading_to(ends, nodes)
    return [node for node in nodes if node in needed]


def leading_to(ends: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """Those of `nodes` from which a backward would reach one of `ends`, and the ends."""
    parents = defaultdict(list)
    for node in nodes:
        for child, _ in node.next_functions:
            parents[child].append(node)
    pending = list(ends)
    found = set(pending)
    while pending:
        fresh = set(parents[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def stale_saves(nodes: Iterable[Node]) -> list[Stale]:
    """In the order in which backward would meet them."""
    found = [stale for node in nodes for stale in _stale_in(node)]
    return sorted(found, key=lambda stale: -sequence_number(stale.node))


def _stale_in(node: Node) -> Iterator[Stale]:
    slots = slots_in(node)
    if any(slot.hooked for slot in slots):
        return
    for slot in slots:
        if slot.content is None and not SHOWS_SAVES:
            message = unpack_error(node, slot.name) or ""
            if STALE_PHRASE in message:
                yield Stale(node, slot, ErrorFields.parse(message))
            continue
        version = version_of(slot.content) if slot.content is not None else None
        message = (version and unpack_error(node, slot.name)) or ""
        if STALE_PHRASE in message:
            fields = ErrorFields.parse(message)
            # A list of tensors raises for its first stale member, whichever we ask about.
            if fields.found == version and fields.shape in (None, shape_of(slot.content)):
                yield Stale(node, slot, fields)


def is_freed(node: Node) -> bool:
    empty = (slot for slot in slots_in(node) if slot.content is None and not slot.hooked)
    return any(FREED_PHRASE in (unpack_error(node, slot.name) or "") for slot in empty)
