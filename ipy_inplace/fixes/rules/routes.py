"""Rules that keep a backward call away from weights that it is not there for."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

from ipy_inplace.core.remedies import Action, Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import parting_depth
from ipy_inplace.fixes.plan import Plan
from ipy_inplace.fixes.updates import receiver
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import CannotEdit, Replacement, SourceNode
from ipy_inplace.source.syntax.variables import binds, is_variable
from ipy_inplace.source.syntax.writes import operands_of
from ipy_inplace.verify.routing import Backward

_MOST_DETACHES = 6


def only_own_parameters(context: FixContext) -> Iterator[Candidate]:
    """The loss goes through weights that have been stepped, only to reach those same weights."""
    return (candidate for candidate in _only_own(context) if not candidate.in_helper)


def only_own_parameters_in_helper(context: FixContext) -> Iterator[Candidate]:
    """The same in a helper that other optimizers use too, which is the less plain edit."""
    return (candidate for candidate in _only_own(context) if candidate.in_helper)


def _only_own(context: FixContext) -> Iterator[Candidate]:
    plan = context.plan
    if plan and plan.has_own_optimizer and context.fault.serves_only_stepped:
        yield from with_inputs(context, plan, action(Remedy.OWN_PARAMETERS_ONLY))


def with_inputs(
    context: FixContext,
    plan: Plan,
    does: Action,
    edit: Callable[..., list[Replacement]] = lambda *inputs: [*inputs],
) -> Iterator[Candidate]:
    """Yield an edit, with `inputs=` for each spoiled call that reaches the stepped weights.

    `edit` is given those replacements, since it may have to move them along.
    """
    calls = [each for each in plan.spoiled if any(map(each.reaches, plan.steps))]
    also = [action(Alteration.END_LEAK)] if plan.leaks else []
    is_shared = _is_shared(context, plan)
    for is_plain in (True, False):
        inputs = [_inputs(context, plan, call, is_plain) for call in calls]
        yield Candidate(
            does,
            edit(*dict.fromkeys(filter(None, inputs))),
            tuple(also),
            needs_reference=True,
            is_last_resort=not is_plain or is_shared,
            in_helper=any(inputs) and is_shared,
        )


def _is_shared(context: FixContext, plan: Plan) -> bool:
    """Whether the failing backward stands in a helper that other optimizers use too."""
    feeders = (each for step in plan.steps for each in plan.feeders(step))
    return any(context.nodes_on(each.site)[-1:] == context.backwards[-1:] for each in feeders)


def _inputs(
    context: FixContext, plan: Plan, backward: Backward, is_plain: bool
) -> Replacement | None:
    stack = context.nodes_on(backward.site)
    if not stack or called_name(stack[-1].node) != "backward" or keyword(stack[-1].node, "inputs"):
        return None
    call, lists = stack[-1], []
    for step in plan.served_by(backward):
        beside = [n for n in context.nodes_on(step.site) if n.scope is call.scope]
        if not beside or not (optimizer := receiver(beside[-1])):
            raise CannotEdit
        lists.append(parameters_of(context, optimizer, is_plain))
    return call.add_argument(f"inputs={' + '.join(dict.fromkeys(lists))}") if lists else None


def parameters_of(context: FixContext, optimizer: str, is_plain: bool = True) -> str:
    """Return an expression for an optimizer's parameters, if `is_plain` as the user gave them."""
    for located in context.everywhere(ast.Assign) if is_plain else ():
        arguments = getattr(located.node.value, "args", None)
        if binds(located.node) == {optimizer} and arguments:
            given = located.at(arguments[0])
            if called_name(given.node) == "parameters":
                return f"list({given.text})"
            if isinstance(given.node, ast.List) and all(map(is_variable, given.node.elts)):
                return given.text
    # It may be a helper's argument, and another caller's optimizer may hold frozen weights.
    return f'[p for g in {optimizer}.param_groups for p in g["params"] if p.requires_grad]'


def detach_finished_part(context: FixContext) -> Iterator[Candidate]:
    """Detach what this loss takes from a part of the model that has had its step."""
    stacks = [context.nodes_on(site) for site in context.fault.needless_uses]
    remedy = Remedy.DETACH_CONSTANT if context.can_verify else Alteration.DETACH_FINISHED
    for name, uses, in_helper in itertools.islice(_operands(context, stacks), _MOST_DETACHES):
        yield Candidate(
            action(remedy, name),
            [use.call("detach") for use in uses],
            needs_reference=context.can_verify,
            is_last_resort=in_helper,
            in_helper=in_helper,
        )


def _operands(
    context: FixContext, stacks: list[list[SourceNode]]
) -> Iterator[tuple[str, list[SourceNode], bool]]:
    """Yield each variable that the operations are handed, with its uses, outermost first."""
    start = min((parting_depth(stack, context.writes) for stack in stacks), default=0)
    for depth in range(start, max(map(len, stacks), default=0)):
        uses = defaultdict(list)
        for call in dict.fromkeys(stack[depth] for stack in stacks if depth < len(stack)):
            for node in filter(is_variable, operands_of(call.node, with_receiver=False)):
                uses[call.at(node).text].append(call.at(node))
        for name in sorted(uses, key=lambda name: name not in context.fault.holders):
            yield name, uses[name], depth > start
