"""The sentences for cut graphs, wrong derivatives and shared gradients."""

from __future__ import annotations

from ipy_inplace.core import causes
from ipy_inplace.core.causes import CutBy, Lost, Unused
from ipy_inplace.core.records import Finding
from ipy_inplace.display.wording.causes import Wording, snippet, wording
from ipy_inplace.display.wording.coverage import FAULT_NAMES
from ipy_inplace.display.wording.prose import listing, quoted, some_names

FAULT_NAMES[causes.MissingPath] = "cut graph"
_CUTS = {
    CutBy.DETACH: (
        "`.detach()` and `.data` keep the values but not their history, so backward stops there.",
        "Use the tensor itself. To avoid an in-place error, `.clone()` alone is enough. For NumPy "
        "code, use torch's functions, or wrap it in an `autograd.Function`.",
    ),
    CutBy.NUMBER: (
        "It makes a plain Python number, which has no history, and that number goes into the loss.",
        "Keep the tensor for the loss, and take the number only for the log.",
    ),
    CutBy.REWRAP: (
        "It makes a new leaf with the same values, and without their history.",
        "Use the tensor itself, and join several with `torch.stack`.",
    ),
    CutBy.CHECKPOINT: (
        "A reentrant checkpoint records nothing unless one of its own inputs requires grad, "
        "whatever parameters it uses inside.",
        "Pass `use_reentrant=False`.",
    ),
    CutBy.GRADIENT: (
        "Without `create_graph=True`, the result of `autograd.grad` has no history.",
        "Pass `create_graph=True`.",
    ),
    CutBy.NO_GRAD: (
        "The forward pass runs with grad mode off there, so no graph is recorded.",
        "Run the part that is trained outside `no_grad` and `inference_mode`.",
    ),
    CutBy.LEFT_OFF: (
        "It turns grad mode off until something turns it on again, in later cells too, so no graph "
        "is recorded.",
        "Call `torch.set_grad_enabled(True)` before training, and evaluate in a "
        "`with torch.no_grad():` block.",
    ),
    CutBy.STEP_FUNCTION: (
        "Like a comparison or `argmax`, this operation has no derivative.",
        "Train on the continuous values, such as logits or probabilities. Where the forward pass "
        "must be hard, use `hard + soft - soft.detach()` or `F.gumbel_softmax`.",
    ),
    CutBy.FREEZE: (
        "It freezes what the optimizer holds, and nothing else in the loss requires grad.",
        "Call `requires_grad_(True)` on the part that is to be trained.",
    ),
    CutBy.SAMPLE: (
        "`sample()` draws without a graph, so no gradient flows back into the distribution.",
        "Call `rsample()`, which keeps the graph.",
    ),
    CutBy.GATHER: (
        "`all_gather` fills its outputs without a graph, also the one of this rank.",
        "Put this rank's own tensor back into the list, or use "
        "`torch.distributed.nn.functional.all_gather`.",
    ),
    CutBy.FLAT: (
        "Its derivative is zero everywhere, so backward hands on nothing but zeros.",
        "Pass the gradient straight through, as in `x + (x.round() - x).detach()`, or train on the "
        "continuous values. For a random draw, use a distribution's `rsample()`.",
    ),
}
_LOST = {
    Lost.PARAMETERS: "{line} {cuts}, so no gradient reaches {names}",
    Lost.ALL_BUT_PENALTY: "{line} {cuts}, so only a penalty without data reaches {names}",
    Lost.LATER_STEPS: "{line} {cuts}, and in the last steps no gradient has reached {names}",
    Lost.TERM: "{line} {cuts}, so a part of the loss sends no gradient through it to {names}",
}
_UNUSED = {
    Unused.SIBLING: (
        "A slice, view or copy is a new tensor. The output was computed from the original, not "
        "from this one.",
        "Differentiate with respect to the original and slice the gradient, or make this tensor "
        "first and compute the output from it.",
    ),
    Unused.LATE: (
        "It was made, or told to require grad, only after the forward pass had begun.",
        "Do that before the forward pass, and compute the output from this very tensor.",
    ),
    Unused.APART: (
        "No operation that led to the output used it.",
        "Leave it out of `inputs`, or pass `allow_unused=True` to get `None` for it.",
    ),
}


@wording.register
def _unknown_cut(cause: causes.UnknownCut, finding: Finding) -> Wording:
    headline = "The loss has no graph, so there is nothing to differentiate"
    if cause.is_unused_input:
        headline = "The output was not computed from one of the tensors in `inputs`"
    unused = (
        " If it is unused on purpose, pass `allow_unused=True`." if cause.is_unused_input else ""
    )
    return Wording(
        "cut-graphs",
        headline,
        "Either a line on the way left the graph, or the tensors never required grad.",
        "Look for `.detach()`, `.item()`, `.data`, NumPy, `torch.tensor(…)`, `argmax` and "
        "`no_grad` in the forward pass, and check that what you train has `requires_grad=True`."
        + unused,
    )


@wording.register
def _cut(cause: causes.Cut, finding: Finding) -> Wording:
    why, advice = _CUTS[cause.by]
    starved = some_names(cause.starved) or "what comes before it"
    sentences = [why]
    if cause.forced_at:
        sentences.append(
            f"Forcing `requires_grad` at {cause.forced_at.label} only hides the error."
        )
    if cause.others:
        sentences.append(f"Another path to the loss is cut at {listing(cause.others)}.")
    if cause.is_doubtful and cause.lost is Lost.TERM:
        sentences.append("If that value is meant to be a constant, all is well.")
    elif cause.is_doubtful:
        sentences.append("If that part is frozen on purpose, all is well.")
        advice += " To freeze it on purpose, call `requires_grad_(False)` on it."
    cuts = "has a gradient of zero" if cause.by is CutBy.FLAT else "cuts the graph"
    headline = _LOST[cause.lost].format(line=_line(finding), cuts=cuts, names=starved)
    return Wording("cut-graphs", headline, " ".join(sentences), advice)


@wording.register
def _unused(cause: causes.UnusedInput, finding: Finding) -> Wording:
    name = quoted(finding.tensor.name) if finding.tensor.name else "one of the tensors in `inputs`"
    return Wording("cut-graphs", f"The output was not computed from {name}", *_UNUSED[cause.reason])


@wording.register
def _derivative(cause: causes.WrongDerivative, finding: Finding) -> Wording:
    name = finding.tensor.name or "?"
    element = f"{name}[{', '.join(map(str, cause.element))}]" if cause.element else name
    verb = "is not the derivative" if cause.is_doubtful else "returns a wrong gradient"
    why = (
        f"At {quoted(element)} = {cause.value:.4g}, for a random incoming gradient, it returns "
        f"{cause.returned:.4g}, but finite differences of `forward` give {cause.expected:.4g}."
    )
    advice = (
        f"Derive the gradient for {quoted(name)} again. If `forward` uses only torch's "
        "operations, a plain function needs no backward at all."
    )
    if cause.is_swapped:
        why += " The right values are there, in another position."
        advice = "Return the gradients in the order of the arguments of `forward`."
    elif cause.ignores_incoming:
        why += " It returns the same when the incoming gradient changes its sign."
        advice = "Multiply by the incoming gradient, once: that is the chain rule."
    elif cause.is_doubtful:
        why += " If it is a surrogate or a clipped gradient on purpose, all is well."
    inputs = some_names([name, *cause.others])
    headline = f"{quoted(f'{cause.function}.backward')} {verb} for {inputs}"
    return Wording("wrong-derivatives", headline, why, advice)


@wording.register
def _shared(cause: causes.SharedGradientWrite, finding: Finding) -> Wording:
    sharer = snippet(finding.saved) or "Addition"
    return Wording(
        "shared-gradients",
        f"{_line(finding)} overwrites a gradient that another branch shares",
        f"In backward, {sharer} hands one and the same tensor to both of its inputs, so the other "
        "branch gets the changed values too.",
        "Return a new tensor from the hook or the backward: `return grad * k`, not `grad *= k`.",
    )


def _line(finding: Finding) -> str:
    return snippet(finding.blamed) or "This code"
