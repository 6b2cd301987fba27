"""A step reads gradients that an earlier step has used, or that were cleared before it.

It goes by what happens to `.grad`, and never by whether `zero_grad` was called.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ipy_inplace.checks.check import Check, Seen, Tools, fault_at
from ipy_inplace.checks.tools.weights import Weight, names_of
from ipy_inplace.core.coverage import Coverage, LookedFor, Unit
from ipy_inplace.core.training import ClearedTooSoon, ClearingFault, NotCleared
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Backward, Step
from ipy_inplace.observe.log import LogEntry, tick
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import gradients

_MOST_LOOKS = 3
"""At the values of one weight's old gradient. A GAN's code gives cause for one in every step."""


@dataclass
class _Used:
    """A weight's gradient since its latest update."""

    user: int = 0
    since: int = 0
    is_kept: bool = False
    """Nothing has been seen to clear it."""
    is_added_to: bool = False
    had_values: torch.Tensor | None = None
    """Whether it was not all zero, unread so that a device need not be waited for."""
    looks: int = 0


@dataclass
class _Suspicion:
    is_by_hand: bool
    backward: Stack | None = None
    calls: int = 0
    steps: int = 0
    weights: set[Weight] = field(default_factory=set)
    has_new_gradient: bool = False
    is_sure: bool = False
    """Otherwise the code has assigned each gradient anew, perhaps from the old one."""
    cleared_by: Stack | None = None


class Clearing(Check):
    """Watches each weight's gradient from one update to the next."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._used: weakref.WeakKeyDictionary[Weight, _Used] = weakref.WeakKeyDictionary()
        self._stale: dict[Stack, _Suspicion] = {}
        self._cleared: dict[Stack, _Suspicion | None] = {}
        """By the place of the step. None once a step there has had a gradient."""

    def before_backward(self, backward: Backward) -> None:
        for weight in self.weights.fed:
            if (used := self._used.get(weight)) is None or not used.is_kept:
                continue
            gradient = self._untouched_gradient(weight, used.since)
            if gradient is None:
                used.is_kept = used.is_added_to = False
            elif not used.is_added_to:
                used.is_added_to = True
                if used.looks < _MOST_LOOKS:
                    used.looks, used.had_values = used.looks + 1, _has_values(gradient)

    def before_step(self, step: Step) -> None:
        if not step.has_closure:
            self._read(step)

    def after_step(self, step: Step) -> None:
        if step.has_closure:
            self._read(step)
        now = tick()
        for parameter in step.parameters:
            weight = self.weights.of(parameter)
            if (used := self._used.get(weight)) is None:
                used = self._used[weight] = _Used()
            used.user, used.since, used.is_added_to = id(step.optimizer), now, False
            used.is_kept = parameter.grad is not None

    @property
    def has_faults(self) -> bool:
        return bool(self._stale) or any(s and s.steps > 1 for s in self._cleared.values())

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        cause: ClearingFault
        for stack, seen in self._cleared.items():
            if seen and (site := context.site_of_stack(seen.cleared_by)):
                step = context.site_of_stack(stack)
                cause = ClearedTooSoon(names_of(seen.weights), seen.is_by_hand, step)
                name = next(iter(cause.parameters), "the gradients")
                # Only a second step shows whether a fix still clears them.
                fault = fault_at(context, cause, site, name, seen.backward, seen.calls)
                yield Seen(fault, is_sure=seen.steps > 1)
        for stack, seen in self._stale.items():
            # An optimizer's weights may be nudged by hand between two backward calls, on purpose.
            weights = {w for w in seen.weights if not (seen.is_by_hand and w.is_held)}
            if weights and (site := context.site_of_stack(stack)):
                cause = NotCleared(names_of(weights), seen.is_by_hand, seen.has_new_gradient)
                name = next(iter(cause.parameters), "the gradients")
                fault = fault_at(context, cause, site, name, seen.backward, seen.calls)
                # Weights that get no new gradient may have been replaced or cut off.
                yield Seen(fault, seen.is_sure, is_symptom=not seen.has_new_gradient)

    def coverage(self) -> Iterator[Coverage]:
        if self.weights.step > 1:  # it takes two to see a gradient used again
            yield LookedFor(ClearingFault, self.weights.step, Unit.STEP)

    def _read(self, step: Step) -> None:
        pairs = [(self.weights.of(p), p.grad) for p in step.parameters]
        known = self._stale.get(step.stack)
        for weight, gradient in pairs:
            used = self._used.get(weight)
            if gradient is None or not (used and used.is_kept and used.user == id(step.optimizer)):
                continue
            is_assigned = weight.assigned_at > weight.last_fed > used.since
            if is_assigned and weight.looked_at < weight.last_fed:  # it owes nothing to the old one
                continue
            if not (known and weight in known.weights) and self._is_stale(weight, used):
                known = known or self._stale.setdefault(step.stack, self._suspicion(step, weight))
                known.weights.add(weight)
                known.has_new_gradient |= used.is_added_to
                known.is_sure |= not is_assigned
        if self._cleared.get(step.stack, True):
            self._note_cleared(step, pairs)

    def _is_stale(self, weight: Weight, used: _Used) -> bool:
        if used.is_added_to:
            return bool(used.had_values)
        gradient = self._untouched_gradient(weight, used.since)
        if gradient is None or used.looks >= _MOST_LOOKS:
            return False
        used.looks += 1
        return bool(_has_values(gradient))

    def _note_cleared(self, step: Step, pairs: list[tuple[Weight, torch.Tensor | None]]) -> None:
        """It counts only if each step from that place finds all of its new gradients gone."""
        never = _Used()
        fed = [(w, g) for w, g in pairs if w.feeds and w.last_fed > self._used.get(w, never).since]
        seen = self._cleared.get(step.stack)
        for weight, gradient in fed:
            if (place := self._clearing(step, weight, gradient)) is None:
                self._cleared[step.stack] = None
                return
            seen = self._cleared[step.stack] = seen or self._suspicion(step, weight)
            seen.cleared_by = place
            seen.weights.add(weight)
        if seen and fed:
            seen.steps += 1
            seen.calls = self.tracker.tally["backward"] if seen.steps <= 2 else seen.calls

    def _clearing(self, step: Step, weight: Weight, gradient: torch.Tensor | None) -> Stack | None:
        """Return what has cleared the gradient, unless the update may have had a copy of it."""
        place, time = weight.cleared_by, weight.assigned_at
        if gradient is not None:
            write = self._last_write(gradient)
            if write is None or write.step < weight.last_fed or _has_values(gradient):
                return None
            place, time = write.stack, write.step
        is_torchs = type(step.optimizer).__module__.startswith("torch.optim")
        may_have_copy = weight.last_fed < weight.read_at < time and not is_torchs
        return None if may_have_copy or time < weight.last_fed else place

    def _suspicion(self, step: Step, weight: Weight) -> _Suspicion:
        calls = self.tracker.tally["backward"]
        return _Suspicion(step.optimizer is None, weight.backward, calls)

    def _untouched_gradient(self, weight: Weight, since: int) -> torch.Tensor | None:
        leaf = weight.live()
        if leaf is None or (gradient := leaf.grad) is None or weight.assigned_at > since:
            return None
        write = self._last_write(gradient)
        return None if write and write.step > since else gradient

    def _last_write(self, gradient: torch.Tensor) -> LogEntry | None:
        history = self.tracker.log.known(gradient)
        return history.writes[-1] if history and history.writes else None


def _has_values(gradient: torch.Tensor) -> torch.Tensor | None:
    values = gradients.dense_part(gradient)
    return values.detach().any() if gradients.can_read_now(values) else None
