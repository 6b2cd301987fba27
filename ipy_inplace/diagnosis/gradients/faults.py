"""The faults that the gradient checks saw as the code ran."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ipy_inplace.core.causes import Nonfinite, SharedGradientWrite
from ipy_inplace.core.records import Finding, GradientError, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.gradients.cuts import CutFinder
from ipy_inplace.observe.gradients.checks import GradientChecks
from ipy_inplace.observe.gradients.nonfinite import BadGradient, NonfiniteWatcher
from ipy_inplace.observe.gradients.shared import SharedWrite
from ipy_inplace.observe.log import StorageHistory
from ipy_inplace.observe.tracker import Tracker


def checks_of(tracker: Tracker | None) -> GradientChecks | None:
    return tracker.checks if tracker and isinstance(tracker.checks, GradientChecks) else None


def fault_of_cut(context: DiagnosisContext, failure: Failure) -> Fault:
    checks = checks_of(context.tracker)
    return CutFinder(context, checks.cuts if checks else None).fault_of_failure(failure)


def faults_and_hazards(
    context: DiagnosisContext, has_failed: bool
) -> tuple[list[Fault], list[Fault]]:
    if (checks := checks_of(context.tracker)) is None:
        return [], []
    found = [(_shared(context, write), True) for write in checks.shared.writes.values()]
    if not has_failed:  # the backward that would have fed a leaf may be the one that failed
        found += CutFinder(context, checks.cuts).silent_faults()
    found += _nonfinite(context, checks.nonfinite)
    return [f for f, is_sure in found if is_sure], [f for f, is_sure in found if not is_sure]


def _shared(context: DiagnosisContext, write: SharedWrite) -> Fault:
    written = context.site_of_stack(write.stack)
    name = context.written_name(written) or "the gradient"
    finding = Finding(
        cause=SharedGradientWrite(),
        evidence=context.evidence,
        tensor=TensorInfo(name, write.shape, str(write.dtype).removeprefix("torch.")),
        written=written,
        saved=context.site_of_stack(write.sharer),
        needed=context.site_of_stack(write.backward),
        node=write.victim,
        write_operation=write.operation,
        wrong_gradients=_named(context, write.leaves),
    )
    return Fault(finding)


def _nonfinite(
    context: DiagnosisContext, watcher: NonfiniteWatcher
) -> Iterator[tuple[Fault, bool]]:
    """Only the first that counts: after it, the weights are lost and everything is NaN."""
    if watcher.is_certain:
        lasting = (bad for bad in watcher.bad if not bad.was_skipped)
        yield _bad_gradient(context, next(lasting, watcher.bad[-1]), was_skipped=False), True
    # A loss scaler is there to skip gradients that overflow, but not a loss that does.
    elif skipped := [b for b in watcher.bad if not (watcher.has_scaler and b.is_loss_finite)]:
        yield _bad_gradient(context, skipped[0], was_skipped=True), False
    elif watcher.bad_loss and watcher.bad_loss.birth:
        fault = _bad_gradient(context, watcher.bad_loss, was_skipped=False)
        if isinstance(fault.cause, Nonfinite) and fault.finding.written:
            fault.cause = replace(fault.cause, is_only_loss=True)
            yield fault, False


def _bad_gradient(context: DiagnosisContext, bad: BadGradient, was_skipped: bool) -> Fault:
    birth, wrong = bad.birth, _named(context, (history for history, _ in bad.leaves))
    site = context.site(birth)
    name = (site and context.assigned_name(site)) or (site.split()[1] if site else "the gradient")
    tensor, cause = TensorInfo(name), Nonfinite(call=bad.number, was_skipped=was_skipped)
    if birth and site:
        operation, is_given = birth.operation, birth.given is not None
        if birth.given is not None:
            held = context.live.find(birth.given())
            name = held[0] if held else "an input"
            writes = birth.given.writes
            if writes and writes[-1].operation.endswith(".step"):  # the mode sees no part of it
                site, operation, is_given = context.site(writes[-1]), writes[-1].operation, False
        mask = context.site(bad.mask) if bad.mask and bad.mask.given is None else None
        tensor = TensorInfo(name, birth.shape, str(birth.dtype).removeprefix("torch."))
        cause = Nonfinite(
            operation,
            is_nan=birth.has_nan,
            inputs=tuple((float(low), float(high)) for low, high in birth.inputs),
            call=bad.number,
            is_loss_finite=bad.is_loss_finite,
            in_backward=bad.in_backward,
            is_given=is_given,
            mask=mask.label if mask else None,
            was_skipped=was_skipped,
        )
    finding = Finding(
        cause=cause,
        evidence=context.evidence,
        tensor=tensor,
        written=site,
        needed=context.site_of_stack(bad.backward),
        write_operation=cause.operation,
        wrong_gradients=wrong,
    )
    return Fault(finding)


def _named(
    context: DiagnosisContext, leaves: Iterable[StorageHistory]
) -> tuple[GradientError, ...]:
    found = {held[0] for history in leaves if (held := context.live.find(history()))}
    return tuple(map(GradientError, sorted(found)))
