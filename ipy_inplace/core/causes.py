"""Why a fault happened, as records. `display/wording/` has the sentences for each."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from ipy_inplace.core.places import Frame


@dataclass(frozen=True)
class Cause:
    """The base of all causes. Its class variables are the traits that other code goes by."""

    kind: ClassVar[str]
    """The name of its family in the report's JSON."""
    has_save: ClassVar[bool] = False
    """The fault is about a tensor that a node saved for backward."""
    spoils_save: ClassVar[bool] = False
    """A write changed what backward reads. Undoing that gives a reference to verify fixes by."""
    is_silent: ClassVar[bool] = False
    """Torch lets the write pass, so it takes a look at the values to find it."""
    has_origin: ClassVar[bool] = True
    """A second line has a part in it: the one that saved the tensor, or made it so."""
    has_one_line: ClassVar[bool] = False
    """Nothing was written. There is one line to blame, the culprit."""
    runs_without_grad: ClassVar[bool] = False
    """Torch refuses the write only while it records a graph."""
    is_about_order: ClassVar[bool] = False
    """It lies in the order of forward passes, backward calls and optimizer steps."""
    reuses_graph: ClassVar[bool] = False
    """Backward goes through a graph that an earlier backward has been through."""
    needs_gradient_checks: ClassVar[bool] = False
    shows_in_gradients: ClassVar[bool] = False
    """The picture of the gradients helps to see it."""
    keeps_gradients: ClassVar[bool] = False
    """The gradients are right in spite of it, so a fix has to leave them as they are."""
    can_be_rerun: ClassVar[bool] = True
    has_no_line: ClassVar[bool] = False
    """It is fully known, and no line of this run is to blame."""

    @property
    def is_minor(self) -> bool:
        """Whether it is reported as a hazard, although it is certain and gets a checked fix."""
        return False

    @property
    def family(self) -> type:
        """The class that groups this cause with those that look the same from outside."""
        return next(base for base in type(self).__mro__ if "kind" in vars(base))

    @property
    def raises_in_backward(self) -> bool:
        """Whether a node raises when it reads what it has saved."""
        return self.has_save and not self.is_silent


@dataclass(frozen=True)
class Overwrite(Cause):
    """A saved tensor was overwritten, and torch noticed."""

    kind = "saved"
    has_save = spoils_save = True


@dataclass(frozen=True)
class UnknownWrite(Overwrite):
    """The write has not been seen."""


@dataclass(frozen=True)
class Arithmetic(Overwrite):
    operation: str
    """Like `+=` or `add_`."""


@dataclass(frozen=True)
class IndexAssignment(Overwrite):
    pass


@dataclass(frozen=True)
class InPlaceLayer(Overwrite):
    layer: str


@dataclass(frozen=True)
class Refill(Overwrite):
    operation: str


@dataclass(frozen=True)
class OptimizerStep(Overwrite):
    is_about_order = True


@dataclass(frozen=True)
class OldGraph(Overwrite):
    """The failing backward call has been through this graph before, and its weights have moved."""

    is_about_order = reuses_graph = True
    was_built_again: bool = False
    """The saving line has run again since the write, so a later step has a graph of its own."""


@dataclass(frozen=True)
class LibraryWrite(Overwrite):
    line: Frame


@dataclass(frozen=True)
class UncheckedWrite(Cause):
    """A tensor that backward reads was overwritten, and torch did not notice."""

    kind = "silent"
    has_save = spoils_save = is_silent = True


class Unnoticed(Enum):
    DATA = auto()
    NUMPY = auto()
    FUSED = auto()
    STATISTICS = auto()
    HOOKS = auto()
    CTX = auto()
    CHECKPOINT = auto()


@dataclass(frozen=True)
class SilentWrite(UncheckedWrite):
    reason: Unnoticed


@dataclass(frozen=True)
class SharedGradientWrite(UncheckedWrite):
    needs_gradient_checks = True


# Torch refused an operation.


@dataclass(frozen=True)
class LeafWrite(Cause):
    kind = "leaf"
    runs_without_grad = True


class ViewOrigin(Enum):
    MANY = auto()
    NO_GRAD = auto()
    INFERENCE_MODE = auto()
    FUNCTION = auto()
    HOOK = auto()


@dataclass(frozen=True)
class ProtectedView(Cause):
    kind = "view"
    runs_without_grad = True

    origin: ViewOrigin
    wrote_base: bool = False
    """The write went to the view's base, and torch raised only when the view was used."""


class InferenceUse(Enum):
    WRITE = auto()
    SAVE = auto()
    FLAG = auto()


@dataclass(frozen=True)
class InferenceTensor(Cause):
    kind = "inference"

    use: InferenceUse


@dataclass(frozen=True)
class Overlap(Cause):
    kind = "overlap"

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

    kind = "unsupported"
    runs_without_grad = True
    has_origin = False

    form: Unsupported


@dataclass(frozen=True)
class SecondBackward(Cause):
    kind = "twice"
    has_save = is_about_order = reuses_graph = True
    in_every_step: bool = False
    """One backward call meets its own earlier pass, rather than another call."""
    was_built_again: bool = False
    """The saving line has run again since that pass."""


@dataclass(frozen=True)
class GradientFault(Cause):
    """The gradients themselves are wrong or missing."""

    has_one_line = needs_gradient_checks = True
    has_origin = False


@dataclass(frozen=True)
class MissingPath(GradientFault):
    """No path leads from the loss to a tensor that should get a gradient."""

    kind = "cut"
    shows_in_gradients = True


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
    SAMPLE = auto()
    """`sample` of a distribution that has `rsample`."""
    GATHER = auto()
    FLAT = auto()
    """The graph is whole, but the operation's derivative is zero everywhere."""


class Lost(Enum):
    """What a cut costs the training."""

    PARAMETERS = auto()
    ALL_BUT_PENALTY = auto()
    """Its parameters get a gradient only from terms that no data reaches."""
    LATER_STEPS = auto()
    TERM = auto()
    """Other terms of the loss may feed the same parameters."""


@dataclass(frozen=True)
class UnknownCut(MissingPath):
    """Torch says that there is no path, and the cut has not been seen."""

    is_unused_input: bool = False


@dataclass(frozen=True)
class Cut(MissingPath):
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
    lost: Lost = Lost.PARAMETERS


class Unused(Enum):
    SIBLING = auto()
    """It was made from something that the output uses, but is not used itself."""
    LATE = auto()
    APART = auto()


@dataclass(frozen=True)
class UnusedInput(MissingPath):
    """`autograd.grad` was asked about a tensor that the output was not computed from."""

    reason: Unused


@dataclass(frozen=True)
class WrongDerivative(GradientFault):
    kind = "derivative"
    can_be_rerun = False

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
