"""Why a fault happened, as typed records. `display/causes.py` has the sentences for each."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ipy_inplace.records import Frame


@dataclass(frozen=True)
class Cause:
    """The base of all causes."""


# A saved tensor was overwritten, and torch noticed.


@dataclass(frozen=True)
class UnknownWrite(Cause):
    """The write has not been seen."""


@dataclass(frozen=True)
class Arithmetic(Cause):
    operation: str
    """Like `+=` or `add_`."""


@dataclass(frozen=True)
class IndexAssignment(Cause):
    pass


@dataclass(frozen=True)
class InPlaceLayer(Cause):
    layer: str


@dataclass(frozen=True)
class Refill(Cause):
    operation: str


@dataclass(frozen=True)
class OptimizerStep(Cause):
    pass


@dataclass(frozen=True)
class OldGraph(Cause):
    """The graph is left over from an earlier step, and its weights have moved on."""


@dataclass(frozen=True)
class LibraryWrite(Cause):
    line: Frame


# A saved tensor was overwritten, and torch did not notice.


class Unnoticed(Enum):
    DATA = auto()
    NUMPY = auto()
    FUSED = auto()
    STATISTICS = auto()
    HOOKS = auto()
    CTX = auto()
    CHECKPOINT = auto()


@dataclass(frozen=True)
class SilentWrite(Cause):
    reason: Unnoticed


# Torch refused an operation.


@dataclass(frozen=True)
class LeafWrite(Cause):
    pass


class ViewOrigin(Enum):
    MANY = auto()
    NO_GRAD = auto()
    INFERENCE_MODE = auto()
    FUNCTION = auto()
    HOOK = auto()


@dataclass(frozen=True)
class ProtectedView(Cause):
    origin: ViewOrigin
    wrote_base: bool = False
    """The write went to the view's base, and torch raised only when the view was used."""


class InferenceUse(Enum):
    WRITE = auto()
    SAVE = auto()
    FLAG = auto()


@dataclass(frozen=True)
class InferenceTensor(Cause):
    use: InferenceUse


@dataclass(frozen=True)
class Overlap(Cause):
    is_expanded: bool
    """Otherwise the source and the target of the write overlap."""


class Unsupported(Enum):
    OUT_ARGUMENT = auto()
    NEGATIVE_SLOPE = auto()
    DETACHED_SAVE = auto()
    DETACHED_VIEW = auto()
    RESIZE = auto()
    CAPTURED = auto()
    UNBATCHED = auto()
    PACK_HOOK = auto()
    DIRTY = auto()
    CACHED = auto()


@dataclass(frozen=True)
class UnsupportedWrite(Cause):
    """An in-place form that autograd has no rule for, wherever its tensor came from."""

    form: Unsupported


@dataclass(frozen=True)
class SecondBackward(Cause):
    in_every_step: bool = False
    """One backward call meets its own earlier pass, rather than another call."""


class Obstacle(Enum):
    """Why a line is unknown, where it is not the way in which a re-run ended."""

    NOT_RERUN = auto()
    UNSEEN = auto()
    NO_MATCH = auto()
    OTHER_PATH = auto()
    INTERRUPTED = auto()
