"""Whether another line could have made the original write, where a re-run had other values."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from ipy_inplace.core.places import Frame
from ipy_inplace.core.records import Finding
from ipy_inplace.observe.progress import Coverage
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import last_name
from ipy_inplace.source.syntax.writes import variable_text, written_expression
from ipy_inplace.source.text import FUNCTIONS, Source

_BRANCHES = (ast.If, ast.IfExp, ast.Match, ast.BoolOp, ast.ExceptHandler)


def has_rival(finding: Finding, producer: str, coverage: Coverage, sources: SourceIndex) -> bool:
    """The write was a matter of choice, and another choice leads to a write that did not run.

    A write that autograd recorded is the message's `producer`, which tells `*=` from `-=`.
    """
    written = finding.written
    node = written and sources.node(written)
    if not written or not node:
        return False
    source = sources.source_of(written)
    statement = source.statement(node)
    is_recorded = (finding.write_operation or "?").replace("_", "") in producer.lower()

    def is_rival(where: Source, other: Any) -> bool:
        is_alike = not is_recorded or _operation(other) == _operation(statement)
        return is_alike and (where.key, other.lineno) not in coverage.ran

    if _is_conditional(source, node):
        variable = variable_text(written_expression(statement))
        choice = next(n for n in source.ancestors(node) if isinstance(n, _BRANCHES))
        for other, target in _writes(source.scope(node)):
            is_apart = _is_conditional(source, other) and other not in source.block(statement)
            is_near = variable == target or choice in source.ancestors(other)
            if is_apart and is_near and is_rival(source, other):
                return True
    certain = {frame.place for frame in finding.needed.stack} if finding.needed else set()
    calls = [f for f in written.own_frames if _is_chosen(f, sources, f.place in certain)]
    if not calls:
        return False
    everything = [sources.bound(each) for each in (*sources.cells, *sources.users_files())]
    alternatives = set().union(*(_alternatives(call, sources, everything) for call in calls))
    return any(
        is_rival(where, other)
        for where in everything
        for function in where.nodes
        if isinstance(function, FUNCTIONS) and function is not source.scope(node)
        if function.name in alternatives
        for other, target in _writes(function)
        if target in [argument.arg for argument in function.args.args]
    )


def _writes(scope: ast.AST) -> Iterator[tuple[Any, str | None]]:
    """The statements that write in place, each with the variable that it writes to."""
    for node in ast.walk(scope):
        target = written_expression(node) if isinstance(node, ast.stmt) else None
        if target is None and isinstance(node, ast.Return):
            target = written_expression(node.value)
        is_rebinding = isinstance(node, ast.Assign) and isinstance(target, ast.Attribute)
        if target is not None and not is_rebinding:
            yield node, variable_text(target)


def _is_conditional(source: Source, node: ast.AST) -> bool:
    return any(isinstance(outer, _BRANCHES) for outer in source.ancestors(node))


def _is_chosen(frame: Frame, sources: SourceIndex, is_reached: bool) -> bool:
    """Whether a call stands in a branch, or calls whatever a variable or a table holds."""
    call = sources.node(frame)
    if not isinstance(call, ast.Call) or written_expression(call):
        return False
    source = sources.source_of(frame)
    if _is_conditional(source, call) and not is_reached:
        return True
    if isinstance(call.func, ast.Name):
        stores = (n for n in ast.walk(source.scope(call)) if isinstance(n, ast.Name))
        return any(n.id == call.func.id and isinstance(n.ctx, ast.Store) for n in stores)
    return not isinstance(call.func, ast.Attribute)


def _alternatives(frame: Frame, sources: SourceIndex, everything: list[Source]) -> set[str | None]:
    """The names of the functions that could have run in place of a chosen call."""
    source, call = sources.source_of(frame), sources.node(frame)
    calls = [node for node in ast.walk(source.scope(call)) if isinstance(node, ast.Call)]
    found = {last_name(other.func) for other in calls if _is_conditional(source, other)}
    if not isinstance(call.func, ast.Attribute):  # any function that is handed around, or a layer
        for where in everything:
            called = {node.func for node in where.nodes if isinstance(node, ast.Call)}
            found.update(last_name(node) for node in where.nodes if node not in called)
    return found | {"__call__", "forward"}


def _operation(statement: Any) -> str | None:
    """`mul` for both `x *= y` and `x.mul_(y)`."""
    if isinstance(statement, ast.AugAssign):
        return type(statement.op).__name__.lower()[:3]
    function = getattr(getattr(statement, "value", None), "func", None)
    return getattr(function, "attr", "")[:3] or None
