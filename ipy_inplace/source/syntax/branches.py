"""On which conditions it depends whether a piece of code runs."""

from __future__ import annotations

import ast

from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.statements import DEFINITIONS
from ipy_inplace.source.text import FUNCTIONS, Source

_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.match_case, ast.ExceptHandler)
_LOOPS = (ast.For, ast.AsyncFor, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_EXITS = (ast.Return, ast.Continue, ast.Break)

Condition = tuple[ast.AST, bool]
"""A branch and whether this is its first arm, or an earlier statement that may leave the block."""


def conditions_of(source: Source, node: ast.AST) -> set[Condition]:
    """Return the conditions, within its own function, under which a node runs.

    A loop counts, since it may make no pass, and so does a block whose errors are caught.
    """
    found: set[Condition] = set()
    for outer in source.ancestors(node):
        if isinstance(node, ast.stmt):
            block = source.block(node)
            found.update((s, False) for s in block[: block.index(node)] if may_leave(s))
        if isinstance(outer, FUNCTIONS):
            break
        if isinstance(outer, ast.BoolOp) and node is not outer.values[0]:
            found.add((node, True))
        elif _guards(outer, node):
            body = getattr(outer, "body", node)
            found.add((outer, node in body if isinstance(body, list) else node is body))
        node = outer
    return found


def is_loop(condition: Condition) -> bool:
    return isinstance(condition[0], _LOOPS)


def _guards(outer: ast.AST, part: ast.AST) -> bool:
    if isinstance(outer, ast.With):
        return any(called_name(item.context_expr) == "suppress" for item in outer.items)
    if isinstance(outer, (ast.Try, ast.TryStar)):
        return bool(outer.handlers) and part not in outer.finalbody
    is_head = part is getattr(outer, "test", None) or part is getattr(outer, "iter", None)
    return isinstance(outer, (*_BRANCHES, *_LOOPS)) and not is_head


def may_leave(statement: ast.stmt) -> bool:
    """Whether a compound statement can skip the rest of its block."""
    if isinstance(statement, DEFINITIONS):
        return False
    exits = ast.Return if isinstance(statement, (ast.For, ast.While)) else _EXITS
    return any(isinstance(part, exits) for part in ast.walk(statement))
