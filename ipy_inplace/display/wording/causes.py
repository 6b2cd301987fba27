"""The sentences for each cause: a headline, why it counts, and what to do without a fix."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.core import causes
from ipy_inplace.core.causes import Cause, InferenceUse, Unnoticed, Unsupported, ViewOrigin
from ipy_inplace.core.places import Frame
from ipy_inplace.core.records import Finding
from ipy_inplace.display.wording.prose import quoted

_LONGEST_SNIPPET = 48
_COPY = "Write into a copy (`.clone()`), or give the saving line a copy."


class Wording(NamedTuple):
    page: str
    """In docs/causes."""
    headline: str
    why: str
    advice: str


def explained(finding: Finding) -> Finding:
    """Return the finding with its sentences."""
    words = wording(finding.cause, finding)
    sentences: list[str | None] = [words.why, _reset(finding)]
    if module := finding.in_eval_mode and quoted(finding.in_eval_mode):
        words = words._replace(headline=f"{module} is trained in eval mode, so {words.headline}")
        sentences.insert(0, "This write runs only in eval mode, which `train()` ends.")
    if finding.cause.spoils_save:
        sentences += [_sharing(finding), _extent(finding)]
    if finding.held_by:
        sentences.append(f"A backward through {quoted(finding.held_by)} will fail.")
    return replace(
        finding,
        headline=_capitalised(words.headline),
        why=" ".join(map(_capitalised, filter(None, sentences))),
        page=f"docs/causes/{words.page}.md",
    )


@functools.singledispatch
def wording(cause: Cause, finding: Finding) -> Wording:
    """Each cause registers its own. This one is for a write that was not seen."""
    return Wording(
        "in-place-arithmetic",
        _overwrites(finding),
        "Something changed it in place after it was saved.",
        "Look for `+=`, `x[i] = …`, methods that end in `_`, `inplace=True` and optimizer steps "
        "between the forward pass and backward.",
    )


@wording.register
def _arithmetic(cause: causes.Arithmetic, finding: Finding) -> Wording:
    return Wording(
        "in-place-arithmetic",
        _overwrites(finding),
        f"{quoted(cause.operation)} changes {subject(finding)} in place, rather than making a new "
        "tensor.",
        "Make a new tensor: write `x = x + y` for `x += y`, and `x.add(y)` for `x.add_(y)`.",
    )


@wording.register
def _index(cause: causes.IndexAssignment, finding: Finding) -> Wording:
    return Wording(
        "index-assignment",
        _overwrites(finding),
        f"Assigning to an index or a slice writes into {subject(finding)} in place.",
        f"{_COPY} Or collect the pieces in a list, and `torch.stack` them.",
    )


@wording.register
def _layer(cause: causes.InPlaceLayer, finding: Finding) -> Wording:
    return Wording(
        "inplace-modules",
        _overwrites(finding),
        f"{quoted(cause.layer)} has `inplace=True`, so it overwrites its input.",
        "Build that layer without `inplace=True`.",
    )


@wording.register
def _refill(cause: causes.Refill, finding: Finding) -> Wording:
    return Wording(
        "reused-buffers",
        _overwrites(finding),
        f"{quoted(cause.operation)} refills {subject(finding)} in place, while the graph still "
        "counts on its old contents.",
        "Make a new tensor each time, or refill it only after backward.",
    )


@wording.register
def _step(cause: causes.OptimizerStep, finding: Finding) -> Wording:
    return Wording(
        "optimizer-steps",
        _overwrites(finding),
        "An optimizer step updates the weights in place, and this graph was built on the old ones.",
        f"Let {_at(finding.needed, 'backward')} come before {_at(finding.written)}, or compute "
        f"{_at(finding.saved, 'the forward pass')} again after that step.",
    )


@wording.register
def _old_graph(cause: causes.OldGraph, finding: Finding) -> Wording:
    saved = _at(finding.saved, "the old result")
    if cause.was_built_again:
        age = "This part of the graph is left over from an earlier step"
        advice = f"Detach or clear whatever carries {saved} into the next step."
    else:
        age = "This part of the graph was built before an earlier pass of the same backward line"
        advice = f"Compute {saved} again after each update, or detach it if it is a constant."
    why = f"{age}, and {subject(finding)} has been updated in place since."
    return Wording("stale-graphs", _overwrites(finding), why, advice)


@wording.register
def _library(cause: causes.LibraryWrite, finding: Finding) -> Wording:
    return Wording(
        "hidden-writes",
        _overwrites(finding),
        f"The write is inside a library: {snippet(cause.line)} at {quoted(cause.line.label)} "
        f"changes {subject(finding)} in place.",
        "Look for a setting that avoids the write, call it after backward, or pass it a copy.",
    )


_UNNOTICED = {
    Unnoticed.DATA: "A write through `.data` bypasses the version counter",
    Unnoticed.NUMPY: "{} shares memory with NumPy or other code whose writes torch cannot count",
    Unnoticed.FUSED: "A fused optimizer does not count its writes",
    Unnoticed.STATISTICS: "Batch norm updates its running statistics without counting the write",
    Unnoticed.HOOKS: "Saved-tensor hooks switch torch's version check off",
    Unnoticed.CTX: "A tensor kept on `ctx`, rather than by `save_for_backward`, is never checked",
    Unnoticed.CHECKPOINT: "Checkpointed code reads {} again during backward, unchecked",
}


@wording.register
def _silent(cause: causes.SilentWrite, finding: Finding) -> Wording:
    headline, reason = _overwrites(finding), _UNNOTICED[cause.reason].format(subject(finding))
    if finding.needed:
        headline = f"Wrong gradients: {headline}"
        why = f"{reason}, so backward read the new values and raised no error."
    else:
        why = f"{reason}, so a later backward would use the new values without a warning."
    return Wording("silent-writes", headline, why, f"{_COPY} Or write only after backward.")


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


@wording.register
def _twice(cause: causes.SecondBackward, finding: Finding) -> Wording:
    first, save = snippet(finding.written), snippet(finding.saved)
    if first and save:
        freer = "an earlier pass" if cause.in_every_step else first
        headline = f"{snippet(finding.needed)} needs what {save} saved, but {freer} has freed it"
    else:
        headline = "Backward went through a part of the graph that an earlier backward has freed"
    if cause.in_every_step and cause.was_built_again:
        shared = "this pass reaches back into the graph of an earlier one."
    elif cause.in_every_step:
        shared = "this part was built once, before the earlier pass, and both passes reach it."
    else:
        shared = "both backward calls go through this part."
    return Wording(
        "backward-twice",
        headline,
        f"Backward frees what the graph has saved, and {shared}",
        f"Sum the losses and call backward once, or compute {_at(finding.saved, 'that part')} "
        "again before each backward. If it is a constant, detach it.",
    )


def _overwrites(finding: Finding) -> str:
    name, write, save = subject(finding), snippet(finding.written), snippet(finding.saved)
    saver = save or (quoted(finding.node) if finding.node else "autograd")
    if write is None:
        return f"{name} was overwritten after {saver} saved it for backward"
    if write != save:
        return f"{write} overwrites {name}, which {saver} saved for backward"
    if len({site.place for site in (finding.written, finding.saved) if site}) > 1:
        return f"A second {write} overwrites {name}, which the first saved for backward"
    return f"{write} both saves {name} for backward and overwrites it"


def _refused(finding: Finding, what: str, verb: str = "writes to") -> str:
    return f"{snippet(finding.written) or 'This code'} {verb} {subject(finding)}, {what}"


def subject(finding: Finding) -> str:
    name = finding.tensor.name
    if name is None:
        return "a tensor"
    return f"the {name}" if name.startswith(("output of ", "input of ")) else quoted(name)


def _sharing(finding: Finding) -> str | None:
    for link in finding.links:
        if link.name and link.base and link.base != link.name:
            tie = "another name for" if link.operation == "alias" else "a view of"
            tie = "are views of" if ", " in link.name else f"is {tie}"
            return f"{quoted(link.name)} {tie} {quoted(link.base)}, not a copy."
    return None


def _reset(finding: Finding) -> str | None:
    if (reset := finding.reset) is None:
        return None
    return f"{_at(reset)} resets the values of that state, but keeps its graph."


def _at(site: Frame | None, otherwise: str = "") -> str:
    return f"{snippet(site)} at {site.label}" if site else otherwise


def _extent(finding: Finding) -> str | None:
    if finding.cause.is_silent or finding.elements_changed is None:
        return None
    if finding.elements_changed:
        return "The saved elements really changed."
    return (
        "The saved elements did not change, but a tensor and its views share one version counter, "
        "so any write to it counts."
    )


def snippet(site: Frame | None) -> str | None:
    if site is None:
        return None
    text = " ".join(site.split()[1].split()) or site.label
    if len(text) > _LONGEST_SNIPPET:
        head = text[:_LONGEST_SNIPPET]
        whole_words = re.match(r".*?\S\s\S{0,2}= |.*[ (]", head)
        text = f"{whole_words[0] if whole_words else head}…"
    return quoted(text)


def _capitalised(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
