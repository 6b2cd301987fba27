"""Why a gradient or a loss is NaN or infinite."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ipy_inplace.core.causes import GradientFault

GUARD_PHRASE = "ipy_inplace stopped this step before it read a non-finite gradient"
STRICT_PHRASE = "ipy_inplace stopped after this backward call, which gave a non-finite gradient"
"""The starts of our own errors' messages."""


class Reached(Enum):
    """How far the value got."""

    GRADIENTS = auto()
    GUARD = auto()
    """It reached the gradients, and the guard kept it from the weights."""
    SKIPPED_STEP = auto()
    LOSS_ONLY = auto()
    """The gradients are finite, as they are for the logarithm of a negative number."""
    NO_BACKWARD = auto()
    """The code looked at it, and then left the loop, skipped the batch or raised."""


@dataclass(frozen=True)
class Nonfinite(GradientFault):
    """By itself, it stands for a value whose birth was not seen."""

    kind = "nonfinite"
    shows_in_gradients = True
    can_be_rerun = False  # no edit is tried, and unless it was stopped, its weights are gone

    reached: Reached = Reached.GRADIENTS
    is_nan: bool = True
    call: int = 1
    """Which backward call from its place was the first to be hit."""
    is_loss_finite: bool = False
    spoiled_buffers: tuple[str, ...] = ()
    """Such as running statistics, which the forward pass itself updates."""


@dataclass(frozen=True, kw_only=True)
class BadValue(Nonfinite):
    """An operation has made it from finite inputs, or has read it from data."""

    operation: str
    inputs: tuple[tuple[float, float], ...] = ()
    """The least and greatest value of each; they are equal where the very element is known."""
    element: tuple[int, ...] | None = None
    """The first bad one, in a tensor of the finding's shape."""
    bad_rows: int = 0
    """How many entries of the first dimension have such elements."""
    in_backward: bool = False
    is_given: bool = False
    """The value was in a tensor before any tracked operation."""
    is_of_one_element: bool = False
    """The operation is a deviation or a variance, and had a single element."""
    mask: str | None = None
    """The label of the line whose infinity the operation turned into NaN."""


@dataclass(frozen=True)
class SpoiledWeights(Nonfinite):
    """The weights were non-finite before the run began, so no line of it is to blame."""

    has_no_line = True


@dataclass(frozen=True)
class FromAnotherRank(Nonfinite):
    """This rank's own loss and backward were finite."""

    has_no_line = True
