"""Rules that leave the write alone, and give the saving operation a copy."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_inplace.core.remedies import Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import parting_depth
from ipy_inplace.source.syntax.calls import is_method_call
from ipy_inplace.source.syntax.editing import SourceNode
from ipy_inplace.source.syntax.variables import assigned_text
from ipy_inplace.source.syntax.writes import (
    operands_of,
    variable_text,
    written_variable,
)

_KEEP_COPIES = "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):"
_NO_TENSORS = (ast.Constant, ast.Lambda, ast.Starred, ast.Slice, ast.JoinedStr, ast.Dict)


def clone_saved_view(context: FixContext) -> Iterator[Candidate]:
    """Copy just the slice that is saved, where it is taken."""
    written = context.write and written_variable(context.write.node)
    for link in context.fault.finding.links[::-1] if not _saves_result(context) else ():
        located = context.node_at(link.site)
        if located and isinstance(located.node, ast.expr) and ", " not in (link.name or ""):
            what = link.name or located.text
            if link.name != written:
                yield Candidate(action(Remedy.COPY_FOR_VIEW, what), [located.call("clone")])


def clone_known_operand(context: FixContext) -> Iterator[Candidate]:
    """Copy an operand that is spelt like the written tensor or one of its views."""
    return _cloned(operand for operand in _operands(context) if _is_linked(context, operand))


def clone_other_operand(context: FixContext) -> Iterator[Candidate]:
    return _cloned(operand for operand in _operands(context) if not _is_linked(context, operand))


def clone_result(context: FixContext) -> Iterator[Candidate]:
    """The operation saved its own output, so hand a copy of that on."""
    save = context.save
    if save and _saves_result(context) and isinstance(save.node, ast.expr):
        yield Candidate(action(Remedy.COPY_RESULT, save.text), [save.call("clone")])


def keep_copies(context: FixContext) -> Iterator[Candidate]:
    """Keep every write, where no operand can be copied: most often, one inside a library."""
    save, saved = context.save, context.fault.finding.saved
    if save and saved:
        yield Candidate(
            action(Remedy.KEEP_COPIES, save.text),
            [save.statement.wrap_lines(_KEEP_COPIES)],
            is_last_resort=not saved.library_frames,
            needs_reference=not saved.library_frames,
        )


def keep_old_weights(context: FixContext) -> Iterator[Candidate]:
    """The floor for a step that no order can put last: the graph keeps the weights that it used."""
    stacks = [context.about(fault).saves for fault in (context.fault, *context.others)]
    calls = (
        stack[min(parting_depth(stack, context.backwards), len(stack) - 1)]
        for stack in stacks
        if stack
    )
    if statements := list(dict.fromkeys(call.statement for call in calls)):
        yield Candidate(
            action(Remedy.KEEP_COPIES, *(assigned_text(s.node) or s.text for s in statements)),
            list(dict.fromkeys(statement.wrap_lines(_KEEP_COPIES) for statement in statements)),
            is_last_resort=True,
            needs_reference=True,
            is_floor=True,
        )


def _saves_result(context: FixContext) -> bool:
    return (context.fault.slot or "").startswith("result")


def _cloned(operands: Iterator[SourceNode]) -> Iterator[Candidate]:
    for operand in operands:
        does = action(Remedy.SAVE_COPY, operand.text)
        yield Candidate(does, [operand.call("clone")])


def _operands(context: FixContext) -> Iterator[SourceNode]:
    """Of the saving operation, then of the calls that lead to it."""
    for depth, located in enumerate(() if _saves_result(context) else context.saves[::-1][:3]):
        for node in operands_of(located.node, with_receiver=depth == 0):
            is_copy = is_method_call(node) and node.func.attr == "clone"
            is_new = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare))
            if not (is_copy or is_new or isinstance(node, _NO_TENSORS)):
                yield located.at(node)


def _is_linked(context: FixContext, operand: SourceNode) -> bool:
    finding = context.fault.finding
    linked = [finding.tensor.name, *(link.name for link in finding.links)]
    tails = {name.rpartition(".")[2] for name in linked if name}
    return (variable_text(operand.node) or "").rpartition(".")[2] in tails
