"""Read the `%%gradcheck` line.

A cell magic that ran the cell itself would hide its error, its last expression and its line
numbers. So the line is only taken out of the cell, and the handler tracks the ordinary run.
"""

from __future__ import annotations

import itertools
import re

_LINE = re.compile(r"\s*%%gradcheck(\s+--strict)?\s*(#.*)?\s*")


def requested(cell: str) -> str | None:
    """Which check the cell magics at the top of a cell ask for: "check", "strict" or None."""
    lines = filter(str.strip, cell.splitlines())
    for line in itertools.takewhile(lambda line: line.lstrip().startswith("%%"), lines):
        if match := _LINE.fullmatch(line):
            return "strict" if match[1] else "check"
    return None


def without_gradcheck_line(lines: list[str]) -> list[str]:
    """An input transformer. With a bad flag or no body the line stays, and so gets its error."""
    if not lines or not _LINE.fullmatch(lines[0]):
        return lines
    rest = list(itertools.dropwhile(lambda line: not line.strip(), lines[1:]))
    if not rest:
        return lines
    if rest[0].lstrip().startswith("%%"):  # a cell magic has to be on the first line
        return rest
    return ["\n", *lines[1:]]


# The terminal then sees a cell magic, and waits for the rest of the cell.
without_gradcheck_line.has_side_effects = True  # type: ignore[attr-defined]
