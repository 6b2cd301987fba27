"""The report on a step that the guard has stopped."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ipy_inplace.core.nonfinite import (
    EVIDENCE,
    BadValue,
    CaughtStops,
    FromAnotherRank,
    LeftInGradients,
    Nonfinite,
    Reached,
    WayOn,
)
from ipy_inplace.core.outcomes import MatchLevel, Obstacle
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.display.wording.causes import wording
from ipy_inplace.display.wording.findings import explained
from ipy_inplace.investigation.builder import ReportBuilder
from ipy_inplace.investigation.session import Session, warning_of_changes
from ipy_inplace.report import Report
from ipy_inplace.reproduce.stopped_step import StoppedStep
from ipy_inplace.run.runner import Runner
from ipy_inplace.run.steps import block_at
from ipy_inplace.run.stopped import Evidence, speaks_of_nan
from ipy_inplace.sandbox.copy.capacity import release_memory
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.parts import module_buffers
from ipy_inplace.torch_api.tensors import unobserved

_STATISTICS = (".running_mean", ".running_var")


def explain_stop(
    session: Session, sources: SourceIndex, failure: Failure, builder: ReportBuilder
) -> bool:
    """Find the line, unless the gradient checks have seen it as the code ran.

    Return False for an error that was only suspected, and for which nothing speaks any more.
    """
    evidence: Evidence = getattr(failure.error, EVIDENCE, Evidence())
    runner = session.runner(sources, failure)
    block = block_at(*session.block, sources) if session.block else None
    step = StoppedStep(runner, failure, evidence, block)
    if not builder.diagnosis.is_complete:
        if evidence.was_left:
            builder.diagnosis.faults[0].cause = LeftInGradients()
        elif session.budget:
            _rerun(session, runner, step, builder)
    fault = builder.diagnosis.faults[0]
    if isinstance(fault.cause, Nonfinite) and failure.is_guards_error:
        fault.cause = replace(fault.cause, reached=Reached.GUARD)
        if session.has_magics or session.block:
            statistics, others = _spoiled_buffers(
                LiveNames([session.namespace, *failure.own_locals])
            )
            state = (*others, *sorted(step.spoiled_state()))
            way_on = WayOn(statistics, state, evidence.largest_weight)
            fault.cause = replace(fault.cause, way_on=way_on)
    is_borne_out = builder.diagnosis.is_complete or speaks_of_nan(failure.error)
    return failure.is_guards_error or is_borne_out


def report_of_caught_stops(cause: CaughtStops) -> Report:
    """Skipping a bad step may be meant, but not that no step gets past it."""
    finding = explained(
        Finding(cause=cause, evidence="observed", tensor=TensorInfo("the gradient"))
    )
    advice = wording(cause, finding).advice
    if cause.blocked:
        return Report(findings=(finding,), advice=advice)
    return Report(hazards=(finding,), advice=advice)


def _rerun(session: Session, runner: Runner, step: StoppedStep, builder: ReportBuilder) -> None:
    try:
        if found := step.search():
            fault = found.diagnosis.faults[0]
            if isinstance(fault.cause, Nonfinite):  # the re-run counts its own backward calls
                fault.cause = replace(fault.cause, call=1)
            if isinstance(fault.cause, BadValue) and found.match is not MatchLevel.SAME_VALUES:
                fault.cause = replace(fault.cause, has_same_values=False)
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


def _spoiled_buffers(live: LiveNames) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the non-finite running statistics, and the other such buffers."""
    found: dict[int, str] = {}
    with unobserved():
        for path, value in live.values:
            is_module = issubclass(type(value), torch.nn.Module)
            for name, buffer in module_buffers(value) if is_module else ():
                if _is_spoiled(buffer):
                    found.setdefault(id(buffer), f"{path}.{name}")
    statistics = tuple(name for name in found.values() if name.endswith(_STATISTICS))
    return statistics, tuple(name for name in found.values() if name not in statistics)


def _is_spoiled(buffer: torch.Tensor) -> bool:
    """A mask holds minus infinity on purpose, and a running minimum starts at infinity."""
    if not gradients.can_read_now(buffer):
        return False
    low, high = (bound.item() for bound in torch.aminmax(buffer))
    return math.isnan(low) or low < high == math.inf
