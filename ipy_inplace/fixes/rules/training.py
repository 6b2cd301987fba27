"""Rules that clear the gradients at the right time, or let go of old graphs."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.core.training import ClearedTooSoon, GraphsPileUp, NotCleared
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import side_by_side
from ipy_inplace.fixes.updates import receiver
from ipy_inplace.source.syntax.calls import called_name, is_method_call, last_name
from ipy_inplace.source.syntax.editing import SourceNode
from ipy_inplace.source.syntax.variables import own_nodes, parameter_names, reads
from ipy_inplace.source.syntax.writes import stored_in


def clear_gradients(context: FixContext) -> Iterator[Candidate]:
    """Before backward if it can, since that also clears what the faulty run has left."""
    cause, step = context.fault.cause, context.write
    if not isinstance(cause, NotCleared) or not step or not cause.has_new_gradient:
        return
    if cause.is_by_hand:
        yield from _clear_by_hand(context, step.statement)
    elif is_method_call(step.node) and called_name(step.node) == "step":
        optimizer = (
            step.at(step.node.func.value).text if _takes_closure(context) else receiver(step)
        )
        code = f"{optimizer}.zero_grad()"
        does = action(Alteration.CLEAR_GRADIENTS, code)
        statements = (n for n in own_nodes(step.scope) if isinstance(n, ast.Expr))
        for uncalled in (n for n in statements if last_name(n.value) == "zero_grad"):
            edit = step.at(uncalled).replace(f"{step.at(uncalled).text}()")
            yield Candidate(does, [edit], is_root_cause=True)
        if first := _first_backward(context, context.writes):
            yield Candidate(does, [first.insert_before(code)], is_root_cause=True)
        if not _takes_closure(context):
            yield Candidate(does, [step.statement.insert_after(code)], is_last_resort=True)


def _clear_by_hand(context: FixContext, update: SourceNode) -> Iterator[Candidate]:
    """One edit for all updates of the block, since each has a line of its own."""
    others = (
        context.about(fault).write
        for fault in context.others
        if fault.cause.family is context.fault.cause.family
    )
    block = update.source.block(update.node)
    updates = [update.node, *(o.statement.node for o in others if o and o.statement.node in block)]
    last = max(updates, key=block.index)
    # The gradient may have been read in an earlier statement, as for momentum.
    for statements in (updates, block[: block.index(last) + 1]):
        reads = (n for s in statements for n in ast.walk(s) if getattr(n, "attr", "") == "grad")
        if lines := dict.fromkeys(f"{update.at(read).text} = None" for read in reads):
            edit = update.at(last).insert_after("\n".join(lines))
            yield Candidate(action(Alteration.CLEAR_GRADIENTS, *lines), [edit], is_root_cause=True)
            return


def clear_in_time(context: FixContext) -> Iterator[Candidate]:
    cause, write = context.fault.cause, context.write
    if not isinstance(cause, ClearedTooSoon) or not write:
        return
    if cause.keeps_last:
        if step := context.node_at(cause.step):
            edits = [write.statement.remove(), step.statement.insert_after(write.statement.lines)]
            yield Candidate(action(Alteration.CLEAR_AFTER_STEP, write.text), edits)
        return
    clearing = write.statement
    calls = (n for n in own_nodes(write.scope) if isinstance(n, ast.Call) and n is not write.node)
    if any(ast.dump(call) == ast.dump(write.node) for call in calls):
        yield Candidate(action(Alteration.DROP_CLEARING, write.text), [clearing.remove()])
    does = action(Alteration.CLEAR_IN_TIME, write.text)
    pair = side_by_side(context.writes, context.backwards)
    first = _first_backward(context, context.writes)
    # A gradient that is zeroed by hand does not exist before the first backward.
    if pair and first and not cause.is_by_hand and first.scope is write.scope:
        yield Candidate(does, [pair[0].remove(), first.insert_before(pair[0].lines)])
    steps = context.nodes_on(cause.step)
    if pair := side_by_side(context.writes, steps):
        yield Candidate(
            does, [pair[0].remove(), pair[1].insert_after(pair[0].lines)], is_last_resort=True
        )


def _takes_closure(context: FixContext) -> bool:
    step = context.write
    return any(step and backward.node is step.node for backward in context.backwards)


def _first_backward(context: FixContext, later: list[SourceNode]) -> SourceNode | None:
    """Return the statement that leads to the first backward since the block's previous step.

    There is none where the step is taken only now and then, after several passes.
    """
    if _takes_closure(context):
        return context.backwards[-1].statement
    pair = side_by_side(later, context.backwards)
    if not pair or not any(pair[0].node is each.statement.node for each in later[-1:]):
        return None
    own, backward = pair
    block = own.source.block(own.node)
    earlier = block[: block.index(own.node)] if own.node in block else []
    calls = {each: {called_name(node) for node in ast.walk(each)} for each in earlier}
    backwards = [each for each in earlier if "backward" in calls[each] or each is backward.node]
    if not backwards:
        return None
    steps = [each.lineno for each in earlier if "step" in calls[each]]
    previous = max((line for line in steps if line < backwards[-1].lineno), default=0)
    # After another optimizer's step, this one may be meant to read all the backward calls so far.
    if previous and steps[-1] > previous:
        return None
    return own.at(next(each for each in backwards if each.lineno > previous))


def detach_what_is_kept(context: FixContext) -> Iterator[Candidate]:
    cause, keeper = context.fault.cause, context.write
    if not isinstance(cause, GraphsPileUp) or not keeper or not cause.is_at_keeper:
        return
    statement = keeper.statement.node
    if cause.is_sum:
        values = [_added(statement)] if isinstance(statement, (ast.Assign, ast.AugAssign)) else []
    else:
        stored = stored_in(keeper.node)
        values = _parts(stored[1], cause.parts) if stored else []
    # A meter also gets plain numbers, from callers that the trial may not run.
    choices = [[argument] for argument in _arguments_for(context, values)]
    for kept in filter(None, [*choices, [keeper.at(value) for value in values]]):
        does = action(Remedy.DETACH_KEPT, *(each.text for each in kept))
        yield Candidate(does, [each.call("detach") for each in kept])


def _arguments_for(context: FixContext, values: list[ast.expr]) -> Iterator[SourceNode]:
    """Yield what the caller passes for the kept values, if their function does not train."""
    *callers, keeper = context.writes
    if not callers or any(each.scope is keeper.scope for each in context.backwards):
        return
    caller = callers[-1]
    if isinstance(caller.node, ast.Call):
        names = [name for name in parameter_names(keeper.scope) if name != "self"]
        used = set().union(*map(reads, values))
        for name, argument in zip(names, caller.node.args, strict=False):
            if name in used and not isinstance(argument, (ast.Constant, ast.Starred)):
                yield caller.at(argument)


def _added(statement: ast.Assign | ast.AugAssign) -> ast.expr:
    """Return `loss` for `total += loss` and `total = total + loss`, and else the whole value."""
    value = statement.value
    if isinstance(statement, ast.Assign) and isinstance(value, ast.BinOp):
        is_update = ast.unparse(value.left) == ast.unparse(statement.targets[0])
        return value.right if is_update else value
    return value


def _parts(item: ast.expr, keys: tuple[int | str, ...]) -> list[ast.expr]:
    parts: dict[object, ast.expr] = {}
    if isinstance(item, (ast.Tuple, ast.List)):
        parts = dict(enumerate(item.elts))
    elif isinstance(item, ast.Dict):
        parts = {getattr(k, "value", None): v for k, v in zip(item.keys, item.values, strict=True)}
    return [parts[key] for key in keys if key in parts] if keys else [item]
