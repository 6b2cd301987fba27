"""Turn a cell into plain Python in which every expression keeps its line and column."""

from __future__ import annotations

import ast
import re
import warnings
from dataclasses import dataclass, field

RUN_SCRIPT = "_ipy_inplace_run"
"""`%run ARGS` becomes a call of this name."""

_HEADER = re.compile(r"\s*%%(time|timeit|prun|capture|gradcheck)\b")
_TIMED = re.compile(r"(\s*)([\w.,\s]+=\s*)?(%(?:time|timeit|prun)(?:\s+-[\w-]+(?:\s+\d+)?)*\s)\s*")
_RUN = re.compile(r"(\s*)%run\s+(.*)")
_ESCAPED = re.compile(r"(\s*)(?:([\w.,\s]+)=\s*[!%]|[!?]|%(?!%)|[\w.*]+\?+\s*$)")
_PROMPT = re.compile(r"(>>>|\.\.\.)( |$)")


@dataclass
class PlainPython:
    lines: list[str]
    tree: ast.Module | None = None
    """None if the text is not Python."""
    headers: list[int] = field(default_factory=list)
    """The lines, from 1, of cell magics that merely wrap the cell."""
    timed: dict[int, int] = field(default_factory=dict)
    """For each `%time` line, the column at which its statement starts."""
    skipped: list[int] = field(default_factory=list)
    """Lines of shell commands and other magics, which became `pass`."""
    skipped_targets: set[str] = field(default_factory=set)
    """The names that those lines assign."""
    continued: set[int] = field(default_factory=set)
    """Lines that continue a skipped one after a backslash."""


def split_lines(text: str) -> list[str]:
    """Return lines with their endings. Unlike `str.splitlines`, break only where Python does."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def plain_python(text: str) -> PlainPython:
    plain = PlainPython([line.rstrip("\r\n") for line in split_lines(text.lstrip("\ufeff"))])
    lines = plain.lines
    for index, line in enumerate(lines):
        if _HEADER.match(line):
            plain.headers.append(index + 1)
            lines[index] = ""
        elif line.strip():
            if line.startswith(">>> "):
                lines[:] = ["    " + text[4:] if _PROMPT.match(text) else text for text in lines]
            break
    # Only the parser knows whether a leading % is a magic or continues an expression.
    while True:
        try:
            plain.tree = _parse(lines)
        except SyntaxError as error:
            if _mask(plain, error.lineno or 0):
                continue
        except (ValueError, RecursionError):
            pass
        return plain


def _parse(lines: list[str]) -> ast.Module:
    first = next((line for line in lines if line.strip() and line.lstrip()[0] != "#"), "")
    indented = first[:1] in (" ", "\t")  # IPython accepts a cell that is indented as a whole
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("\n".join(["if 1:", *lines] if indented else lines) + "\n")
    except SyntaxError as error:
        error.lineno = (error.lineno or 0) - indented
        raise
    if indented:
        ast.increment_lineno(tree, -1)
        tree.body[:1] = tree.body[0].body  # type: ignore[attr-defined]
    return tree


def _mask(plain: PlainPython, number: int) -> bool:
    """Replace IPython's syntax on a line by Python; False if there is none."""
    lines = plain.lines
    if not 1 <= number <= len(lines):
        return False
    line = lines[number - 1]
    if timed := _TIMED.match(line):
        indent, target, magic = timed.groups("")
        filler = ("" if target else "pass;").ljust(len(magic))
        lines[number - 1] = indent + target + filler + line[timed.end(3) :]
        plain.timed[number] = timed.end()
    elif run := _RUN.match(line):
        lines[number - 1] = f"{run[1]}{RUN_SCRIPT}({run[2]!r})"
    elif escaped := _ESCAPED.match(line):
        lines[number - 1] = escaped[1] + "pass"
        plain.skipped.append(number)
        plain.skipped_targets.update(re.findall(r"\w+", escaped[2] or ""))
        while line.endswith("\\") and number < len(lines):
            line, lines[number] = lines[number], ""
            number += 1
            plain.continued.add(number)
    else:
        return False
    return True
