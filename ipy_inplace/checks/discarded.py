"""Gradients are meant to add up over several backward calls, and are cleared after each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ipy_inplace.checks.check import Check, Seen, Tools, fault_at
from ipy_inplace.checks.tools.weights import Weight, names_of
from ipy_inplace.core.training import ClearedTooSoon
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Backward, Step
from ipy_inplace.observe.log import tick
from ipy_inplace.observe.stacks import Stack

_MOST_GRAPHS = 100
_ZEROING = ("zero_", "_foreach_zero_")


@dataclass
class _Pass:
    """The backward calls from one place that reach the same weights."""

    weights: list[Weight]
    """Those whose gradients a step has missed."""
    backward: Stack
    ended: int = 0
    lost: dict[Weight, Stack] = field(default_factory=dict)
    """Since their last step, each with what has cleared its gradient unread."""
    losses: int = 0
    steps: int = 0
    step: Stack | None = None
    cleared_by: Stack | None = None
    calls: int = 0
    is_refuted: bool = False


class DiscardedGradients(Check):
    """Watches for a pass whose gradients a step reads, and whose earlier turns were thrown away.

    A generator's pass also leaves gradients in the discriminator, but no step ever reads those.
    """

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._passes: dict[object, _Pass] = {}
        self._latest: _Pass | None = None

    def before_backward(self, backward: Backward) -> None:
        if backward.is_nested or not backward.call.accumulates:
            return
        weights = self.weights.fed
        # A plain leaf may be a weight too, or an input that is new in each pass.
        key = backward.stack, *(weight for weight in weights if weight.is_parameter)
        if key not in self._passes and len(self._passes) < _MOST_GRAPHS:
            self._passes[key] = _Pass([], backward.stack)
        this = self._passes.get(key)
        # Nothing but its own last turn has come between, not even a step.
        if this and this is self._latest and not this.is_refuted:
            lost = {w: place for w in weights if (place := self._clearing(w, this.ended))}
            this.lost |= lost
            this.losses += bool(lost)
        self._latest = this

    def after_backward(self, backward: Backward) -> None:
        if self._latest and backward.call.accumulates:
            self._latest.ended = tick()

    def after_step(self, step: Step) -> None:
        this, self._latest = self._latest, None
        if this is None or this.is_refuted or step.optimizer is None:
            return
        lost = {w: this.lost[w] for w in map(self.weights.of, step.parameters) if w in this.lost}
        if not lost:  # then a batch is only skipped now and then, or an epoch has an odd end
            this.is_refuted = this.steps < 2
            return
        this.steps, this.step, this.lost = this.steps + 1, step.stack, {}
        this.weights, this.cleared_by = list(lost), next(iter(lost.values()))
        if this.steps <= 2:
            this.calls = self.tracker.tally["backward"]

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        for each in self._passes.values():
            if each.steps and each.losses > 1 and not each.is_refuted:
                names, step = names_of(each.weights), context.site_of_stack(each.step)
                cause = ClearedTooSoon(names, step=step, keeps_last=True)
                site, name = context.site_of_stack(each.cleared_by), next(iter(names), "gradients")
                yield Seen(fault_at(context, cause, site, name, each.backward, each.calls), True)

    def _clearing(self, weight: Weight, since: int) -> Stack | None:
        """Return what has cleared a gradient that nothing had read."""
        if (leaf := weight.live()) is None or weight.looked_at > since:
            return None
        if leaf.grad is None:
            return weight.cleared_by if weight.assigned_at > since else None
        history = self.tracker.log.known(leaf.grad)
        write = history.writes[-1] if history and history.writes else None
        return write.stack if write and write.step > since and write.operation in _ZEROING else None
