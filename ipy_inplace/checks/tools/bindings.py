"""Find the line that made an object, also if it ran in a cell that was not watched."""

from __future__ import annotations

import ast
import itertools
import re
from typing import NamedTuple

from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.source.ownership import is_library
from ipy_inplace.source.syntax.variables import assignments, reads


class Binding(NamedTuple):
    position: tuple[int, int]
    """Among all runs of cells, and the line."""
    site: Site


def latest_binding(context: DiagnosisContext, path: str | None) -> Binding | None:
    """Return the last assignment in a cell to `a.b.c`, `a.b` or `a`, unless two could be it."""
    if path is None:
        return None
    holders = {path[: step.start()] for step in re.finditer(r"[.\[]|$", path)}
    for position, cell in reversed(list(enumerate(context.sources.cells))):
        if cell.plain.tree is None or min(holders, key=len) not in cell.text:
            continue
        # `model = model.to(device)` makes no new one.
        values = [
            value
            for target, value, _ in assignments(cell.plain.tree)
            if (name := ast.unparse(target)) in holders and not _is_method_of(name, value)
        ]
        if values:
            last = max(values, key=lambda value: value.lineno)
            is_conditional = not isinstance(cell.parent(cell.statement(last)), ast.Module)
            if not isinstance(last, ast.Call) or (is_conditional and len(values) > 1):
                return None
            return Binding((position, last.lineno), context.sources.site_of(cell, last))
    return None


def _is_method_of(name: str, value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and name in reads(value.func)


def site_beside(context: DiagnosisContext, stack: Stack, other: Stack | None) -> Site | None:
    """Return the user's line on the way to `stack` that stands nearest to the way to `other`.

    For a layer that `model = Net()` has made, that is this line rather than the one in `Net`.
    A bare call, such as `replace_head(model)`, keeps nothing itself, so the line is within it.
    """
    pairs = zip(stack.instructions, other.instructions if other else (), strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    sources, instructions = context.sources, stack.instructions
    own = [n for n, (code, _) in enumerate(instructions) if not is_library(code.co_filename)]
    first, *inner = [n for n in own if n >= shared] or [len(instructions)]
    site = sources.site(instructions[: first + 1], stack.cell)
    for end in inner:
        node = site and sources.node(site)
        is_bare = site and node and isinstance(sources.source_of(site).statement(node), ast.Expr)
        if not is_bare or instructions[end][0].co_name == "__init__":
            break
        site = sources.site(instructions[: end + 1], stack.cell)
    return site
