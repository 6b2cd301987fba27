"""The title of each fix, and what it changes about the training."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ipy_inplace.core.remedies import Action, Alteration, Remedy
from ipy_inplace.display.wording.prose import listing, quoted

_MOVE_AFTER = "Move {all} after the backward that needs the old values"
_NEW_TENSOR = "Make a new tensor instead of writing in place"
_WITHOUT_GRAD = "Write under `torch.no_grad()`, since this line sets the tensor"
_VIEWS = "Take views that may be written to, so that the write reaches {0}"
_TRUNCATED = (
    "Each backward now covers only the work since the previous one, and no longer reaches into "
    "earlier steps."
)
_FRESH = "{0} is now computed in each step, from the current weights."
_READS_GRADIENTS = "The step now reads the gradients of that backward."
_JOINS = "The gradient now flows through this line."

# `{0}` and `{1}` stand for an action's names, and `{all}` for a list of them.
_REMEDIES = {
    Remedy.DETACH_KEPT: "Keep {all} without the graph",
    Remedy.OUT_OF_PLACE: _NEW_TENSOR,
    Remedy.FRESH_TENSOR: "Make a fresh tensor instead of refilling {0}",
    Remedy.COPY_BEFORE_WRITE: "Copy {0} before writing to it",
    Remedy.COPY_BEFORE_LAYER: "Copy {0} before the layer writes to it",
    Remedy.PASS_COPY: "Pass a copy of {0}",
    Remedy.LAYER_WITHOUT_INPLACE: "Build {0} without `inplace=True`",
    Remedy.LAYERS_WITHOUT_INPLACE: "Build the layers without `inplace=True`",
    Remedy.LEAVE_INPLACE_OFF: "Leave `inplace` off",
    Remedy.SWITCH_INPLACE_OFF: "Switch `inplace` off in the model's layers",
    Remedy.RETURN_FROM_HOOK: "Let the hook return a new {0} instead of writing to the old one",
    Remedy.COPY_FOR_VIEW: "Make {0} a copy instead of a view",
    Remedy.SAVE_COPY: "Save a copy of {0} for backward",
    Remedy.COPY_RESULT: "Go on with a copy of {0}",
    Remedy.KEEP_COPIES: "Let {all} keep a copy of all that is saved (costs that memory)",
    Remedy.OWN_PARAMETERS_ONLY: "Let this backward compute only the gradients that its own "
    "optimizer uses",
    Remedy.DETACH_CONSTANT: "Detach {0}, which this loss treats as a constant",
    Remedy.WRITE_AFTER_BACKWARD: _MOVE_AFTER,
    Remedy.SWAP_UPDATES: "Let {0} come before {1}, which changes the weights that it needs",
    Remedy.REVERSE_LOOP: "Go through {all} in reverse, so that no step spoils a later loss",
    Remedy.STEPS_AFTER_LOOP: "Take the steps after the loop, when every backward has run",
    Remedy.KEEP_GRAPH: "Keep the graph for the second backward, which shares a part of it",
    Remedy.DROP_RETAIN_GRAPH: "Drop `retain_graph`",
    Remedy.WRITE_WITHOUT_GRAD: _WITHOUT_GRAD,
    Remedy.BUFFER_WITHOUT_GRAD: "Make the buffer without `requires_grad=True`; it inherits that "
    "from its contents",
    Remedy.COPY_AT_ORIGIN: "Use a copy of {0}",
    Remedy.COPY_SOURCE: "Read from a copy of {0}",
    Remedy.NO_GRAD_FOR_INFERENCE: "Use `torch.no_grad()`, whose tensors stay usable in training",
    Remedy.VIEW_WITH_GRAD: "Take the view outside `torch.no_grad()`, so that the write reaches "
    "its base",
    Remedy.WRITABLE_VIEWS: _VIEWS,
    Remedy.NEW_GRADIENT: "Make a new gradient instead of writing in place",
    Remedy.COPY_GRADIENT: "Write to a copy of the gradient",
}
# Each has a title, and a sentence on what it changes.
_ALTERATIONS = {
    Alteration.END_ALIAS: (
        _NEW_TENSOR,
        "The write to {0} also changed the tensor that it came from, which now keeps its values.",
    ),
    Alteration.NO_BROADCAST: (
        "Do not broadcast the buffers before each forward pass",
        "Each rank keeps its own buffers, such as the statistics of batch norm.",
    ),
    Alteration.HOOK_ON_OUTPUT: (
        "Watch the gradient of {0} with a hook on its output",
        "The hook still gets the gradient of the output, but no longer that of the input.",
    ),
    Alteration.ONE_STEP: (
        _MOVE_AFTER,
        "One step now uses the gradients of both backward calls, at the same weights.",
    ),
    Alteration.STEP_ON_OWN_LOSS: (
        _MOVE_AFTER,
        "The step now reads the gradients of this pass, and no longer those of an earlier one.",
    ),
    Alteration.DROP_EARLY_STEP: (
        "Drop the early {all}",
        "One step now uses the gradients of both backward calls, at the same weights.",
    ),
    Alteration.DROP_IDLE_STEP: (
        "Drop the early {all}, which had no gradient to step on",
        "Momentum and weight decay now act only in that optimizer's other step.",
    ),
    Alteration.END_LEAK: (
        "Keep this loss out of the other optimizer's gradients",
        "As written, this loss also went into the other optimizer's next step.",
    ),
    Alteration.DROP_BACKWARD: (
        "Drop {0} at {1}, since backward is called twice on this loss",
        "The loss now counts once in the gradients.",
    ),
    Alteration.DETACH_FINISHED: (
        "Detach {0} in the later loss",
        "That loss sends no gradients to what made {0}, which has had its step by then.",
    ),
    Alteration.DETACH_AT_RESET: ("Detach {all} at the reset", _TRUNCATED),
    Alteration.MAKE_CONSTANT: (
        "Detach {all}, which the loss only compares with",
        "The gradient now flows only through the new values, and the old ones are constants.",
    ),
    Alteration.TRAIN_MODE: (
        "Call `train()` on {0} before training",
        "Training no longer takes the path for eval mode, also in dropout and batch norm.",
    ),
    Alteration.ONE_BACKWARD: (
        "Call backward once, on the sum of the losses",
        "Both losses now go through one backward, and their gradients are summed before use.",
    ),
    Alteration.FORWARD_AGAIN: (
        "Compute {0} again before the second backward",
        "The second loss now comes from a fresh forward pass, with the weights as they are then.",
    ),
    Alteration.DETACH_IN_FIRST_LOSS: (
        "Detach {0} in the first loss",
        "The first loss no longer sends gradients to what made {0}; its step does not update that "
        "part.",
    ),
    Alteration.DETACH_STATE: ("Detach {all} after each backward", _TRUNCATED),
    Alteration.RESET_SUM: ("Reset {all} after each backward", _TRUNCATED),
    Alteration.CLEAR_LIST: ("Clear {all} after each backward", _TRUNCATED),
    Alteration.DETACH_BEFORE_USE: ("Detach {all} before each use", _TRUNCATED),
    Alteration.DETACH_UNTRAINED: (
        "Detach {0}, which the loop treats as a constant",
        "No gradient flows into what made {0}; no step was seen to update that part.",
    ),
    Alteration.COMPUTE_IN_LOOP: ("Compute {0} inside the loop", _FRESH),
    Alteration.COMPUTE_BEFORE_BACKWARD: ("Compute {0} again just before its backward", _FRESH),
    Alteration.COMPUTE_WHERE_USED: ("Compute {0} where it is used", _FRESH),
    Alteration.COMPUTE_AFTER_STEP: (
        "Compute {0} again after the step",
        "The next pass gets {0} from the updated weights.",
    ),
    Alteration.STOP_CACHING: ("Do not cache {0}", _FRESH),
    Alteration.INITIALISE_WITHOUT_GRAD: (
        _WITHOUT_GRAD,
        "The value is copied in as a starting point; no gradient flows back into it.",
    ),
    Alteration.UNEVEN_VIEWS: (
        _VIEWS,
        "The parts get other sizes if the length is no multiple of {1}.",
    ),
    Alteration.DROP_CUT: ("Drop {0}", _JOINS),
    Alteration.USE_TENSOR: ("Use the tensor itself", _JOINS),
    Alteration.STACK_TENSORS: ("Join the tensors with `torch.stack`", _JOINS),
    Alteration.PASS_KEYWORD: ("Pass {0}", _JOINS),
    Alteration.LEAVE_NO_GRAD: ("Run it without {0}", _JOINS),
    Alteration.DROP_NO_GRAD_DECORATOR: (
        "Run it without {0}",
        "Every call of {1} now records a graph.",
    ),
    Alteration.GRAD_MODE_ON: ("Turn grad mode back on", "The graph is recorded again."),
    Alteration.RSAMPLE: ("Draw with `rsample`", _JOINS),
    Alteration.STRAIGHT_THROUGH: (
        "Pass the gradient straight through {0}",
        "The values stay the same, and backward treats the operation as the identity.",
    ),
    Alteration.CLEAR_GRADIENTS: ("Add {all}", "Each step now reads only its own gradients."),
    Alteration.CLEAR_IN_TIME: ("Move {0} from between backward and the step", _READS_GRADIENTS),
    Alteration.CLEAR_AFTER_STEP: (
        "Move {0} after the step",
        "Each step now reads the sum of the gradients since the previous one.",
    ),
    Alteration.DROP_CLEARING: ("Drop the {0} between backward and the step", _READS_GRADIENTS),
}


def title(actions: Iterable[Action]) -> str:
    """Say in one sentence what a fix does. Actions of one kind share a clause where they can."""
    clauses: dict[object, Action] = {}
    for each in actions:
        key = each.remedy if "{all}" in _template(each) else each
        names = clauses[key].names if key in clauses else ()
        clauses[key] = (
            replace(each, names=tuple(dict.fromkeys([*names, *each.names])))
            if names and key is each.remedy
            else each
        )
    first, *rest = dict.fromkeys(_filled(_template(each), each) for each in clauses.values())
    rest = [clause[0].lower() + clause[1:] for clause in rest]
    return ", ".join([first, *rest[:-1], *(f"and {last}" for last in rest[-1:])])


def changes(actions: Iterable[Action]) -> list[str]:
    """Return a sentence for each way in which the actions change the training."""
    sentences = (
        _filled(_ALTERATIONS[each.remedy][1], each)
        for each in actions
        if isinstance(each.remedy, Alteration)
    )
    return list(dict.fromkeys(sentences))


def _template(action: Action) -> str:
    if isinstance(action.remedy, Alteration):
        return _ALTERATIONS[action.remedy][0]
    return _REMEDIES[action.remedy]


def _filled(template: str, action: Action) -> str:
    names = [*map(quoted, action.names)]
    return template.format(*names, all=listing(names))
