"""The separate changes between two texts, and the text with only some of them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ipy_inplace.source.line_changes import line_changes
from ipy_inplace.source.plain import split_lines
from ipy_inplace.source.syntax.statements import head_lines
from ipy_inplace.source.text import Source

_NUMBER = re.compile(r"(?<![\w.])(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Hunk:
    """Lines of one text, counted from 0, and those that another has in their place."""

    old: Source
    new: Source
    removed: range
    added: range
    is_setting: bool
    """Only a number has changed."""

    @property
    def label(self) -> str:
        return f"{self.new.label}:{min(self.added.start + 1, len(self.new.lines))}"

    @property
    def statements(self) -> list[tuple[Source, ast.stmt]]:
        """Those that it touches, on either side."""
        return [
            (source, statement)
            for source, lines in ((self.old, self.removed), (self.new, self.added))
            for statement in source.statements
            if any(line - 1 in lines for line in head_lines(statement))
        ]


def hunks_between(old: Source, new: Source) -> list[Hunk]:
    """A changed number is a hunk of its own, also right beside another change."""
    shapes = ([_NUMBER.sub("0", line) for line in source.lines] for source in (old, new))
    found = []
    for tag, start, end, new_start, new_end in line_changes(*shapes):
        if tag != "equal":
            found.append(Hunk(old, new, range(start, end), range(new_start, new_end), False))
            continue
        pairs = zip(range(start, end), range(new_start, new_end), strict=True)
        changed = ((a, b) for a, b in pairs if old.lines[a] != new.lines[b])
        found += (Hunk(old, new, range(a, a + 1), range(b, b + 1), True) for a, b in changed)
    return found


def with_hunks(old: Source, hunks: Iterable[Hunk]) -> str:
    """Return a text with those of the hunks that are its own."""
    lines = _ended_lines(old)
    own = (hunk for hunk in hunks if hunk.old is old)
    for hunk in sorted(own, key=lambda hunk: (hunk.removed.start, hunk.removed.stop))[::-1]:
        added = _ended_lines(hunk.new)[hunk.added.start : hunk.added.stop]
        lines[hunk.removed.start : hunk.removed.stop] = added
    return "".join(lines).rstrip("\r\n") + old.text[len(old.text.rstrip("\r\n")) :]


def _ended_lines(source: Source) -> list[str]:
    return split_lines(source.text if source.text.endswith("\n") else source.text + "\n")
