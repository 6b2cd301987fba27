"""The report on a step that the guard has stopped."""

from __future__ import annotations

from dataclasses import replace

import torch

from ipy_inplace.core.nonfinite import BadValue, FromAnotherRank, Nonfinite, Reached
from ipy_inplace.core.outcomes import MatchLevel, Obstacle
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.investigation.builder import ReportBuilder
from ipy_inplace.investigation.session import Session, warning_of_changes
from ipy_inplace.reproduce.stopped_step import StoppedStep
from ipy_inplace.run.steps import block_at
from ipy_inplace.sandbox.copy.capacity import release_memory
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.parts import module_buffers
from ipy_inplace.torch_api.tensors import unobserved


def explain_stop(
    session: Session, sources: SourceIndex, failure: Failure, builder: ReportBuilder
) -> None:
    """Find the line, unless the gradient checks have seen it as the code ran."""
    if session.budget and not builder.diagnosis.is_complete:
        _rerun(session, sources, failure, builder)
    fault = builder.diagnosis.faults[0]
    if isinstance(fault.cause, Nonfinite):
        spoiled = _spoiled_buffers(LiveNames([session.namespace, *failure.own_locals]))
        fault.cause = replace(fault.cause, reached=Reached.GUARD, spoiled_buffers=spoiled)


def _rerun(
    session: Session, sources: SourceIndex, failure: Failure, builder: ReportBuilder
) -> None:
    runner = session.runner(sources, failure)
    try:
        block = block_at(*session.block, sources) if session.block else None
        step = StoppedStep(runner, failure, block)
        if found := step.search():
            fault = found.diagnosis.faults[0]
            if isinstance(fault.cause, Nonfinite):  # the re-run counts its own backward calls
                fault.cause = replace(fault.cause, call=1)
            if isinstance(fault.cause, BadValue) and found.match is not MatchLevel.SAME_VALUES:
                fault.cause = replace(fault.cause, element=None)  # it may have had another batch
            builder.take(found)
        elif step.was_finite_here and gradients.has_other_ranks():
            builder.diagnosis.faults[0].cause = FromAnotherRank(is_loss_finite=True)
        builder.obstacle = Obstacle.UNSEEN if found else step.obstacle
    except KeyboardInterrupt:
        builder.note_interrupt()
    finally:
        release_memory()
    builder.add_left_out(runner.left_out.reasons.values())
    builder.warning = builder.warning or warning_of_changes(runner.sandbox, session)


def _spoiled_buffers(live: LiveNames) -> tuple[str, ...]:
    """Return the running statistics that hold a non-finite value."""
    found: dict[int, str] = {}
    with unobserved():
        for path, value in live.values:
            is_module = issubclass(type(value), torch.nn.Module)
            for name, buffer in module_buffers(value) if is_module else ():
                if name.startswith("running_") and not gradients.are_finite([buffer]):
                    found.setdefault(id(buffer), f"{path}.{name}")
    return tuple(found.values())
