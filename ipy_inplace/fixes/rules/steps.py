"""Rules that bring each backward call before the steps that spoil it, by the routing table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import (
    moved,
    position,
    sole_in,
)
from ipy_inplace.fixes.plan import Plan
from ipy_inplace.fixes.rules.routes import with_inputs
from ipy_inplace.fixes.updates import Updates
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import CannotEdit, Replacement, SourceNode


def _what(statements: Iterable[SourceNode]) -> list[str]:
    return list(dict.fromkeys(statement.text for statement in statements))


def steps_after_backward(context: FixContext) -> Iterator[Candidate]:
    """Let only the steps wait. Their gradients have to be kept from the calls that now precede."""
    plan = context.plan
    if not (plan and plan.steps and plan.has_own_optimizer):
        return
    updates = Updates(context, plan)
    chosen = [statement for step in plan.steps for statement in updates.stepping(step)]
    if not updates.has_backward(chosen):
        does = action(Remedy.WRITE_AFTER_BACKWARD, *_what(map(updates.statement, plan.steps)))
        anchor = updates.statement(plan.spoiled[-1])
        yield from with_inputs(context, plan, does, partial(moved, chosen, anchor))


def swap_updates(context: FixContext) -> Iterator[Candidate]:
    """Let whole updates wait for the one that failed, or take that one before them."""
    plan = context.plan
    if not (plan and plan.steps and plan.has_own_optimizer):
        return
    updates = Updates(context, plan)
    failing, spoiling = updates.statement(plan.failing), updates.statement(plan.steps[0])
    if failing == spoiling:  # they are two turns of a loop
        return
    early = [statement for step in plan.steps for statement in updates.whole(step)]
    served = (step for call in plan.spoiled for step in plan.served_by(call))
    late = [*map(updates.statement, plan.spoiled)]
    late += (statement for step in served for statement in updates.whole(step))
    does, kept = (
        action(Remedy.SWAP_UPDATES, failing.text, spoiling.text),
        _kept_graph(context, plan),
    )
    for chosen, anchor in (early, max(late, key=position)), (late, min(early, key=position)):
        move = partial(moved, chosen, anchor, *kept)
        with contextlib.suppress(CannotEdit):
            if not plan.leaks:
                yield Candidate(does, move(), needs_reference=True, is_last_resort=chosen is late)
            for candidate in with_inputs(context, plan, does, move):
                yield replace(candidate, is_last_resort=True)


def _kept_graph(context: FixContext, plan: Plan) -> list[Replacement]:
    """Hand `retain_graph` on to the failing call, which is no longer the last through its graph."""
    sharing = [b for step in plan.steps for b in plan.feeders(step) if b.nodes & plan.failing.nodes]
    last = sharing[-1] if sharing else plan.failing
    ours, theirs = context.backwards, context.nodes_on(last.site)
    # It may be an argument of a helper, under any such name.
    for mine, other in zip(ours[::-1], theirs[::-1], strict=False):
        given = [k for k in getattr(other.node, "keywords", ()) if "retain" in (k.arg or "")]
        if given and mine != other and not keyword(mine.node, given[0].arg):
            return [mine.add_argument(other.at(given[0]).text), other.remove_argument(given[0])]
    return []


def one_step(context: FixContext) -> Iterator[Candidate]:
    """The failing call serves an optimizer that has stepped before it."""
    plan = context.plan
    if not (plan and plan.steps):
        return
    updates, served = Updates(context, plan), plan.served_by(plan.failing)
    early = [*map(updates.statement, plan.steps)]
    if updates.has_backward(early):
        return
    steps_again = all(
        any(s.parameters == step.parameters and s.site != step.site for s in served)
        for step in plan.steps
    )
    read = frozenset[int]().union(*(step.feeders for step in plan.steps))
    if steps_again and read <= plan.failing.adds_to:
        remedy = Alteration.DROP_EARLY_STEP if read else Alteration.DROP_IDLE_STEP
        removals = [sole_in(statement).remove() for statement in dict.fromkeys(early)]
        yield Candidate(action(remedy, *_what(early)), removals)
    elif not plan.has_own_optimizer and (read <= plan.failing.adds_to or plan.steps_lag):
        remedy = Alteration.STEP_ON_OWN_LOSS if plan.steps_lag else Alteration.ONE_STEP
        chosen = [statement for step in plan.steps for statement in updates.stepping(step)]
        if plan.steps_lag:  # the clearing belongs to the backward call that follows it
            chosen = [each for each in chosen if called_name(each.node) != "zero_grad"]
        edits = moved(chosen, updates.statement(plan.spoiled[-1]))
        yield Candidate(action(remedy, *_what(early)), edits)
