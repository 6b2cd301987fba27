"""Measure what joining a cut graph changes. The gradients are meant to differ."""

from __future__ import annotations

import torch

from ipy_inplace.core.judgement import Differences
from ipy_inplace.verify.recording import Recording
from ipy_inplace.verify.tolerance import all_close


def first_differences(as_written: Recording, run: Recording) -> Differences:
    """Return what joining changes.

    Values count in the first backward only, before the weights part.
    """
    before, after = (_gradients(recording) for recording in (as_written, run))
    first, second = (_gradients(recording, 1) for recording in (as_written, run))
    changed = (n for n in first if n in second and not all_close([first[n]], [second[n]]))
    both = zip(as_written.losses[:1], run.losses[:1], run.labels, strict=False)
    return Differences(
        losses=tuple(label for ours, theirs, label in both if not all_close(ours, theirs)),
        lost=tuple(name for name in before if name not in after),
        gained=tuple(name for name in after if name not in before),
        changed=tuple(changed),
    )


def gains_gradients(as_written: Recording, run: Recording) -> bool:
    """Whether more leaves get a gradient. They are counted too, since some have no name."""
    before, after = (sum(map(len, each.after_backward[:1])) for each in (as_written, run))
    return after > before or bool(first_differences(as_written, run).gained)


def _gradients(recording: Recording, calls: int | None = None) -> dict[str, torch.Tensor]:
    return {
        name: gradient.values
        for moment in recording.after_backward[:calls]
        for gradient in moment
        if (name := recording.names.get(gradient.leaf))
    }
