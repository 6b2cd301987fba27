"""Compare the values that edited statements hand on, and those that writes leave behind.

A loss that is merely close would hide a change in a faint branch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ipy_inplace.verify.compare import Noise
from ipy_inplace.verify.operations import Operations
from ipy_inplace.verify.pairing import Pairing
from ipy_inplace.verify.tolerance import is_close


class ValueCheck(NamedTuple):
    other_reads: tuple[str, ...]
    """The labels of the unedited lines that get other values."""
    unknown_reads: tuple[str, ...]
    """Of those that read a result of new code, where the reference has no values to compare."""


def check_reads(
    reference: Operations, trial: Operations, pairing: Pairing, noise: Noise
) -> ValueCheck:
    """Compare each read of an edited statement's result with the same read in the reference."""
    other: dict[str, None] = {}
    unknown: dict[str, None] = {}
    is_new: dict[int, bool] = {}
    """For each storage that an edit has filled, whether code without a partner did."""
    for new, time in zip(trial.log, pairing.original, strict=True):
        if time is not None and is_new and not pairing.edited_stretch(new):
            old = reference.log[time]
            # The values are taken after the operation, so its own target may have its result.
            skipped = {use.storage for use in old.writes} if not new.writes else ()
            for index, (ours, theirs) in enumerate(zip(old.reads, new.reads, strict=False)):
                if theirs.storage not in is_new or ours.storage in skipped:
                    continue
                if ours.values is None or theirs.values is None:
                    unknown.update({old.place.label: None} if is_new[theirs.storage] else {})
                elif not is_close(ours.values, theirs.values, noise.values.get((time, index), 0)):
                    other[old.place.label] = None
        if pairing.is_under_edit(new):
            for use in (*new.writes, *new.made):
                is_new[use.storage] = time is None and not new.copies
    return ValueCheck(tuple(other)[:1], tuple(unknown))


def other_final_values(
    reference: Operations, trial: Operations, same_storages: Mapping[int, int], noise: Noise
) -> list[str | None]:
    """Return the names of the storages that outlive both runs and end up with other values."""
    names = []
    for theirs, ours in same_storages.items():
        expected, found = reference.final_values.get(ours), trial.final_values.get(theirs)
        if expected is None or found is None or expected.shape != found.shape:
            continue
        if not is_close(expected, found, noise.values.get(ours, 0)):
            names.append(reference.names.get(ours))
    return names
