"""Rules that change the order of writes, forward passes and backward calls within one step."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from ipy_inplace.diagnosis import names
from ipy_inplace.display.notes import listing
from ipy_inplace.fixes.editing import (
    Candidate,
    FixContext,
    Replacement,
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


def _position(spot: SourceNode) -> tuple[int, int]:
    return spot.unit.cell or 0, spot.offsets[0]


def _is_before(first: SourceNode, second: SourceNode) -> bool:
    return _position(first) < _position(second)


def _writes_before_backward(context: FixContext) -> tuple[list[SourceNode], SourceNode] | None:
    """The statements of one block that lead to the writes, in order, and the one to backward."""
    pair = side_by_side(context.writes, context.backwards)
    if not pair or not _is_before(*pair):
        return None
    write, backward = pair
    found = {write.node: write}
    for fault in context.others if context.fault.is_optimizer_step else ():
        other = side_by_side(context.about(fault).writes, context.backwards)
        if fault.is_optimizer_step and other and other[1] == backward and _is_before(*other):
            found[other[0].node] = other[0]
    return sorted(found.values(), key=_position), backward


def _owner(context: FixContext) -> str | None:
    """The optimizer that the failing backward is for: the one that steps next in its block."""
    call = context.backwards[-1] if context.backwards else None
    if call is None or method_name(call.node) != "backward":
        return None
    after = statements_from(context, call.statement)
    steps = [_receiver(spot) for spot in after if method_name(spot.node) == "step"]
    block = call.unit.block(call.statement.node)
    before = [call.at(node) for node in block[: block.index(call.statement.node)]]
    cleared = [_receiver(spot) for spot in before if method_name(spot.node) == "zero_grad"]
    return next((name for name in cleared[::-1] if name in steps), next(iter(steps), None))


def _restricted(context: FixContext) -> Replacement | None:
    """`inputs=` for the failing backward, so that it leaves other optimizers' gradients alone."""
    owner = _owner(context)
    if owner is None or keyword(context.backwards[-1].node, "inputs"):
        return None
    return context.backwards[-1].add_argument(f"inputs={_parameters_of(context, owner)}")


def only_own_parameters(context: FixContext) -> Iterator[Candidate]:
    """The loss goes through weights that have been stepped, only to reach those same weights."""
    if not context.fault.serves_only_stepped or not context.backwards:
        return
    # A helper that serves several optimizers cannot name one optimizer's parameters.
    is_shared = len(context.writes) > 1 and context.writes[-1].scope is context.backwards[-1].scope
    is_shared &= context.writes[:-1] != context.backwards[:-1]
    if (inputs := _restricted(context)) and not is_shared:
        title = "Let this backward compute only the gradients that its own optimizer uses"
        yield Candidate(title, [inputs], needs_reference=True)
    for save in context.saves[::-1]:
        if isinstance(save.statement.node, ast.Assign):
            value = save.at(save.statement.node.value)
            name = quoted(names.assigned_text(save.statement.node) or value.text)
            title = f"Detach {name}, which this loss treats as a constant"
            yield Candidate(title, [value.call("detach")], needs_reference=True)


def write_after_backward(context: FixContext) -> Iterator[Candidate]:
    found = _writes_before_backward(context)
    if not found:
        return
    writes, backward = found
    if any(write.contains(save) for write in writes for save in context.saves):
        return
    what = listing([quoted(write.text.splitlines()[-1].strip()) for write in writes])
    title = f"Move {what} after the backward that needs the old values"
    removals = [write.remove() for write in writes]
    moved = [*removals, backward.insert_after("\n".join(write.lines for write in writes))]
    owner, between = _owner(context), statements_from(context, writes[0], backward)
    is_cleared = any(method_name(spot.node) == "zero_grad" for spot in between)
    if not context.fault.is_optimizer_step:
        yield Candidate(title, moved)
    elif owner and owner not in map(_receiver, writes):
        yield Candidate(title, [*moved, *filter(None, [_restricted(context)])])
    elif method_name(backward.node) != "backward" or keyword(backward.node.value, "inputs"):
        yield Candidate(title, moved)
    elif not is_cleared:
        changes = "One step now uses the gradients of both backward calls, at the same weights."
        yield Candidate(title, removals if owner else moved, changes)


def update_before_steps(context: FixContext) -> Iterator[Candidate]:
    """Take the whole update that failed before those whose steps spoil its graph."""
    found = _writes_before_backward(context)
    if not found:
        return
    (first, *_), backward = found
    if first.unit is not backward.unit:
        return
    block = [backward.at(node) for node in backward.unit.block(backward.node)]
    start = end = block.index(backward)
    if method_name(backward.node) == "backward":
        start -= method_name(block[start - 1].node) == "zero_grad"
        end += end + 1 < len(block) and method_name(block[end + 1].node) == "step"
    update = block[start : end + 1]
    earlier = block[: block.index(first) + 1]
    clearing = [spot for spot in earlier if method_name(spot.node) == "zero_grad"]
    place = clearing[-1] if clearing and method_name(first.node) == "step" else first
    what = quoted(backward.text.splitlines()[0].strip())
    yield Candidate(
        f"Move {what} before the steps that change the weights it goes through",
        [place.insert_before("\n".join(s.lines for s in update)), *(s.remove() for s in update)],
        needs_reference=True,
    )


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
        if binds(spot.node) == {optimizer} and arguments:
            given = spot.at(arguments[0])
            if method_name(given.node) == "parameters":
                return f"list({given.text})"
            if isinstance(given.node, ast.List) and all(map(names.is_variable, given.node.elts)):
                return given.text
    return f'[p for group in {optimizer}.param_groups for p in group["params"]]'


def forward_again(context: FixContext) -> Iterator[Candidate]:
    """After the step, or after the backward that freed the graph."""
    pair = side_by_side(context.saves, context.writes)
    if not pair or not _is_before(*pair) or not isinstance(pair[0].node, ast.Assign):
        return
    save, write = pair
    found = _writes_before_backward(context)
    if found is None:
        return
    later = found[0][-1], found[1]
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


def _is_run_twice(context: FixContext) -> bool:
    """Whether the two backward calls are two runs of one cell."""
    first, second = context.write, context.backwards[-1:]
    is_same_cell = first and second and first.unit.text == second[0].unit.text
    return bool(first and is_same_cell and first.unit is not second[0].unit)


def one_backward(context: FixContext) -> Iterator[Candidate]:
    pair = side_by_side(context.writes, context.backwards)
    if (
        not pair
        or _is_run_twice(context)
        or any(method_name(spot.node) != "backward" for spot in pair)
    ):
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
        if not keyword(write.node, "retain_graph") and not _is_run_twice(context):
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
