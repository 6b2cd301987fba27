"""The nodes of an autograd graph, and the tensors that they have saved."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any, NamedTuple

import torch

from ipy_inplace.torch_api.private import CHECKPOINT_MODULE

Node = Any
"""A node of the autograd graph."""
_RAW = "_raw_saved_"
SHOWS_SAVES = hasattr(torch._C._autograd.SavedTensor, "data")
"""From torch 2.10 on, a saved tensor can be had without a check of its version, or its hook."""


def sequence_number(node: Node) -> int:
    """Return a node's number. Each thread counts the nodes that it makes, and leaves come last."""
    return node._sequence_nr()


def next_sequence_number() -> int | None:
    read = getattr(torch.autograd, "_get_sequence_nr", None)
    return read() if read else None


def forget_parent(node: Node) -> None:
    """Cut anomaly mode's tie from a node that was made in backward to the one that was running.

    Where that one leads back to it, the circle is in C++, and the graph would never be freed.
    """
    node.metadata.pop("parent_", None)


def anomaly_record(node: Node) -> Any:
    """Return what the stack formatter gave when anomaly mode made this node."""
    return node.metadata.get("traceback_")


class Slot(NamedTuple):
    """One tensor that a node has saved."""

    name: str
    position: int
    content: Any
    """The tensor, unchecked; what a pack hook made of it; or None once freed."""
    hooked: bool


@functools.cache
def slot_names(node_type: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(_RAW) for name in dir(node_type) if name.startswith(_RAW))


def slots_in(node: Node) -> list[Slot]:
    if not SHOWS_SAVES:
        return _checked_slots(node)
    found = []
    for name in slot_names(type(node)):  # type: ignore[arg-type]
        try:
            raw = getattr(node, _RAW + name)
        except RuntimeError:  # a freed list of tensors
            found.append(Slot(name, 0, None, False))
            continue
        for position, saved in enumerate(raw if isinstance(raw, tuple) else (raw,)):
            if saved is not None:
                found.append(Slot(name, position, saved.data, saved.unpack_hook is not None))
    return found


def _checked_slots(node: Node) -> list[Slot]:
    """Return the slots on older torch.

    Only nodes known to have no hook are read, or it would run.
    """
    is_plain = getattr(anomaly_record(node), "is_plain", False)
    found = []
    for name in slot_names(type(node)):  # type: ignore[arg-type]
        try:
            saved = _unpacked(node, name) if is_plain else None
        except RuntimeError:  # stale or freed
            saved = None
        tensors = saved if isinstance(saved, tuple) else (saved,)
        found += [Slot(name, place, tensor, not is_plain) for place, tensor in enumerate(tensors)]
    return found


def has_saved_tensors_hooks() -> bool:
    """Whether any are on. Older torch tells only by refusing to disable them."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        autograd._saved_tensors_hooks_enable()
    return False


def _unpacked(node: Node, name: str) -> Any:
    return getattr(node, "saved_tensors" if is_custom(node) else f"_saved_{name}")


def unpack_error(node: Node, name: str) -> str | None:
    """Return what backward would raise on reading a slot. On a hooked one, this runs the hook."""
    try:
        _unpacked(node, name)
    except RuntimeError as error:
        return str(error)
    return None


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def has_outputs(node: Node) -> bool:
    """Whether the `forward` of a custom Function has returned."""
    return bool(node._input_metadata)


def ignores_statistics(node: Node) -> bool:
    """Whether a node is batch norm in training, which saves its statistics and never reads them."""
    return getattr(node, "_saved_training", False)


def checkpoint_input_in(frame: FrameType) -> Slot | None:
    """Return the input that a checkpoint was reading back in this frame. No node holds it."""
    if frame.f_globals.get("__name__") != CHECKPOINT_MODULE:
        return None
    saved = frame.f_locals.get("arg")
    return Slot("input", 0, saved.data, False) if type(saved).__name__ == "SavedTensor" else None  # type: ignore[union-attr]
