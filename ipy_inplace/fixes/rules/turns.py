"""Rules for a loop that updates one optimizer after another."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from ipy_inplace.core.remedies import Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import side_by_side
from ipy_inplace.fixes.rules.routes import parameters_of
from ipy_inplace.fixes.updates import receiver
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import SourceNode
from ipy_inplace.source.syntax.variables import binds, reads


def steps_after_loop(context: FixContext) -> Iterator[Candidate]:
    """Split the loop in two: first every backward, then every step."""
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
    """A later loss needs the weights of an earlier turn."""
    if not (context.plan and context.plan.takes_turns):
        return
    sequences = next(filter(None, map(_iterated, context.backwards[::-1])), [])
    for form in ("reversed({})", "reversed(list({}))") if sequences else ():
        yield Candidate(
            action(Remedy.REVERSE_LOOP, *(sequence.text for sequence in sequences)),
            [sequence.replace(form.format(_as_argument(sequence))) for sequence in sequences],
            needs_reference=True,
            is_last_resort=True,
        )


def _iterated(call: SourceNode) -> list[SourceNode]:
    """Return what the innermost loop, comprehension or `map` around a call goes through."""
    for node in ast.walk(call.node):
        if isinstance(node, ast.Call) and called_name(node) == "map":
            return [*map(call.at, node.args[1:])]
    around = call.source.ancestors(call.node)
    for outer in itertools.takewhile(lambda node: node is not call.scope, around):
        loop = getattr(outer, "generators", [outer])[-1]
        if isinstance(loop, (ast.For, ast.comprehension)):
            return [call.at(loop.iter)]
    return []


def _as_argument(sequence: SourceNode) -> str:
    """`for x in a, b:` has a tuple without brackets."""
    items = sequence.node.elts if isinstance(sequence.node, ast.Tuple) else []
    is_bare = items and sequence.offsets[0] == sequence.at(items[0]).offsets[0]
    return f"[{sequence.text}]" if is_bare else sequence.text
