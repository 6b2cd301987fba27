"""Find out whether a write ran only because a module in training was left in eval mode."""

from __future__ import annotations

import ast

import torch

from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.names import reachable
from ipy_inplace.source.syntax.branches import Condition, conditions_of
from ipy_inplace.torch_api import graph


def module_left_in_eval(context: DiagnosisContext, fault: Fault, failure: Failure) -> str | None:
    """Return the name of the outermost such module."""
    written, sources = fault.finding.written, context.sources
    owners = {
        (frame.function or "").partition(".")[0]
        for frame in (written.own_frames if written else ())
        if (node := sources.node(frame))
        if any(map(_is_for_eval, conditions_of(sources.source_of(frame), node)))
    }
    if not owners:
        return None
    trained = set(map(id, graph.leaves(failure.nodes)))
    for name, module in reachable(context.live.scopes):
        if issubclass(type(module), torch.nn.Module) and not module.training:
            kinds = {base.__name__ for part in module.modules() for base in type(part).__mro__}
            if owners & kinds and not trained.isdisjoint(map(id, module.parameters())):
                return name
    return None


def _is_for_eval(condition: Condition) -> bool:
    """As in `if not self.training:`, or after `if self.training: return`."""
    branch, is_first_arm = condition
    test = getattr(branch, "test", None)
    joint = ast.And if is_first_arm else ast.Or
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, joint) else [test]
    wanted = ("not self.training", "self.training == False") if is_first_arm else ("self.training",)
    return any(part and ast.unparse(part) in wanted for part in parts)
