"""Rules that join a cut graph up again, or leave a shared gradient alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from ipy_inplace.causes import Cut, CutBy
from ipy_inplace.diagnosis import names
from ipy_inplace.fixes.editing import (
    Candidate,
    FixContext,
    Replacement,
    keyword,
    method_name,
)
from ipy_inplace.fixes.rules.write import without_write
from ipy_inplace.records import quoted
from ipy_inplace.source.text import FUNCTIONS

_JOINS = "The gradient now flows through this line."
_CUTTING = ("detach", "detach_", "item", "data")
_WRAPPERS = ("tensor", "as_tensor", "Tensor", "FloatTensor", "Parameter", "Variable", "float")


def keep_the_tensor(context: FixContext) -> Iterator[Candidate]:
    """Drop `.detach()`, `.item()` or `.data`, and a `torch.tensor(…)` around it."""
    cut, cause = context.write, context.fault.cause
    if not cut or not isinstance(cause, Cut):
        return
    access = cut.node.func if isinstance(cut.node, ast.Call) else cut.node
    if isinstance(access, ast.Attribute) and access.attr in _CUTTING:
        if access is not cut.node and names.is_module_function(cut.node):
            return
        title = f"Drop {quoted(cut.text[len(cut.at(access.value).text) :].lstrip(') '))}"
        kept, parent = cut.at(access.value).operand, cut.unit.parent(cut.node)
        if isinstance(parent, ast.Expr):
            yield _joining(context, title, cut.statement.remove())
        elif _is_wrapper(parent) and parent.args[0] is cut.node:
            yield _joining(context, "Use the tensor itself", cut.at(parent).replace(kept))
        else:
            yield _joining(context, title, cut.replace(kept))
    elif _is_wrapper(cut.node):
        inner = cut.at(cut.node.args[0])
        if not isinstance(inner.node, (ast.List, ast.Tuple, ast.ListComp)):
            is_whole = isinstance(cut.unit.parent(cut.node), ast.stmt)
            kept = inner.text if is_whole and "\n" not in inner.text else inner.operand
            yield _joining(context, "Use the tensor itself", cut.replace(kept))
        stacked = cut.replace(f"torch.stack({inner.text})")
        yield _joining(context, "Join the tensors with `torch.stack`", stacked)


def set_keyword(context: FixContext) -> Iterator[Candidate]:
    cut, cause = context.write, context.fault.cause
    if not cut or not isinstance(cause, Cut) or not isinstance(cut.node, ast.Call):
        return
    is_checkpoint = cause.by is CutBy.CHECKPOINT
    name, value = ("use_reentrant", "False") if is_checkpoint else ("create_graph", "True")
    if given := keyword(cut.node, name):
        edit = cut.at(given.value).replace(value)
    elif (method_name(cut.node) or "").startswith("checkpoint" if is_checkpoint else "grad"):
        edit = cut.add_argument(f"{name}={value}")
    else:
        return
    yield _joining(context, f"Pass {quoted(f'{name}={value}')}", edit)


def leave_no_grad(context: FixContext) -> Iterator[Candidate]:
    if not (switch := context.write):
        return
    owner = switch.statement
    title = f"Run it without {quoted(switch.text)}"
    if isinstance(owner.node, FUNCTIONS) and switch.node in owner.node.decorator_list:
        changes = f"Every call of {quoted(owner.node.name)} now records a graph."
        yield _joining(context, title, switch.remove_lines(), changes)
    elif isinstance(owner.node, ast.With) and len(owner.node.items) == 1:
        body = owner.node.body
        if body[0].lineno > owner.node.lineno:
            margin = owner.unit.indentation(body[0].lineno)
            lines = owner.unit.lines[switch.node.end_lineno : owner.node.end_lineno]
            code = "\n".join(line.removeprefix(margin) for line in lines)
            yield _joining(context, title, owner.rewrite(code))


def turn_grad_mode_on(context: FixContext) -> Iterator[Candidate]:
    """Before the forward pass, since editing the switch would leave it off in this kernel."""
    cause, switch = context.fault.cause, context.write
    if not isinstance(cause, Cut) or not switch or not context.backwards:
        return
    top, place = context.backwards[0], None
    if top.unit.key != switch.unit.key and top.unit.cell is not None:
        statements = (n for n in top.unit.nodes if isinstance(n, ast.stmt))
        place = top.at(min(statements, key=top.unit.span))
    elif forward := context.spot(cause.resume_at):
        place = forward.statement
    if place:
        edit = place.insert_before("torch.set_grad_enabled(True)")
        yield _joining(context, "Turn grad mode back on", edit, "The graph is recorded again.")


def new_gradient(context: FixContext) -> Iterator[Candidate]:
    """A hook that returns nothing acts only through its write, so it now returns the new value."""
    write = context.write
    target = write and names.written_expression(write.node)
    variable = target and names.underlying(target)
    if not write or not isinstance(variable, ast.Name):
        return
    title, scope = "Make a new gradient instead of writing in place", write.scope
    is_lambda = any(isinstance(node, ast.Lambda) for node in write.unit.ancestors(write.node))
    returns = is_lambda or any(isinstance(node, ast.Return) for node in ast.walk(scope))
    ending = [] if returns else [write.at(scope.body[-1]).insert_after(f"return {variable.id}")]
    if edits := without_write(write, target):
        yield Candidate(title, [*edits, *ending], needs_reference=True)
    if not is_lambda:
        copy = write.statement.insert_before(f"{variable.id} = {variable.id}.clone()")
        yield Candidate("Write to a copy of the gradient", [copy, *ending], needs_reference=True)


def _is_wrapper(node: Any) -> bool:
    return isinstance(node, ast.Call) and method_name(node) in _WRAPPERS and bool(node.args)


def _joining(
    context: FixContext, title: str, edit: Replacement, changes: str = _JOINS
) -> Candidate:
    """Torch refuses to set `requires_grad` on a loss that has a graph, so that line goes too."""
    cause, edits = context.fault.cause, [edit]
    if isinstance(cause, Cut) and (forced := context.spot(cause.forced_at)):
        statement = forced.statement
        is_flag = isinstance(statement.node, ast.Assign) and statement.node is forced.node
        if is_flag or method_name(statement.node) == "requires_grad_":
            edits.append(statement.remove())
    return Candidate(title, edits, changes, is_root_cause=True)
