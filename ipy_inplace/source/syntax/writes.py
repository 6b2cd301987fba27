"""Which statements write in place, and to which variable."""

from __future__ import annotations

import ast
from typing import Any

from ipy_inplace.source.syntax.calls import is_method_call, is_module_function
from ipy_inplace.source.syntax.variables import is_variable

BROADCASTS = frozenset({"broadcast_tensors", "meshgrid"})
"""These return an expanded view of each argument."""
VIEWS = BROADCASTS | frozenset(
    """__getitem__ T H mT mH real imag data adjoint as_strided as_subclass broadcast_to chunk
    contiguous detach diagonal dsplit expand expand_as flatten hsplit moveaxis movedim narrow
    permute ravel reshape reshape_as select split split_with_sizes squeeze swapaxes swapdims t
    tensor_split transpose unbind unflatten unfold unsqueeze view view_as view_as_complex
    view_as_real vsplit""".split()  # noqa: SIM905
)
"""These may return a tensor that shares the memory of their first argument."""


def is_in_place_call(node: Any) -> bool:
    name = node.func.attr if is_method_call(node) else ""
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def operator_symbol(update: ast.AugAssign) -> str:
    """Return `+` for `x += y`."""
    return ast.unparse(ast.AugAssign(ast.Name("x"), update.op, ast.Name("y"))).split()[1][:-1]


def underlying(node: Any) -> ast.AST:
    """Return the variable beneath indexing, views and in-place calls: `x` in `x[0].t().mul_(2)`."""
    while True:
        is_index = isinstance(node, ast.Subscript) and not _is_key(node.slice)
        if is_index or (isinstance(node, ast.Attribute) and node.attr in VIEWS):
            node = node.value
        elif is_method_call(node) and (node.func.attr in VIEWS or is_in_place_call(node)):
            if is_module_function(node) and not node.args:
                return node
            node = node.args[0] if is_module_function(node) else node.func.value
        else:
            return node


def _is_key(index: ast.AST) -> bool:
    return isinstance(index, ast.Constant) and isinstance(index.value, str)


def written_expression(node: ast.AST) -> ast.expr | None:
    """Return what an in-place statement or call writes to, or None if the text does not tell."""
    if isinstance(node, ast.Expr):
        node = node.value
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign):
        stores = [n for n in node.targets if isinstance(n, (ast.Subscript, ast.Attribute))]
        return stores[0] if stores else written_expression(node.value)
    if not isinstance(node, ast.Call):
        return None
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    if "out" in keywords:
        return keywords["out"]
    if is_in_place_call(node) and not is_module_function(node):
        return node.func.value  # type: ignore[attr-defined]
    writes_argument = is_in_place_call(node) or "inplace" in keywords
    return node.args[0] if writes_argument and node.args else None


def variable_text(node: Any) -> str | None:
    node = underlying(node)
    return ast.unparse(node) if is_variable(node) else None


def written_variable(node: ast.AST) -> str | None:
    target = written_expression(node)
    return variable_text(target) if target else None


def operands_of(node: ast.AST, with_receiver: bool) -> list[Any]:
    """Return the expressions that an operation is given."""
    if isinstance(node, ast.Call):
        parts = [*node.args, *(argument.value for argument in node.keywords)]
        if with_receiver and is_method_call(node) and not is_module_function(node):
            receiver = node.func.value  # type: ignore[attr-defined]
            if getattr(receiver, "id", None) != "self":
                parts.append(receiver)
    elif isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.Subscript):
        parts = [node.slice]
    elif isinstance(node, (ast.AugAssign, ast.Assign)):
        target = written_expression(node)
        parts = [node.value, *([target.slice] if isinstance(target, ast.Subscript) else [])]
    else:
        parts = []
    return [item for part in parts for item in getattr(part, "elts", [part])]


def stored_in(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Return `xs` and `x` for `xs.append(x)`, `xs += [x]` and `xs[key] = x`."""
    match node:
        case ast.Call(ast.Attribute(container, "append" | "appendleft" | "insert"), [*_, item]):
            return container, item
        case ast.AugAssign(container, ast.Add(), ast.List([item])):
            return container, item
        case ast.Assign([ast.Subscript(container)], item):
            return container, item
    return None
