"""What the checks of one run have covered. The all-clear is built from these records alone."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ipy_inplace.core.causes import Cause


class Unit(Enum):
    BACKWARD = auto()
    TRACED_BACKWARD = auto()
    """One whose forward pass was followed operation by operation."""
    STEP = auto()


@dataclass(frozen=True)
class LookedFor:
    """A family of faults was looked for in so many backward calls or steps."""

    family: type[Cause]
    count: int
    unit: Unit


@dataclass(frozen=True)
class Compared:
    """So many saves were held against so many writes."""

    saves: int
    writes: int


@dataclass(frozen=True)
class Moved:
    """How many of the parameters that require grad were updated from a gradient."""

    moved: int
    trainable: int
    steps: int
    backward_calls: int


@dataclass(frozen=True)
class RightDerivatives:
    functions: tuple[str, ...]


class Limit(Enum):
    UNWATCHED_GRAPH = auto()
    OPAQUE_CODE = auto()
    """Compiled code, TorchScript or a C++ extension."""
    TRANSFORM = auto()
    VIEW_WRITE = auto()
    WRITE_IN_BACKWARD = auto()
    TOO_MUCH_TO_TRACE = auto()
    NUMBER = auto()
    UNREADABLE = auto()
    UNSEEN_UPDATE = auto()
    LIBRARY_FUNCTION = auto()
    SURROGATE = auto()
    UNREPEATABLE_FUNCTION = auto()
    NO_RERUN = auto()
    SECOND_DERIVATIVE = auto()


@dataclass(frozen=True)
class Gap:
    """The run met something that a check cannot see into."""

    limit: Limit
    names: tuple[str, ...] = ()


Coverage = LookedFor | Compared | Moved | RightDerivatives | Gap
