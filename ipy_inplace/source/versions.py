"""The texts that one cell has had, and carrying an edit from one of them to another."""

from __future__ import annotations

import ast
import difflib

from ipy_inplace.source.plain import split_lines
from ipy_inplace.source.syntax.statements import DEFINITIONS, top_statements
from ipy_inplace.source.syntax.variables import bound_names
from ipy_inplace.source.text import Source

_ALIKE = 0.6


def is_same_cell(first: Source, second: Source) -> bool:
    """Whether two runs are of one cell. Where one has no id, the text has to tell."""
    have_ids = first.cell_id and second.cell_id
    return first.cell_id == second.cell_id if have_ids else first.text == second.text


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


def is_edit_of(old: Source, new: Source) -> bool:
    """Whether `new` is a changed copy of all of `old`, and not just of some definitions in it."""
    ours, theirs = (set().union(*map(bound_names, top_statements(each))) for each in (old, new))
    has_definitions = any(isinstance(each, DEFINITIONS) for each in top_statements(new))
    return bool(likeness(old, new)) and not (has_definitions and theirs < ours)


def carried_over(old: Source, text: str, other: Source) -> str:
    """Return what `other`, a copy of `old` or of its definitions, is once `old` has this text."""
    return text if is_edit_of(old, other) else with_definitions_of(other, Source(text))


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
