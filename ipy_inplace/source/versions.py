"""The texts that one cell has had, and carrying an edit from one of them to another."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Sequence

from ipy_inplace.source.plain import split_lines
from ipy_inplace.source.syntax.statements import DEFINITIONS, top_statements
from ipy_inplace.source.text import Source

_ALIKE = 0.6


def is_same_cell(first: Source, second: Source) -> bool:
    """Whether two runs are of one cell. Where the front end sends no ids, the text has to tell."""
    return first.cell_id == second.cell_id and (bool(first.cell_id) or first.text == second.text)


def newest(cells: Sequence[Source], cell: Source) -> Source:
    """Return the run of this cell that is on screen."""
    return next((other for other in reversed(cells) if is_same_cell(other, cell)), cell)


def on_screen(cells: Sequence[Source]) -> list[Source]:
    """Return the runs that no later run has replaced."""
    latest = {(cell.cell_id, None if cell.cell_id else cell.text): cell for cell in cells}
    return sorted(latest.values(), key=lambda cell: cell.cell or 0)


def merged(original: str, edited: str, other: str) -> str | None:
    """Return `other` with the changes from `original` to `edited`; None if they conflict."""
    if other == original:
        return edited
    base, ours, theirs = (
        split_lines(text.rstrip("\n") + "\n") for text in (original, edited, other)
    )
    blocks = difflib.SequenceMatcher(None, base, theirs, autojunk=False).get_matching_blocks()
    changes = difflib.SequenceMatcher(None, base, ours, autojunk=False).get_opcodes()
    for tag, start, end, new_start, new_end in reversed(changes):
        if tag == "equal":
            continue
        # A new line belongs between its two neighbours.
        first, last = (start, end) if end > start else (max(start - 1, 0), min(end + 1, len(base)))
        block = next((b for b in blocks if b.a <= first and last <= b.a + b.size), None)
        if block is None:
            return None
        theirs[start - block.a + block.b : end - block.a + block.b] = ours[new_start:new_end]
    return "".join(theirs).rstrip("\n") + other[len(other.rstrip("\n")) :]


def likeness(first: Source, second: Source) -> float:
    """Return how alike two texts are, up to 1. It is 0 unless one may be an edit of the other."""
    matcher = difflib.SequenceMatcher(None, first.text.split(), second.text.split(), autojunk=False)
    ratio = matcher.ratio() if matcher.quick_ratio() >= _ALIKE else 0
    return ratio if ratio >= _ALIKE else 0


def with_definitions_of(cell: Source, other: Source) -> str:
    """Return the text of `cell`, with `other`'s version of each function and class that both
    define.
    """
    theirs = {s.name: s for s in top_statements(other) if isinstance(s, DEFINITIONS)}
    lines = list(cell.lines)
    for ours in reversed(top_statements(cell)):
        if isinstance(ours, DEFINITIONS) and ours.name in theirs:
            lines[_lines_of(ours)] = other.lines[_lines_of(theirs[ours.name])]
    return cell.text if lines == cell.lines else "\n".join(lines)


def _lines_of(definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> slice:
    first = min(part.lineno for part in (definition, *definition.decorator_list))
    return slice(first - 1, definition.end_lineno)
