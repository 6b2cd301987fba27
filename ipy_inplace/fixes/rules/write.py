"""Rules that change the write, so that it leaves the old tensor alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from ipy_inplace.checks.tools.grad_mode import block_around
from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.diagnosis.causes import in_place_layer
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.source.syntax.calls import called_name, is_module_function, keyword
from ipy_inplace.source.syntax.editing import Replacement, SourceNode, is_read_later
from ipy_inplace.source.syntax.variables import assigned_text, is_variable, parameter_names
from ipy_inplace.source.syntax.writes import (
    is_in_place_call,
    operator_symbol,
    underlying,
    variable_text,
    written_expression,
)
from ipy_inplace.torch_api.operations import BUFFER_BROADCAST

_FRESH = {
    "zero_": "torch.zeros_like({0})",
    "fill_": "torch.full_like({0}, {1})",
    "copy_": "{2}.clone()",
    "normal_": "torch.randn_like({0})",
    "uniform_": "torch.rand_like({0})",
}
_NO_BROADCAST = "broadcast_buffers=False"
_ADDITIVE = (ast.Add, ast.Sub)


def out_of_place(context: FixContext) -> Iterator[Candidate]:
    write = context.write
    target = write and written_expression(write.node)
    replacements = write and target and without_write(write, target)
    if not (write and replacements):
        return
    variable = variable_text(target) or ""
    does = action(Remedy.OUT_OF_PLACE)
    if variable in parameter_names(write.scope) and _is_called_for_effect(context, write):
        return
    if not context.fault.cause.spoils_save:
        # No reference would show that the write has been lost, so the new value must be used.
        is_used = (
            write.statement.node is not write.node and called_name(write.statement.node) is None
        )
        if is_used or is_read_later(write, variable) or "." in variable:
            yield Candidate(does, replacements)
    elif _leaks_by_accident(context, write, target):
        yield Candidate(action(Alteration.END_ALIAS, variable), replacements, is_root_cause=True)
    elif not _is_for_caller(write, variable):
        yield Candidate(does, replacements, needs_reference=_may_be_lost(write, variable))


def _is_for_caller(write: SourceNode, variable: str) -> bool:
    """A function writes to its argument, and does nothing more with it."""
    return _may_be_lost(write, variable) and variable in parameter_names(write.scope)


def _is_called_for_effect(context: FixContext, write: SourceNode) -> bool:
    """Whether some caller of the function drops its result, and so counts on the write."""
    name = getattr(write.scope, "name", None)
    return any(called_name(located.node) == name for located in context.everywhere(ast.Expr))


def _may_be_lost(write: SourceNode, variable: str) -> bool:
    """A new tensor under a local name that nothing reads, as with a loop variable."""
    is_statement = isinstance(write.statement.node, (ast.Expr, ast.AugAssign))
    is_statement |= write.statement.node is write.node
    is_plain = is_statement and variable.isidentifier()
    return is_plain and not is_read_later(write, variable)


def without_write(write: SourceNode, target: Any) -> list[Replacement] | None:
    node, statement = write.node, write.statement
    if isinstance(node, ast.AugAssign):
        # `levels[i] += x` may update an item of a list; a slice is always part of a tensor.
        if any(isinstance(part, ast.Slice) for part in ast.walk(target)):
            return None
        symbol = operator_symbol(node)
        value, name = write.at(node.value), write.at(target).text
        binds_tighter = isinstance(node.value, ast.BinOp) and (
            isinstance(node.value.op, ast.Pow)
            or (isinstance(node.op, _ADDITIVE) and isinstance(node.value.op, (ast.Mult, ast.Div)))
        )
        operand = value.text if binds_tighter and "\n" not in value.text else value.operand
        return [write.replace(f"{name} = {name} {symbol} {operand}")]
    if isinstance(node, ast.Assign):
        is_mask = isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Compare)
        if not (is_mask and isinstance(node.value, (ast.Constant, ast.UnaryOp))):
            return None
        name, mask, fill = (write.at(n).text for n in (target.value, target.slice, node.value))
        return [write.replace(f"{name} = {name}.masked_fill({mask}, {fill})")]
    if not isinstance(node, ast.Call):
        return None
    if argument := keyword(node, "out") or keyword(node, "inplace"):
        replacements = [write.remove_argument(argument)]
    else:
        chain = _in_place_chain(write)
        if not chain or not all(_has_plain_form(call) for call in chain):
            return None
        ends = [write.at(call.func).offsets[1] for call in chain]
        replacements = [Replacement(write.source, end - 1, end, "") for end in ends]
        node, target = chain[0], written_expression(chain[-1])
    if isinstance(write.source.parent(node), ast.Expr):
        if underlying(target) is not target or not is_variable(target):
            return None
        replacements.append(statement.prefix(f"{write.at(target).text} = "))
    return replacements


def _has_plain_form(call: Any) -> bool:
    owners = (torch, torch.nn.functional) if is_module_function(call) else (torch.Tensor,)
    return any(hasattr(owner, call.func.attr[:-1]) for owner in owners)


def _in_place_chain(write: SourceNode) -> list[ast.Call]:
    """All of `x.neg_().add_(1)`, outermost call first."""
    call = write.node
    for outer in write.source.ancestors(call):
        if is_in_place_call(outer) and outer.func.value is call:
            call = outer
    chain = []
    while is_in_place_call(call):
        chain.append(call)
        call = call.func.value
    return chain


def _leaks_by_accident(context: FixContext, write: SourceNode, target: Any) -> bool:
    """Whether the author took the tensor for a copy: arithmetic whose result is used by name."""
    statement = write.statement.node
    if called_name(target) == "detach":
        return isinstance(statement, (ast.Assign, ast.Return))
    if not (isinstance(write.node, ast.AugAssign) and isinstance(target, ast.Name)):
        return False
    # Under `no_grad`, a write is the usual way to update state on purpose.
    written = context.fault.finding.written
    if not is_read_later(write, target.id) or (written and block_around(context.sources, written)):
        return False
    aliases = [link for link in context.fault.finding.links if link.name == target.id]
    if aliases:
        alias = context.node_at(aliases[-1].site)
        return bool(alias and isinstance(alias.node, ast.Name)) or aliases[-1].operation == "detach"
    callers = context.writes[:-1]
    result_is_used = bool(callers) and not isinstance(
        callers[-1].source.parent(callers[-1].node), ast.Expr
    )
    return result_is_used and target.id in parameter_names(write.scope)


def fresh_tensor(context: FixContext) -> Iterator[Candidate]:
    write = context.write
    if not (write and is_in_place_call(write.node) and called_name(write.node) in _FRESH):
        return
    call, method = write.node, write.node.func.attr
    target = call.func.value
    if write.source.parent(call) is not write.statement.node or underlying(target) is not target:
        return
    if len(call.args) != (method in ("fill_", "copy_")) or call.keywords:
        return
    name, value = write.at(target).text, write.at(call.args[0] if call.args else target)
    fresh = _FRESH[method].format(name, value.text, value.operand)
    does = action(Remedy.FRESH_TENSOR, name)
    edit = write.replace(f"{name} = {fresh}")
    if not _is_for_caller(write, name):
        yield Candidate(does, [edit], needs_reference=_may_be_lost(write, name))


def clone_before_write(context: FixContext) -> Iterator[Candidate]:
    write = context.write
    target = write and written_expression(write.node)
    if not (write and target and is_variable(variable := underlying(target))):
        return
    # In `outputs[0][:, 1] = x`, the tensor may be `outputs` or `outputs[0]`.
    inner = target.value if isinstance(target, ast.Subscript) else variable
    for node in dict.fromkeys([variable, inner] if is_variable(inner) else [variable]):
        name = write.at(node).text
        if name in parameter_names(write.scope) and _is_called_for_effect(context, write):
            continue
        has_reference = context.fault.cause.spoils_save
        if is_read_later(write, name) or (has_reference and not _is_for_caller(write, name)):
            copy = write.statement.insert_before(f"{name} = {name}.clone()")
            does = action(Remedy.COPY_BEFORE_WRITE, name)
            yield Candidate(does, [copy], needs_reference=_may_be_lost(write, name))


def clone_argument_of_write(context: FixContext) -> Iterator[Candidate]:
    """For a write inside something that is called: hand it a copy."""
    write = context.write
    if write and in_place_layer(context.fault.finding.written) and isinstance(write.node, ast.Call):
        # Later lines that read the variable count on the layer having changed it.
        for variable in (node for node in write.node.args[:1] if isinstance(node, ast.Name)):
            if is_read_later(write, name := variable.id):
                copy = write.statement.insert_before(f"{name} = {name}.clone()")
                yield Candidate(action(Remedy.COPY_BEFORE_LAYER, name), [copy])
    for located in context.writes[::-1]:
        is_used = not isinstance(located.source.parent(located.node), ast.Expr)
        if isinstance(located.node, ast.Call) and is_used and not is_in_place_call(located.node):
            for argument in filter(is_variable, located.node.args[:2]):
                copied = located.at(argument)
                yield Candidate(action(Remedy.PASS_COPY, copied.text), [copied.call("clone")])


def switch_off_inplace(context: FixContext) -> Iterator[Candidate]:
    """Where the layer was built, or where its flag was set."""
    layer = in_place_layer(context.fault.finding.written)
    if layer is None:
        return
    flags = [
        (located, flag) for located in context.everywhere(ast.Call) if (flag := _flag(located.node))
    ]
    built = [
        (located, flag) for located, flag in flags if _is_kind_of(called_name(located.node), layer)
    ]
    called = {called_name(located.node) for located in context.writes}
    for located, flag in sorted(built, key=lambda pair: _holder(pair[0]) not in called):
        does = action(Remedy.LAYER_WITHOUT_INPLACE, located.at(located.node.func).text)
        is_search = _holder(located) not in called and len(built) > 1
        yield Candidate(does, [located.remove_argument(flag)], rebuilds=True, is_search=is_search)
    for group in (built, flags):
        if len(group) > 1 or (group and not built):
            everywhere = [located.remove_argument(flag) for located, flag in group]
            does = action(Remedy.LAYERS_WITHOUT_INPLACE)
            yield Candidate(does, everywhere, rebuilds=True, is_search=True)
    for located in context.everywhere(ast.Assign):
        if getattr(located.node.targets[0], "attr", None) == "inplace" and _is_true(
            located.node.value
        ):
            switched = located.at(located.node.value).replace("False")
            yield Candidate(
                action(Remedy.LEAVE_INPLACE_OFF), [switched], rebuilds=True, is_search=True
            )
    # A library built it: switch the flag where the user calls the model.
    write = context.write
    if write and isinstance(write.node, ast.Call) and is_variable(write.node.func):
        loop = f"for layer in {write.at(write.node.func).text}.modules():"
        setting = f'{loop}\n    if hasattr(layer, "inplace"):\n        layer.inplace = False'
        loops = write.source.loops(write.node)
        first = write.at(loops[-1]) if loops else write.statement
        yield Candidate(action(Remedy.SWITCH_INPLACE_OFF), [first.insert_before(setting)])


def _holder(call: SourceNode) -> str:
    """The variable or attribute that a layer, or the container around it, is assigned to."""
    return (assigned_text(call.statement.node) or "").rpartition(".")[2]


def switch_off_broadcast(context: FixContext) -> Iterator[Candidate]:
    if context.fault.finding.write_operation != BUFFER_BROADCAST:
        return
    for located in context.everywhere(ast.Call):
        if called_name(located.node) in ("DistributedDataParallel", "DDP"):
            flag = keyword(located.node, "broadcast_buffers")
            yield Candidate(
                action(Alteration.NO_BROADCAST),
                [
                    located.at(flag.value).replace("False")
                    if flag
                    else located.add_argument(_NO_BROADCAST)
                ],
                rebuilds=True,
            )


def _is_kind_of(name: str | None, layer: str) -> bool:
    """`ReLU6`, for one, runs the `forward` of `Hardtanh`."""
    bases = getattr(getattr(torch.nn, name or "", None), "__mro__", ())
    return layer in (base.__name__ for base in bases)


def _flag(call: ast.Call) -> ast.AST | None:
    if (flag := keyword(call, "inplace")) and getattr(flag.value, "value", True) is not False:
        return flag
    is_layer = hasattr(torch.nn, called_name(call) or "") and "LU" in (called_name(call) or "")
    is_layer |= (called_name(call) or "").startswith("Dropout")
    return call.args[-1] if is_layer and call.args and _is_true(call.args[-1]) else None


def _is_true(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is True
