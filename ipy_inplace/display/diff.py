"""An edit as changed lines, for reading and for `git apply`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from ipy_inplace.report import Edit, unit_label

Span = tuple[int, int]


@dataclass(frozen=True)
class ChangedLine:
    sign: Literal["-", "+"]
    label: str
    """Where the change is in the original; empty after the first line of a change."""
    line: int
    text: str
    span: Span
    """The characters that differ from the line on the other side."""

    def split(self) -> tuple[str, str, str]:
        start, end = self.span
        return self.text[:start], self.text[start:end], self.text[end:]


def unified_diff(edit: Edit, path: str) -> str:
    """The diff that `git apply` takes in the folder that `path` is relative to."""
    # Git ends a name with spaces at a tab.
    name = path.replace("\\", "/") + "\t" * (" " in path)
    lines = difflib.unified_diff(
        _git_lines(edit.original), _git_lines(edit.source), f"a/{name}", f"b/{name}"
    )
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def changed_lines(edit: Edit) -> list[ChangedLine]:
    """The removed and added lines alone, less the indentation that they share."""
    old, new = editor_lines(edit.original), editor_lines(edit.source)
    changes = [
        (start + 1, old[start:end], new[new_start:new_end])
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(
            None, old, new, autojunk=False
        ).get_opcodes()
        if tag != "equal"
    ]
    unit = unit_label(edit.cell, edit.file)
    return [line for change in changes for line in _lines_of_change(unit, *change)]


def editor_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, does not break at form feeds and Unicode separators."""
    lines = re.split(r"\r\n|\r|\n", text)
    return lines if lines[-1] else lines[:-1]


def _git_lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _lines_of_change(
    unit: str, line: int, removed: list[str], added: list[str]
) -> Iterator[ChangedLine]:
    indents = [len(text) - len(text.lstrip()) for text in removed + added if text.strip()]
    indent = min(indents, default=0)
    removed, added = ([text[indent:] for text in side] for side in (removed, added))
    label = f"{unit}:{line}"
    sides: tuple[tuple[Literal["-", "+"], list[str], list[str]], ...]
    sides = (("-", removed, added), ("+", added, removed))
    for sign, side, other_side in sides:
        counterparts = other_side if len(side) == len(other_side) else []
        for text, other in zip_longest(side, counterparts):
            span = (0, 0) if other is None else _differing(text, other)
            yield ChangedLine(sign, label, line, text, span)
            label = ""


def _differing(text: str, other: str) -> Span:
    """The span between the words that both lines start and end with."""
    words, other_words = (re.findall(r"\w+|\W", line) for line in (text, other))
    head = _shared(words, other_words)
    tail = _shared(words[head:][::-1], other_words[head:][::-1])
    return len("".join(words[:head])), len("".join(words[: len(words) - tail]))


def _shared(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
