"""Rules that bring each backward call before the steps that spoil it, by the routing table."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import (
    moved,
    parting_depth,
    position,
    side_by_side,
    sole_in,
    statements_from,
)
from ipy_inplace.fixes.plan import Plan
from ipy_inplace.fixes.rules.routes import parameters_of, receiver, with_inputs
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import CannotEdit, Replacement, SourceNode
from ipy_inplace.source.syntax.variables import binds, reads
from ipy_inplace.verify.routing import Backward, Step

_AFTER_STEP = ("step", "update")


class _Frame:
    """The function in which the failing backward and the steps before it part ways."""

    def __init__(self, context: FixContext, plan: Plan) -> None:
        self._context, self._plan = context, plan
        stacks = [context.nodes_on(step.site) for step in plan.steps]
        self._depth = min(parting_depth(stack, context.backwards) for stack in stacks)

    def statement(self, event: Backward | Step) -> SourceNode:
        """Return the statement of this function that leads to an event."""
        stack = self._context.nodes_on(event.site)
        if not self._is_within(stack):
            raise CannotEdit
        return stack[self._depth].statement

    def _is_within(self, stack: list[SourceNode]) -> bool:
        return parting_depth(stack, self._context.backwards) >= self._depth < len(stack)

    def has_any(self, statement: SourceNode, events: Iterable[Backward | Step]) -> bool:
        stacks = (self._context.nodes_on(event.site) for event in events)
        return any(statement.contains(call) for stack in stacks for call in stack)

    def stepping(self, step: Step) -> list[SourceNode]:
        """Return a step's statement, with the clearing and the scheduling that follow it."""
        found, routing = [self.statement(step)], self._plan.routing
        for later in statements_from(self._context, found[0])[1:]:
            name = called_name(later.node)
            is_own = name == "zero_grad" and receiver(later) == receiver(found[0])
            if not (is_own or name in _AFTER_STEP) or self.has_any(
                later, [*routing.steps, *routing.backwards]
            ):
                break
            found.append(later)
        return found

    def update(self, step: Step) -> list[SourceNode]:
        """Return all that belongs to a step but its forward pass, from its clearing on."""
        routing = self._plan.routing
        own = [*map(self.statement, self._plan.feeders(step)), *self.stepping(step)]
        first, last = min(own, key=position), self.statement(step)
        for between in statements_from(self._context, first, last):
            is_free = not self.has_any(between, [*routing.steps, *routing.backwards])
            own += [between] if is_free and "grad" in (called_name(between.node) or "") else []
        others = {receiver(n[-1]) for s in routing.steps if (n := self._context.nodes_on(s.site))}
        block = first.source.block(first.node)
        for earlier in map(first.at, block[: block.index(first.node)][::-1]):
            if called_name(earlier.node) == "zero_grad" and receiver(earlier) not in others - {
                receiver(last)
            }:
                return [earlier, *own]
            if self.has_any(earlier, routing.steps):
                break
        return own


def _what(statements: Iterable[SourceNode]) -> list[str]:
    return list(dict.fromkeys(statement.text for statement in statements))


def steps_after_backward(context: FixContext) -> Iterator[Candidate]:
    """Let only the steps wait. Their gradients have to be kept from the calls that now precede."""
    plan = context.plan
    if not (plan and plan.steps and plan.has_own_optimizer):
        return
    frame = _Frame(context, plan)
    chosen = [statement for step in plan.steps for statement in frame.stepping(step)]
    if not any(frame.has_any(statement, plan.routing.backwards) for statement in chosen):
        does = action(Remedy.WRITE_AFTER_BACKWARD, *_what(map(frame.statement, plan.steps)))
        anchor = frame.statement(plan.spoiled[-1])
        yield from with_inputs(context, plan, does, partial(moved, chosen, anchor))


def swap_updates(context: FixContext) -> Iterator[Candidate]:
    """Let whole updates wait for the one that failed, or take that one before them."""
    plan = context.plan
    if not (plan and plan.steps and plan.has_own_optimizer):
        return
    frame = _Frame(context, plan)
    early = [statement for step in plan.steps for statement in frame.update(step)]
    late = [*map(frame.statement, plan.spoiled)]
    late += (
        s for call in plan.spoiled for step in plan.served_by(call) for s in frame.update(step)
    )
    does = action(
        Remedy.SWAP_UPDATES, *_what([frame.statement(plan.failing), frame.statement(plan.steps[0])])
    )
    kept = _kept_graph(context, plan)
    ways = (early, max(late, key=position)), (late, min(early, key=position))
    for chosen, anchor in ways if len(does.names) == 2 else ():
        with contextlib.suppress(CannotEdit):
            if not plan.leaks:
                edits = moved(chosen, anchor, kept)
                yield Candidate(does, edits, needs_reference=True, is_last_resort=chosen is late)
            for candidate in with_inputs(
                context, plan, does, partial(_moved_with, chosen, anchor, kept)
            ):
                yield replace(candidate, is_last_resort=True)


def _moved_with(
    chosen: list[SourceNode],
    anchor: SourceNode,
    first: list[Replacement],
    second: list[Replacement],
) -> list[Replacement]:
    return moved(chosen, anchor, [*first, *second])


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
    frame, served = _Frame(context, plan), plan.served_by(plan.failing)
    early = [*map(frame.statement, plan.steps)]
    if any(frame.has_any(statement, plan.routing.backwards) for statement in early):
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
    elif read <= plan.failing.adds_to and not plan.has_own_optimizer:
        chosen = [statement for step in plan.steps for statement in frame.stepping(step)]
        edits = moved(chosen, frame.statement(plan.spoiled[-1]))
        yield Candidate(action(Alteration.ONE_STEP, *_what(early)), edits)


def steps_after_loop(context: FixContext) -> Iterator[Candidate]:
    """A loop gives each of several optimizers its backward and its step: split it in two."""
    pair = side_by_side(context.writes, context.backwards)
    if not pair or [called_name(located.node) for located in pair] != ["step", "backward"]:
        return
    step, backward = pair
    loop, optimizer = step.at(step.source.parent(step.node)), receiver(step)
    if not (optimizer and isinstance(loop.node, ast.For)):
        return
    if not reads(step.node) & binds(loop.node.target):
        return
    header = f"for {loop.at(loop.node.target).text} in {loop.at(loop.node.iter).text}:"
    if step.node is loop.node.body[-1]:
        edits = [step.insert_before(header, margin_of=loop)]
    else:
        edits = [step.remove(), loop.insert_after(f"{header}\n{step.indent(step.lines)}")]
    call = backward.at(backward.node.value)
    if not keyword(call.node, "inputs"):  # or it would add to the other optimizers' gradients
        edits.append(call.add_argument(f"inputs={parameters_of(context, optimizer)}"))
    yield Candidate(action(Remedy.STEPS_AFTER_LOOP), edits)


def reverse_turns(context: FixContext) -> Iterator[Candidate]:
    """A loop updates one optimizer after another, and a later loss needs the earlier weights."""
    if not (context.plan and context.plan.takes_turns):
        return
    sequences = next(filter(None, map(_iterated, context.backwards[::-1])), [])
    for form in ("reversed({})", "reversed(list({}))") if sequences else ():
        yield Candidate(
            action(Remedy.REVERSE_LOOP, *_what(sequences)),
            [sequence.replace(form.format(_bracketed(sequence))) for sequence in sequences],
            needs_reference=True,
            is_last_resort="list" in form,
        )


def _iterated(call: SourceNode) -> list[SourceNode]:
    """Return what the innermost loop, comprehension or `map` around a call goes through."""
    for node in ast.walk(call.node):
        if isinstance(node, ast.Call) and called_name(node) == "map":
            return [*map(call.at, node.args[1:])]
    for outer in itertools.takewhile(
        lambda n: n is not call.scope, call.source.ancestors(call.node)
    ):
        loop = getattr(outer, "generators", [outer])[-1]
        if isinstance(loop, (ast.For, ast.comprehension)):
            return [call.at(loop.iter)]
    return []


def _bracketed(sequence: SourceNode) -> str:
    """`for x in a, b:` has a tuple without brackets."""
    return (
        f"[{sequence.text}]"
        if isinstance(sequence.node, ast.Tuple) and not _is_enclosed(sequence)
        else sequence.text
    )


def _is_enclosed(sequence: SourceNode) -> bool:
    return sequence.offsets[0] < sequence.at(sequence.node.elts[0]).offsets[0]
