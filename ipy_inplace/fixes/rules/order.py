"""Rules that change the order of writes, forward passes and backward calls within one step."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import is_before, moved, position, side_by_side, statements_from
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import SourceNode
from ipy_inplace.source.syntax.variables import binds, reads


def dependents(statements: Sequence[SourceNode]) -> list[SourceNode]:
    """The first statement, and the assignments after it that build on its result."""
    chosen, results = [statements[0]], binds(statements[0].node)
    for located in statements[1:]:
        if isinstance(located.node, (ast.Assign, ast.AugAssign)) and reads(located.node) & results:
            chosen.append(located)
            results |= binds(located.node)
    return chosen


def _writes_before_backward(context: FixContext) -> tuple[list[SourceNode], SourceNode] | None:
    """The statements of one block that lead to the writes, in order, and the one to backward."""
    pair = side_by_side(context.writes, context.backwards)
    if not pair or not is_before(*pair):
        return None
    write, backward = pair
    found = {write.node: write}
    for fault in context.others if context.fault.is_optimizer_step else ():
        other = side_by_side(context.about(fault).writes, context.backwards)
        if fault.is_optimizer_step and other and other[1] == backward and is_before(*other):
            found[other[0].node] = other[0]
    return sorted(found.values(), key=position), backward


def write_after_backward(context: FixContext) -> Iterator[Candidate]:
    if found := _writes_before_backward(context):
        writes, backward = found
        if not any(write.contains(save) for write in writes for save in context.saves):
            what = [write.text.splitlines()[-1].strip() for write in writes]
            does = action(Remedy.WRITE_AFTER_BACKWARD, *what)
            yield Candidate(does, moved(writes, backward))


def forward_again(context: FixContext) -> Iterator[Candidate]:
    """After the step, or after the backward that freed the graph."""
    pair = side_by_side(context.saves, context.writes)
    if not pair or not is_before(*pair) or not isinstance(pair[0].node, ast.Assign):
        return
    save, write = pair
    found = _writes_before_backward(context)
    if found is None:
        return
    later = found[0][-1], found[1]
    users, wanted = [later[1]], reads(later[1].node)
    for located in statements_from(context, *later)[:0:-1]:  # only those that lead to this loss
        if binds(located.node) & wanted or called_name(located.node) == "append":
            users.insert(0, located)
            wanted |= reads(located.node)
    again: list[SourceNode] = []
    others = (side_by_side(context.about(fault).saves, context.writes) for fault in context.others)
    saves = [save, *(pair[0] for pair in others if pair and pair[1] == write and is_before(*pair))]
    chains = (dependents(statements_from(context, each, write)) for each in saves)
    stale = {
        located for chain in chains for located in chain if isinstance(chain[0].node, ast.Assign)
    }
    for located in sorted(stale, key=position, reverse=True):
        if binds(located.node) & wanted:
            again.insert(0, located)
            wanted |= reads(located.node)
    results = set().union(*(binds(located.node) for located in again))
    if not again or any(reads(s.node) & binds(s.node) for s in again[:1]):
        return
    first_use = next(s for s in users if reads(s.node) & results)
    yield Candidate(
        action(Alteration.FORWARD_AGAIN, ", ".join(sorted(results & reads(first_use.node)))),
        [first_use.insert_before("\n".join(located.lines for located in again))],
    )


def _is_run_twice(context: FixContext) -> bool:
    """Whether the two backward calls are two runs of one cell."""
    first, second = context.write, context.backwards[-1:]
    is_same_cell = first and second and first.source.text == second[0].source.text
    return bool(first and is_same_cell and first.source is not second[0].source)


def one_backward(context: FixContext) -> Iterator[Candidate]:
    pair = side_by_side(context.writes, context.backwards)
    if (
        not pair
        or _is_run_twice(context)
        or any(called_name(located.node) != "backward" for located in pair)
    ):
        return
    if any(located.node.value.args or keyword(located.node.value, "inputs") for located in pair):
        return
    first, second = pair
    losses = [located.at(located.node.value.func.value) for located in pair]
    for located in statements_from(context, first, second)[1:]:
        used = {name.rpartition(".")[2] for name in reads(located.node)}
        if used & {"grad", "step", "zero_grad"} or binds(located.node) & reads(first.node):
            return
    total = losses[1].replace(f"({losses[0].text} + {losses[1].text})")
    yield Candidate(action(Alteration.ONE_BACKWARD), [first.remove(), total])


def drop_second_backward(context: FixContext) -> Iterator[Candidate]:
    """Two calls start from one loss, so keeping the graph would double its gradient."""
    if context.write and context.backwards and not _is_run_twice(context) and _is_one_loss(context):
        for call in dict.fromkeys([context.write, context.backwards[-1]]):
            if called_name(call.statement.node) == "backward":
                does = action(Alteration.DROP_BACKWARD, call.text, call.label)
                in_helper = side_by_side([context.write], context.backwards[-1:]) is None
                yield Candidate(does, [call.statement.remove()], in_helper=in_helper)


def _is_one_loss(context: FixContext) -> bool:
    plan = context.plan
    earlier = plan and plan.routing.backward(plan.failing.number - 1)
    if not plan or not earlier or earlier.nodes != plan.failing.nodes:
        return False
    return earlier.number in plan.failing.adds_to and not context.fault.is_trained


def keep_graph(context: FixContext) -> Iterator[Candidate]:
    """Right only where two different backward calls share a graph, with no update in between."""
    write = context.write
    if write and called_name(write.node) in ("backward", "grad") and not context.fault.is_trained:
        does = action(Remedy.KEEP_GRAPH)
        is_repeat = _is_run_twice(context) or _is_one_loss(context)
        if not keyword(write.node, "retain_graph") and not is_repeat:
            yield Candidate(does, [write.add_argument("retain_graph=True")])


def detach_for_first_loss(context: FixContext) -> Iterator[Candidate]:
    """As in a GAN, where the critic's loss has no business in the generator's graph."""
    pair = side_by_side(context.saves, context.writes)
    later = side_by_side(context.writes, context.backwards)
    if not (pair and later and isinstance(pair[0].node, ast.Assign)) or context.fault.is_trained:
        return
    between = {called_name(located.node) for located in statements_from(context, *later)}
    results = binds(pair[0].node)
    uses = [
        located.at(node)
        for located in (*statements_from(context, *pair)[1:], pair[1])
        for node in ast.walk(located.node)
        if isinstance(node, ast.Name) and node.id in results and isinstance(node.ctx, ast.Load)
    ]
    if uses and {"step", "zero_grad"} <= between:
        yield Candidate(
            action(Alteration.DETACH_IN_FIRST_LOSS, uses[0].text),
            [use.call("detach") for use in uses],
        )
