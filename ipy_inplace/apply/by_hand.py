"""Which cells to run again after an edit that is made by hand."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import PurePath

from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.core.records import Edit
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name, is_method_call
from ipy_inplace.source.syntax.statements import IMPORTS, top_statements
from ipy_inplace.source.syntax.variables import (
    Definitions,
    bound_names,
    made_names,
    passed_on,
    used_names,
)
from ipy_inplace.source.text import Source

# Any other use of a new model, such as saving it, is better not repeated.
_SETS_UP = re.compile(
    r"to|cuda|cpu|half|float|double|bfloat16|train|eval|apply|compile|append|add_\w+|load\w*"
    r"|register_\w+|\w*[^_]_"
)


def cells_to_rerun(
    edited: Collection[Source],
    edits: Sequence[Edit],
    graph: Sequence[Source],
    sources: SourceIndex,
    edits_setup: bool,
) -> list[Source]:
    """Return the edited cells, those that used the old code, and those of the graph."""
    cells = sources.notebook.cells
    if not cells:
        return []
    definitions, holdings = sources.notebook.definitions, Holdings(sources.namespace)
    chosen = {*graph, *(cell for cell in cells if any(e.cell == cell.cell for e in edits))}
    needed = _needed(cells, graph, definitions)
    # A call finds the new function by itself. An instance, or a hook, keeps the old one.
    renewed: set[str] = set()
    functions: set[str] = set()
    for version in edited:
        for statement in _edited_statements(version):
            is_called = isinstance(statement, ast.FunctionDef) and not edits_setup
            (functions if is_called else renewed).update(bound_names(statement))
    modules = {PurePath(version.file).stem for version in edited if version.file}
    # A cell that ran earlier may use what a later one has defined again since.
    for _ in cells:
        before = len(chosen), len(renewed)
        for cell in cells:
            body = top_statements(cell)
            stale = [s for s in body if definitions.reached(s) & renewed]
            stale += [s for s in body if passed_on(s) & functions]
            imports = [s for s in body if _imports_from(s, modules)]
            if any(bound_names(s) & needed.get(cell, set()) or _sets_up(s) for s in stale):
                chosen.add(cell)
            if any(isinstance(s, ast.ImportFrom) for s in imports):
                chosen.add(cell)
            if renewed:
                renewed.update(*map(bound_names, imports))
            if cell in chosen and cell is not cells[-1]:
                renewed.update(s.name for s in body if isinstance(s, ast.ClassDef))
                renewed.update(models_built_by([cell], holdings), *map(made_names, stale))
        if before == (len(chosen), len(renewed)):
            break
    return [cell for cell in cells if cell in chosen]


def _needed(
    cells: Sequence[Source], graph: Sequence[Source], definitions: Definitions
) -> dict[Source, set[str]]:
    """Return, for each cell, the names whose values go from it into the failed graph."""
    needed: dict[Source, set[str]] = {}
    wanted: set[str] = set()
    for cell in reversed(cells):
        for statement in reversed(top_statements(cell)):
            names = bound_names(statement)
            if cell in graph or names & wanted:
                needed.setdefault(cell, set()).update(names & wanted)
                is_block = hasattr(statement, "body")  # it mostly reads what it has bound itself
                reads = definitions.reached(statement) - (names if is_block else set())
                wanted = (wanted - names) | reads
    return needed


def _edited_statements(version: Source) -> Iterator[ast.stmt]:
    """Yield the top-level statements that an edit has changed, other than imports and loops."""
    if version.original:
        unchanged = {ast.dump(statement) for statement in top_statements(version.original)}
        found = (s for s in top_statements(version) if ast.dump(s) not in unchanged)
        yield from (s for s in found if not isinstance(s, (*IMPORTS, ast.For, ast.While)))


def _imports_from(statement: ast.stmt, modules: set[str]) -> bool:
    if not isinstance(statement, IMPORTS):
        return False
    paths = [getattr(statement, "module", None) or "", *(alias.name for alias in statement.names)]
    return any(part in modules for path in paths for part in path.split("."))


def _sets_up(statement: ast.stmt) -> bool:
    """Whether it is like `model.to(device)` or `model.head = layer`."""
    if isinstance(statement, ast.Assign):
        return isinstance(statement.targets[0], ast.Attribute)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return bool(_SETS_UP.fullmatch(called_name(statement) or "")) and is_method_call(
            statement.value
        )
    return isinstance(statement, (ast.For, ast.With)) and all(map(_sets_up, statement.body))


def models_built_by(cells: Iterable[Source], holdings: Holdings) -> list[str]:
    made = (made_names(statement) for cell in cells for statement in top_statements(cell))
    return list(dict.fromkeys(name for names in made for name in sorted(holdings.models(names))))


def makes_weights(cells: Iterable[Source], holdings: Holdings) -> bool:
    """Whether a new variable has weights that it was not given, as `Trainer(model)` is."""
    statements = (statement for cell in cells for statement in top_statements(cell))
    names = ((made_names(statement), used_names(statement)) for statement in statements)
    return any(holdings.weights(made) - holdings.weights(used) for made, used in names if made)
