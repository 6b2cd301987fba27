"""Which statements make up an optimizer's update, in the function where a fix reorders them."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from ipy_inplace.fixes.context import FixContext
from ipy_inplace.fixes.moving import parting_depth, position, statements_from
from ipy_inplace.fixes.plan import Plan
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.editing import CannotEdit, SourceNode
from ipy_inplace.verify.routing import Backward, Step

_SCHEDULING = ("step", "update")


class Updates:
    """Looks at the function in which the failing backward and the steps before it part ways."""

    def __init__(self, context: FixContext, plan: Plan) -> None:
        self._context, self._plan = context, plan
        self._events: list[Backward | Step] = [*plan.routing.backwards, *plan.routing.steps]
        stacks = [context.nodes_on(step.site) for step in plan.steps]
        self._depth = min(parting_depth(stack, context.backwards) for stack in stacks)

    def statement(self, event: Backward | Step) -> SourceNode:
        """Return the statement of this function that leads to an event."""
        stack, depth = self._context.nodes_on(event.site), self._depth
        if len(stack) <= depth or parting_depth(stack, self._context.backwards) < depth:
            raise CannotEdit
        return stack[depth].statement

    def has_backward(self, statements: Iterable[SourceNode]) -> bool:
        return any(self._leads_to(each, self._plan.routing.backwards) for each in statements)

    def stepping(self, step: Step) -> list[SourceNode]:
        """Return a step's statement, with the clearing and the scheduling that follow it."""
        found = [self.statement(step)]
        for later in statements_from(self._context, found[0])[1:]:
            name = called_name(later.node)
            is_clearing = name == "zero_grad" and receiver(later) == receiver(found[0])
            if not (is_clearing or name in _SCHEDULING) or self._leads_to(later, self._events):
                break
            found.append(later)
        return found

    def whole(self, step: Step) -> list[SourceNode]:
        """Return all that belongs to a step but its forward pass, from its clearing on."""
        own = [*map(self.statement, self._plan.feeders(step)), *self.stepping(step)]
        first, last = min(own, key=position), self.statement(step)
        between = statements_from(self._context, first, last)
        clipping = [each for each in between if "grad" in (called_name(each.node) or "")]
        own += (each for each in clipping if not self._leads_to(each, self._events))
        return [*self._clearing(first, receiver(last)), *own]

    def _clearing(self, first: SourceNode, optimizer: str | None) -> list[SourceNode]:
        """Return the nearest `zero_grad` since the previous step that is no other optimizer's."""
        steps = self._plan.routing.steps
        stacks = filter(None, (self._context.nodes_on(step.site) for step in steps))
        others = {receiver(stack[-1]) for stack in stacks} - {optimizer}
        block = first.source.block(first.node)
        for earlier in map(first.at, block[: block.index(first.node)][::-1]):
            if called_name(earlier.node) == "zero_grad" and receiver(earlier) not in others:
                return [earlier]
            if self._leads_to(earlier, steps):
                break
        return []

    def _leads_to(self, statement: SourceNode, events: Iterable[Backward | Step]) -> bool:
        stacks = (self._context.nodes_on(event.site) for event in events)
        return any(statement.contains(call) for stack in stacks for call in stack)


def receiver(located: SourceNode) -> str | None:
    """Return `opt` for `opt.step()`, and for `scaler.step(opt)` or `take_step(opt)`."""
    call = located.node.value if isinstance(located.node, ast.Expr) else located.node
    if not isinstance(call, ast.Call):
        return None
    if call.args and called_name(call) != "zero_grad":
        return located.at(call.args[0]).text
    return located.at(call.func.value).text if isinstance(call.func, ast.Attribute) else None
