"""A NaN or an infinity that reaches the gradients, and the operation where it was born."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from ipy_inplace.checks.check import Check, Seen, Tools, gradients_of
from ipy_inplace.checks.tools.births import BadGradient, Births
from ipy_inplace.checks.tools.readings import Readings
from ipy_inplace.core.causes import Nonfinite
from ipy_inplace.core.coverage import Coverage, LookedFor, Unit
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault


class NonfiniteGradients(Check):
    """Watches each operation's result, and the gradients after each backward call."""

    outlasts_errors = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._births = Births(self.tracker, Readings(self.tracker))

    def take_over(self, earlier: Self) -> None:
        self._births = Births(self.tracker, earlier._births.readings)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        try:
            with self.tracker.stream.listening(self._births, self._births.readings):
                yield
        finally:
            self.tracker.guarded(self._births.settle)

    @property
    def has_faults(self) -> bool:
        return self._births.is_certain

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        """Only the first that counts: after it, the weights are lost and everything is NaN."""
        births = self._births
        if births.is_certain:
            lasting = (bad for bad in births.bad if not bad.was_skipped)
            yield Seen(_bad_gradient(context, next(lasting, births.bad[-1]), False), True)
        # A loss scaler is there to skip gradients that overflow, but not a loss that does.
        elif skipped := [b for b in births.bad if not (births.has_scaler and b.is_loss_finite)]:
            yield Seen(_bad_gradient(context, skipped[0], was_skipped=True), False)
        elif births.bad_loss and births.bad_loss.birth:
            fault = _bad_gradient(context, births.bad_loss, was_skipped=False)
            if isinstance(fault.cause, Nonfinite) and fault.finding.written:
                fault.cause = replace(fault.cause, is_only_loss=True)
                yield Seen(fault, False)

    def coverage(self) -> Iterator[Coverage]:
        yield LookedFor(Nonfinite, self._births.checked, Unit.BACKWARD)


def _bad_gradient(context: DiagnosisContext, bad: BadGradient, was_skipped: bool) -> Fault:
    birth, wrong = bad.birth, gradients_of(context, (history for history, _ in bad.leaves))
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
            in_backward=birth.in_backward,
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
