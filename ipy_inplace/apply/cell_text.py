"""Find the statements of a report in the cells as they are now, and make a cell to go on with."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from ipy_inplace.core.places import Site
from ipy_inplace.source.notebook import Notebook
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.syntax.statements import top_statements
from ipy_inplace.source.text import Source

_GUARD = """import ipy_inplace

if ipy_inplace.resumes("{}"):  # not after a restart, so that Run All trains once
"""


def statements_of(cell: Source) -> list[Any]:
    """Return the top-level statements. Those under the guard of a cell to go on with count too."""
    return [part for each in top_statements(cell) for part in _unguarded(each)]


def _unguarded(statement: ast.stmt) -> list[ast.stmt]:
    is_guard = isinstance(statement, ast.If) and called_name(statement.test) == "resumes"
    return statement.body if is_guard else [statement]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class LineMap:
    """Leads from a line of a report to the top-level statements that stand there now."""

    before: Notebook
    after: Notebook
    """With the fix's text."""

    def under(self, sites: Iterable[Site | None]) -> list[ast.stmt]:
        """Return the statements under which the sites' lines ran."""
        tops = (next(iter(site.own_frames), site) for site in sites if site)
        return [found for top in tops for found in self.on(top.cell, top.line)]

    def on(self, number: int | None, old_line: int) -> list[ast.stmt]:
        if (run := self.before.run(number)) is None:
            return []
        cell = self.after.newest(run)
        moved = Source(run.text).edited(cell.text).original_lines
        line = max((new for new, old in moved.items() if old <= old_line), default=1)
        exact = moved.get(line) == old_line
        # A line that the fix has replaced lies just after the last one that it kept.
        found = (s for s in statements_of(cell) if s.end_lineno >= line + (not exact))
        sharing = list(found)[: None if exact else 1]
        return [s for s in sharing if s.lineno <= line] or sharing[:1]


def code_without(
    cell: Source, skipped: Container[ast.stmt], edits: Iterable[Replacement] = ()
) -> str:
    """Return a cell's code with the edits, less its cell magics and the skipped statements."""
    changes = {edit[1:] for edit in edits if edit.source is cell}
    body = statements_of(cell)
    # Such an import is in force already, and may not stand under the guard.
    dropped = [s for s in body if s in skipped or getattr(s, "module", None) == "__future__"]
    for statement in dropped:
        first = min(part.lineno for part in (statement, *getattr(statement, "decorator_list", ())))
        sharing = [s for s in body if s.lineno <= statement.end_lineno and first <= s.end_lineno]
        if all(each in dropped for each in sharing):
            end = cell.offset((sharing[-1].end_lineno + 1, 0))
            changes.add((cell.offset((min(first, sharing[0].lineno), 0)), end, ""))
        else:
            changes.add(SourceNode(cell, statement).replace("pass")[1:])
    text = cell.text
    for start, end, rest in sorted(changes, reverse=True):
        text = text[:start] + rest + text[end:]
    return _without_guard(text[len(_magics(cell)) :]).strip("\r\n")


def cell_to_go_on(parts: Iterable[str], failing: Source) -> str:
    """Join pieces of code into a cell that runs only in the place of the failing one."""
    code = _shifted("\n\n".join(filter(None, parts)), lambda line: "    " + line)
    return _magics(failing) + _GUARD.format(failing.label) + code


def _magics(cell: Source) -> str:
    return cell.text[: cell.offset((cell.plain.headers[-1] + 1, 0))] if cell.plain.headers else ""


def _without_guard(code: str) -> str:
    guard = re.match(re.escape(_GUARD).replace(r"\{\}", ".*"), code)
    if guard is None:
        return code
    shifted = _shifted(code, lambda line: line.removeprefix("    "))
    return shifted[guard.end() :]


def _shifted(code: str, shift: Callable[[str], str]) -> str:
    """Change the indentation of every line but those inside a string."""
    source = Source(code)
    strings: list[Any] = [n for n in source.nodes if isinstance(n, (ast.Constant, ast.JoinedStr))]
    inside = {line for node in strings for line in range(node.lineno + 1, node.end_lineno + 1)}
    lines = [s if n in inside or not s.strip() else shift(s) for n, s in enumerate(source.lines, 1)]
    return "\n".join(lines)
