"""Compare the variables of two runs at the moment when their gradients turned non-finite."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ipy_inplace.core.outcomes import MatchLevel
from ipy_inplace.sandbox.packages import runs_as_it_is
from ipy_inplace.source.bytecode import RESUMED, is_top_level
from ipy_inplace.torch_api import gradients

_LARGEST = 1 << 24
_MOST_PARTS = 8
_TOLERANCE = 1e-3


class Values(NamedTuple):
    """What a tensor is compared by."""

    shape: tuple[int, ...]
    bad: int
    size: float
    """The sum of the magnitudes of its finite elements."""

    def equals(self, other: Values) -> bool:
        return self[:2] == other[:2] and math.isclose(self.size, other.size, rel_tol=_TOLERANCE)


Moment = dict[tuple[str, str, object], Values]
"""By function, variable, and place within that."""
LOSS = "", "", None


def moment_of(frames: Iterable[Any], loss: torch.Tensor | None) -> Moment:
    named: dict[tuple[str, str, object], Any] = {LOSS: loss}
    for frame in itertools.filterfalse(runs_as_it_is, frames):
        # IPython 7 names a cell's code otherwise than a re-run does.
        function = "" if is_top_level(frame.f_code) else frame.f_code.co_name.removesuffix(RESUMED)
        for name, value in list(frame.f_locals.items()):
            if not str(name).startswith("_"):
                named.update(((function, name, key), part) for key, part in _parts(value))
    # A running total has had this pass added already, so of single numbers only the loss counts.
    return {
        key: _values_of(tensor.detach())
        for key, tensor in named.items()
        if type(tensor) is torch.Tensor and gradients.is_readable(tensor)
        if key == LOSS or (tensor.dim() and tensor.numel() <= _LARGEST)
    }


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    """Yield the value, or the parts of a batch."""
    yield None, value
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_PARTS:
        yield from value.items() if type(value) is dict else enumerate(value)


def _values_of(tensor: torch.Tensor) -> Values:
    wide = torch.promote_types(tensor.dtype, torch.float)
    size = tensor.nan_to_num(0, 0, 0).abs().sum(dtype=wide)
    return Values(tuple(tensor.shape), int((~tensor.isfinite()).sum()), float(size))


def match_of(original: Moment, rerun: Moment, carried: Container[str]) -> MatchLevel:
    """A re-run is alike only if it is non-finite just where the original was.

    `carried` names the variables whose values the re-run had from the end of the original pass.
    If that shows, as it does for `x = x.log()`, it may have made a NaN of its own.
    """
    pairs = {key: (original[key], rerun[key]) for key in original.keys() & rerun.keys()}
    for (_, name, _), (ours, theirs) in pairs.items():
        is_spoiled = name in carried and (ours.bad or not ours.equals(theirs))
        if is_spoiled or bool(ours.bad) != bool(theirs.bad):
            return MatchLevel.OTHER
    is_same = all(ours.equals(theirs) for ours, theirs in pairs.values())
    has_values = any(ours.size for ours, _ in pairs.values())
    return MatchLevel.SAME_VALUES if is_same and has_values else MatchLevel.NONFINITE_ALIKE
