"""What a fix does, as records. `display/wording/remedies.py` has the sentences for each."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Remedy(Enum):
    """An edit that has to leave the losses, gradients and effects as they are."""

    OUT_OF_PLACE = auto()
    FRESH_TENSOR = auto()
    COPY_BEFORE_WRITE = auto()
    COPY_BEFORE_LAYER = auto()
    PASS_COPY = auto()
    LAYER_WITHOUT_INPLACE = auto()
    LAYERS_WITHOUT_INPLACE = auto()
    LEAVE_INPLACE_OFF = auto()
    SWITCH_INPLACE_OFF = auto()
    RETURN_FROM_HOOK = auto()
    COPY_FOR_VIEW = auto()
    SAVE_COPY = auto()
    COPY_RESULT = auto()
    KEEP_COPIES = auto()
    OWN_PARAMETERS_ONLY = auto()
    DETACH_CONSTANT = auto()
    WRITE_AFTER_BACKWARD = auto()
    SWAP_UPDATES = auto()
    REVERSE_LOOP = auto()
    STEPS_AFTER_LOOP = auto()
    KEEP_GRAPH = auto()
    DROP_RETAIN_GRAPH = auto()
    WRITE_WITHOUT_GRAD = auto()
    BUFFER_WITHOUT_GRAD = auto()
    COPY_AT_ORIGIN = auto()
    COPY_SOURCE = auto()
    NO_GRAD_FOR_INFERENCE = auto()
    VIEW_WITH_GRAD = auto()
    WRITABLE_VIEWS = auto()
    NEW_GRADIENT = auto()
    COPY_GRADIENT = auto()
    DETACH_KEPT = auto()


class Alteration(Enum):
    """An edit that changes the training on purpose."""

    END_ALIAS = auto()
    NO_BROADCAST = auto()
    HOOK_ON_OUTPUT = auto()
    ONE_STEP = auto()
    STEP_ON_OWN_LOSS = auto()
    DROP_EARLY_STEP = auto()
    DROP_IDLE_STEP = auto()
    END_LEAK = auto()
    ONE_BACKWARD = auto()
    DROP_BACKWARD = auto()
    DETACH_FINISHED = auto()
    DETACH_AT_RESET = auto()
    MAKE_CONSTANT = auto()
    TRAIN_MODE = auto()
    FORWARD_AGAIN = auto()
    DETACH_IN_FIRST_LOSS = auto()
    DETACH_STATE = auto()
    RESET_SUM = auto()
    CLEAR_LIST = auto()
    DETACH_BEFORE_USE = auto()
    DETACH_UNTRAINED = auto()
    COMPUTE_IN_LOOP = auto()
    COMPUTE_BEFORE_BACKWARD = auto()
    COMPUTE_WHERE_USED = auto()
    COMPUTE_AFTER_STEP = auto()
    STOP_CACHING = auto()
    INITIALISE_WITHOUT_GRAD = auto()
    UNEVEN_VIEWS = auto()
    DROP_CUT = auto()
    USE_TENSOR = auto()
    STACK_TENSORS = auto()
    PASS_KEYWORD = auto()
    LEAVE_NO_GRAD = auto()
    DROP_NO_GRAD_DECORATOR = auto()
    GRAD_MODE_ON = auto()
    RSAMPLE = auto()
    STRAIGHT_THROUGH = auto()
    CLEAR_GRADIENTS = auto()
    CLEAR_IN_TIME = auto()
    CLEAR_AFTER_STEP = auto()
    DROP_CLEARING = auto()


_REARRANGING = (
    *(Remedy.OWN_PARAMETERS_ONLY, Remedy.DETACH_CONSTANT, Remedy.WRITE_AFTER_BACKWARD),
    *(Remedy.SWAP_UPDATES, Remedy.REVERSE_LOOP, Remedy.STEPS_AFTER_LOOP, Remedy.KEEP_GRAPH),
    Remedy.DETACH_KEPT,
)
_ON_THE_SPOT = (
    *(Alteration.END_ALIAS, Alteration.NO_BROADCAST, Alteration.INITIALISE_WITHOUT_GRAD),
    *(Alteration.UNEVEN_VIEWS, Alteration.DROP_CUT, Alteration.USE_TENSOR, Alteration.PASS_KEYWORD),
    *(Alteration.STACK_TENSORS, Alteration.LEAVE_NO_GRAD, Alteration.DROP_NO_GRAD_DECORATOR),
    *(Alteration.GRAD_MODE_ON, Alteration.RSAMPLE, Alteration.STRAIGHT_THROUGH),
)
_AT_SAVE = (Remedy.COPY_FOR_VIEW, Remedy.SAVE_COPY, Remedy.COPY_RESULT, Remedy.KEEP_COPIES)


@dataclass(frozen=True)
class Action:
    """One thing that a fix does."""

    remedy: Remedy | Alteration
    names: tuple[str, ...] = ()
    """The pieces of the user's code that it is about."""

    @property
    def changes_training(self) -> bool:
        return isinstance(self.remedy, Alteration)

    @property
    def rearranges(self) -> bool:
        """Whether it moves code, detaches or reroutes, rather than edit the blamed expression."""
        if isinstance(self.remedy, Alteration):
            return self.remedy not in _ON_THE_SPOT
        return self.remedy in _REARRANGING

    @property
    def copies_at_save(self) -> bool:
        """If so, it holds against any write, and not only against the one that was seen."""
        return self.remedy in _AT_SAVE


def action(remedy: Remedy | Alteration, *names: str) -> Action:
    return Action(remedy, names)
