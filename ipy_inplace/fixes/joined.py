"""Measure what joining a cut graph changes. The gradients are meant to differ."""

from __future__ import annotations

import torch

from ipy_inplace.fixes import compare
from ipy_inplace.fixes.recording import Recording
from ipy_inplace.records import Differences

_UNNAMED = "an unnamed tensor"


def first_differences(as_written: Recording, run: Recording) -> Differences:
    """Values are compared in the first backward only, since later ones start from other weights."""
    before, after = (_gradients(recording) for recording in (as_written, run))
    first, second = (_gradients(recording, 1) for recording in (as_written, run))
    changed = (n for n in first if n in second and not compare.all_close([first[n]], [second[n]]))
    both = zip(as_written.losses[:1], run.losses[:1], run.labels, strict=False)
    return Differences(
        losses=tuple(label for ours, theirs, label in both if not compare.all_close(ours, theirs)),
        lost=tuple(name for name in before if name not in after and name != _UNNAMED),
        gained=tuple(name for name in after if name not in before),
        changed=tuple(name for name in changed if name != _UNNAMED),
    )


def _gradients(recording: Recording, calls: int | None = None) -> dict[str, torch.Tensor]:
    return {
        recording.names.get(gradient.leaf, _UNNAMED): gradient.values
        for moment in recording.after_backward[:calls]
        for gradient in moment
    }
