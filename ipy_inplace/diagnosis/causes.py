"""Put a fault into words that fit its cause."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.diagnosis import names
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.records import Finding, Frame, quoted
from ipy_inplace.source.index import SourceIndex

_LONGEST_SNIPPET = 48
REFILLS = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"}


class Cause(NamedTuple):
    page: str
    why: str
    """With {name}, {operation} and {library_line} to fill in."""
    advice: str


_COPY = "Write into a copy (`.clone()`), or give the saving line a copy."
_SAVED = {
    "arithmetic": Cause(
        "in-place-arithmetic",
        "{operation} changes {name} in place, rather than making a new tensor.",
        "Make a new tensor: write `x = x + y` for `x += y`, and `x.add(y)` for `x.add_(y)`.",
    ),
    "index": Cause(
        "index-assignment",
        "Assigning to an index or a slice writes into {name} in place.",
        f"{_COPY} Or collect the pieces in a list, and `torch.stack` them.",
    ),
    "module": Cause(
        "inplace-modules",
        "{operation} has `inplace=True`, so it overwrites its input.",
        "Build that layer without `inplace=True`.",
    ),
    "refill": Cause(
        "reused-buffers",
        "{operation} refills {name} in place, while the graph still counts on its old contents.",
        "Make a new tensor each time, or refill it only after backward.",
    ),
    "step": Cause(
        "optimizer-steps",
        "An optimizer step updates the weights in place, and this graph was built on the old ones.",
        "Step only after the last backward through this graph, or run the forward pass again.",
    ),
    "old graph": Cause(
        "stale-graphs",
        "The graph is left over from an earlier step, and {name} has been updated in place since.",
        "Rebuild the graph in each step: recompute what was computed once, detach carried state, "
        "and clear lists of old losses.",
    ),
    "library": Cause(
        "hidden-writes",
        "The write is inside a library: {library_line} changes {name} in place.",
        "Look for a setting that avoids the write, call it after backward, or pass it a copy.",
    ),
    "unknown": Cause(
        "in-place-arithmetic",
        "Something changed it in place after it was saved.",
        "Look for `+=`, `x[i] = …`, methods that end in `_`, `inplace=True` and optimizer steps "
        "between the forward pass and backward.",
    ),
}

_LEAF = Cause(
    "leaves",
    "{name} is a leaf that requires grad: its gradient belongs to its present value, so autograd "
    "records no write to it or to a view of it.",
    "Update or initialise it under `torch.no_grad()`; in a forward pass, write to a copy.",
)
_VIEW_ORIGINS = {
    "many": "is one of several views from a single call (`chunk`, `split`, `unbind`)",
    "no_grad": "is a view that was taken under `torch.no_grad()`",
    "inference_mode": "is a view that was taken under `torch.inference_mode()`",
    "function": "is a view that a custom `autograd.Function` returned",
    "hook": "comes from a module with a full backward hook, which makes its output a view",
}
_UNNOTICED = {
    "data": "A write through `.data` bypasses the version counter",
    "numpy": "{name} shares its memory with NumPy or other code whose writes torch cannot count",
    "fused": "A fused optimizer does not count its writes",
    "statistics": "Batch norm updates its running statistics without counting the write",
    "hooks": "Saved-tensor hooks switch torch's version check off",
    "ctx": "A tensor kept on `ctx`, rather than by `save_for_backward`, is never checked",
    "checkpoint": "Checkpointed code reads {name} again during backward, unchecked",
}
_OTHERS = {
    ("inference", "write"): "{name} was made under `torch.inference_mode()`, and cannot be "
    "changed outside it.",
    ("inference", "save"): "{name} was made under `torch.inference_mode()`, and such a tensor "
    "cannot be saved for backward.",
    ("overlap", "expanded"): "{name} was expanded without a copy, so several of its elements are "
    "one place in memory.",
    ("overlap", "partial"): "The part that is read and the part that is written overlap in "
    "memory, so the result would depend on the order of the copy.",
}


def cause_of(fault: Fault, sources: SourceIndex) -> Cause:
    kind = fault.finding.kind
    if kind == "saved":
        return _SAVED[_way_of_writing(fault, sources)]
    if kind == "leaf":
        return _LEAF
    if kind == "view":
        origin = _VIEW_ORIGINS[fault.variant]
        why = f"{{name}} {origin}, and autograd cannot record a write to it."
        if fault.wrote_base:
            why = (
                f"A later line uses a part of {{name}} that {origin}, and so cannot follow a write."
            )
        advice = (
            "Use the out-of-place form, or write to a clone. If the write is meant to reach the "
            "base, take the view by plain indexing."
        )
        return Cause("restricted-views", why, advice)
    if kind == "silent":
        why = f"{_UNNOTICED[fault.variant]}, so backward read the new values and raised no error."
        return Cause("silent-writes", why, f"{_COPY} Or write only after backward.")
    if kind == "twice":
        why = "Backward frees what the graph has saved, and " + (
            "this part was built once but is reached in every step."
            if fault.outlived_backward
            else "both backward calls go through this part."
        )
        advice = "Sum the losses and call backward once, or rebuild that part before each backward."
        return Cause("backward-twice", why, advice)
    page, advice = {
        "inference": ("inference-tensors", "Make it under `torch.no_grad()`, or use a clone."),
        "overlap": ("overlapping-memory", "Clone it before the write."),
    }[kind]
    return Cause(page, _OTHERS[kind, fault.variant], advice)


def _way_of_writing(fault: Fault, sources: SourceIndex) -> str:
    finding = fault.finding
    if finding.written is None:
        return "unknown"
    if fault.outlived_backward and fault.is_parameter:
        return "old graph"
    if fault.is_optimizer_step:
        return "step"
    if fault.in_place_module:
        return "module"
    node = sources.node(finding.written)
    if finding.written.library_frames and not (node and names.written_expression(node)):
        return "library"
    if finding.write_operation == "__setitem__" and not isinstance(node, ast.AugAssign):
        return "index"
    return "refill" if finding.write_operation in REFILLS else "arithmetic"


def explained(fault: Fault, sources: SourceIndex) -> Finding:
    finding, cause = fault.finding, cause_of(fault, sources)
    name = _subject(finding)
    inner = finding.written.stack[-1] if finding.written else None
    library_line = inner and f"{_snippet(inner)} at {quoted(inner.label)}"
    why = cause.why.format(
        name=name, operation=_operation(fault, sources), library_line=library_line
    )
    sentences: list[str | None] = [why]
    if finding.kind in ("saved", "silent"):
        sentences += [_sharing(finding, sources), _extent(finding)]
    if fault.through:
        sentences.append(f"A backward through {quoted(fault.through)} will fail.")
    return replace(
        finding,
        headline=_capitalised(_headline(fault, name)),
        why=" ".join(map(_capitalised, filter(None, sentences))),
        page=f"docs/causes/{cause.page}.md",
    )


def _headline(fault: Fault, name: str) -> str:
    finding = fault.finding
    write, save = _snippet(finding.written), _snippet(finding.saved)
    if finding.kind == "twice":
        if not (write and save):
            return "Backward went through a part of the graph that an earlier backward has freed"
        again = "an earlier pass" if fault.outlived_backward else write
        return f"{_snippet(finding.needed)} needs what {save} saved, but {again} has freed it"
    if finding.kind in ("saved", "silent"):
        saver = save or (quoted(finding.node) if finding.node else "autograd")
        if write is None:
            text = f"{name} was overwritten after {saver} saved it for backward"
        elif write == save and len({s.place for s in (finding.written, finding.saved) if s}) > 1:
            text = f"A second {write} overwrites {name}, which the first saved for backward"
        elif write == save:
            text = f"{write} both saves {name} for backward and overwrites it"
        else:
            text = f"{write} overwrites {name}, which {saver} saved for backward"
        is_wrong = finding.kind == "silent" and finding.needed
        return f"Wrong gradients: {text}" if is_wrong else text
    what = {
        "leaf": "a leaf that requires grad",
        "view": "the base of a protected view"
        if fault.wrote_base
        else "a view that autograd protects",
        "inference": "an inference tensor",
        "overlap": "whose memory overlaps",
    }[finding.kind]
    verb = "saves" if fault.variant == "save" else "writes to"
    return f"{write or 'This code'} {verb} {name}, {what}"


def _subject(finding: Finding) -> str:
    name = finding.tensor.name
    if name is None:
        return "a tensor"
    return f"the {name}" if name.startswith(("output of ", "input of ")) else quoted(name)


def _operation(fault: Fault, sources: SourceIndex) -> str:
    written = fault.finding.written
    node = written and sources.node(written)
    if isinstance(node, ast.AugAssign):
        bare = ast.AugAssign(ast.Name("x"), node.op, ast.Name("y"))
        return quoted(ast.unparse(bare).split()[1])
    return quoted(fault.in_place_module or fault.finding.write_operation or "?")


def _sharing(finding: Finding, sources: SourceIndex) -> str | None:
    for link in finding.links:
        base = names.variable_text(sources.node(link.site))
        if link.name and base and base != link.name:
            tie = "another name for" if link.operation == "alias" else "a view of"
            tie = "are views of" if ", " in link.name else f"is {tie}"
            return f"{quoted(link.name)} {tie} {quoted(base)}, not a copy."
    return None


def _extent(finding: Finding) -> str | None:
    if finding.kind == "silent" or finding.elements_changed is None:
        return None
    if finding.elements_changed:
        return "The saved elements really changed."
    return (
        "The saved elements did not change, but a tensor and its views share one version counter, "
        "so any write to it counts."
    )


def _snippet(site: Frame | None) -> str | None:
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
