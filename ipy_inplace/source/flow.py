"""Which globals the statements of a cell bind and use, and which of them an edit has changed."""

from __future__ import annotations

import ast
import copy
import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from ipy_inplace.source.text import FUNCTIONS, LOOPS, Source

DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_BLOCKS = ("body", "orelse", "finalbody")
_NEW_OBJECTS = (ast.Call, ast.List, ast.Dict)
_OWN_SCOPES = (*DEFINITIONS, ast.Lambda, ast.comprehension)


def statements(source: Source) -> list[Any]:
    return source.plain.tree.body if source.plain.tree else []


def _at_once(node: ast.AST, opaque: tuple[type, ...]) -> Iterator[Any]:
    yield node
    if not isinstance(node, opaque):
        for child in ast.iter_child_nodes(node):
            yield from _at_once(child, opaque)


def bound(statement: ast.AST) -> set[str]:
    names = set()
    for node in _at_once(statement, _OWN_SCOPES):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
    return names


def deleted(statement: ast.AST) -> set[str]:
    names = (node for node in _at_once(statement, _OWN_SCOPES) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Del)}


def made(statement: ast.AST, in_loops: bool = False) -> set[str]:
    """The names that get a new object, as in `model = Net()` but not in `model = model.cuda()`."""
    names = set()
    for node in _at_once(statement, _OWN_SCOPES if in_loops else (*_OWN_SCOPES, *LOOPS)):
        is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign))
        if is_assignment and any(isinstance(part, _NEW_OBJECTS) for part in ast.walk(node)):
            names |= bound(node) - used(node)
    return names


def used(statement: ast.AST) -> set[str]:
    """The names that it reads, at once or in its functions."""
    nodes = list(ast.walk(statement))
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in updated}


def read_first(body: Iterable[Any]) -> set[str]:
    """The names that the statements read before they bind them."""
    inputs: set[str] = set()
    known: set[str] = set()
    for node in (node for statement in body for node in _at_once(statement, DEFINITIONS)):
        if isinstance(node, ast.stmt):
            own = _bare(node) if hasattr(node, "body") else node
            inner = {
                n
                for c in ast.walk(own)
                if isinstance(c, ast.comprehension)
                for n in bound(c.target)
            }
            inputs |= used(own) - known - inner
            known |= bound(own)
    return inputs


def passed_on(statement: ast.AST) -> set[str]:
    """The names whose values it may keep: a base class or a hook, but not what is only called."""
    nodes = list(_at_once(statement, (*FUNCTIONS, ast.Lambda)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in called)
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


class Definitions:
    """Follows names into the functions and classes that they stand for."""

    def __init__(self, cells: Iterable[Source]) -> None:
        found = (s for cell in cells for s in statements(cell) if isinstance(s, DEFINITIONS))
        self._uses = {definition.name: _globals_of(definition) for definition in found}

    def reached(self, statement: ast.AST) -> set[str]:
        """The globals that running the statement may read. A definition runs none of its body."""
        if isinstance(statement, DEFINITIONS):
            return passed_on(statement)
        names, pending = set(), used(statement)
        while pending:
            names.add(name := pending.pop())
            pending |= self._uses.get(name, set()) - names
        return names


def _globals_of(node: ast.AST) -> set[str]:
    if isinstance(node, ast.ClassDef):
        return passed_on(node).union(*map(_globals_of, node.body))
    parts = list(ast.walk(node))
    local = {part.arg for part in parts if isinstance(part, ast.arg)}
    local.update(*map(bound, node.body if isinstance(node, FUNCTIONS) else ()))
    shared = {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    return used(node) - (local - shared)


def changed(old: Source, new: Source) -> Iterator[tuple[Any, Any]]:
    """The statements that differ, old and new, looking into functions, classes and blocks.

    One side is None for a statement that was added or removed. One that has a body comes
    only if it is new, or if more than its body has changed.
    """
    return _changed(statements(old), statements(new))


def _changed(old: list[Any], new: list[Any]) -> Iterator[tuple[Any, Any]]:
    def key(statement: Any) -> str:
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
            if not is_block or ast.dump(_bare(first)) != ast.dump(_bare(second)):
                yield from [(first, second)] if ast.dump(first) != ast.dump(second) else []
            if is_block:
                for part in _BLOCKS:
                    yield from _changed(getattr(first, part, []), getattr(second, part, []))


def _bare(statement: Any) -> Any:
    """Without the statements in it."""
    bare = copy.copy(statement)
    vars(bare).update({part: [] for part in _BLOCKS})
    return bare


def qualified_name(source: Source, node: ast.AST) -> list[str]:
    """The names of the classes and functions around a node, outermost first."""
    return [n.name for n in source.ancestors(node) if isinstance(n, DEFINITIONS)][::-1]
