"""Which rules to try for which fault, smallest and cheapest edit first."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ipy_inplace.core import causes
from ipy_inplace.core.causes import CutBy, ViewOrigin
from ipy_inplace.core.own_errors import own_errors_as_one_line
from ipy_inplace.core.training import ClearedTooSoon, GraphsPileUp, NotCleared
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.rules import (
    carried,
    eval_mode,
    gradients,
    hooks,
    old_graph,
    order,
    origin,
    routes,
    save,
    steps,
    training,
    turns,
    views,
    write,
)
from ipy_inplace.source.syntax.branches import conditions_of
from ipy_inplace.source.syntax.editing import CannotEdit, edited_sources
from ipy_inplace.source.syntax.variables import own_nodes
from ipy_inplace.source.syntax.writes import written_variable
from ipy_inplace.source.text import Source

Rule = Callable[[FixContext], Iterator[Candidate]]

_CONSTANT: list[Rule] = [carried.make_constant]
_OLD_GRAPH: list[Rule] = [
    carried.detach_at_reset,
    old_graph.stop_caching,
    old_graph.recompute_stored_loss,
    old_graph.compute_in_loop,
    old_graph.compute_where_used,
    carried.detach_where_read,
    carried.cut_carried_state,
    old_graph.recompute_after_step,
]
_STEP: list[Rule] = [
    routes.only_own_parameters,
    routes.detach_finished_part,
    steps.steps_after_backward,
    steps.swap_updates,
    turns.steps_after_loop,
    turns.reverse_turns,
    routes.only_own_parameters_in_helper,
    steps.one_step,
    order.write_after_backward,
    order.one_backward,
    order.forward_again,
    save.keep_old_weights,
]
_AVOID_WRITE: list[Rule] = [write.out_of_place, write.switch_off_inplace]
_COPY_TARGET: list[Rule] = [write.clone_before_write, write.clone_argument_of_write]
_OVERWRITE: list[Rule] = [
    eval_mode.back_to_training,
    carried.detach_at_reset,
    write.switch_off_broadcast,
    hooks.return_from_hook,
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
_WITHOUT_WRITE: list[Rule] = [hooks.return_from_hook, *_AVOID_WRITE]
_TWICE: list[Rule] = [
    order.drop_second_backward,
    routes.detach_finished_part,
    order.one_backward,
    order.detach_for_first_loss,
    order.keep_graph,
    order.forward_again,
]
_CUTS: dict[CutBy, list[Rule]] = {
    CutBy.DETACH: [gradients.keep_the_tensor],
    CutBy.NUMBER: [gradients.keep_the_tensor],
    CutBy.REWRAP: [gradients.keep_the_tensor],
    CutBy.CHECKPOINT: [gradients.set_keyword],
    CutBy.GRADIENT: [gradients.set_keyword],
    CutBy.NO_GRAD: [gradients.leave_no_grad],
    CutBy.SAMPLE: [gradients.draw_with_graph],
    CutBy.FLAT: [gradients.pass_straight_through],
    CutBy.LEFT_OFF: [gradients.turn_grad_mode_on],
}
_CRUTCHES = (".data", ".contiguous()")
_MANY_SITES = 3


def rules_for(fault: Fault) -> list[Rule]:
    match fault.cause:
        case causes.Cut(by, is_doubtful=False):
            return _CUTS.get(by, [])
        case causes.SharedGradientWrite():
            return [gradients.new_gradient]
        case NotCleared():
            return [training.clear_gradients]
        case ClearedTooSoon():
            return [training.clear_in_time]
        case GraphsPileUp(is_doubtful=False):
            return [training.detach_what_is_kept]
        case _ if fault.cause.has_one_line:
            return []
        case causes.OldGraph() | causes.SecondBackward(in_every_step=True):
            return _CONSTANT if fault.constants else _OLD_GRAPH
        case causes.SecondBackward():
            return _TWICE
        case causes.LeafWrite():
            first = [origin.buffer_without_requires_grad, origin.update_without_grad]
            return [*first, *_WITHOUT_WRITE, *_COPY_TARGET, origin.initialise_from_graph]
        case causes.ProtectedView(ViewOrigin.NO_GRAD):
            return [origin.view_with_grad_enabled, *_WITHOUT_WRITE]
        case causes.ProtectedView(ViewOrigin.INFERENCE_MODE):
            return [origin.no_grad_for_inference_mode, *_WITHOUT_WRITE]
        case causes.ProtectedView(ViewOrigin.FUNCTION):
            return [*_WITHOUT_WRITE, origin.clone_at_origin, *_COPY_TARGET]
        case causes.ProtectedView(ViewOrigin.MANY):
            reaching = views.writable_views_of_used_base
            return [reaching, *_WITHOUT_WRITE, views.writable_views, *_COPY_TARGET]
        case causes.ProtectedView():
            return [*_WITHOUT_WRITE, *_COPY_TARGET, hooks.tensor_hook_for_module_hook]
        case causes.InferenceTensor():
            return [origin.no_grad_for_inference_mode, write.out_of_place, *_COPY_TARGET]
        case causes.Overlap(is_expanded=True):
            return [origin.clone_at_origin, write.out_of_place]
        case causes.Overlap():
            return [origin.clone_overlapping_source]
        case causes.UnsupportedWrite():
            return _AVOID_WRITE
    return _STEP if fault.is_optimizer_step else _OVERWRITE


def candidates(context: FixContext) -> Iterator[tuple[Candidate, dict[str, Source]]]:
    """Yield each candidate with the new versions of the cells and files that it edits."""
    rules = rules_for(context.fault)
    if rules in (_OLD_GRAPH, _CONSTANT) and context.plan and context.plan.takes_turns:
        rules = _STEP if context.fault.cause.spoils_save else [turns.steps_after_loop, *_TWICE]
    has_other_arm = rules is _OVERWRITE and _has_alternative_write(context)
    for rule in rules:
        with own_errors_as_one_line("try one of its fixes"), contextlib.suppress(CannotEdit):
            for candidate in itertools.chain(_at_every_site(rule, context), rule(context)):
                edited = edited_sources(candidate.replacements)
                if edited and all(map(_is_acceptable, edited.values())):
                    is_partial = has_other_arm and not candidate.action.copies_at_save
                    yield replace(candidate, leaves_other_arm=is_partial), edited


def _has_alternative_write(context: FixContext) -> bool:
    """Whether another arm of a branch around the write writes to the same variable."""
    write = context.write
    if not write or not (variable := written_variable(write.node)):
        return False
    other_arms = {(branch, not arm) for branch, arm in conditions_of(write.source, write.node)}
    return any(
        not other_arms.isdisjoint(conditions_of(write.source, node))
        for node in own_nodes(write.source.scope(write.node))
        if written_variable(node) == variable
    )


def _at_every_site(rule: Rule, context: FixContext) -> Iterator[Candidate]:
    """Yield one candidate for many lines with the same cause, to spare a trial for each."""
    alike = (f for f in (context.fault, *context.others) if f.cause == context.fault.cause)
    sites = {fault.finding.written.place: fault for fault in alike if fault.finding.written}
    if len(sites) < _MANY_SITES or rule not in _AVOID_WRITE:
        return
    with contextlib.suppress(CannotEdit):
        found = [next(rule(context.about(fault)), None) for fault in sites.values()]
        if found[0] and all(
            each and each.changes_training == found[0].changes_training for each in found
        ):
            changes = {change: None for each in found if each for change in each.replacements}
            edited_sources(changes)
            yield replace(found[0], replacements=list(changes))


def _is_acceptable(source: Source) -> bool:
    before = source.original.text if source.original else ""
    leans = any(source.text.count(crutch) > before.count(crutch) for crutch in _CRUTCHES)
    return source.plain.tree is not None and not leans
