"""The sentences for a NaN or an infinity. The advice follows from the operation and its values."""

from __future__ import annotations

import math
import re

from ipy_inplace.core.nonfinite import (
    BadValue,
    CaughtStops,
    FromAnotherRank,
    LeftInGradients,
    Nonfinite,
    Reached,
    SpoiledWeights,
    WayOn,
)
from ipy_inplace.core.records import Finding
from ipy_inplace.display.wording.causes import Wording, snippet, wording
from ipy_inplace.display.wording.coverage import FAULT_NAMES
from ipy_inplace.display.wording.prose import counted, listing, quoted, some_names

FAULT_NAMES[Nonfinite] = "non-finite gradient"

_CURES = {
    "softmax|logsumexp|attention|cross_entropy": "Keep one entry of each row unmasked, or mask "
    "with `torch.finfo(x.dtype).min` rather than `-inf`.",
    "^r?sqrt|^(linalg_)?(vector_)?norm|std|dist|hypot": "Keep the input above 0: "
    "`(x + eps).sqrt()`. Masking the result afterwards does not help.",
    "^x?log": "Keep the input above 0 with `.clamp_min(eps)`, or use `log_softmax`, `logsigmoid` "
    "or `torch.xlogy`.",
    "^exp": "Stay in log space with `logsumexp`, `log_softmax` or `softplus`, or subtract the "
    "maximum first.",
    "pow": "Keep the base of a fractional or negative power above 0 with `.clamp_min(eps)`.",
    "div|reciprocal": "Keep the divisor away from 0 with `+ eps` or `.clamp_min(eps)`. A "
    "`torch.where` around the result does not help.",
    "^a(rc)?(cos|sin|tanh)": "Clamp the input inside the range: `.clamp(-1 + eps, 1 - eps)`.",
    "^atan2|angle": "Keep the point away from the origin, where the angle has no derivative.",
    "svd|eig": "Its derivative is infinite where two singular values or eigenvalues are equal: add "
    "a little noise to the matrix.",
    r"\.step": "Lower the learning rate. In half precision, raise the optimizer's `eps`.",
    "^mean": "The mean of no elements is NaN: skip the term when the selection is empty.",
    "empty": "`torch.empty` leaves whatever was in memory: initialise the tensor.",
}
_CLEAN_THE_DATA = "Clean the data before the first operation on it: masking later does not help."
_DATA_OPERATIONS = re.compile(r"setitem|(as_|new_)?tensor|(masked_|index_)?fill|full(_like)?")
_HUGE = 1e8
_REACHED = {
    Reached.LOSS_ONLY: "The loss is not finite, although the gradients are.",
    Reached.SKIPPED_STEP: "The step seems to have been skipped or cleaned up.",
    Reached.NO_BACKWARD: "Your code or a library has tested it, and no backward went through it.",
    Reached.GUARD: "The guard has stopped the step, so the weights are those from before it.",
}
_DIVERGED = 1e4


@wording.register
def _unseen(cause: Nonfinite, finding: Finding) -> Wording:
    advice = "Look for a root, a logarithm or a division near 0, and for NaN in the data."
    if cause.reached is Reached.NO_BACKWARD:
        return Wording(
            "non-finite-gradients", "A variable of the failing code holds NaN", "", advice
        )
    return _words(cause, "A gradient is NaN or infinite", [], advice)


@wording.register
def _left(cause: LeftInGradients, finding: Finding) -> Wording:
    headline = "A gradient was non-finite before backward added to it"
    advice = "The optimizer's `zero_grad()` has to run before the loop."
    if cause.reached is Reached.GRADIENTS:
        advice += " If a step has read it, build the model again or load a checkpoint."
    return _words(cause, headline, ["An earlier backward has left it in `.grad`."], advice)


@wording.register
def _caught(cause: CaughtStops, finding: Finding) -> Wording:
    headline = f"The guard has stopped {cause.stopped:,} of {counted(cause.steps, 'step')}"
    why = "Each would have read a non-finite gradient, and the code has gone on after the error."
    advice = "To learn the line, let the `FloatingPointError` end the run."
    if cause.blocked:
        why += f" For {cause.blocked:,} of them, it had not cleared the old gradients."
        advice = f"To skip a bad step, call `zero_grad()` where you catch the error. {advice}"
    return Wording("non-finite-gradients", headline, why, advice)


@wording.register
def _received(cause: FromAnotherRank, finding: Finding) -> Wording:
    why = "No operation of this rank was seen to make it, and the ranks add up their gradients."
    headline = "This rank has only received a non-finite gradient from another"
    return _words(cause, headline, [why], "The report of the rank that made it has the line.")


@wording.register
def _spoiled(cause: SpoiledWeights, finding: Finding) -> Wording:
    name = quoted(finding.tensor.name) if finding.tensor.name else "A weight"
    headline = f"{name} already held {_value(cause)} before this step"
    advice = "Build the model again, or load a checkpoint"
    if cause.reached is Reached.GUARD:
        why = "A step has overflowed on finite gradients, or it happened before the guard was on."
        return Wording("non-finite-gradients", headline, why, f"{advice}, and check the rate.")
    advice += ", and train under `%inplace guard`. It stops the first bad step, and names its line."
    return Wording("non-finite-gradients", headline, "An earlier run has spoiled it.", advice)


@wording.register
def _born(cause: BadValue, finding: Finding) -> Wording:
    line, operation, sentences = snippet(finding.blamed) or "This code", cause.operation, []
    if cause.is_given:
        name = finding.tensor.name or "an input"
        headline = f"{line} reads {name if ' ' in name else quoted(name)}, which already holds "
        headline += _value(cause)
        sentences.append("No tracked operation put it there.")
    else:
        what = f"has {'a NaN' if cause.is_nan else 'an infinite'} derivative"
        # A long chain of calls is cut short before the one that counts.
        subject = quoted(operation) if line.endswith("…`") else line
        verb = "takes in" if operation.endswith("tensor") else "makes"
        headline = f"{subject} {what if cause.in_backward else f'{verb} {_value(cause)}'}"
        ends = {Reached.LOSS_ONLY: ", which reaches the loss", Reached.NO_BACKWARD: ""}
        headline += ends.get(cause.reached, ", which reaches the gradients")
        if cause.is_of_one_element:
            sentences.append(f"{quoted(operation)} got a single element.")
        elif inputs := listing([_values(*pair) for pair in cause.inputs]):
            sentences.append(f"{quoted(operation)} got {inputs}.")
        sentences += [f"Its infinities come from {listing(cause.masks)}."] if cause.masks else []
    sentences += _in_library(cause, finding)
    sentences += _where(cause, finding.tensor.shape)
    return _words(cause, headline, sentences, _cure(cause, finding.tensor.dtype))


def _words(cause: Nonfinite, headline: str, sentences: list[str], advice: str) -> Wording:
    if cause.is_loss_finite:
        sentences.append("The loss itself is finite.")
    if cause.call > 1:
        sentences.append(f"It first happened in backward call {cause.call:,} from this line.")
    sentences += [_REACHED[cause.reached]] if cause.reached in _REACHED else []
    if cause.way_on:
        advice += f" {_way_on(cause.way_on)}"
    return Wording("non-finite-gradients", headline, " ".join(sentences), advice)


def _way_on(way: WayOn) -> str:
    said = []
    if way.statistics:
        said.append(
            f"There is a bad value in {some_names(way.statistics)} too: call "
            "`reset_running_stats()` on such a layer, or load its values from a checkpoint."
        )
    if way.state:
        said.append(f"Reset {some_names(way.state)}, or the next step reads a bad value there.")
    if way.largest_weight > _DIVERGED:
        said.append(
            f"A weight is as large as {way.largest_weight:.2g}. If training has diverged, load a "
            "checkpoint or build the model again, and lower the learning rate."
        )
    said.append("To go on from these weights, clear the gradients and run the loop again.")
    return " ".join(said)


def _in_library(cause: BadValue, finding: Finding) -> list[str]:
    """The user's own line may be just `trainer.train()`."""
    frames = finding.blamed.library_frames if finding.blamed else []
    others = [frame for frame in frames if "torch" not in re.split(r"[\\/]", frame.file or "")]
    places = (f"{quoted(frame.code.strip())} at {frame.label}" for frame in others[-1:])
    return [f"The operation is {quoted(cause.operation)}, in {place}." for place in places]


def _where(cause: BadValue, shape: tuple[int, ...] | None) -> list[str]:
    if not cause.element or not shape or shape[0] == 1:
        return []
    subject = "It" if cause.has_same_values else "In the re-run, whose batch may differ, it"
    first = f"{subject} is first at `{list(cause.element)}` of `{shape}`"
    others = f", one of {cause.bad_rows:,} that are hit" if cause.bad_rows > 1 else ""
    return [f"{first}: sample {cause.element[0]}{others}, if the first dimension is the batch."]


def _cure(cause: BadValue, dtype: str | None) -> str:
    operation, values = cause.operation, [value for pair in cause.inputs for value in pair]
    if cause.is_given and not (cause.way_on and cause.way_on.state):
        return f"{_CLEAN_THE_DATA} If it is state that an earlier step has spoiled, reset it."
    if cause.is_given or _DATA_OPERATIONS.fullmatch(operation):
        return _CLEAN_THE_DATA
    if cause.is_of_one_element:
        return "One element has no spread, so adding to it does not help: skip such a batch."
    if re.match("r?sqrt|log", operation) and values and values[0] < -1e-3:
        return (
            "The input is well below 0: make it positive before this operation. A `torch.where` "
            "around the result does not help."
        )
    if cure := next((c for pattern, c in _CURES.items() if re.search(pattern, operation)), None):
        return cure
    if cause.masks or (cause.is_nan and any(map(math.isinf, values))):
        return (
            "`0 * inf` and `inf - inf` are NaN: replace the masked entries before this operation."
        )
    if dtype == "float16":
        return "float16 ends at 65,504: compute this in float32 with `.float()`, or use bfloat16."
    if any(abs(value) > _HUGE for value in values):
        return "If the inputs have grown over the steps, lower the learning rate or clip gradients."
    return "Keep its inputs within the range in which it has a finite value and derivative."


def _value(cause: Nonfinite) -> str:
    return "NaN" if cause.is_nan else "an infinity"


def _values(low: float, high: float) -> str:
    if math.isnan(low):
        return "NaN"
    return _number(low) if low == high else f"values from {_number(low)} to {_number(high)}"


def _number(value: float) -> str:
    """Four digits, or as many as it takes not to pass for the edge of a range, such as 1."""
    texts = (f"{value + 0.0:.{digits}g}" for digits in range(4, 18))  # no negative zero
    return next(text for text in texts if abs(float(text)) != 1 or abs(value) == 1)
