"""Which variables a piece of code reads and binds."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from ipy_inplace.source.syntax.statements import DEFINITIONS, head, top_statements
from ipy_inplace.source.text import FUNCTIONS, LOOPS, Source

_NEW_OBJECTS = (ast.Call, ast.List, ast.Dict)
_OWN_SCOPES = (*DEFINITIONS, ast.Lambda, ast.comprehension)


def is_variable(node: ast.AST) -> bool:
    """Whether a node is a name, or a path of attributes and keys from one."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return isinstance(node, ast.Name)


def assigned_text(statement: ast.stmt | None) -> str | None:
    if isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
        return ast.unparse(statement.targets[0]).strip("()")
    return None


def outermost_variables(node: ast.AST) -> list[ast.AST]:
    """Return the variables that a piece of code mentions: `a.b[i]` and `i`, but not `a`."""
    parts = [part for part in ast.walk(node) if is_variable(part)]
    inner = {getattr(part, "value", None) for part in parts}
    return [part for part in parts if part not in inner]


def parameter_names(function: ast.AST) -> list[str]:
    """Return a function's positional parameters, or none for anything else."""
    is_function = isinstance(function, (*FUNCTIONS, ast.Lambda))
    return [a.arg for a in (*function.args.posonlyargs, *function.args.args)] if is_function else []  # type: ignore[attr-defined]


def reads(node: ast.AST) -> set[str]:
    """Return the variables that a piece of code reads, with attributes such as `self.h`."""
    parts = [part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute))]
    updated = {part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)}
    return {ast.unparse(p) for p in parts if isinstance(p.ctx, ast.Load) or p in updated}


def binds(node: ast.AST) -> set[str]:
    """Return the variables that it assigns, with attributes such as `self.h`."""
    parts = (part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute)))
    loops = (part for part in ast.walk(node) if isinstance(part, ast.comprehension))
    inner = {part for loop in loops for part in ast.walk(loop.target)}
    return {ast.unparse(p) for p in parts if isinstance(p.ctx, ast.Store) and p not in inner}


def _at_once(node: ast.AST, opaque: tuple[type, ...]) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, opaque):
        for child in ast.iter_child_nodes(node):
            yield from _at_once(child, opaque)


def bound_names(statement: ast.AST) -> set[str]:
    """Return the names that it binds in its own scope, by any means."""
    names = set()
    for node in _at_once(statement, _OWN_SCOPES):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias) and node.name != "*":
            names.add((node.asname or node.name).partition(".")[0])
    return names


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a function or module, without those of the definitions in it."""
    for child in ast.iter_child_nodes(scope):
        yield from _at_once(child, (*DEFINITIONS, ast.Lambda))


def assignments(scope: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
    """Yield each target in a scope, the value that it is taken from, and whether by a loop."""
    for node in own_nodes(scope):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from ((part, value, False) for part, value in _unpacked(target, node.value))
        elif isinstance(node, (ast.AnnAssign, ast.NamedExpr)) and node.value:
            yield node.target, node.value, False
        elif isinstance(node, (ast.For, ast.comprehension)):
            yield from ((part, value, True) for part, value in _unpacked(node.target, node.iter))


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield target, value
        return
    is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for position, part in enumerate(target.elts):
        yield from _unpacked(part, value.elts[position] if is_paired else value)  # type: ignore[attr-defined]


def deleted_names(statement: ast.AST) -> set[str]:
    names = (node for node in _at_once(statement, _OWN_SCOPES) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Del)}


def made_names(statement: ast.AST, in_loops: bool = False) -> set[str]:
    """Return the names that get a new object, as in `model = Net()` but not in `model =
    model.cuda()`.
    """
    names = set()
    for node in _at_once(statement, _OWN_SCOPES if in_loops else (*_OWN_SCOPES, *LOOPS)):
        is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign))
        if is_assignment and any(isinstance(part, _NEW_OBJECTS) for part in ast.walk(node)):
            names |= bound_names(node) - used_names(node)
    return names


def used_names(statement: ast.AST) -> set[str]:
    """Return the plain names that it reads, at once or in its functions."""
    nodes = list(ast.walk(statement))
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in updated}


def read_first(body: Iterable[ast.stmt]) -> set[str]:
    """Return the names that the statements read before they bind them."""
    inputs: set[str] = set()
    known: set[str] = set()
    for node in (node for statement in body for node in _at_once(statement, DEFINITIONS)):
        if isinstance(node, ast.stmt):
            own = head(node)
            inner = {
                n
                for c in ast.walk(own)
                if isinstance(c, ast.comprehension)
                for n in bound_names(c.target)
            }
            inputs |= used_names(own) - known - inner
            known |= bound_names(own)
    return inputs


def passed_on(statement: ast.AST) -> set[str]:
    """Return the names whose values it may keep: a base class or a hook, but not what is only
    called.
    """
    nodes = list(_at_once(statement, (*FUNCTIONS, ast.Lambda)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in called)
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


class Definitions:
    """Follows names into the functions and classes that they stand for."""

    def __init__(self, cells: Iterable[Source]) -> None:
        found = (s for cell in cells for s in top_statements(cell) if isinstance(s, DEFINITIONS))
        self._uses = {definition.name: _globals_of(definition) for definition in found}

    def reached(self, statement: ast.AST) -> set[str]:
        """Return the globals that running the statement may read.

        A definition runs none of its body.
        """
        if isinstance(statement, DEFINITIONS):
            return passed_on(statement)
        names, pending = set(), used_names(statement)
        while pending:
            names.add(name := pending.pop())
            pending |= self._uses.get(name, set()) - names
        return names


def _globals_of(node: ast.AST) -> set[str]:
    if isinstance(node, ast.ClassDef):
        return passed_on(node).union(*map(_globals_of, node.body))
    parts = list(ast.walk(node))
    local = {part.arg for part in parts if isinstance(part, ast.arg)}
    local.update(*map(bound_names, node.body if isinstance(node, FUNCTIONS) else ()))
    shared = {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    return used_names(node) - (local - shared)


def written_names(statement: ast.AST) -> set[str]:
    """Return the names whose objects it may change, as `x.add_(1)` and `x[0] = 1` do."""
    names = set()
    for node in _at_once(statement, DEFINITIONS):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            owner = getattr(node.value.func, "value", None)
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            owner = node
        else:
            continue
        while isinstance(owner, (ast.Attribute, ast.Subscript)):
            owner = owner.value
        names |= {owner.id} if isinstance(owner, ast.Name) else set()
    return names
