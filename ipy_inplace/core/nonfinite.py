"""Why a gradient or a loss is NaN or infinite."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ipy_inplace.core.causes import GradientFault

GUARD_PHRASE = "ipy_inplace stopped this step before it read a non-finite gradient"
STRICT_PHRASE = "ipy_inplace stopped after this backward call, which gave a non-finite gradient"
"""The starts of our own errors' messages."""
EVIDENCE = "_ipy_inplace_evidence"
"""The attribute of an error that holds what the guard has noted for its re-run."""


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
class WayOn:
    """What stands between a step that the guard has stopped and more training."""

    statistics: tuple[str, ...] = ()
    """The running statistics that are non-finite."""
    state: tuple[str, ...] = ()
    """Other such buffers, and such variables that the loop carries from step to step."""
    largest_weight: float = 0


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
    way_on: WayOn | None = None
    """Under the guard, unless the process has ended."""


@dataclass(frozen=True, kw_only=True)
class BadValue(Nonfinite):
    """An operation has made it from finite inputs, or has read it from data."""

    operation: str
    inputs: tuple[tuple[float, float], ...] = ()
    """The least and greatest value of each; they are equal where the very element is known."""
    element: tuple[int, ...] | None = None
    """The first bad one, in a tensor of the finding's shape."""
    has_same_values: bool = True
    """Otherwise it was seen in a re-run that is not known to have had the user's batch."""
    bad_rows: int = 0
    """How many entries of the first dimension have such elements."""
    in_backward: bool = False
    is_given: bool = False
    """The value was in a tensor before any tracked operation."""
    is_of_one_element: bool = False
    """The operation is a deviation or a variance, and had a single element."""
    masks: tuple[str, ...] = ()
    """The labels of the lines whose infinities the operation got."""


@dataclass(frozen=True)
class SpoiledWeights(Nonfinite):
    """The weights were non-finite before the run began, so no line of it is to blame."""

    has_no_line = True


@dataclass(frozen=True)
class FromAnotherRank(Nonfinite):
    """This rank's own loss and backward were finite."""

    has_no_line = True


@dataclass(frozen=True)
class LeftInGradients(Nonfinite):
    """A `.grad` held the value before backward added to it."""

    has_no_line = True


@dataclass(frozen=True, kw_only=True)
class CaughtStops(Nonfinite):
    """The guard has raised, and the code has gone on."""

    has_no_line = True

    stopped: int
    steps: int
    blocked: int
    """How many of the stopped steps read what an earlier one had left in the gradients."""
