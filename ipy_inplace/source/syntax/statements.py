"""The statements of a cell or file, and which of them an edit has changed."""

from __future__ import annotations

import ast
import copy
import difflib
from collections.abc import Iterator
from typing import Any

from ipy_inplace.source.text import FUNCTIONS, Source

DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
"""The fields of a compound statement that hold other statements."""


def top_statements(source: Source) -> list[Any]:
    return source.plain.tree.body if source.plain.tree else []


def head(statement: ast.stmt) -> ast.stmt:
    """Return a copy of a compound statement without the statements in it."""
    bare = copy.copy(statement)
    vars(bare).update({part: [] for part in BLOCKS})
    return bare


def qualified_name(source: Source, node: ast.AST) -> list[str]:
    """Return the names of the classes and functions around a node, outermost first."""
    return [n.name for n in source.ancestors(node) if isinstance(n, DEFINITIONS)][::-1]


def changed_statements(old: Source, new: Source) -> Iterator[tuple[Any, Any]]:
    """Return the statements that differ, old and new, looking into functions, classes and blocks.

    One side is None for a statement that was added or removed. One that has a body comes only if it
    is new, or if more than its body has changed.
    """
    return _changed(top_statements(old), top_statements(new))


def _changed(
    old: list[ast.stmt], new: list[ast.stmt]
) -> Iterator[tuple[ast.stmt | None, ast.stmt | None]]:
    def key(statement: ast.stmt) -> str:
        return statement.name if isinstance(statement, DEFINITIONS) else ast.dump(statement)

    matcher = difflib.SequenceMatcher(None, [*map(key, old)], [*map(key, new)], autojunk=False)
    for _, start, end, new_start, new_end in matcher.get_opcodes():
        before, after = old[start:end], new[new_start:new_end]
        if len(before) != len(after):
            yield from ((statement, None) for statement in before)
            yield from ((None, statement) for statement in after)
            continue
        for first, second in zip(before, after, strict=True):
            is_block = hasattr(first, "body") and type(first) is type(second)
            if not is_block or ast.dump(head(first)) != ast.dump(head(second)):
                yield from [(first, second)] if ast.dump(first) != ast.dump(second) else []
            if is_block:
                for part in BLOCKS:
                    yield from _changed(getattr(first, part, []), getattr(second, part, []))


def head_lines(statement: ast.stmt) -> range:
    """Return the lines of a statement, less those of the statements in it."""
    is_simple = not any(hasattr(statement, part) for part in BLOCKS)
    parts = [statement] if is_simple else list(ast.walk(head(statement)))[1:]
    last = max([statement.lineno, *(getattr(part, "end_lineno", 0) for part in parts)])
    return range(statement.lineno, last + 1)
