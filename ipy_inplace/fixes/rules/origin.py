"""Rules for tensors that torch refuses to write to: mend the line that made them so."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import SourceNode, is_read_later
from ipy_inplace.source.syntax.variables import reads
from ipy_inplace.source.syntax.writes import underlying, written_expression
from ipy_inplace.source.text import FUNCTIONS


def update_without_grad(context: FixContext) -> Iterator[Candidate]:
    """For a line that sets or updates a parameter, and is no part of the forward pass."""
    write = context.write
    target = write and written_expression(write.statement.node)
    if not (write and target) or context.fault.carries_gradient:
        return
    variable = underlying(target)
    is_passed_on = (
        isinstance(write.scope, FUNCTIONS)
        and isinstance(variable, ast.Name)
        and is_read_later(write, variable.id)
    )
    if not is_passed_on or any("grad" in name for name in reads(write.statement.node)):
        yield Candidate(
            action(Remedy.WRITE_WITHOUT_GRAD), [write.statement.wrap("with torch.no_grad():")]
        )


def initialise_from_graph(context: FixContext) -> Iterator[Candidate]:
    """Where the value written has a gradient that this cuts."""
    write = context.write
    if write and written_expression(write.statement.node) and context.fault.carries_gradient:
        wrapped = write.statement.wrap("with torch.no_grad():")
        yield Candidate(action(Alteration.INITIALISE_WITHOUT_GRAD), [wrapped], is_last_resort=True)


def buffer_without_requires_grad(context: FixContext) -> Iterator[Candidate]:
    """A buffer for results gets its gradient from what is written into it."""
    save = context.save
    flag = save and keyword(save.node, "requires_grad")
    if save and flag and context.fault.carries_gradient:
        does = action(Remedy.BUFFER_WITHOUT_GRAD)
        yield Candidate(does, [save.remove_argument(flag)])


def clone_at_origin(context: FixContext) -> Iterator[Candidate]:
    save = context.save
    if save and isinstance(save.node, ast.expr):
        yield Candidate(action(Remedy.COPY_AT_ORIGIN, save.text), [save.call("clone")])


def clone_overlapping_source(context: FixContext) -> Iterator[Candidate]:
    write = context.write
    node = write and write.node
    sources = node.args[:1] if isinstance(node, ast.Call) else [getattr(node, "value", None)]
    for source in filter(None, sources):
        assert write is not None
        copied = write.at(source)
        yield Candidate(action(Remedy.COPY_SOURCE, copied.text), [copied.call("clone")])


def no_grad_for_inference_mode(context: FixContext) -> Iterator[Candidate]:
    for mode, _ in _modes(context, "inference_mode"):
        text = mode.text.replace("inference_mode", "no_grad")
        does = action(Remedy.NO_GRAD_FOR_INFERENCE)
        yield Candidate(does, [mode.replace(text)], rebuilds=True)


def view_with_grad_enabled(context: FixContext) -> Iterator[Candidate]:
    does = action(Remedy.VIEW_WITH_GRAD)
    for mode, owner in _modes(context, "no_grad"):
        if isinstance(owner.node, FUNCTIONS):
            yield Candidate(does, [mode.remove_lines()], rebuilds=True)
        elif len(owner.node.body) == 1:
            yield Candidate(does, [owner.rewrite(owner.at(owner.node.body[0]).lines)])
        elif context.save and context.save.statement.node in owner.node.body:
            view = context.save.statement
            yield Candidate(does, [view.wrap("with torch.enable_grad():")])


def _modes(context: FixContext, name: str) -> Iterator[tuple[SourceNode, SourceNode]]:
    """The decorators and `with` items of that name around the origin, with their statements."""
    for save in context.saves[::-1]:
        for outer in save.source.ancestors(save.node):
            items = [item.context_expr for item in getattr(outer, "items", ())]
            for mode in (*items, *getattr(outer, "decorator_list", ())):
                if name in (called_name(mode), getattr(mode, "attr", None)):
                    yield save.at(mode), save.at(outer)
