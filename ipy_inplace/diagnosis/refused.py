"""Errors that torch raises at the operation itself, and a second backward through a freed graph."""

from __future__ import annotations

from dataclasses import replace

import torch

from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.log import LogEntry, NodeOrigin, StorageHistory, origin_of
from ipy_inplace.torch_api import graph, internals
from ipy_inplace.torch_api.operations import BROADCASTS

_SPREADING = {"expand", "expand_as", "broadcast_to", "as_strided", "unfold", *BROADCASTS}


def fault_of_refusal(context: DiagnosisContext, failure: Failure) -> Fault:
    """For leaf, view, inference and overlap: the refused line, and where its tensor came from."""
    operands = failure.operands
    tensor = next((t for t in operands if _is_refused(context, failure, t)), None)
    history = None if tensor is None else context.log.known(tensor)
    written = context.sources.site(failure.path, context.cell)
    wrote_base = "its base or another view of its base" in failure.message
    if wrote_base:  # torch raises only later, when the view is used
        written = context.site(history.writes[-1]) if history and history.writes else None
    origin = None if tensor is None else _origin(failure, tensor, history)
    finding = replace(context.blank_finding(failure), written=written, saved=context.site(origin))
    others = [t for t in operands if t is not tensor]
    has_graph = any(internals.grad_fn_of(other) is not None for other in others)
    fault = Fault(finding, failure.variant, carries_gradient=has_graph, wrote_base=wrote_base)
    return context.described(fault, tensor, history)


def _is_refused(context: DiagnosisContext, failure: Failure, tensor: torch.Tensor) -> bool:
    base = internals.base_of(tensor)
    if failure.kind == "leaf":
        return base.requires_grad and base.is_leaf
    if failure.kind == "inference":
        return tensor.is_inference()
    if failure.kind == "view":
        history = context.log.known(tensor)
        is_known = failure.variant in ("hook", "function") or bool(history and history.restriction)
        return is_known and (base is not tensor or failure.variant in ("no_grad", "many"))
    if failure.variant == "expanded":
        history = context.log.known(tensor)
        return bool(history and _spread(history)) or 0 in tensor.stride()
    return True


def _origin(
    failure: Failure, tensor: torch.Tensor, history: StorageHistory | None
) -> LogEntry | NodeOrigin | None:
    if failure.variant in ("hook", "function"):
        node = internals.grad_fn_of(tensor)
        made = None if node is None else origin_of(node)
        inside = history.restriction if history else None
        is_in_forward = made and inside and inside.step > made.step
        return inside if is_in_forward and failure.variant == "function" else made or inside
    if history is None:
        return None
    if failure.kind == "view":
        return history.restriction
    if failure.variant == "expanded":
        return _spread(history)
    if failure.variant == "partial":
        return max(history.views.values(), key=lambda entry: entry.step, default=None)
    return history.origin


def _spread(history: StorageHistory) -> LogEntry | None:
    views = [entry for entry in history.views.values() if entry.operation in _SPREADING]
    return min(views, key=lambda entry: entry.step, default=None)


def fault_of_second_backward(context: DiagnosisContext, failure: Failure) -> Fault:
    finding = context.blank_finding(failure)
    node = context.raising_node(failure)
    if node is None:
        node = max(
            filter(graph.is_freed, failure.nodes), key=internals.sequence_number, default=None
        )
    made = None if node is None else origin_of(node)
    fault = Fault(finding)
    earlier = None
    if made is not None:
        calls = context.backwards_since(made.step)
        freeing = [entry for entry in calls[:-1] if entry.operation == "backward"]
        is_one_line = len({entry.stack for entry in freeing}) == 1
        earlier = getattr(made, "freed_by", freeing[0] if is_one_line else None)
        fault.outlived_backward = bool(earlier and earlier.stack is calls[-1].stack)
        fault.write_steps.update([earlier.step] if earlier else [])
        context.note_old_graph(fault, failure, node)
    saved = context.site(made)
    # The innermost line may only return it; some caller gives the result its name.
    given = [context.assigned_name(frame) for frame in (saved.own_frames[::-1] if saved else ())]
    held = [name for name, t in context.live.tensors if node and internals.grad_fn_of(t) is node]
    name = next(filter(None, [*held, *given]), saved.split()[1] if saved else None)
    fault.finding = replace(
        finding,
        saved=saved,
        written=context.site(earlier),
        node=None if node is None else node.name(),
        write_operation="backward",
        tensor=replace(finding.tensor, name=name),
    )
    return fault
