"""Pair the lines that IPython compiled with those of the cell in the editor."""

from __future__ import annotations

import ast
import re

from ipy_inplace.source.text import Source

Placement = dict[int, tuple[int, int, str]]
"""For each line as it was compiled: the editor's line, the shift in columns, and the text."""


def code_lines(cell: Source) -> list[int]:
    left_out = {*cell.plain.headers, *cell.plain.continued}
    return [n for n, line in enumerate(cell.lines, 1) if line.strip() and n not in left_out]


def align(compiled: list[str], cell: Source) -> Placement | None:
    """Pair the lines that IPython compiled with those of `cell`, if that is their source."""
    lines = [(number, line) for number, line in enumerate(compiled, 1) if line.strip()]
    if not lines:
        return None
    number, first = lines[0]
    if len(lines) == 1 and first.startswith("get_ipython().run_cell_magic("):
        body = ast.literal_eval(ast.parse(first).body[0].value.args[2])  # type: ignore[attr-defined]
        wraps = cell.text.rstrip().endswith(body.rstrip()) and cell.plain.headers
        return {number: (cell.plain.headers[0], 0, first)} if wraps else None
    if any(line.strip() not in cell.text for _, line in lines if "get_ipython()" not in line):
        return None
    own = code_lines(cell)
    if len(own) != len(lines):
        return None
    placement = {}
    for (number, line), editor_line in zip(lines, own, strict=True):
        raw, plain = cell.lines[editor_line - 1], cell.plain.lines[editor_line - 1]
        if line.strip() == plain.strip():
            shift = len(plain.rstrip()) - len(line.rstrip())
        elif "get_ipython()" in line and raw != plain and _same_magic(raw, line):
            shift = 0
        else:
            return None
        placement[number] = editor_line, shift, line
    return placement


def _same_magic(raw: str, compiled: str) -> bool:
    return all(word in compiled for word in re.findall(r"[A-Za-z_]\w*", raw))
