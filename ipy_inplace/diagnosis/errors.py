"""Recognise torch's in-place errors by their text. This runs on every failing cell, so no torch."""

from __future__ import annotations

from typing import NamedTuple

from ipy_inplace.records import Kind

_PHRASES: tuple[tuple[str, Kind, str], ...] = (
    ("modified by an inplace operation", "saved", ""),
    ("this writes to a tensor that", "saved", "strict"),
    ("backward through the graph a second time", "twice", ""),
    ("a view of a leaf Variable that requires grad", "leaf", "view"),
    ("a leaf Variable that requires grad", "leaf", ""),
    ("leaf variable has been moved into the graph interior", "leaf", ""),
    ("function that returns multiple views", "view", "many"),
    ("view was created in no_grad mode", "view", "no_grad"),
    ("view was created in inference mode", "view", "inference_mode"),
    ("Output 0 of BackwardHookFunction", "view", "hook"),
    ("view was created inside a custom Function", "view", "function"),
    ("Inplace update to inference tensor", "inference", "write"),
    ("Inference tensors cannot be saved for backward", "inference", "save"),
    ("Inference tensors do not track version counter", "inference", "save"),
    ("more than one element of the written-to tensor", "overlap", "expanded"),
    ("elements of the input tensor and the written-to tensor", "overlap", "partial"),
)


class Recognised(NamedTuple):
    error: BaseException
    """Torch's own error."""
    outer: BaseException
    """What the user saw, which may wrap it."""
    kind: Kind
    variant: str


def recognise(outer: BaseException | None) -> Recognised | None:
    """The deepest in-place error among an exception and those that it was raised from."""
    found = None
    pending, seen = [outer], set()
    while pending:
        error = pending.pop(0)
        if outer is None or error is None or id(error) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, RuntimeError) and error.args and isinstance(error.args[0], str):
            for phrase, kind, variant in _PHRASES:
                if phrase in error.args[0]:
                    found = Recognised(error, outer, kind, variant)
                    break
        # Errors that quote ours may wrap it, but an unrelated one during its handling is its own.
        if found is None or found.error is not error or error.__cause__:
            pending += [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    return found
