"""Recognise autograd's errors by their text. This runs on every failing cell, so no torch."""

from __future__ import annotations

from typing import NamedTuple

from ipy_inplace.core import causes, nonfinite
from ipy_inplace.core.causes import Cause, InferenceUse, Unsupported, ViewOrigin

STRICT_PHRASE = "this writes to a tensor that"

_UNSUPPORTED = {
    "out=... arguments don't support automatic differentiation": Unsupported.OUT_ARGUMENT,
    "backward calculation is triggered with a negative slope": Unsupported.NEGATIVE_SLOPE,
    "saved tensor that has been detached in-place": Unsupported.DETACHED_SAVE,
    "Can't detach views in-place": Unsupported.DETACHED_VIEW,
    "cannot resize variables that": Unsupported.RESIZE,
    "attempted to call in-place operation": Unsupported.CAPTURED,
    "vmap: inplace arithmetic": Unsupported.UNBATCHED,
    "(self, *extra_args) is not possible": Unsupported.UNBATCHED,
    "pack hook is modifying its input in place": Unsupported.PACK_HOOK,
    "marked as dirty during the forward method": Unsupported.DIRTY,
    "modifies inplace an input that is a view": Unsupported.DIRTY,
    "Functions which modify views in-place must": Unsupported.DIRTY,
    "selective activation checkpoint has been mutated": Unsupported.CACHED,
}
_VIEWS = {
    "function that returns multiple views": ViewOrigin.MANY,
    "was created in no_grad mode": ViewOrigin.NO_GRAD,
    "was created in inference mode and": ViewOrigin.INFERENCE_MODE,
    "of BackwardHookFunction": ViewOrigin.HOOK,
    "view was created inside a custom Function": ViewOrigin.FUNCTION,
}
_INFERENCE = {
    "Inplace update to inference tensor": InferenceUse.WRITE,
    "Cannot set version_counter for inference tensor": InferenceUse.WRITE,
    "Inference tensors cannot be saved for backward": InferenceUse.SAVE,
    "Inference tensors do not track version counter": InferenceUse.SAVE,
    "Setting requires_grad=True on inference tensor": InferenceUse.FLAG,
}
_TYPES = RuntimeError, FloatingPointError
# The first phrase that fits counts.
_PHRASES: tuple[tuple[str, Cause], ...] = (
    ("modified by an inplace operation", causes.UnknownWrite()),
    (STRICT_PHRASE, causes.UnknownWrite()),
    (nonfinite.GUARD_PHRASE, nonfinite.Nonfinite(nonfinite.Reached.GUARD)),
    (nonfinite.STRICT_PHRASE, nonfinite.Nonfinite()),
    ("backward through the graph a second time", causes.SecondBackward()),
    ("does not require grad and does not have a grad_fn", causes.UnknownCut()),
    ("appears to not have been used in the graph", causes.UnknownCut(is_unused_input=True)),
    ("a leaf Variable that requires grad", causes.LeafWrite()),
    ("leaf variable has been moved into the graph interior", causes.LeafWrite()),
    ("more than one element of the written-to tensor", causes.Overlap(True)),
    ("elements of the input tensor and the written-to tensor", causes.Overlap(False)),
    *((text, causes.ProtectedView(origin)) for text, origin in _VIEWS.items()),
    *((text, causes.InferenceTensor(use)) for text, use in _INFERENCE.items()),
    *((text, causes.UnsupportedWrite(form)) for text, form in _UNSUPPORTED.items()),
)


class Recognised(NamedTuple):
    error: BaseException
    """Torch's own error."""
    outer: BaseException
    """What the user saw, which may wrap it."""
    cause: Cause
    """As far as the message tells it."""


def is_in_place_message(message: str) -> bool:
    return any(phrase in message for phrase, _ in _PHRASES)


def recognise(outer: BaseException | None) -> Recognised | None:
    """Return the deepest in-place error among an exception and those that it was raised from."""
    found = None
    pending, seen = [outer], set()
    while pending:
        error = pending.pop(0)
        if outer is None or error is None or id(error) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, _TYPES) and error.args and isinstance(error.args[0], str):
            for phrase, cause in _PHRASES:
                if phrase in error.args[0]:
                    found = Recognised(error, outer, cause)
                    break
        # Errors that quote ours may wrap it, but an unrelated one during its handling is its own.
        if found is None or found.error is not error or error.__cause__:
            pending += [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
            pending.append(vars(error).get("inner_exception"))  # `torch.compile` hides it here
    if found is None and outer is not None and nonfinite.EVIDENCE in vars(outer):
        return Recognised(outer, outer, nonfinite.Nonfinite(nonfinite.Reached.NO_BACKWARD))
    return found
