"""Pair the lines that IPython compiled with those of the cell in the editor."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from types import CodeType

from ipy_inplace.source.bytecode import twin_in
from ipy_inplace.source.text import FUNCTIONS, Source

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


def place_timed(
    code: CodeType,
    cells: Sequence[Source],
    outer: tuple[Source, int] | None,
    compiled: Callable[[Source], CodeType],
) -> tuple[Source, Placement] | None:
    """Locate code under `%time`.

    It all has one file name, so its caller or its `def` must tell. `cells` come newest first.
    """
    anonymous = code.co_name.startswith("<")
    if code.co_filename == "<magic-timeit>" or (anonymous and "." in code.co_qualname):
        return None
    if anonymous and outer and outer[1] in outer[0].plain.timed:
        source, line = outer
        start = source.plain.timed[line]
        return source, {1: (line, start, source.lines[line - 1][start:])}
    for cell in ([outer[0]] if outer else cells[:1]) if anonymous else cells:
        if "%%time" not in cell.text or not cell.plain.headers:
            continue
        # IPython drops leading blank lines, but `%%gradcheck` leaves one in its place.
        last = cell.plain.headers[-1]
        body = [last] if "%%gradcheck" in cell.lines[last - 1] else code_lines(cell)
        numbers = range(body[0], len(cell.lines) + 1) if body else range(0)
        kept = [n for n in numbers if n not in cell.plain.continued]
        placement = {i: (n, 0, cell.lines[n - 1]) for i, n in enumerate(kept, 1)}
        first = placement.get(code.co_firstlineno, (0,))[0]
        is_there = any(is_definition_at(node, code.co_name, first) for node in cell.nodes)
        if anonymous or (is_there and twin_in(compiled(cell), code)):
            return cell, placement
    return None


def is_definition_at(node: ast.AST, name: str, first_line: int) -> bool:
    return (
        isinstance(node, FUNCTIONS)
        and node.name == name
        and first_line == min(part.lineno for part in (node, *node.decorator_list))
    )
