"""Find out whether an edit takes the gradient from a parameter that an optimizer steps."""

from __future__ import annotations

from collections import Counter

from ipy_inplace.verify.recording import Recording
from ipy_inplace.verify.tolerance import largest

_FAINT = 1e-3
"""A gradient below this share of the largest one may be rounding, and is not missed."""
_CANCELLED = 1e-4


def starves(reference: Recording, run: Recording) -> bool:
    """Whether a parameter has next to no gradient in the later steps, where it had one."""
    had, has = _strengths(reference), _strengths(run)
    floor = _FAINT * max(had.values(), default=0)
    return any(size > floor and has.get(key, 0) < _CANCELLED * size for key, size in had.items())


def _strengths(recording: Recording) -> dict[object, float]:
    """Return the largest gradient of each parameter, by a key that is the same in another run."""
    found: dict[object, float] = {}
    alike: Counter[object] = Counter()
    for optimizer in recording.optimizers:
        alike[optimizer.shapes] += 1
        positions = {leaf: position for position, leaf in enumerate(optimizer.leaves)}
        # A cut between steps leaves the first as it was.
        for step in optimizer.steps[len(optimizer.steps) // 2 :]:
            for leaf, values in step:
                key = optimizer.shapes, alike[optimizer.shapes], positions.get(leaf)
                found[key] = max(largest(values), found.get(key, 0))
    return found
