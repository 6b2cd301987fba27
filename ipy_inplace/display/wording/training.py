"""The sentences for a loop that raises nothing, and does not train as it was meant to."""

from __future__ import annotations

from ipy_inplace.core import training
from ipy_inplace.core.records import Finding
from ipy_inplace.core.training import Omission, Stall
from ipy_inplace.display.wording.causes import Wording, at, snippet, wording
from ipy_inplace.display.wording.coverage import FAULT_NAMES
from ipy_inplace.display.wording.prose import counted, quoted, some_names

FAULT_NAMES.update(
    {
        training.ClearingFault: "stale or lost gradient",
        training.GraphsPileUp: "pile of graphs",
        training.StrayBroadcast: "stray broadcast",
        training.LossFault: "misplaced softmax",
    }
)
_REBUILD = "Build the optimizer again, from the parameters of the model that you train."
_OMISSIONS = {
    Omission.LEFT_OUT: (
        "{optimizer} does not hold {them}.",
        "Give {them} to an optimizer. To keep {them} fixed, call `requires_grad_(False)`, "
        "which also saves time.",
    ),
    Omission.UNREGISTERED: (
        "`parameters()` passes over plain lists, dicts and tensors, and {optimizer} "
        "does not hold {them}.",
        "Use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`, and build the optimizer again.",
    ),
    Omission.MADE_LATER: ("{line} made {them} after {optimizer} was built.", _REBUILD),
    Omission.NEVER_STEPS: (
        "{optimizer} holds {them}, but has taken no step.",
        "Call its `step()` after backward.",
    ),
}
_STALLS = {
    Stall.FROZEN: (
        "Every parameter that it holds is frozen.",
        "Build it from the parameters that are to be trained, or call `requires_grad_(True)` on "
        "those that it holds.",
    ),
    Stall.UNREACHED: ("No backward call has reached any parameter that it holds.", _REBUILD),
    Stall.NO_BACKWARD: (
        "No backward call has run, so there is no gradient.",
        "Call `backward()` on the loss before the step.",
    ),
    Stall.NO_RATE: (
        "Its learning rate is 0.",
        "Set a learning rate. If a scheduler sets it, check what that computes; if it has run down "
        "to 0, build it and the optimizer again.",
    ),
    Stall.ZERO_GRADIENTS: (
        "Every gradient that it has read was zero or missing.",
        "Look for a loss that is flat here: a factor of 0, a `clamp`, or units that are saturated.",
    ),
    Stall.UNEXPLAINED: (
        "Its parameters have gradients, and keep their values.",
        "If the updates are lost to rounding, raise the learning rate or keep the weights in "
        "float32.",
    ),
}


@wording.register
def _not_stepped(cause: training.NotStepped, finding: Finding) -> Wording:
    why, advice = _OMISSIONS[cause.omission]
    them = "it" if len(cause.parameters) == 1 else "them"
    why = why.format(
        them=them, optimizer=_optimizer(cause), line=at(finding.blamed, "A later line")
    )
    if cause.is_doubtful:
        why += " If that part is not meant to train here, all is well."
    headline = f"Backward reaches {_parameters(cause.parameters)}, but nothing updates {them}"
    return Wording("idle-optimizers", headline, why, advice.format(them=them))


@wording.register
def _idle(cause: training.IdleSteps, finding: Finding) -> Wording:
    why, advice = _STALLS[cause.stall]
    if cause.parameters:
        why += f" The gradients go to {some_names(cause.parameters)}, which nothing updates."
    headline = f"{_optimizer(cause)} has moved no weight in {counted(cause.steps, 'step')}"
    return Wording("idle-optimizers", headline, why, advice)


@wording.register
def _anew(cause: training.MadeAnew, finding: Finding) -> Wording:
    fate = "one update" if cause.is_stepped else "one gradient and no update"
    return Wording(
        "idle-optimizers",
        f"{_line(finding)} makes new parameters in each step, so they never learn",
        f"In at least {counted(cause.times, 'step')}, what it made got {fate}.",
        "Make each layer once: in `__init__`, before the loop, and before the optimizer is built.",
    )


@wording.register
def _not_cleared(cause: training.NotCleared, finding: Finding) -> Wording:
    names = _parameters(cause.parameters)
    if cause.has_new_gradient:
        why = f"Backward adds to `.grad`, and nothing has cleared it in between for {names}."
    else:
        why = f"Nothing has cleared or renewed the gradients of {names} in between."
    how = "Set `.grad = None`" if cause.is_by_hand else "Call the optimizer's `zero_grad()`"
    headline = f"{_line(finding)} reads gradients that an earlier step has used"
    return Wording("uncleared-gradients", headline, why, f"{how} once for each step.")


@wording.register
def _cleared(cause: training.ClearedTooSoon, finding: Finding) -> Wording:
    if cause.keeps_last:
        return Wording(
            "uncleared-gradients",
            f"{_line(finding)} clears gradients that no step has read",
            f"Backward runs several times for each {at(cause.step, 'step')}, which reads only the "
            "gradients of the last.",
            "To add them up, clear them only after the step. Otherwise, step after each backward.",
        )
    return Wording(
        "uncleared-gradients",
        f"{_line(finding)} clears the gradients before the step has read them",
        f"It runs between backward and {at(cause.step, 'the step')}, so the gradients of "
        f"{_parameters(cause.parameters)} are lost.",
        "Clear the gradients before backward, or after the step.",
    )


@wording.register
def _pile(cause: training.GraphsPileUp, finding: Finding) -> Wording:
    holder = quoted(cause.holder)
    if cause.is_at_keeper:
        headline = f"{_line(finding)} keeps one graph after another alive, in {holder}"
    else:
        headline = f"{holder} keeps one result of {_line(finding)} after another, with its graph"
    why = f"It has held at least {cause.count:,} at once, and no backward has come back to them."
    if cause.is_doubtful:
        why += " If a later one will, all is well."
    advice = "Keep `.item()` or `.detach()` of the value, and evaluate under `torch.no_grad()`."
    return Wording("kept-graphs", headline, why, advice)


@wording.register
def _broadcast(cause: training.StrayBroadcast, finding: Finding) -> Wording:
    first, second = cause.shapes
    why = "Each element of one meets every element of the other, and that goes into the loss."
    if cause.is_doubtful:
        why += " If you mean all pairs, all is well."
    short, long = sorted(cause.shapes, key=len)
    how = "`.reshape_as(other)` on one"
    for axis in range(len(long)):
        if long[:axis] + long[axis + 1 :] == short:
            extra = axis - len(long)
            how = f"`.squeeze({extra})` on one or `.unsqueeze({extra})` on the other"
    return Wording(
        "stray-broadcasts",
        f"{_line(finding)} broadcasts `{first}` and `{second}` to `{cause.result}`",
        why,
        f"Give both the same shape, with {how}.",
    )


@wording.register
def _over_one(cause: training.SoftmaxOfOne, finding: Finding) -> Wording:
    advice = "Take it over the dimension whose entries compete. For a single score, use `sigmoid`."
    if cause.operation == "cross_entropy":
        advice = "Give the model one output for each class, or use `BCEWithLogitsLoss`."
    return Wording(
        "misplaced-softmax",
        f"{_line(finding)} takes a softmax over one element",
        f"Dimension {cause.dimension} of `{cause.shape}` has size 1, so the result is a constant "
        "and its gradient is zero.",
        advice,
    )


@wording.register
def _twice(cause: training.SquashedTwice, finding: Finding) -> Wording:
    consumer, operation = quoted(cause.consumer), quoted(cause.operation)
    if cause.expects_logarithms:
        expected, advice = "their logarithms", "Use `log_softmax` or `logsigmoid` here."
    else:
        expected = "logits"
        advice = f"Train on the raw scores, and apply {operation} only to read predictions."
    layer = cause.operation.capitalize()
    frames = finding.blamed.library_frames if finding.blamed else ()
    if any(frame.function == f"{layer}.forward" for frame in frames):
        operation = f"an `nn.{layer}` layer"
    # A library's loop may make both calls.
    is_within = snippet(cause.consumed_at) == snippet(finding.blamed)
    target = f"{consumer}, within that call" if is_within else at(cause.consumed_at, consumer)
    return Wording(
        "misplaced-softmax",
        f"{_line(finding)} gives probabilities to {consumer}, which expects {expected}",
        f"The result of {operation} goes straight into {target}.",
        advice,
    )


def _line(finding: Finding) -> str:
    return snippet(finding.blamed) or "This code"


def _optimizer(cause: training.OptimizerFault) -> str:
    return quoted(cause.optimizer) if cause.optimizer else "the optimizer"


def _parameters(names: tuple[str, ...]) -> str:
    return some_names(names) or "some parameters"
