"""Rules that change the order of writes, forward passes and backward calls within one step."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from ipy_inplace.fixes.editing import (
    Candidate,
    FixContext,
    SourceNode,
    binds,
    keyword,
    method_name,
    reads,
)
from ipy_inplace.records import quoted
from ipy_inplace.source.text import FUNCTIONS


def side_by_side(
    firsts: Sequence[SourceNode], seconds: Sequence[SourceNode]
) -> tuple[SourceNode, SourceNode] | None:
    """Where two stacks part: a statement of each, in one block or at the top of two cells."""
    for first, second in zip(firsts, seconds, strict=False):
        if first.node is second.node:
            continue
        ours, theirs = (_enclosing(spot) for spot in (first, second))
        if first.unit is not second.unit:
            is_top = all(isinstance(spot.scope, ast.Module) for spot in (first, second))
            return (ours[-1], theirs[-1]) if is_top else None
        for one in ours:
            for other in theirs:
                if one.unit.block(one.node) is one.unit.block(other.node):
                    return None if one.node is other.node else (one, other)
        return None
    return None


def _enclosing(spot: SourceNode) -> list[SourceNode]:
    found = []
    for node in (spot.node, *spot.unit.ancestors(spot.node)):
        if isinstance(node, FUNCTIONS):
            break
        found += [spot.at(node)] * isinstance(node, ast.stmt)
    return found


def statements_from(
    context: FixContext, first: SourceNode, last: SourceNode | None = None
) -> list[SourceNode]:
    """`first` and what follows it in its block, on through later cells, up to before `last`."""
    block = first.unit.block(first.node)
    found = [first.at(node) for node in block[block.index(first.node) :]]
    if last and last.unit is not first.unit:
        cells = [u for u in context.units[::-1] if u.cell and u.plain.tree]
        later = [
            u for u in cells if (first.unit.cell or 0) < (u.cell or 0) <= (last.unit.cell or 0)
        ]
        found += [SourceNode(u, node) for u in later for node in u.plain.tree.body]  # type: ignore[union-attr]
    stop = next((i for i, spot in enumerate(found) if last and spot.contains(last)), len(found))
    return found[:stop]


def dependents(statements: Sequence[SourceNode]) -> list[SourceNode]:
    """The first statement, and the assignments after it that build on its result."""
    chosen, results = [statements[0]], binds(statements[0].node)
    for spot in statements[1:]:
        if isinstance(spot.node, (ast.Assign, ast.AugAssign)) and reads(spot.node) & results:
            chosen.append(spot)
            results |= binds(spot.node)
    return chosen


def _is_before(first: SourceNode, second: SourceNode) -> bool:
    def position(spot: SourceNode) -> tuple[int, int]:
        return spot.unit.cell or 0, spot.offsets[0]

    return position(first) < position(second)


def write_after_backward(context: FixContext) -> Iterator[Candidate]:
    pair = side_by_side(context.writes, context.backwards)
    if not pair or not _is_before(*pair):
        return
    write, backward = pair
    if any(write.contains(save) for save in context.saves):
        return
    what = quoted(write.text.splitlines()[-1].strip())
    title = f"Move {what} after the backward that needs the old values"
    moved = [write.remove(), backward.insert_after(write.lines)]
    if not context.fault.is_optimizer_step:
        yield Candidate(title, moved)
        return
    cleared = {
        _receiver(s)
        for s in statements_from(context, write, backward)
        if method_name(s.node) == "zero_grad"
    }
    steps = [
        _receiver(s) for s in statements_from(context, backward) if method_name(s.node) == "step"
    ]
    owner = next((name for name in steps if name in cleared), next(iter(steps), None))
    call = backward.at(backward.node.value) if method_name(backward.node) == "backward" else None
    if call is None or keyword(call.node, "inputs"):
        yield Candidate(title, moved)
    elif owner and owner != _receiver(write):
        # Otherwise this backward would add to the gradients that the moved step reads.
        inputs = call.add_argument(f"inputs={_parameters_of(context, owner)}")
        yield Candidate(title, [*moved, inputs])
    elif not cleared:
        changes = "One step now uses the gradients of both backward calls, at the same weights."
        yield Candidate(title, moved[:1] if owner else moved, changes)


def steps_after_loop(context: FixContext) -> Iterator[Candidate]:
    """A loop gives each of several optimizers its backward and its step, on one shared graph."""
    pair = side_by_side(context.writes, context.backwards)
    if not pair or [method_name(spot.node) for spot in pair] != ["step", "backward"]:
        return
    step, backward = pair
    loop, optimizer = step.at(step.unit.parent(step.node)), _receiver(step)
    if not (optimizer and isinstance(loop.node, ast.For)):
        return
    if not reads(step.node) & binds(loop.node.target):
        return
    header = f"for {loop.at(loop.node.target).text} in {loop.at(loop.node.iter).text}:"
    if step.node is loop.node.body[-1]:
        edits = [step.insert_before(header, margin_of=loop)]
    else:
        edits = [step.remove(), loop.insert_after(f"{header}\n{step.indented}")]
    call = backward.at(backward.node.value)
    if not keyword(call.node, "inputs"):  # or it would add to the other optimizers' gradients
        edits.append(call.add_argument(f"inputs={_parameters_of(context, optimizer)}"))
    yield Candidate("Take the steps after the loop, when every backward has run", edits)


def _receiver(statement: SourceNode) -> str | None:
    """`opt` in `opt.step()`, and in `scaler.step(opt)`."""
    call: Any = getattr(statement.node, "value", None)
    function = getattr(call, "func", None)
    if method_name(call) == "step" and call.args:
        return statement.at(call.args[0]).text
    return statement.at(function.value).text if isinstance(function, ast.Attribute) else None


def _parameters_of(context: FixContext, optimizer: str) -> str:
    for spot in context.everywhere(ast.Assign):
        arguments = getattr(spot.node.value, "args", None)
        if (
            binds(spot.node) == {optimizer}
            and arguments
            and method_name(arguments[0]) == "parameters"
        ):
            return f"list({spot.at(arguments[0]).text})"
    return f'[p for group in {optimizer}.param_groups for p in group["params"]]'


def forward_again(context: FixContext) -> Iterator[Candidate]:
    """After the step, or after the backward that freed the graph."""
    pair = side_by_side(context.saves, context.writes)
    if not pair or not _is_before(*pair) or not isinstance(pair[0].node, ast.Assign):
        return
    save, write = pair
    later = side_by_side(context.writes, context.backwards)
    if later is None:
        return
    between = statements_from(context, *later)
    wanted = set().union(*(reads(spot.node) for spot in (*between[1:], later[1])))
    again: list[SourceNode] = []
    for spot in dependents(statements_from(context, save, write))[::-1]:
        if binds(spot.node) & wanted:
            again.insert(0, spot)
            wanted |= reads(spot.node)
    results = set().union(*(binds(spot.node) for spot in again))
    if not again or any(reads(s.node) & binds(s.node) for s in again[:1]):
        return
    first_use = next(s for s in (*between[1:], later[1]) if reads(s.node) & results)
    changes = (
        "The second loss now comes from a fresh forward pass, with the weights as they are then."
    )
    yield Candidate(
        f"Compute {quoted(', '.join(sorted(results)))} again before the second backward",
        [first_use.insert_before("\n".join(spot.lines for spot in again))],
        changes,
    )


def one_backward(context: FixContext) -> Iterator[Candidate]:
    pair = side_by_side(context.writes, context.backwards)
    if not pair or any(method_name(spot.node) != "backward" for spot in pair):
        return
    if any(spot.node.value.args or keyword(spot.node.value, "inputs") for spot in pair):
        return
    first, second = pair
    losses = [spot.at(spot.node.value.func.value) for spot in pair]
    for spot in statements_from(context, first, second)[1:]:
        used = {name.rpartition(".")[2] for name in reads(spot.node)}
        if used & {"grad", "step", "zero_grad"} or binds(spot.node) & reads(first.node):
            return
    total = losses[1].replace(f"({losses[0].text} + {losses[1].text})")
    changes = "Both losses now go through one backward, and their gradients are summed before use."
    yield Candidate(
        "Call backward once, on the sum of the losses", [first.remove(), total], changes
    )


def keep_graph(context: FixContext) -> Iterator[Candidate]:
    """Right only where two different backward calls share a graph, with no update in between."""
    write = context.write
    if write and method_name(write.node) in ("backward", "grad") and not context.fault.is_trained:
        title = "Keep the graph for the second backward, which shares a part of it"
        if not keyword(write.node, "retain_graph"):
            yield Candidate(title, [write.add_argument("retain_graph=True")])


def detach_for_first_loss(context: FixContext) -> Iterator[Candidate]:
    """As in a GAN, where the critic's loss has no business in the generator's graph."""
    pair = side_by_side(context.saves, context.writes)
    later = side_by_side(context.writes, context.backwards)
    if not (pair and later and isinstance(pair[0].node, ast.Assign)) or context.fault.is_trained:
        return
    between = {method_name(spot.node) for spot in statements_from(context, *later)}
    results = binds(pair[0].node)
    uses = [
        spot.at(node)
        for spot in (*statements_from(context, *pair)[1:], pair[1])
        for node in ast.walk(spot.node)
        if isinstance(node, ast.Name) and node.id in results and isinstance(node.ctx, ast.Load)
    ]
    if uses and {"step", "zero_grad"} <= between:
        name = quoted(uses[0].text)
        yield Candidate(
            f"Detach {name} in the first loss",
            [use.call("detach") for use in uses],
            f"The first loss no longer sends gradients to what made {name}; its step does not "
            "update that part.",
        )
