"""A NaN or an infinity that reaches the gradients or stops the loop, and where it was born."""

from __future__ import annotations

import contextlib
import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import torch

from ipy_inplace.checks.check import Check, Seen, Tools, gradients_of
from ipy_inplace.checks.tools.births import BadGradient, Births
from ipy_inplace.checks.tools.readings import Reading, Readings, reading_of_node
from ipy_inplace.core.coverage import Coverage, LookedFor, Unit
from ipy_inplace.core.nonfinite import (
    STRICT_PHRASE,
    BadValue,
    FromAnotherRank,
    LeftInGradients,
    Nonfinite,
    Reached,
    SpoiledWeights,
)
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.events import Backward, Operation
from ipy_inplace.observe.log import origin_of, tick
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.operations import tensors_in

_TESTS = ("isnan", "isinf", "isfinite", "item", "__float__")
_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "__eq__", "__ge__", "__gt__", "__le__", "__lt__")
_VALIDATION = "torch.distributions.constraints"
_REFUSES_NAN = re.compile("binary_cross_entropy$|multinomial|bernoulli|cholesky|svd|eig")
_LATEST_TESTS = 8


class NonfiniteGradients(Check):
    """Watches each operation's result, the gradients after each backward, and the code's tests."""

    outlasts_errors = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._started = tick()
        self._births = Births(self.tracker, Readings(self.tracker))
        self._tested: deque[tuple[Reading, bool]] = deque(maxlen=_LATEST_TESTS)
        """Since the last backward call, each with whether it may be a loss."""
        self._bad_loss: Reading | None = None
        """The first that the code has tested."""
        self._dropped: Reading | None = None
        """A bad result of the model that the code has branched on, until a backward runs it."""
        self._tested_at: int | None = None
        """When the first of those two was met."""
        self._has_gone_on = False
        """A backward has used the rest of that forward pass, as when one term is left out."""

    def take_over(self, earlier: Self) -> None:
        self._births = Births(self.tracker, earlier._births.readings)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        try:
            with self.tracker.stream.listening(self._births, self._births.readings):
                yield
        finally:
            self.tracker.guarded(self._births.settle)

    def watches(self, name: str, reads_values: bool) -> bool:
        return name in (*_TESTS, *_COMPARISONS, "__bool__")

    def after_operation(self, operation: Operation) -> None:
        name, result = operation.name, operation.result
        if name in _COMPARISONS and operation.caller.f_globals.get("__name__") != _VALIDATION:
            return
        if name != "__bool__" and not (type(result) is float and math.isfinite(result)):
            tensor = operation.args[0]
            if isinstance(tensor, torch.Tensor) and (reading := self._births.readings.of(tensor)):
                self._tested.append((reading, reading.has_graph and tensor.numel() == 1))
        if not isinstance(result, torch.Tensor):  # the code has just waited for the device itself
            losses = (r for r, is_loss in self._tested if is_loss and r.is_bad and not r.is_mask)
            self._bad_loss = self._bad_loss or next(losses, None)
        if name == "__bool__" and not self._dropped:
            results = (r for r, _ in self._tested if r.has_graph and r.is_bad and not r.is_mask)
            self._dropped = next(results, None)
        if self._bad_loss or self._dropped:
            self._tested_at = self._tested_at or tick()

    def after_error(self, operation: Operation) -> None:
        if _REFUSES_NAN.search(operation.name):
            readings = map(self._births.readings.of, tensors_in(operation.args))
            self._tested.extend((reading, False) for reading in readings if reading)

    def before_backward(self, backward: Backward) -> None:
        self._tested.clear()
        if self._dropped and any(reading_of_node(n) is self._dropped for n in backward.nodes):
            self._dropped = None
        if not (self._bad_loss or self._dropped):
            self._tested_at, self._has_gone_on = None, False
        elif self._tested_at and not self._has_gone_on:
            origins = (origin_of(node) for node in backward.nodes if not graph.is_leaf(node))
            self._has_gone_on = any(each.step < self._tested_at for each in origins if each)

    @contextlib.contextmanager
    def around_backward(self, backward: Backward) -> Iterator[None]:
        __tracebackhide__ = True
        yield
        if self.tracker.is_strict and self.has_reached(backward.stack):
            raise FloatingPointError(f"{STRICT_PHRASE}.")

    def has_reached(self, place: Stack) -> bool:
        """Whether the backward call or the step at this place has just met a bad gradient."""
        births = self._births
        return (
            births.latest is not None and births.latest.backward is place and not births.is_scaled
        )

    @property
    def has_faults(self) -> bool:
        return self._births.is_certain or bool(self._bad_loss or self._refused())

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        """Only the first that counts: after it, the weights are lost and everything is NaN."""
        births = self._births
        births.settle()
        tested = (
            self._bad_loss or self._dropped or (None if context.ended_well else self._refused())
        )
        if births.is_certain:
            lasting = (bad for bad in births.bad if not bad.was_skipped)
            yield Seen(self._fault(context, next(lasting, births.bad[-1]), Reached.GRADIENTS), True)
        # A loss scaler is there to skip gradients that overflow, but not a loss that does.
        elif skipped := [b for b in births.bad if not (births.has_scaler and b.is_loss_finite)]:
            yield Seen(self._fault(context, skipped[0], Reached.SKIPPED_STEP), False)
        elif births.bad_loss and births.bad_loss.birth:
            fault = self._fault(context, births.bad_loss, Reached.LOSS_ONLY)
            if fault.finding.written:
                yield Seen(fault, False)
        elif tested and (bad := births.explain_value(tested)):
            yield Seen(self._fault(context, bad, Reached.NO_BACKWARD), not self._has_gone_on)

    def coverage(self) -> Iterator[Coverage]:
        yield LookedFor(Nonfinite, self._births.checked, Unit.BACKWARD)

    def _refused(self) -> Reading | None:
        """Return the latest bad value that was tested, which may be why the code has raised."""
        return next((r for r, _ in reversed(self._tested) if r.is_bad and not r.is_mask), None)

    def _fault(self, context: DiagnosisContext, bad: BadGradient, reached: Reached) -> Fault:
        facts: dict[str, Any] = {"reached": reached, "call": bad.number}
        facts["is_loss_finite"] = bad.is_loss_finite
        is_received = bad.is_loss_finite and gradients.has_other_ranks()
        finding = Finding(
            cause=(FromAnotherRank if is_received else Nonfinite)(**facts),
            evidence=context.evidence,
            tensor=TensorInfo("the gradient"),
            needed=context.site_of_stack(bad.backward),
            wrong_gradients=gradients_of(context, (history for history, _ in bad.leaves)),
        )
        if bad.was_left:
            return Fault(replace(finding, cause=LeftInGradients(reached)))
        birth = bad.birth
        if birth and birth.is_weight and (step := birth.written_by) and step.step > self._started:
            # Only a step that read finite gradients is to blame itself.
            spoiled = next((each.chain()[-1] for each in bad.read_by_step if each.is_bad), None)
            birth = spoiled or replace(
                birth, stack=step.stack, operation=step.operation, given=None
            )
        if birth is None or (site := context.site(birth)) is None:
            return Fault(finding if birth is None else replace(finding, cause=Nonfinite(**facts)))
        held = context.live.find(birth.given()) if birth.given is not None else None
        name = context.assigned_name(site) or site.split()[1]
        name = name if birth.given is None else held[0] if held else "an input"
        tensor = TensorInfo(name, birth.shape, str(birth.dtype).removeprefix("torch."))
        facts["is_nan"] = birth.has_nan
        known = self.weights.known(held[1]) if held else None
        if birth.given is not None and (birth.is_weight or (known and known.is_held)):
            tensor = replace(tensor, name=held[0] if held else None)
            return Fault(replace(finding, cause=SpoiledWeights(**facts), tensor=tensor))
        masks = (context.site(mask) for mask in bad.masks[::-1] if mask.given is None)
        cause = BadValue(
            operation=birth.operation,
            inputs=tuple((float(low), float(high)) for low, high in birth.inputs),
            element=None if birth.is_weight else birth.element,
            bad_rows=birth.bad_rows,
            in_backward=birth.in_backward,
            is_given=birth.given is not None,
            is_of_one_element=birth.is_of_one_element,
            masks=tuple(dict.fromkeys(mask.label for mask in masks if mask)),
            **facts,
        )
        found = replace(finding, cause=cause, tensor=tensor, written=site)
        return Fault(replace(found, write_operation=birth.operation))
