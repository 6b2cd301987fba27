"""On which conditions it depends whether a piece of code runs."""

from __future__ import annotations

import ast

from ipy_inplace.source.syntax.statements import DEFINITIONS
from ipy_inplace.source.text import FUNCTIONS, Source

_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.match_case, ast.ExceptHandler)
_EXITS = (ast.Return, ast.Continue, ast.Break)

Condition = tuple[ast.AST, bool]
"""A branch and whether this is its first arm, or an earlier statement that may leave the block."""


def conditions_of(source: Source, node: ast.AST) -> set[Condition]:
    """Return the conditions, within its own function, under which a node runs."""
    found: set[Condition] = set()
    for outer in source.ancestors(node):
        if isinstance(node, ast.stmt):
            block = source.block(node)
            found.update((s, False) for s in block[: block.index(node)] if may_leave(s))
        if isinstance(outer, FUNCTIONS):
            break
        if isinstance(outer, ast.BoolOp) and node is not outer.values[0]:
            found.add((node, True))
        elif isinstance(outer, _BRANCHES) and node is not getattr(outer, "test", None):
            found.add(
                (outer, node in outer.body if isinstance(outer.body, list) else node is outer.body)
            )
        node = outer
    return found


def may_leave(statement: ast.stmt) -> bool:
    """Whether a compound statement holds a `return`, `continue` or `break`."""
    is_definition = isinstance(statement, DEFINITIONS)
    return not is_definition and any(isinstance(part, _EXITS) for part in ast.walk(statement))
