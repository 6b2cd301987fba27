"""Errors that torch raises at the operation itself, and a second backward through a freed graph."""

from __future__ import annotations

from dataclasses import replace

import torch

from ipy_inplace.core.causes import (
    Cause,
    InferenceTensor,
    LeafWrite,
    Overlap,
    ProtectedView,
    SecondBackward,
    Unsupported,
    UnsupportedWrite,
    ViewOrigin,
)
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.seams import note_seams
from ipy_inplace.observe.log import LogEntry, NodeOrigin, StorageHistory, origin_of
from ipy_inplace.source.syntax.writes import BROADCASTS
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import is_custom, sequence_number, slots_in
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of

_SPREADING = {"expand", "expand_as", "broadcast_to", "as_strided", "unfold", *BROADCASTS}


def fault_of_refusal(context: DiagnosisContext, failure: Failure) -> Fault:
    """Return the refused line, and where its tensor came from."""
    if failure.is_in_backward:
        return _refused_in_backward(context, failure)
    operands, cause = failure.operands, failure.cause
    tensor = next((t for t in operands if _is_refused(context, cause, t)), None)
    history = None if tensor is None else context.log.known(tensor)
    written = context.site_in_traceback(failure.path)
    writes: list[LogEntry] = []
    if isinstance(cause, ProtectedView) and "its base or another view of its" in failure.message:
        cause = replace(cause, wrote_base=True)
        writes = history.writes[-1:] if history else []
        written = context.site(writes[0]) if writes else None
    origin = None if tensor is None else _origin(cause, tensor, history)
    finding = replace(context.blank_finding(failure), written=written, saved=context.site(origin))
    others = [t for t in operands if t is not tensor]
    has_graph = any(grad_fn_of(other) is not None for other in others)
    if not isinstance(None if tensor is None else base_of(tensor), torch.nn.Parameter):
        has_graph |= any(other.requires_grad for other in others)
    fault = Fault(replace(finding, cause=cause), carries_gradient=has_graph, writes=writes)
    fault.saves = [origin] if isinstance(origin, LogEntry) else []
    return context.described(fault, tensor, history)


def _refused_in_backward(context: DiagnosisContext, failure: Failure) -> Fault:
    """Return the fault of a write that torch let through, and whose node or saver then raised."""
    finding, cause = context.blank_finding(failure), failure.cause
    node = context.raising_node(failure)
    made = None if node is None else origin_of(node)
    if made is None:
        return Fault(finding)
    if cause == UnsupportedWrite(Unsupported.DETACHED_SAVE):
        saves = tensors_in(slot.content for slot in slots_in(node))
        histories = (context.log.known(tensor) for tensor in saves)
        history = next((found for found in histories if found and found.detached), None)
        write = history.detached if history else None
        finding = replace(finding, saved=context.site(made), written=context.site(write))
        fault = Fault(finding, writes=[write] if write else [])
    else:
        history = made.operands[0][0] if hasattr(made, "operands") else None
        spread = _spread(history) if history and isinstance(cause, Overlap) else None
        finding = replace(finding, saved=context.site(spread), written=context.site(made))
        fault = Fault(finding, saves=[spread] if spread else [])
    return context.described(fault, None, history)


def _is_refused(context: DiagnosisContext, cause: Cause, tensor: torch.Tensor) -> bool:
    base, history = base_of(tensor), context.log.known(tensor)
    match cause:
        case LeafWrite():
            return base.requires_grad and base.is_leaf
        case InferenceTensor():
            return tensor.is_inference()
        case ProtectedView(origin=ViewOrigin.HOOK | ViewOrigin.FUNCTION):
            return base is not tensor
        case ProtectedView():
            return bool(history and history.restriction)
        case Overlap(is_expanded=True):
            return bool(history and _spread(history)) or 0 in tensor.stride()
    return True


def _origin(
    cause: Cause, tensor: torch.Tensor, history: StorageHistory | None
) -> LogEntry | NodeOrigin | None:
    if isinstance(cause, ProtectedView) and cause.origin in (ViewOrigin.HOOK, ViewOrigin.FUNCTION):
        made = _custom_origin(tensor)
        inside = history.restriction if history else None
        is_in_forward = made and inside and inside.step > made.step
        return inside if is_in_forward and cause.origin is ViewOrigin.FUNCTION else made or inside
    if history is None:
        return None
    match cause:
        case ProtectedView():
            return history.restricted_views.get(id(tensor), history.restriction)
        case Overlap(is_expanded=True):
            return _spread(history)
        case Overlap():
            return max(history.views.values(), key=lambda entry: entry.step, default=None)
        case UnsupportedWrite():
            return None
    return history.origin


def _custom_origin(view: torch.Tensor) -> NodeOrigin | None:
    """Return the origin of the custom Function beneath a chain of views."""
    node = grad_fn_of(view)
    while node is not None and not is_custom(node):
        node = next(iter(graph.children(node)), None)
    return None if node is None else origin_of(node)


def _spread(history: StorageHistory) -> LogEntry | None:
    views = [entry for entry in history.views.values() if entry.operation in _SPREADING]
    return min(views, key=lambda entry: entry.step, default=None)


def fault_of_second_backward(context: DiagnosisContext, failure: Failure) -> Fault:
    finding = context.blank_finding(failure)
    node = context.raising_node(failure)
    if node is None:
        node = max(filter(graph.is_freed, failure.nodes), key=sequence_number, default=None)
    made = None if node is None else origin_of(node)
    fault = Fault(finding)
    earlier = None
    if made is not None:
        calls = context.backwards_since(made.step)
        freeing = [entry for entry in calls[:-1] if entry.operation == "backward"]
        is_one_line = len({entry.stack for entry in freeing}) == 1
        earlier = getattr(made, "freed_by", freeing[0] if is_one_line else None)
        fault.outlived_backward = bool(earlier and earlier.stack is calls[-1].stack)
        fault.cause = SecondBackward(
            fault.outlived_backward, bool(earlier and made.stack.latest_node > earlier.step)
        )
        fault.writes = [earlier] if earlier else []
        context.note_old_graph(fault, failure, node)
        note_seams(context, fault, failure.nodes, node)
    saved = context.site(made)
    # The innermost line may only return it; some caller gives the result its name.
    given = [context.assigned_name(frame) for frame in (saved.own_frames[::-1] if saved else ())]
    held = [name for name, t in context.live.tensors if node and grad_fn_of(t) is node]
    name = next(filter(None, [*held, *given]), saved.split()[1] if saved else None)
    fault.finding = replace(
        fault.finding,
        saved=saved,
        written=context.site(earlier),
        node=None if node is None else node.name(),
        write_operation="backward",
        tensor=replace(finding.tensor, name=name),
    )
    return fault
