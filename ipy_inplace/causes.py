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


# The gradients themselves are wrong or missing.


class CutBy(Enum):
    DETACH = auto()
    NUMBER = auto()
    """`.item()` and its like."""
    REWRAP = auto()
    CHECKPOINT = auto()
    GRADIENT = auto()
    """`autograd.grad` without `create_graph`."""
    NO_GRAD = auto()
    LEFT_OFF = auto()
    STEP_FUNCTION = auto()
    FREEZE = auto()


GRADIENT_KINDS = ("cut", "nonfinite", "derivative")
"""Their findings have one line, the culprit, where the others have a save and a write."""


@dataclass(frozen=True)
class UnknownCut(Cause):
    """Torch says that there is no path, and the cut has not been seen."""

    is_unused_input: bool = False


@dataclass(frozen=True)
class Cut(Cause):
    by: CutBy
    operation: str = ""
    starved: tuple[str, ...] = ()
    """The names of what gets no gradient."""
    forced_at: Frame | None = None
    """Where the loss was told to require grad, which hides torch's error."""
    is_doubtful: bool = False
    """Code that freezes a part on purpose looks the same."""
    others: tuple[str, ...] = ()
    """The labels of further lines that cut a path to the same loss."""
    resume_at: Frame | None = None
    """For grad mode that was left off, where the forward pass begins."""


class Unused(Enum):
    SIBLING = auto()
    """It was made from something that the output uses, but is not used itself."""
    LATE = auto()
    APART = auto()


@dataclass(frozen=True)
class UnusedInput(Cause):
    """`autograd.grad` was asked about a tensor that the output was not computed from."""

    reason: Unused


@dataclass(frozen=True)
class Nonfinite(Cause):
    """Without an `operation`, its birth was not seen."""

    operation: str | None = None
    is_nan: bool = True
    inputs: tuple[tuple[float, float], ...] = ()
    """The least and greatest value of each; they are equal where the very element is known."""
    call: int = 1
    """Which backward call from its place was the first to be hit."""
    is_loss_finite: bool = False
    is_only_loss: bool = False
    """The gradients are finite, as they are for the logarithm of a negative number."""
    in_backward: bool = False
    is_given: bool = False
    """The value was in a tensor before any tracked operation."""
    mask: str | None = None
    """The label of the line whose infinity the operation turned into NaN."""
    was_skipped: bool = False


@dataclass(frozen=True)
class WrongDerivative(Cause):
    function: str
    element: tuple[int, ...]
    value: float
    """Of the input there."""
    returned: float
    expected: float
    others: tuple[str, ...] = ()
    """Further inputs whose gradient is wrong."""
    ignores_incoming: bool = False
    is_swapped: bool = False
    is_doubtful: bool = False
    """It passes the gradient through, or clips it, as surrogate gradients do."""


@dataclass(frozen=True)
class SharedGradientWrite(Cause):
    pass
