"""Rules that change the write, so that it leaves the old tensor alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from ipy_inplace.diagnosis import names
from ipy_inplace.diagnosis.causes import in_place_layer
from ipy_inplace.fixes.editing import (
    Candidate,
    FixContext,
    Replacement,
    SourceNode,
    is_read_later,
    keyword,
    method_name,
)
from ipy_inplace.records import quoted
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
    target = write and names.written_expression(write.node)
    replacements = write and target and without_write(write, target)
    if not (write and replacements):
        return
    variable = names.variable_text(target) or ""
    title = "Make a new tensor instead of writing in place"
    if variable in _parameters(write) and _is_called_for_effect(context, write):
        return
    if context.fault.finding.kind not in ("saved", "silent"):
        # No reference would show that the write has been lost, so the new value must be used.
        is_used = (
            write.statement.node is not write.node and method_name(write.statement.node) is None
        )
        if is_used or is_read_later(write, variable) or "." in variable:
            yield Candidate(title, replacements)
    elif _leaks_by_accident(context, write, target):
        changes = (
            f"The write to {quoted(variable)} also changed the tensor that it came from, which "
            "other lines then read; they now see the unchanged values."
        )
        yield Candidate(title, replacements, changes, is_root_cause=True)
    elif not _is_for_caller(write, variable):
        yield Candidate(title, replacements, needs_reference=_may_be_lost(write, variable))


def _is_for_caller(write: SourceNode, variable: str) -> bool:
    """A function writes to its argument, and does nothing more with it."""
    return _may_be_lost(write, variable) and variable in _parameters(write)


def _is_called_for_effect(context: FixContext, write: SourceNode) -> bool:
    """Whether some caller of the function drops its result, and so counts on the write."""
    name = getattr(write.scope, "name", None)
    return any(method_name(spot.node) == name for spot in context.everywhere(ast.Expr))


def _may_be_lost(write: SourceNode, variable: str) -> bool:
    """A new tensor under a local name that nothing reads, as with a loop variable."""
    is_statement = isinstance(write.statement.node, (ast.Expr, ast.AugAssign))
    is_statement |= write.statement.node is write.node
    is_plain = is_statement and variable.isidentifier()
    return is_plain and not is_read_later(write, variable)


def _parameters(spot: SourceNode) -> list[str]:
    return [argument.arg for argument in getattr(getattr(spot.scope, "args", None), "args", ())]


def without_write(write: SourceNode, target: Any) -> list[Replacement] | None:
    node, statement = write.node, write.statement
    if isinstance(node, ast.AugAssign):
        # `levels[i] += x` may update an item of a list; a slice is always part of a tensor.
        if any(isinstance(part, ast.Slice) for part in ast.walk(target)):
            return None
        symbol = names.operator_symbol(node)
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
        replacements = [Replacement(write.unit, end - 1, end, "") for end in ends]
        node, target = chain[0], names.written_expression(chain[-1])
    if isinstance(write.unit.parent(node), ast.Expr):
        if names.underlying(target) is not target or not names.is_variable(target):
            return None
        replacements.append(statement.prefix(f"{write.at(target).text} = "))
    return replacements


def _has_plain_form(call: Any) -> bool:
    owners = (torch, torch.nn.functional) if names.is_module_function(call) else (torch.Tensor,)
    return any(hasattr(owner, call.func.attr[:-1]) for owner in owners)


def _in_place_chain(write: SourceNode) -> list[Any]:
    """All of `x.neg_().add_(1)`, outermost call first."""
    call = write.node
    for outer in write.unit.ancestors(call):
        if names.is_in_place_call(outer) and outer.func.value is call:
            call = outer
    chain = []
    while names.is_in_place_call(call):
        chain.append(call)
        call = call.func.value
    return chain


def _leaks_by_accident(context: FixContext, write: SourceNode, target: Any) -> bool:
    """Whether the author took the tensor for a copy: arithmetic whose result is used by name."""
    statement = write.statement.node
    if method_name(target) == "detach":
        return isinstance(statement, (ast.Assign, ast.Return))
    if not (isinstance(write.node, ast.AugAssign) and isinstance(target, ast.Name)):
        return False
    if not is_read_later(write, target.id):
        return False
    aliases = [link for link in context.fault.finding.links if link.name == target.id]
    if aliases:
        alias = context.spot(aliases[-1].site)
        return bool(alias and isinstance(alias.node, ast.Name)) or aliases[-1].operation == "detach"
    callers = context.writes[:-1]
    result_is_used = bool(callers) and not isinstance(
        callers[-1].unit.parent(callers[-1].node), ast.Expr
    )
    return result_is_used and target.id in _parameters(write)


def fresh_tensor(context: FixContext) -> Iterator[Candidate]:
    write = context.write
    if not (write and names.is_in_place_call(write.node) and method_name(write.node) in _FRESH):
        return
    call, method = write.node, write.node.func.attr
    target = call.func.value
    if (
        write.unit.parent(call) is not write.statement.node
        or names.underlying(target) is not target
    ):
        return
    if len(call.args) != (method in ("fill_", "copy_")) or call.keywords:
        return
    name, value = write.at(target).text, write.at(call.args[0] if call.args else target)
    fresh = _FRESH[method].format(name, value.text, value.operand)
    title = f"Make a fresh tensor instead of refilling {quoted(name)}"
    edit = write.replace(f"{name} = {fresh}")
    if not _is_for_caller(write, name):
        yield Candidate(title, [edit], needs_reference=_may_be_lost(write, name))


def clone_before_write(context: FixContext) -> Iterator[Candidate]:
    write = context.write
    target = write and names.written_expression(write.node)
    if not (write and target and names.is_variable(variable := names.underlying(target))):
        return
    # In `outputs[0][:, 1] = x`, the tensor may be `outputs` or `outputs[0]`.
    inner = target.value if isinstance(target, ast.Subscript) else variable
    for node in dict.fromkeys([variable, inner] if names.is_variable(inner) else [variable]):
        name = write.at(node).text
        if name in _parameters(write) and _is_called_for_effect(context, write):
            continue
        has_reference = context.fault.finding.kind in ("saved", "silent")
        if is_read_later(write, name) or (has_reference and not _is_for_caller(write, name)):
            copy = write.statement.insert_before(f"{name} = {name}.clone()")
            title = f"Copy {quoted(name)} before writing to it"
            yield Candidate(title, [copy], needs_reference=_may_be_lost(write, name))


def clone_argument_of_write(context: FixContext) -> Iterator[Candidate]:
    """For a write inside something that is called: hand it a copy."""
    write = context.write
    if write and in_place_layer(context.fault.finding.written) and isinstance(write.node, ast.Call):
        # Later lines that read the variable count on the layer having changed it.
        for variable in (node for node in write.node.args[:1] if isinstance(node, ast.Name)):
            if is_read_later(write, name := variable.id):
                copy = write.statement.insert_before(f"{name} = {name}.clone()")
                yield Candidate(f"Copy {quoted(name)} before the layer writes to it", [copy])
    for spot in context.writes[::-1]:
        is_used = not isinstance(spot.unit.parent(spot.node), ast.Expr)
        if isinstance(spot.node, ast.Call) and is_used and not names.is_in_place_call(spot.node):
            for argument in filter(names.is_variable, spot.node.args[:2]):
                copied = spot.at(argument)
                yield Candidate(f"Pass a copy of {quoted(copied.text)}", [copied.call("clone")])


def switch_off_inplace(context: FixContext) -> Iterator[Candidate]:
    """Where the layer was built, or where its flag was set."""
    layer = in_place_layer(context.fault.finding.written)
    if layer is None:
        return
    flags = [(spot, flag) for spot in context.everywhere(ast.Call) if (flag := _flag(spot.node))]
    built = [(spot, flag) for spot, flag in flags if _is_kind_of(method_name(spot.node), layer)]
    called = {method_name(spot.node) for spot in context.writes}
    for spot, flag in sorted(built, key=lambda pair: _holder(pair[0]) not in called):
        title = f"Build {quoted(spot.at(spot.node.func).text)} without `inplace=True`"
        is_search = _holder(spot) not in called and len(built) > 1
        yield Candidate(title, [spot.remove_argument(flag)], rebuilds=True, is_search=is_search)
    for group in (built, flags):
        if len(group) > 1 or (group and not built):
            everywhere = [spot.remove_argument(flag) for spot, flag in group]
            title = "Build the layers without `inplace=True`"
            yield Candidate(title, everywhere, rebuilds=True, is_search=True)
    for spot in context.everywhere(ast.Assign):
        if getattr(spot.node.targets[0], "attr", None) == "inplace" and _is_true(spot.node.value):
            switched = spot.at(spot.node.value).replace("False")
            yield Candidate("Leave `inplace` off", [switched], rebuilds=True, is_search=True)
    # A library built it: switch the flag where the user calls the model.
    write = context.write
    if write and isinstance(write.node, ast.Call) and names.is_variable(write.node.func):
        loop = f"for layer in {write.at(write.node.func).text}.modules():"
        setting = f'{loop}\n    if hasattr(layer, "inplace"):\n        layer.inplace = False'
        loops = write.unit.loops(write.node)
        first = write.at(loops[-1]) if loops else write.statement
        yield Candidate(
            "Switch `inplace` off in the model's layers", [first.insert_before(setting)]
        )


def _holder(call: SourceNode) -> str:
    """The variable or attribute that a layer, or the container around it, is assigned to."""
    return (names.assigned_text(call.statement.node) or "").rpartition(".")[2]


def switch_off_broadcast(context: FixContext) -> Iterator[Candidate]:
    if context.fault.finding.write_operation != BUFFER_BROADCAST:
        return
    for spot in context.everywhere(ast.Call):
        if method_name(spot.node) in ("DistributedDataParallel", "DDP"):
            flag = keyword(spot.node, "broadcast_buffers")
            yield Candidate(
                "Do not broadcast the buffers before each forward pass",
                [
                    spot.at(flag.value).replace("False")
                    if flag
                    else spot.add_argument(_NO_BROADCAST)
                ],
                "Each rank keeps its own buffers, such as the statistics of batch norm.",
                rebuilds=True,
            )


def _is_kind_of(name: str | None, layer: str) -> bool:
    """`ReLU6`, for one, runs the `forward` of `Hardtanh`."""
    bases = getattr(getattr(torch.nn, name or "", None), "__mro__", ())
    return layer in (base.__name__ for base in bases)


def _flag(call: ast.Call) -> Any:
    if (flag := keyword(call, "inplace")) and getattr(flag.value, "value", True) is not False:
        return flag
    is_layer = hasattr(torch.nn, method_name(call) or "") and "LU" in (method_name(call) or "")
    is_layer |= (method_name(call) or "").startswith("Dropout")
    return call.args[-1] if is_layer and call.args and _is_true(call.args[-1]) else None


def _is_true(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is True
