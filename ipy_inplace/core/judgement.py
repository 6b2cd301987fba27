"""What came of comparing edited code with the reference."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ipy_inplace.core.outcomes import Raised
from ipy_inplace.core.records import Comparison, Finding


class Outcome(Enum):
    """The first thing that stands between a trial and the word "verified"."""

    VERIFIED = auto()
    EDIT_FAILS = auto()
    """An edited line raised, or had to be left out of the re-run."""
    STILL_FAILS = auto()
    """It has an in-place fault, the old one or another."""
    RAISES = auto()
    """It meets some other error, which the reference does not."""
    STILL_CUT = auto()
    """The gradients are as they were, or the run was too short to show the fault."""
    MENDED = auto()
    """The check that found the fault does not find it, in a run as long as one in which it does."""
    MENDED_ALIKE = auto()
    """The same, and the losses and gradients are as they were."""
    NO_REFERENCE = auto()
    SAME_LOSS = auto()
    """There is no reference gradient, but the loss is that of the code as written."""
    SAME_AS_KEPT_GRAPH = auto()
    """It equals a reference that keeps an old graph, which is no cure."""
    DIFFERS = auto()
    TOO_NOISY = auto()
    FURTHER = auto()
    """It ran on past the point at which the reference raised."""
    LOSES_WRITE = auto()
    """All values are equal so far, but someone can see that a write is missing."""
    NOT_FOLLOWED = auto()
    """All that was compared is equal, but not everything that the edit touches was."""
    NOT_REACHED = auto()
    """All that was compared is equal, but some code that the edit bears on did not run."""
    OTHER_LAST_PASS = auto()
    """All else is equal, but a loop ends on another pass, and its variables could be read."""
    ALL_ZERO = auto()


class Sight(Enum):
    """How it could be seen that a write is missing."""

    READ = auto()
    """An operation reads the elements without it."""
    EARLY = auto()
    """An operation reads them with a write that used to come later."""
    LEFT_OUT = auto()
    BRANCH = auto()
    OUTLIVES = auto()
    OLDER = auto()
    HANDED_OUT = auto()


@dataclass(frozen=True)
class LostWrite:
    write: str
    """The label of the writing line."""
    sight: Sight
    reader: str | None = None
    """The label of the line that reads, or might."""
    name: str | None = None
    """The tensor's, if a variable leads to it."""
    may_be_graph: bool = False
    """All that was seen is that the storage was alive, and a graph may have kept it so."""


@dataclass(frozen=True)
class Differences:
    """How a run differs from the reference, in the user's names."""

    losses: tuple[str, ...] = ()
    """The labels of the backward calls that start from another value."""
    lost: tuple[str, ...] = ()
    gained: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    """Parameters that lose, gain or change their gradient, at the first point where any does."""
    effects: tuple[str, ...] = ()
    """Other state that ends up with other values."""
    reads: tuple[str, ...] = ()
    """The labels of the lines that get other values from an edited one."""


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    keeps_forward: bool = True
    """False if the forward pass was seen to differ from that of the code as written."""
    takes_foreign_loss: bool = False
    """One of several optimizers now steps on the gradients of a further loss."""
    starves: bool = False
    """A parameter that an optimizer steps has lost its gradient."""
    changes_first_step: bool = False
    """The gradients differ even where there is no earlier step yet."""
    comparison: Comparison | None = None
    """What was found equal, if it is verified."""
    differences: Differences = Differences()
    lost_write: LostWrite | None = None
    places: tuple[str, ...] = ()
    """The labels of the lines that the outcome is about."""
    fault: Finding | None = None
    """The fault that it still has."""
    error: Raised | None = None
    """The error that it ended in."""
