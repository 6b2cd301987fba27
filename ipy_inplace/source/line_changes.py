"""Compare two texts line by line."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Sequence

Change = tuple[str, int, int, int, int]
"""As `SequenceMatcher.get_opcodes` gives it: a tag, and the range in each text."""

_MARGIN = 20


def line_changes(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Change]:
    """Compare only around the edits, since difflib takes seconds for a long, repetitive file."""
    head = max(0, shared_start(old, new) - _MARGIN)
    tail = max(0, shared_start(old[head:][::-1], new[head:][::-1]) - _MARGIN)
    old_end, new_end = len(old) - tail, len(new) - tail
    matcher = difflib.SequenceMatcher(None, old[head:old_end], new[head:new_end], autojunk=False)
    inner = [
        (tag, start + head, end + head, new_start + head, new_stop + head)
        for tag, start, end, new_start, new_stop in matcher.get_opcodes()
    ]
    return [("equal", 0, head, 0, head), *inner, ("equal", old_end, len(old), new_end, len(new))]


def shared_start(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
