"""Which rules to try for which fault, smallest and cheapest edit first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.fixes.editing import Candidate, CannotEdit, FixContext, applied
from ipy_inplace.fixes.rules import old_graph, order, origin, save, views, write
from ipy_inplace.own_errors import own_errors_as_one_line
from ipy_inplace.source.text import Source

Rule = Callable[[FixContext], Iterator[Candidate]]

_OLD_GRAPH: list[Rule] = [
    order.steps_after_loop,
    old_graph.stop_caching,
    old_graph.recompute_stored_loss,
    old_graph.compute_in_loop,
    old_graph.cut_carried_state,
]
_STEP: list[Rule] = [order.write_after_backward, order.one_backward, order.forward_again]
_AVOID_WRITE: list[Rule] = [write.out_of_place, write.switch_off_inplace]
_COPY_TARGET: list[Rule] = [write.clone_before_write, write.clone_argument_of_write]
_OVERWRITE: list[Rule] = [
    write.switch_off_broadcast,
    *_AVOID_WRITE,
    write.fresh_tensor,
    save.clone_saved_view,
    save.clone_known_operand,
    write.clone_before_write,
    save.clone_result,
    order.write_after_backward,
    save.clone_other_operand,
    write.clone_argument_of_write,
    order.one_backward,
    save.keep_copies,
]
_BY_FORM: dict[tuple[str, str | None], list[Rule]] = {
    ("leaf", None): [
        origin.buffer_without_requires_grad,
        origin.update_without_grad,
        *_AVOID_WRITE,
        *_COPY_TARGET,
        origin.initialise_from_graph,
    ],
    ("view", "no_grad"): [origin.view_with_grad_enabled, *_AVOID_WRITE],
    ("view", "inference_mode"): [origin.no_grad_for_inference_mode, *_AVOID_WRITE],
    ("view", "function"): [*_AVOID_WRITE, origin.clone_at_origin, *_COPY_TARGET],
    ("view", "many"): [
        views.writable_views_of_used_base,
        *_AVOID_WRITE,
        views.writable_views,
        *_COPY_TARGET,
    ],
    ("view", None): [*_AVOID_WRITE, *_COPY_TARGET],
    ("inference", None): [origin.no_grad_for_inference_mode, write.out_of_place, *_COPY_TARGET],
    ("overlap", "expanded"): [origin.clone_at_origin, write.out_of_place],
    ("overlap", "partial"): [origin.clone_overlapping_source],
    ("twice", None): [
        order.one_backward,
        order.detach_for_first_loss,
        order.keep_graph,
        order.forward_again,
    ],
}
_CRUTCHES = (".data", ".contiguous()")


def rules_for(fault: Fault) -> list[Rule]:
    kind = fault.finding.kind
    if fault.outlived_backward and (fault.is_parameter or kind == "twice"):
        return _OLD_GRAPH
    if kind in ("saved", "silent"):
        return _STEP if fault.is_optimizer_step else _OVERWRITE
    return _BY_FORM.get((kind, fault.variant)) or _BY_FORM[kind, None]


def candidates(context: FixContext) -> Iterator[tuple[Candidate, dict[str, Source]]]:
    """Each with the units that it edits."""
    for rule in rules_for(context.fault):
        with own_errors_as_one_line("try one of its fixes"), contextlib.suppress(CannotEdit):
            for candidate in rule(context):
                edited = applied(candidate.replacements)
                if all(_is_acceptable(unit) for unit in edited.values()):
                    yield candidate, edited


def _is_acceptable(unit: Source) -> bool:
    before = unit.original.text if unit.original else ""
    leans = any(unit.text.count(crutch) > before.count(crutch) for crutch in _CRUTCHES)
    return unit.plain.tree is not None and not leans
