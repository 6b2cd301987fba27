"""Compare a run with the reference. That it runs, or has the same loss, proves nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ipy_inplace.fixes.recording import Gradient, Recording
from ipy_inplace.records import Comparison, GradientError

_MOST_SWAPPED = 4
_RELATIVE = 1e-4
_RELATIVE_LOW_PRECISION = 1e-2


class _Pairs(NamedTuple):
    expected: Sequence[Gradient]
    found: Sequence[Gradient]


def forward_agrees(reference: Recording, run: Recording) -> bool:
    """As far as both got, and in any order, since a fix may swap two backward calls."""
    fewer, more = sorted((reference.losses, run.losses), key=len)
    unmatched = list(more)
    for losses in fewer:
        nearby = enumerate(unmatched[:_MOST_SWAPPED])
        index = next((i for i, other in nearby if _all_close(losses, other)), None)
        if index is None:
            return False
        del unmatched[index]
    return True


def compare(reference: Recording, run: Recording) -> Comparison | None:
    """None unless the losses, gradients and final state are all equal.

    Gradients that are zero or not finite throughout say nothing, and are counted as none.
    """
    if reference.backward_calls != run.backward_calls or not forward_agrees(reference, run):
        return None
    if [*map(len, reference.at_steps)] != [*map(len, run.at_steps)]:
        return None
    shared = reference.state.keys() & run.state.keys()
    if not all(_close(reference.state[name], run.state[name]) for name in shared):
        return None
    largest, leaves, is_informative = 0.0, set(), False
    for expected, found in _gradient_pairs(reference, run):
        if not _all_close([g.values for g in expected], [g.values for g in found]):
            return None
        for ours, theirs in zip(expected, found, strict=True):
            leaves.add(ours.leaf)
            largest = max(largest, _largest(ours.values - theirs.values))
            is_informative |= _largest(ours.values) > 0
    steps = max(map(len, reference.at_steps), default=0) or len(reference.losses)
    return Comparison((len(leaves - {0}) or 1) * is_informative, steps, largest)


def _gradient_pairs(reference: Recording, run: Recording) -> Iterator[_Pairs]:
    """What each step reads, and for leaves without an optimizer, what each backward leaves."""
    for steps in zip(reference.at_steps, run.at_steps, strict=True):
        yield from (_Pairs(*pair) for pair in zip(*steps, strict=True))

    def unstepped(recording: Recording) -> list[list[Gradient]]:
        moments = (*recording.after_backward, recording.at_end)
        kept = ([g for g in moment if g.leaf not in recording.stepped] for moment in moments)
        return [moment for moment in kept if moment]

    expected, found = unstepped(reference), unstepped(run)
    if len(expected) != len(found):
        yield _Pairs(max(expected, found, key=len)[0], [])
    yield from (_Pairs(*pair) for pair in zip(expected, found, strict=False))
    # Gradients that come after an optimizer's last step matter if the fixed code still has them.
    for expected_steps, found_steps in zip(reference.at_steps, run.at_steps, strict=True):
        read = {g.leaf: g.values for g in found_steps[-1]}
        left = [g for g in run.at_end if g.leaf in read]
        if any(not torch.equal(g.values, read[g.leaf]) for g in left):
            theirs = {g.leaf for g in expected_steps[-1]}
            yield _Pairs([g for g in reference.at_end if g.leaf in theirs], left)
    if not run.at_steps:  # the optimizers stepped only before the recording began
        yield _Pairs(reference.at_end, run.at_end)


def gradient_errors(reference: Recording, run: Recording) -> list[GradientError]:
    """For the first backward that differs, each gradient's error relative to its right norm."""
    for expected, found in zip(reference.after_backward, run.after_backward, strict=False):
        right = {reference.names.get(g.leaf): g.values for g in expected}
        errors = []
        for gradient in found:
            name = run.names.get(gradient.leaf)
            if name and name in right and not torch.equal(right[name], gradient.values):
                error = (gradient.values - right[name]).norm() / right[name].norm().clamp(min=1e-30)
                errors.append(GradientError(name, float(error)))
        if errors:
            return sorted(errors, key=lambda error: -(error.relative_error or 0))
    return []


def _all_close(expected: Sequence[torch.Tensor], found: Sequence[torch.Tensor]) -> bool:
    return len(expected) == len(found) and all(map(_close, expected, found))


def _close(expected: torch.Tensor, found: torch.Tensor) -> bool:
    if expected.shape != found.shape or expected.dtype != found.dtype:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    relative = _RELATIVE_LOW_PRECISION if expected.element_size() < 4 else _RELATIVE
    absolute = relative / 10 * _largest(expected)
    return torch.allclose(found, expected, relative, absolute, equal_nan=True)


def _largest(values: torch.Tensor) -> float:
    return float(values.abs().nan_to_num(0, 0).max()) if values.numel() else 0.0
