"""Compare a run with the reference. That it runs, or has the same loss, proves nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ipy_inplace.core.judgement import Differences
from ipy_inplace.core.records import Comparison, GradientError
from ipy_inplace.verify.recording import Gradient, Recording
from ipy_inplace.verify.runs import Observed
from ipy_inplace.verify.tolerance import all_close, distance, is_close, largest

_MOST_SWAPPED = 4
_MOST_NOISE = 0.02
"""Beyond this share of the largest gradient it is chance, not rounding, and shows nothing."""


class _Pairs(NamedTuple):
    expected: Sequence[Gradient]
    found: Sequence[Gradient]


@dataclass(frozen=True)
class Noise:
    """How far two runs of the reference are apart."""

    losses: float = 0
    gradients: float = 0
    """Pooled, since a gradient that is truly zero is all noise."""
    state: dict[str, float] = field(default_factory=dict)
    values: dict[object, float] = field(default_factory=dict)
    """By the keys of `Operations.values`."""
    is_too_large: bool = False

    @classmethod
    def between(cls, one: Observed, other: Observed) -> Noise:
        first, second = one.recording, other.recording
        pairs = [
            (ours.values, theirs.values)
            for moment in _gradient_pairs(first, second)
            for ours, theirs in zip(*moment, strict=False)
        ]
        losses = zip(first.losses, second.losses, strict=False)
        apart = [distance(*pair) for both in losses for pair in zip(*both, strict=False)]
        gradients = max((distance(*pair) for pair in pairs), default=0)
        if gradients > _MOST_NOISE * max((largest(values) for values, _ in pairs), default=0):
            return cls(is_too_large=True)
        state = {}
        for path in first.state.keys() & second.state.keys():
            ours, theirs = first.state[path], second.state[path]
            # A plain number that differs at all, such as a time, says nothing.
            is_number = ours.dtype == torch.float64 and ours.numel() == 1
            if gap := distance(ours, theirs):
                state[path] = float("inf") if is_number else gap
        again = other.operations.values()
        both = ((key, t) for key, t in one.operations.values().items() if key in again)
        values = {key: distance(tensor, again[key]) for key, tensor in both}
        return cls(max(apart, default=0), gradients, state, values)


QUIET = Noise()


def other_losses(reference: Recording, run: Recording, noise: Noise = QUIET) -> list[str]:
    """Return the labels of the backward calls that start from another value.

    They are compared as far as both runs got, and in any order, since a fix may swap two.
    """
    fewer, more = sorted((reference, run), key=lambda recording: len(recording.losses))
    unmatched, labels = list(more.losses), []
    for losses, label in zip(fewer.losses, fewer.labels, strict=True):
        nearby = enumerate(unmatched[:_MOST_SWAPPED])
        index = next((i for i, other in nearby if all_close(losses, other, noise.losses)), None)
        if index is None:
            labels.append(label)
        del unmatched[index or 0]
    return list(dict.fromkeys(labels))


def compare(reference: Recording, run: Recording, noise: Noise = QUIET) -> Comparison | None:
    """Return what was found equal, or None unless the losses, gradients and state all are.

    Gradients that are zero or not finite throughout say nothing, and are counted as none.
    """
    if reference.backward_calls != run.backward_calls or other_losses(reference, run, noise):
        return None
    if [*map(len, reference.at_steps)] != [*map(len, run.at_steps)]:
        return None
    if other_effects(reference, run, noise):
        return None
    most, leaves, is_informative = 0.0, set(), False
    for expected, found in _gradient_pairs(reference, run):
        if not all_close([g.values for g in expected], [g.values for g in found], noise.gradients):
            return None
        for ours, theirs in zip(expected, found, strict=True):
            leaves.add(ours.leaf)
            most = max(most, largest(ours.values - theirs.values))
            is_informative |= largest(ours.values) > 0
    steps = max(map(len, reference.at_steps), default=0) or len(reference.losses)
    return Comparison((len(leaves - {0}) or 1) if is_informative else 0, steps, most)


def other_effects(reference: Recording, run: Recording, noise: Noise = QUIET) -> list[str]:
    """Return the paths of the state that ends up otherwise."""
    return [
        path
        for path, values in reference.state.items()
        if path in run.state and not is_close(values, run.state[path], noise.state.get(path, 0))
    ]


def takes_foreign_loss(reference: Recording, run: Recording) -> bool:
    """Whether, among several optimizers, one now steps on the gradients of more backward calls."""
    ours, theirs = ([each.most_feeders for each in r.optimizers] for r in (reference, run))
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) > 1 and any(after > before > 0 for before, after in pairs)


def differences(reference: Recording, run: Recording, noise: Noise = QUIET) -> Differences:
    """Return how a run differs, at the first point where it does. Later points just follow."""
    losses = tuple(other_losses(reference, run, noise))
    for expected, found in _gradient_pairs(reference, run):
        ours, theirs = (
            {name: g.values for g in side if (name := names.get(g.leaf)) and g.values.any()}
            for side, names in ((expected, reference.names), (found, run.names))
        )
        lost = tuple(name for name in ours if name not in theirs)
        gained = tuple(name for name in theirs if name not in ours)
        shared = (name for name in ours if name in theirs)
        changed = tuple(n for n in shared if not is_close(ours[n], theirs[n], noise.gradients))
        if lost or gained or changed:
            return Differences(losses, lost, gained, changed)
    return Differences(losses, effects=tuple(other_effects(reference, run, noise)))


def _gradient_pairs(reference: Recording, run: Recording) -> Iterator[_Pairs]:
    """Yield what each step reads and, without an optimizer, what each backward leaves."""
    for steps in zip(reference.at_steps, run.at_steps, strict=False):
        yield from (_Pairs(*pair) for pair in zip(*steps, strict=False))

    def unstepped(recording: Recording) -> list[list[Gradient]]:
        moments = (*recording.after_backward, recording.at_end)
        kept = ([g for g in moment if g.leaf not in recording.stepped] for moment in moments)
        return [moment for moment in kept if moment]

    expected, found = unstepped(reference), unstepped(run)
    if len(expected) != len(found):
        yield _Pairs(max(expected, found, key=len)[0], [])
    yield from (_Pairs(*pair) for pair in zip(expected, found, strict=False))
    # Gradients that come after an optimizer's last step matter if the fixed code still has them.
    for expected_steps, found_steps in zip(reference.at_steps, run.at_steps, strict=False):
        read = {g.leaf: g.values for g in found_steps[-1]}
        left = [g for g in run.at_end if g.leaf in read]
        if any(not torch.equal(g.values, read[g.leaf]) for g in left):
            theirs = {g.leaf for g in expected_steps[-1]}
            yield _Pairs([g for g in reference.at_end if g.leaf in theirs], left)
    if not run.at_steps:  # the optimizers stepped only before the recording began
        yield _Pairs(reference.at_end, run.at_end)


def gradient_errors(reference: Recording, run: Recording) -> list[GradientError]:
    """Return each gradient's relative error, in the first backward that has any."""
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


def changes_first_step(reference: Recording, run: Recording, noise: Noise) -> bool:
    """Whether the very first backward, which no earlier graph can reach, gives other gradients."""
    if any(each.backward_calls > len(each.after_backward) for each in (reference, run)):
        return False  # it was not recorded
    firsts = zip(reference.after_backward[:1], run.after_backward[:1], strict=False)
    return not all(
        all_close([g.values for g in ours], [g.values for g in theirs], noise.gradients)
        for ours, theirs in firsts
    )
