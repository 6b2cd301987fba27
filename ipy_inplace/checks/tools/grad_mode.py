"""Find the line that turned grad mode off."""

from __future__ import annotations

import ast

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name, last_name
from ipy_inplace.source.text import FUNCTIONS

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


def block_around(sources: SourceIndex, site: Site) -> Site | None:
    """Return the innermost `with torch.no_grad()`, or decorator of that kind, that a line ran
    under.
    """
    for frame in site.own_frames[::-1]:
        node, source = sources.node(frame), sources.source_of(frame)
        for outer in source.ancestors(node) if node else ():
            is_function = isinstance(outer, FUNCTIONS)
            items = [item.context_expr for item in getattr(outer, "items", ())]
            for header in outer.decorator_list if is_function else items:
                if (called_name(header) or last_name(header)) in _SWITCHES:
                    return sources.site_of(source, header)
            if is_function:
                break
    return None


def is_for_good(sources: SourceIndex, switch: Site) -> bool:
    """Whether a switch is a statement of its own, which no block turns back."""
    node = sources.node(switch)
    return bool(node) and _turns_off(sources.source_of(switch).statement(node))


def left_off_by(sources: SourceIndex, needed: Site | None, in_functions: bool) -> Site | None:
    """For grad mode that is off now: the latest statement that does that, by the text alone."""
    top = needed.stack[0] if needed else None
    in_cells: list[Site] = []
    elsewhere: dict[object, Site] = {}
    for source in (*sources.users_files(), *sources.cells):
        has_one = "grad" in source.text
        for node in sorted(filter(_turns_off, source.nodes), key=source.span) if has_one else ():
            if source.cell is None or not isinstance(source.scope(node), ast.Module):
                elsewhere[source.key, node.lineno] = sources.site_of(source, node)
            elif not (top and top.cell == source.cell and node.lineno > top.line):
                in_cells.append(sources.site_of(source, node))
    if in_cells and (in_functions or not elsewhere):
        return in_cells[-1]
    return next(iter(elsewhere.values())) if in_functions and len(elsewhere) == 1 else None


def start_of_forward(operation: Site, backward: Site | None) -> Frame:
    """Return the statement, in the function that calls backward, that leads to an operation."""
    pairs = zip(operation.own_frames, backward.own_frames if backward else (), strict=False)
    return next((ours for ours, theirs in pairs if ours != theirs), operation.own_frames[0])


def _turns_off(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return False
    if called_name(call) == "__enter__":
        return called_name(getattr(call.func, "value", None)) in _SWITCHES
    values = [*call.args, *(keyword.value for keyword in call.keywords)]
    return called_name(call) == "set_grad_enabled" and [*map(ast.unparse, values)] != ["True"]
