"""The few lines of the user's text that a report may carry. A key may stand in any other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ipy_inplace.core.places import Frame
from ipy_inplace.source.index import SourceIndex

_CONTEXT_LINES = 3


def excerpts(frames: Iterable[Frame], sources: SourceIndex) -> dict[str, dict[int, str]]:
    """Return the lines of the frames and those around them, by cell or file and by number.

    A line that has since been taken out of its cell is no such neighbour.
    """
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for frame in frames:
        source = sources.source_of(frame)
        on_screen = sources.notebook.newest(source)
        own = range(frame.line, frame.line + frame.code.count("\n") + 1)
        first = max(own.start - _CONTEXT_LINES, 1)
        for number, line in enumerate(source.lines[first - 1 : own[-1] + _CONTEXT_LINES], first):
            if number in own or on_screen.text == source.text or line in on_screen.lines:
                found[source.file or source.label][number] = line
    return dict(found)
