"""The sentences for the writes that autograd refuses."""

from __future__ import annotations

from ipy_inplace.core import causes
from ipy_inplace.core.causes import InferenceUse, Unsupported, ViewOrigin
from ipy_inplace.core.records import Finding
from ipy_inplace.display.wording.causes import Wording, snippet, subject, wording


@wording.register
def _leaf(cause: causes.LeafWrite, finding: Finding) -> Wording:
    return Wording(
        "leaves",
        _refused(finding, "a leaf that requires grad"),
        f"{subject(finding)} is a leaf that requires grad: its gradient belongs to its present "
        "value, so autograd records no write to it or to a view of it.",
        "Update or initialise it under `torch.no_grad()`; in a forward pass, write to a copy.",
    )


_VIEW_ORIGINS = {
    ViewOrigin.MANY: "is one of several views from a single call (`chunk`, `split`, `unbind`)",
    ViewOrigin.NO_GRAD: "is a view that was taken under `torch.no_grad()`",
    ViewOrigin.INFERENCE_MODE: "is a view that was taken under `torch.inference_mode()`",
    ViewOrigin.FUNCTION: "is a view that a custom `autograd.Function` returned",
    ViewOrigin.HOOK: "passes a module with a full backward hook, which makes it a view",
}


@wording.register
def _view(cause: causes.ProtectedView, finding: Finding) -> Wording:
    name, origin = subject(finding), _VIEW_ORIGINS[cause.origin]
    if cause.wrote_base:
        what = "the base of a protected view"
        why = f"A later line uses a part of {name} that {origin}, and so cannot follow a write."
    else:
        what = "a view that autograd protects"
        why = f"{name} {origin}, and autograd cannot record a write to it."
    advice = (
        "Use the out-of-place form, or write to a clone. If the write is meant to reach the "
        "base, take the view by plain indexing."
    )
    return Wording("restricted-views", _refused(finding, what), why, advice)


_INFERENCE_USES = {
    InferenceUse.WRITE: ("writes to", "cannot be changed outside it"),
    InferenceUse.SAVE: ("saves", "such a tensor cannot be saved for backward"),
    InferenceUse.FLAG: ("asks for the gradient of", "such a tensor cannot require grad"),
}


@wording.register
def _inference(cause: causes.InferenceTensor, finding: Finding) -> Wording:
    verb, limit = _INFERENCE_USES[cause.use]
    return Wording(
        "inference-tensors",
        _refused(finding, "an inference tensor", verb),
        f"{subject(finding)} was made under `torch.inference_mode()`, and {limit}.",
        "Make it under `torch.no_grad()`, or use a clone.",
    )


@wording.register
def _overlap(cause: causes.Overlap, finding: Finding) -> Wording:
    if cause.is_expanded:
        why = (
            f"{subject(finding)} was expanded without a copy, so several of its elements are one "
            "place in memory."
        )
    else:
        why = (
            "The part that is read and the part that is written overlap in memory, so the result "
            "would depend on the order of the copy."
        )
    headline = _refused(finding, "whose memory overlaps")
    return Wording("overlapping-memory", headline, why, "Clone it before the write.")


_UNSUPPORTED = {
    Unsupported.OUT_ARGUMENT: (
        "Autograd cannot differentiate a call with `out=`, and an argument requires grad.",
        "Drop `out=` and use the result, or call it under `torch.no_grad()`.",
    ),
    Unsupported.NEGATIVE_SLOPE: (
        "In place and with a negative slope, the output no longer tells the sign of the input.",
        "Use the out-of-place form.",
    ),
    Unsupported.DETACHED_SAVE: (
        "`detach_()` takes the history from a tensor that was saved for backward.",
        "Write `x = x.detach()`.",
    ),
    Unsupported.DETACHED_VIEW: (
        "A view cannot be detached in place.",
        "Write `x = x.detach()`.",
    ),
    Unsupported.RESIZE: (
        "A tensor that requires grad cannot be resized.",
        "Use `reshape` or `view`, or make a new tensor.",
    ),
    Unsupported.CAPTURED: (
        "A function under a `torch.func` transform may not write to a tensor from outside it.",
        "Pass the tensor in as an argument, or make a new one from it.",
    ),
    Unsupported.UNBATCHED: (
        "Under `vmap`, a tensor without the batch dimension cannot take batched values.",
        "Use the out-of-place form, or make the tensor from a batched one, as with `x.new_zeros`.",
    ),
    Unsupported.PACK_HOOK: (
        "A hook that packs saved tensors changed its input.",
        "Let the hook work on a copy.",
    ),
    Unsupported.DIRTY: (
        "A custom Function has to return what it marks as dirty, and nothing else if that is a "
        "view.",
        "Return the tensor that was changed, or change a copy.",
    ),
    Unsupported.CACHED: (
        "Selective checkpointing had cached a tensor that was then changed.",
        "Use the out-of-place form, or let the policy recompute that operation.",
    ),
}


@wording.register
def _unsupported(cause: causes.UnsupportedWrite, finding: Finding) -> Wording:
    code = snippet(finding.written) or "This code"
    headline = f"{code} changes {subject(finding)} in a way that autograd does not support"
    return Wording("unsupported-writes", headline, *_UNSUPPORTED[cause.form])


def _refused(finding: Finding, what: str, verb: str = "writes to") -> str:
    return f"{snippet(finding.written) or 'This code'} {verb} {subject(finding)}, {what}"
