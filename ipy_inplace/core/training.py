"""Why a loop that raises nothing does not train as it was meant to."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ipy_inplace.core.causes import GradientFault
from ipy_inplace.core.places import Frame, Site

_MANY_GRAPHS = 20


@dataclass(frozen=True)
class OptimizerFault(GradientFault):
    kind = "optimizer"
    shows_in_gradients = True
    can_be_rerun = False  # only the user knows which parameters are meant to train

    parameters: tuple[str, ...] = ()
    """The names of those that get gradients and are never updated."""
    optimizer: str | None = None


class Omission(Enum):
    LEFT_OUT = auto()
    UNREGISTERED = auto()
    """They are in a plain list or dict, where `parameters()` does not look."""
    MADE_LATER = auto()
    NEVER_STEPS = auto()


@dataclass(frozen=True)
class NotStepped(OptimizerFault):
    omission: Omission = Omission.LEFT_OUT
    is_doubtful: bool = False
    """Code that trains only a part on purpose looks the same."""


class Stall(Enum):
    FROZEN = auto()
    UNREACHED = auto()
    NO_BACKWARD = auto()
    NO_RATE = auto()
    ZERO_GRADIENTS = auto()
    UNEXPLAINED = auto()


@dataclass(frozen=True)
class IdleSteps(OptimizerFault):
    stall: Stall = Stall.UNEXPLAINED
    steps: int = 0


@dataclass(frozen=True)
class MadeAnew(OptimizerFault):
    times: int = 0
    is_stepped: bool = False
    """Each had one update. A sweep of very short runs looks the same."""


@dataclass(frozen=True)
class ClearingFault(GradientFault):
    kind = "zero"
    shows_in_gradients = True

    parameters: tuple[str, ...] = ()
    is_by_hand: bool = False
    """No optimizer makes the update."""


@dataclass(frozen=True)
class NotCleared(ClearingFault):
    has_new_gradient: bool = True
    """A backward call has added to the old gradient."""


@dataclass(frozen=True)
class ClearedTooSoon(ClearingFault):
    step: Site | None = None
    keeps_last: bool = False
    """The step does read the gradients of the last of several backward calls."""


@dataclass(frozen=True)
class GraphsPileUp(GradientFault):
    kind = "leak"
    keeps_gradients = True

    holder: str
    count: int
    """Of the graphs that it was seen to hold at once."""
    is_sum: bool = False
    """Each step's result is computed from the one before. Otherwise it is a container."""
    parts: tuple[int | str, ...] = ()
    """Where each item is a tuple or a dict, the places in it that hold a graph."""
    is_at_keeper: bool = True
    """The blamed line keeps the results. Otherwise it only makes them."""
    is_doubtful: bool = False
    """A backward call could still go through them."""

    @property
    def is_minor(self) -> bool:
        """The gradients are right, and a few graphs cost little."""
        return self.count < _MANY_GRAPHS


@dataclass(frozen=True)
class StrayBroadcast(GradientFault):
    kind = "broadcast"
    can_be_rerun = False  # either side may be the one with the wrong shape

    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    result: tuple[int, ...]
    is_doubtful: bool = False
    """A loss over all pairs looks the same."""


@dataclass(frozen=True)
class LossFault(GradientFault):
    kind = "loss"
    can_be_rerun = False  # other code may count on the values as they are

    operation: str


@dataclass(frozen=True)
class SoftmaxOfOne(LossFault):
    shows_in_gradients = True

    shape: tuple[int, ...]
    dimension: int


@dataclass(frozen=True)
class SquashedTwice(LossFault):
    """The result of `operation` goes into a function that expects logits or logarithms."""

    consumer: str
    consumed_at: Frame | None
    expects_logarithms: bool = False
