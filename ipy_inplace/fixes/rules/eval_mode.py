"""The rule for a write that ran only because the model was left in eval mode."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from ipy_inplace.core.remedies import Alteration, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import parting_depth
from ipy_inplace.fixes.updates import receiver
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.editing import SourceNode


def back_to_training(context: FixContext) -> Iterator[Candidate]:
    """At the top of the loop that switches to eval mode, or else before the forward pass."""
    if not (module := context.fault.finding.in_eval_mode):
        return
    for call in context.writes:
        for loop in call.source.loops(call.node):
            for switch in (node for node in ast.walk(loop) if called_name(node) == "eval"):
                if name := isinstance(switch, ast.Expr) and receiver(call.at(switch)):
                    yield _training(name, call.at(loop.body[0]))
    # The module may go by another name in the function that holds the step.
    forward = context.writes[parting_depth(context.writes, context.backwards) :][:1]
    for call in forward:
        called = call.at(call.node.func).text if isinstance(call.node, ast.Call) else module
        for name in dict.fromkeys([called, module]):
            yield replace(_training(name, call.statement), is_last_resort=True)


def _training(module: str, statement: SourceNode) -> Candidate:
    edit = statement.insert_before(f"{module}.train()")
    return Candidate(action(Alteration.TRAIN_MODE, module), [edit], is_root_cause=True)
