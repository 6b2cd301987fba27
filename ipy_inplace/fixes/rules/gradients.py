"""Rules that join a cut graph up again, or leave a shared gradient alone."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from ipy_inplace.core.causes import Cut, CutBy
from ipy_inplace.core.remedies import Action, Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.rules.write import without_write
from ipy_inplace.source.syntax.calls import called_name, is_method_call, is_module_function, keyword
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.syntax.variables import assigned_text, is_variable, used_names
from ipy_inplace.source.syntax.writes import underlying, written_expression
from ipy_inplace.source.text import FUNCTIONS

_CUTTING = ("detach", "detach_", "item", "data")
_ROUNDING = ("round", "floor", "ceil", "trunc", "sign")
_WRAPPERS = ("tensor", "as_tensor", "Tensor", "FloatTensor", "Parameter", "Variable", "float")


def keep_the_tensor(context: FixContext) -> Iterator[Candidate]:
    """Drop `.detach()`, `.item()` or `.data`, and a `torch.tensor(…)` around it."""
    cut, cause = context.write, context.fault.cause
    if not cut or not isinstance(cause, Cut):
        return
    access = cut.node.func if isinstance(cut.node, ast.Call) else cut.node
    if isinstance(access, ast.Attribute) and access.attr in _CUTTING:
        if access is not cut.node and is_module_function(cut.node):
            return
        does = action(Alteration.DROP_CUT, cut.text[len(cut.at(access.value).text) :].lstrip(") "))
        kept, parent = cut.at(access.value).operand, cut.source.parent(cut.node)
        if isinstance(parent, ast.Expr) or assigned_text(parent) == kept:
            yield _joining(context, does, cut.statement.remove())
        elif _is_wrapper(parent) and parent.args[0] is cut.node:
            yield _joining(context, action(Alteration.USE_TENSOR), cut.at(parent).replace(kept))
        else:
            yield _joining(context, does, cut.replace(kept))
    elif _is_wrapper(cut.node):
        inner = cut.at(cut.node.args[0])
        if not isinstance(inner.node, (ast.List, ast.Tuple, ast.ListComp)):
            is_whole = isinstance(cut.source.parent(cut.node), ast.stmt)
            kept = inner.text if is_whole and "\n" not in inner.text else inner.operand
            yield _joining(context, action(Alteration.USE_TENSOR), cut.replace(kept))
        stacked = cut.replace(f"torch.stack({inner.text})")
        yield _joining(context, action(Alteration.STACK_TENSORS), stacked)


def set_keyword(context: FixContext) -> Iterator[Candidate]:
    cut, cause = context.write, context.fault.cause
    if not cut or not isinstance(cause, Cut) or not isinstance(cut.node, ast.Call):
        return
    is_checkpoint = cause.by is CutBy.CHECKPOINT
    name, value = ("use_reentrant", "False") if is_checkpoint else ("create_graph", "True")
    if given := keyword(cut.node, name):
        edit = cut.at(given.value).replace(value)
    elif not is_checkpoint and (implied := keyword(cut.node, "retain_graph")):
        edit = cut.at(implied).replace(f"{name}={value}")
    elif (called_name(cut.node) or "").startswith("checkpoint" if is_checkpoint else "grad"):
        edit = cut.add_argument(f"{name}={value}")
    else:
        return
    yield _joining(context, action(Alteration.PASS_KEYWORD, f"{name}={value}"), edit)


def draw_with_graph(context: FixContext) -> Iterator[Candidate]:
    cut = context.write
    if cut and is_method_call(cut.node) and called_name(cut.node) == "sample":
        method = cut.at(cut.node.func)
        edit = method.replace(f"{method.text.removesuffix('sample')}rsample")
        yield _joining(context, action(Alteration.RSAMPLE), edit)


def pass_straight_through(context: FixContext) -> Iterator[Candidate]:
    """The operand is spelt three times, so an expression gets a variable first."""
    cut = context.write
    if not cut or not is_method_call(cut.node) or called_name(cut.node) not in _ROUNDING:
        return
    operand = cut.at(cut.node.args[0] if is_module_function(cut.node) else cut.node.func.value)
    name, edits = operand.text, []
    if not is_variable(operand.node):
        if "soft" in used_names(cut.scope) or not _runs_once(cut):
            return
        name, edits = "soft", [cut.statement.insert_before(f"soft = {operand.text}")]
    start, end = (offset - cut.offsets[0] for offset in operand.offsets)
    hard = f"{cut.text[:start]}{name}{cut.text[end:]}".replace(f"({name}).", f"{name}.", 1)
    code = f"{name} + ({hard} - {name}).detach()"
    is_whole = isinstance(cut.source.parent(cut.node), (ast.Assign, ast.Return))
    edits.append(cut.replace(code if is_whole else f"({code})"))
    does = action(Alteration.STRAIGHT_THROUGH, f"{called_name(cut.node)}")
    yield Candidate(does, edits, is_root_cause=True)


def _runs_once(part: SourceNode) -> bool:
    """Whether an expression is evaluated just once by its statement, and in that scope."""
    around = itertools.takewhile(
        lambda n: isinstance(n, ast.expr), part.source.ancestors(part.node)
    )
    return all(isinstance(n, (ast.Call, ast.Attribute, ast.BinOp, ast.UnaryOp)) for n in around)


def leave_no_grad(context: FixContext) -> Iterator[Candidate]:
    if not (switch := context.write):
        return
    owner = switch.statement
    if isinstance(owner.node, FUNCTIONS) and switch.node in owner.node.decorator_list:
        does = action(Alteration.DROP_NO_GRAD_DECORATOR, switch.text, owner.node.name)
        yield _joining(context, does, switch.remove_lines())
    elif isinstance(owner.node, ast.With) and len(owner.node.items) == 1:
        body = owner.node.body
        if body[0].lineno > owner.node.lineno:
            margin = owner.source.indentation(body[0].lineno)
            lines = owner.source.lines[switch.node.end_lineno : owner.node.end_lineno]
            code = "\n".join(line.removeprefix(margin) for line in lines)
            yield _joining(
                context, action(Alteration.LEAVE_NO_GRAD, switch.text), owner.rewrite(code)
            )


def turn_grad_mode_on(context: FixContext) -> Iterator[Candidate]:
    """Before the forward pass, since editing the switch would leave it off in this kernel."""
    cause, switch = context.fault.cause, context.write
    if not isinstance(cause, Cut) or not switch or not context.backwards:
        return
    top, place = context.backwards[0], None
    if top.source.key != switch.source.key and top.source.cell is not None:
        statements = (n for n in top.source.nodes if isinstance(n, ast.stmt))
        place = top.at(min(statements, key=top.source.span))
    elif forward := context.node_at(cause.resume_at):
        place = forward.statement
    if place:
        edit = place.insert_before("torch.set_grad_enabled(True)")
        yield _joining(context, action(Alteration.GRAD_MODE_ON), edit)


def new_gradient(context: FixContext) -> Iterator[Candidate]:
    """A hook that returns nothing acts only through its write, so it now returns the new value."""
    write = context.write
    target = write and written_expression(write.node)
    variable = target and underlying(target)
    if not write or not isinstance(variable, ast.Name):
        return
    does, scope = action(Remedy.NEW_GRADIENT), write.scope
    is_lambda = any(isinstance(node, ast.Lambda) for node in write.source.ancestors(write.node))
    returns = is_lambda or any(isinstance(node, ast.Return) for node in ast.walk(scope))
    ending = [] if returns else [write.at(scope.body[-1]).insert_after(f"return {variable.id}")]
    if edits := without_write(write, target):
        yield Candidate(does, [*edits, *ending], needs_reference=True)
    if not is_lambda:
        copy = write.statement.insert_before(f"{variable.id} = {variable.id}.clone()")
        yield Candidate(action(Remedy.COPY_GRADIENT), [copy, *ending], needs_reference=True)


def _is_wrapper(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and called_name(node) in _WRAPPERS and bool(node.args)


def _joining(context: FixContext, does: Action, edit: Replacement) -> Candidate:
    """Torch refuses to set `requires_grad` on a loss that has a graph, so that line goes too."""
    cause, edits = context.fault.cause, [edit]
    if isinstance(cause, Cut) and (forced := context.node_at(cause.forced_at)):
        statement = forced.statement
        is_flag = isinstance(statement.node, ast.Assign) and statement.node is forced.node
        if is_flag or called_name(statement.node) == "requires_grad_":
            edits.append(statement.remove())
    return Candidate(does, edits, is_root_cause=True)
