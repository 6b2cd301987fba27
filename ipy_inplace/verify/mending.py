"""Judge a fix for a fault of the gradients themselves, which has no reference to equal."""

from __future__ import annotations

import torch

from ipy_inplace.core.causes import MissingPath
from ipy_inplace.core.judgement import Differences, Outcome
from ipy_inplace.verify.recording import Recording
from ipy_inplace.verify.runs import Reference
from ipy_inplace.verify.tolerance import all_close


def mending(reference: Reference, run: Recording) -> tuple[Outcome, Differences]:
    """Judge a run in which the checks have found nothing."""
    as_it_is, cause = reference.as_it_is or Recording(), reference.cause
    differences = _first_differences(as_it_is, run, reference.failing_call)
    was_looked_for = reference.shows_fault and run.backward_calls >= reference.failing_call
    if isinstance(cause, MissingPath):
        if not (_feeds_more(as_it_is, run) or differences.gained or differences.changed):
            return Outcome.STILL_CUT, differences
        return Outcome.MENDED if was_looked_for else Outcome.NO_REFERENCE, differences
    if not was_looked_for:
        return Outcome.STILL_CUT, differences
    if not cause.keeps_gradients:
        return Outcome.MENDED, Differences()
    is_alike = _have_same_values(as_it_is, run)
    return Outcome.MENDED_ALIKE if is_alike else Outcome.MENDED, differences


def _have_same_values(first: Recording, second: Recording) -> bool:
    def values(recording: Recording, calls: int) -> list[torch.Tensor]:
        gradients = (each.values for moment in recording.after_backward[:calls] for each in moment)
        return [*(loss for losses in recording.losses[:calls] for loss in losses), *gradients]

    calls = min(len(first.after_backward), len(second.after_backward))
    return calls > 0 and all_close(values(first, calls), values(second, calls))


def _first_differences(as_written: Recording, run: Recording, failing_call: int) -> Differences:
    """Return what the edit changes.

    Values count only up to the backward call that shows the fault, after which the weights part.
    """
    before, after = (_gradients(recording) for recording in (as_written, run))
    calls = max(failing_call - (run.backward_calls - len(run.losses)), 1)
    first, second = (_gradients(recording, calls) for recording in (as_written, run))
    changed = (n for n in first if n in second and not all_close([first[n]], [second[n]]))
    both = zip(as_written.losses[:1], run.losses[:1], run.labels, strict=False)
    return Differences(
        losses=tuple(label for ours, theirs, label in both if not all_close(ours, theirs)),
        lost=tuple(name for name in before if name not in after),
        gained=tuple(name for name in after if name not in before),
        changed=tuple(changed),
    )


def _feeds_more(as_written: Recording, run: Recording) -> bool:
    """Whether more leaves get a gradient. They are counted, since some have no name."""
    before, after = (sum(map(len, each.after_backward[:1])) for each in (as_written, run))
    return after > before


def _gradients(recording: Recording, calls: int | None = None) -> dict[str, torch.Tensor]:
    return {
        name: gradient.values
        for moment in recording.after_backward[:calls]
        for gradient in moment
        if (name := recording.names.get(gradient.leaf))
    }
