"""The sentences for each cause: a headline, why it counts, and what to do without a fix."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from ipy_inplace.core import causes
from ipy_inplace.core.causes import Cause, Unnoticed
from ipy_inplace.core.places import Frame
from ipy_inplace.core.records import Finding
from ipy_inplace.display.wording.prose import quoted

_LONGEST_SNIPPET = 48
COPY = "Write into a copy (`.clone()`), or give the saving line a copy."


class Wording(NamedTuple):
    page: str
    """In docs/causes."""
    headline: str
    why: str
    advice: str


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
        f"{COPY} Or collect the pieces in a list, and `torch.stack` them.",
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
        f"Let {at(finding.needed, 'backward')} come before {at(finding.written)}, or compute "
        f"{at(finding.saved, 'the forward pass')} again after that step.",
    )


@wording.register
def _old_graph(cause: causes.OldGraph, finding: Finding) -> Wording:
    saved = at(finding.saved, "the old result")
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
    return Wording("silent-writes", headline, why, f"{COPY} Or write only after backward.")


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
        f"Sum the losses and call backward once, or compute {at(finding.saved, 'that part')} "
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


def subject(finding: Finding) -> str:
    name = finding.tensor.name
    if name is None:
        return "a tensor"
    return f"the {name}" if name.startswith(("output of ", "input of ")) else quoted(name)


def at(site: Frame | None, otherwise: str = "") -> str:
    return f"{snippet(site)} at {site.label}" if site else otherwise


def snippet(site: Frame | None) -> str | None:
    if site is None:
        return None
    text = " ".join(site.split()[1].split()) or site.label
    if len(text) > _LONGEST_SNIPPET:
        head = text[:_LONGEST_SNIPPET]
        whole_words = re.match(r".*?\S\s\S{0,2}= |.*[ (]", head)
        text = f"{whole_words[0] if whole_words else head}…"
    return quoted(text)
