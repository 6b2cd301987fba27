"""Places in the user's code."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass


def source_label(cell: int | None, file: str | None, folders: int = 0) -> str:
    """`In[3]`, or a file's name with so many of its folders."""
    if cell is not None:
        return f"In[{cell}]"
    return "/".join(re.split(r"[\\/]", file or "?")[-1 - folders :])


@dataclass(frozen=True, kw_only=True)
class Frame:
    """A span of code. Lines count from 1 and columns, in characters, from 0, as in the editor."""

    cell: int | None = None
    file: str | None = None
    line: int
    code: str
    """The whole lines that the span touches, less `indent` leading characters on each."""
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    indent: int = 0
    function: str | None = None
    library: bool = False
    cell_id: str | None = None
    folders: int = 0
    """How many of the file's folders tell it from the user's other files of that name."""

    @property
    def source_label(self) -> str:
        return source_label(self.cell, self.file, self.folders)

    @property
    def label(self) -> str:
        return f"{self.source_label}:{self.line}"

    @property
    def place(self) -> tuple[int | None, str | None, int]:
        return self.cell, self.file, self.line

    def split(self) -> tuple[str, str, str]:
        """`code` before, within and after the span."""
        start = max(self.column - self.indent, 0)
        end = max(self.code.rfind("\n") + 1 + self.end_column - self.indent, start)
        return self.code[:start], self.code[start:end], self.code[end:]


@dataclass(frozen=True, kw_only=True)
class Site(Frame):
    """The innermost line of the user's own code at which something happened."""

    stack: tuple[Frame, ...] = ()
    """From the cell inwards, through this line and on into libraries."""

    @property
    def own_frames(self) -> list[Frame]:
        return [frame for frame in self.stack if not frame.library]

    @property
    def library_frames(self) -> list[Frame]:
        """The way from this line into library code."""
        return list(itertools.takewhile(lambda frame: frame.library, self.stack[::-1]))[::-1]
