"""Rules that change the order of writes, forward passes and backward calls within one step."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.syntax.variables import assigned_text, binds, is_variable, reads
from ipy_inplace.source.text import FUNCTIONS


def side_by_side(
    firsts: Sequence[SourceNode], seconds: Sequence[SourceNode]
) -> tuple[SourceNode, SourceNode] | None:
    """Where two stacks part: a statement of each, in one block or at the top of two cells."""
    for first, second in zip(firsts, seconds, strict=False):
        if first.node is second.node:
            continue
        ours, theirs = (_enclosing(located) for located in (first, second))
        if first.source is not second.source:
            is_top = all(isinstance(located.scope, ast.Module) for located in (first, second))
            return (ours[-1], theirs[-1]) if is_top else None
        for one in ours:
            for other in theirs:
                if one.source.block(one.node) is one.source.block(other.node):
                    return None if one.node is other.node else (one, other)
        return None
    return None


def _enclosing(located: SourceNode) -> list[SourceNode]:
    found = []
    for node in (located.node, *located.source.ancestors(located.node)):
        if isinstance(node, FUNCTIONS):
            break
        if isinstance(node, ast.stmt):
            found.append(located.at(node))
    return found


def statements_from(
    context: FixContext, first: SourceNode, last: SourceNode | None = None
) -> list[SourceNode]:
    """`first` and what follows it in its block, on through later cells, up to before `last`."""
    block = first.source.block(first.node)
    found = [first.at(node) for node in block[block.index(first.node) :]]
    if last and last.source is not first.source:
        cells = [u for u in context.editable[::-1] if u.cell and u.plain.tree]
        later = [
            u for u in cells if (first.source.cell or 0) < (u.cell or 0) <= (last.source.cell or 0)
        ]
        found += [SourceNode(u, node) for u in later for node in u.plain.tree.body]  # type: ignore[union-attr]
    stop = next(
        (i for i, located in enumerate(found) if last and located.contains(last)), len(found)
    )
    return found[:stop]


def dependents(statements: Sequence[SourceNode]) -> list[SourceNode]:
    """The first statement, and the assignments after it that build on its result."""
    chosen, results = [statements[0]], binds(statements[0].node)
    for located in statements[1:]:
        if isinstance(located.node, (ast.Assign, ast.AugAssign)) and reads(located.node) & results:
            chosen.append(located)
            results |= binds(located.node)
    return chosen


def _position(located: SourceNode) -> tuple[int, int]:
    return located.source.cell or 0, located.offsets[0]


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
    if call is None or called_name(call.node) != "backward":
        return None
    after = statements_from(context, call.statement)
    steps = [_receiver(located) for located in after if called_name(located.node) == "step"]
    block = call.source.block(call.statement.node)
    before = [call.at(node) for node in block[: block.index(call.statement.node)]]
    cleared = [_receiver(located) for located in before if called_name(located.node) == "zero_grad"]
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
        does = action(Remedy.OWN_PARAMETERS_ONLY)
        yield Candidate(does, [inputs], needs_reference=True)
    for save in context.saves[::-1]:
        if isinstance(save.statement.node, ast.Assign):
            value = save.at(save.statement.node.value)
            name = assigned_text(save.statement.node) or value.text
            does = action(Remedy.DETACH_CONSTANT, name)
            yield Candidate(does, [value.call("detach")], needs_reference=True)


def write_after_backward(context: FixContext) -> Iterator[Candidate]:
    found = _writes_before_backward(context)
    if not found:
        return
    writes, backward = found
    if any(write.contains(save) for write in writes for save in context.saves):
        return
    what = [write.text.splitlines()[-1].strip() for write in writes]
    does = action(Remedy.WRITE_AFTER_BACKWARD, *what)
    removals = [write.remove() for write in writes]
    moved = [*removals, backward.insert_after("\n".join(write.lines for write in writes))]
    owner, between = _owner(context), statements_from(context, writes[0], backward)
    is_cleared = any(called_name(located.node) == "zero_grad" for located in between)
    if not context.fault.is_optimizer_step:
        yield Candidate(does, moved)
    elif owner and owner not in map(_receiver, writes):
        yield Candidate(does, [*moved, *filter(None, [_restricted(context)])])
    elif called_name(backward.node) != "backward" or keyword(backward.node.value, "inputs"):
        yield Candidate(does, moved)
    elif not is_cleared:
        yield Candidate(action(Alteration.ONE_STEP, *what), removals if owner else moved)


def update_before_steps(context: FixContext) -> Iterator[Candidate]:
    """Take the whole update that failed before those whose steps spoil its graph."""
    found = _writes_before_backward(context)
    if not found:
        return
    (first, *_), backward = found
    if first.source is not backward.source:
        return
    block = [backward.at(node) for node in backward.source.block(backward.node)]
    start = end = block.index(backward)
    if called_name(backward.node) == "backward":
        start -= called_name(block[start - 1].node) == "zero_grad"
        end += end + 1 < len(block) and called_name(block[end + 1].node) == "step"
    update = block[start : end + 1]
    earlier = block[: block.index(first) + 1]
    clearing = [located for located in earlier if called_name(located.node) == "zero_grad"]
    place = clearing[-1] if clearing and called_name(first.node) == "step" else first
    what = backward.text.splitlines()[0].strip()
    yield Candidate(
        action(Remedy.UPDATE_BEFORE_STEPS, what),
        [place.insert_before("\n".join(s.lines for s in update)), *(s.remove() for s in update)],
        needs_reference=True,
    )


def steps_after_loop(context: FixContext) -> Iterator[Candidate]:
    """A loop gives each of several optimizers its backward and its step, on one shared graph."""
    pair = side_by_side(context.writes, context.backwards)
    if not pair or [called_name(located.node) for located in pair] != ["step", "backward"]:
        return
    step, backward = pair
    loop, optimizer = step.at(step.source.parent(step.node)), _receiver(step)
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
    yield Candidate(action(Remedy.STEPS_AFTER_LOOP), edits)


def _receiver(statement: SourceNode) -> str | None:
    """`opt` in `opt.step()`, and in `scaler.step(opt)`."""
    call: Any = getattr(statement.node, "value", None)
    function = getattr(call, "func", None)
    if called_name(call) == "step" and call.args:
        return statement.at(call.args[0]).text
    return statement.at(function.value).text if isinstance(function, ast.Attribute) else None


def _parameters_of(context: FixContext, optimizer: str) -> str:
    for located in context.everywhere(ast.Assign):
        arguments = getattr(located.node.value, "args", None)
        if binds(located.node) == {optimizer} and arguments:
            given = located.at(arguments[0])
            if called_name(given.node) == "parameters":
                return f"list({given.text})"
            if isinstance(given.node, ast.List) and all(map(is_variable, given.node.elts)):
                return given.text
    # It may be a helper's argument, and another caller's optimizer may hold frozen weights.
    return f'[p for g in {optimizer}.param_groups for p in g["params"] if p.requires_grad]'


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
    wanted = set().union(*(reads(located.node) for located in (*between[1:], later[1])))
    again: list[SourceNode] = []
    for located in dependents(statements_from(context, save, write))[::-1]:
        if binds(located.node) & wanted:
            again.insert(0, located)
            wanted |= reads(located.node)
    results = set().union(*(binds(located.node) for located in again))
    if not again or any(reads(s.node) & binds(s.node) for s in again[:1]):
        return
    first_use = next(s for s in (*between[1:], later[1]) if reads(s.node) & results)
    yield Candidate(
        action(Alteration.FORWARD_AGAIN, ", ".join(sorted(results))),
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


def keep_graph(context: FixContext) -> Iterator[Candidate]:
    """Right only where two different backward calls share a graph, with no update in between."""
    write = context.write
    if write and called_name(write.node) in ("backward", "grad") and not context.fault.is_trained:
        does = action(Remedy.KEEP_GRAPH)
        if not keyword(write.node, "retain_graph") and not _is_run_twice(context):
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
