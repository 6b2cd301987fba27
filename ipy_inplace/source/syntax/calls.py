"""What a call is called, and what it is given."""

from __future__ import annotations

import ast
import re
from typing import Any

from ipy_inplace.source.text import names_a_module

_DRAW = re.compile(r"next|rand\w*|sample|choices?|uniform|multinomial|bernoulli")


def called_name(node: ast.AST | None) -> str | None:
    """Return `step` for `opt.step()`, as a statement or an expression, and `f` for `f()`."""
    call = node.value if isinstance(node, ast.Expr) else node
    return last_name(call.func) if isinstance(call, ast.Call) else None


def last_name(node: ast.AST | None) -> str | None:
    """Return `weight` for both `weight` and `layer.weight`."""
    return getattr(node, "attr", None) or getattr(node, "id", None)


def keyword(call: ast.AST | None, name: str) -> ast.keyword | None:
    return next((k for k in getattr(call, "keywords", ()) if k.arg == name), None)


def is_method_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)


def is_module_function(node: Any) -> bool:
    """Whether a call is like `th.relu_(x)` or `nn.init.zeros_(x)`, rather than `x.relu_()`."""
    owner = node.func
    while isinstance(owner, ast.Attribute):
        owner = owner.value
    return names_a_module(owner)


def is_draw(node: ast.AST) -> bool:
    """Whether a call is like `next(batches)` or `random.random()`."""
    return bool(_DRAW.fullmatch(called_name(node) or ""))
