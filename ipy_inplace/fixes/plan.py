"""What the routing table says about a backward call that steps have spoiled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.verify.routing import Backward, Routing, Step


@dataclass(frozen=True)
class Plan:
    routing: Routing
    failing: Backward
    steps: Sequence[Step]
    """Those that overwrote what the failing call needs."""

    @classmethod
    def of(cls, routing: Routing, call: int, faults: Iterable[Fault]) -> Plan | None:
        if (failing := routing.backward(call)) is None:
            return None
        writes = [f.finding.written.own_frames for f in faults if f.finding.written]
        since = min(failing.nodes, default=0)
        between = (step for step in routing.steps if since < step.time < failing.time)
        return cls(routing, failing, [s for s in between if s.site and s.site.own_frames in writes])

    @property
    def spoiled(self) -> list[Backward]:
        """The failing call, and the later ones whose graphs the same steps have overwritten."""
        later = (each for each in self.routing.backwards if each.time > self.failing.time)
        return [self.failing, *(b for b in later if any(map(b.is_spoiled_by, self.steps)))]

    def feeders(self, step: Step) -> list[Backward]:
        """Return the calls that are there for a step's sake."""
        return [each for each in self.routing.backwards if step in self.served_by(each)]

    def served_by(self, backward: Backward) -> list[Step]:
        """Return the steps that a call is there for: those that it feeds, less leaks.

        A gradient leaks if it waits through a further call for the next turn of its optimizer.
        """
        fed = self.routing.fed_by(backward)
        return [step for step in fed if not self._is_leak(backward, step)] or fed

    def _is_leak(self, backward: Backward, step: Step) -> bool:
        earlier = (s for s in self.routing.steps if s.time < backward.time)
        has_stepped = any((s.site, s.parameters) == (step.site, step.parameters) for s in earlier)
        return has_stepped and max(step.feeders) > backward.number

    @property
    def leaks(self) -> bool:
        """Whether the failing call also adds to gradients that are not its own."""
        return self.served_by(self.failing) != self.routing.fed_by(self.failing)

    @property
    def has_own_optimizer(self) -> bool:
        """Whether the failing call serves an optimizer, and none of those that have spoiled it."""
        served = {step.parameters for step in self.served_by(self.failing)}
        return bool(served) and served.isdisjoint(step.parameters for step in self.steps)

    @property
    def steps_lag(self) -> bool:
        """Whether the steps read only gradients from before the failing call's forward pass."""
        forward = min(self.failing.nodes, default=0)
        recent = {each.number for each in self.routing.backwards if each.time > forward}
        return all(recent.isdisjoint(step.feeders) for step in self.steps)

    @property
    def takes_turns(self) -> bool:
        """Whether the failing line's previous pass was for another optimizer."""
        calls = (b for b in self.routing.backwards[::-1] if b.time < self.failing.time)
        previous = next((b for b in calls if b.site == self.failing.site), None)
        if previous is None:
            return False
        before, now = (
            {s.parameters for s in self.served_by(call)} for call in (previous, self.failing)
        )
        return bool(before and now) and before != now
