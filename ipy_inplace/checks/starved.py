"""A parameter that is meant to train gets no gradient, since a cut lies on its way to the loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from ipy_inplace.checks.check import Check, Seen, Tools
from ipy_inplace.checks.tools import loss_terms
from ipy_inplace.checks.tools.cut_lines import CutLine, CutLines
from ipy_inplace.checks.tools.flow import DATA, Reach
from ipy_inplace.core.causes import CutBy, Lost, MissingPath
from ipy_inplace.core.coverage import Coverage, Gap, Limit, LookedFor, Unit
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Backward, Step
from ipy_inplace.observe.log import tick
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.operations import plain_name

_STEPS_TO_LAPSE = 3
_FILLING = ("add", "copy", "foreach_add", "foreach_copy")


class StarvedParameters(Check):
    """Watches which leaves each backward reaches, and which of them the optimizers hold."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._held: dict[int, int] = {}
        """By optimizer, its leaves that require grad."""
        self._steps: Counter[int] = Counter()
        self._latest_steps: dict[int, list[int]] = {}
        self._trained_before = 0
        """The leaves that their optimizer had a state for when this run began."""
        self._given = 0
        """The leaves whose `.grad` the code has filled by itself."""
        self._fed_by_data = 0
        self._started = tick()
        self._first_backward: int | None = None

    def before_backward(self, backward: Backward) -> None:
        flow = self.flow
        self._first_backward = self._first_backward or tick()
        if not (flow.is_traced or flow.is_new_shape) or not flow.fed & ~self._fed_by_data:
            return
        _, terms = loss_terms.split(graph.root_nodes(backward.call.roots))
        entries = (node for node in backward.nodes if flow.marks_on(node))
        with_data = graph.leading_to(entries, backward.nodes) if flow.is_traced else set()
        # Where no term is known to have data, none can be told to be a mere penalty.
        fed = graph.leaves(graph.walk([term for term in terms if term in with_data]))
        has_data = flow.latest.marks & DATA and fed and not backward.call.inputs
        self._fed_by_data |= flow.bits_of(fed if has_data else backward.leaves)

    def before_step(self, step: Step) -> None:
        if (optimizer := step.optimizer) is None:
            return
        flow, key = self.flow, id(optimizer)
        self._steps[key] += 1
        self._latest_steps[key] = [*self._latest_steps.get(key, ()), tick()][-_STEPS_TO_LAPSE:]
        if self._steps[key] > 2 and not flow.is_traced:
            return
        trained = [parameter for parameter in step.parameters if parameter.requires_grad]
        if self._steps[key] == 1:
            self._trained_before |= flow.bits_of(p for p in trained if optimizer.state.get(p))
        self._held[key] = self._held.get(key, 0) | flow.bits_of(trained)
        self._given |= flow.bits_of(filter(self._is_given, trained))

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        flow, lines, blamed = self.flow, CutLines(context, self.flow), 0
        if not any(mark.by and mark.leaves for mark in flow.marks):
            return
        named = context.live.leaves.values()
        meant = self._meant_to_train(context)
        kept_up = self._given | flow.bits_of(filter(self._is_updated, named))
        lapsed = self._lapsed()
        for stack, reach in flow.reaches.items():
            wanted = -1 if reach.starts_at_leaf else (meant or flow.bits_of(named)) & ~kept_up
            wanted &= ~self._fed_by_data | sum(lapsed)
            needed = context.site_of_stack(stack)
            for line in lines.ranked(reach, wanted, needed) if wanted else ():
                starved = line.leaves & wanted & ~blamed
                born = flow.births[line.marks & -line.marks]
                starved &= ~sum(bit for bit, last_fed in lapsed.items() if born < last_fed)
                if line.by is CutBy.FREEZE or not starved or _is_copy(line):
                    continue
                if not (meant or reach.starts_at_leaf) and _is_usual(line):
                    continue
                blamed |= starved
                lost = self._lost(starved)
                is_whole = any(
                    starved & held and not held & flow.fed for held in self._held.values()
                )
                is_plain = bool(meant) and not self._may_be_meant(context, line, starved, reach)
                is_sure = lost is not Lost.LATER_STEPS and (is_whole or is_plain)
                is_sure |= reach.starts_at_leaf
                cause = lines.cause(line, starved, needed, context.site_of_stack(reach.forced_by))
                cause = replace(cause, is_doubtful=not is_sure, lost=lost)
                yield Seen(lines.silent_fault(line, cause, needed), is_sure)

    def coverage(self) -> Iterator[Coverage]:
        yield LookedFor(MissingPath, self.flow.traced_calls, Unit.TRACED_BACKWARD)
        if self.flow.has_overflowed and self.weights.backward_calls:
            yield Gap(Limit.TOO_MUCH_TO_TRACE)

    def _lost(self, starved: int) -> Lost:
        if starved & ~self.flow.fed:
            return Lost.PARAMETERS
        return Lost.ALL_BUT_PENALTY if starved & ~self._fed_by_data else Lost.LATER_STEPS

    def _meant_to_train(self, context: DiagnosisContext) -> int:
        """Return the leaves of the optimizers that have stepped, or else that have been fed."""
        flow, meant = self.flow, 0
        for held in self._held.values():
            meant |= held
        for _, leaves in () if self._held else context.live.optimizers.values():
            if flow.bits_of(leaves) & flow.fed:
                meant |= flow.bits_of(leaf for leaf in leaves if leaf.requires_grad)
        return meant

    def _lapsed(self) -> dict[int, int]:
        """Return the leaves that had no gradient in the last steps, with when they last had one."""
        found = {}
        for weight in self.weights:
            if weight.feeds and weight.is_held and (leaf := weight.live()) is not None:
                bit = self.flow.bit_of(leaf)
                steps = [self._latest_steps[key] for key, held in self._held.items() if held & bit]
                is_late = (len(s) == _STEPS_TO_LAPSE and weight.last_fed < s[0] for s in steps)
                if leaf.requires_grad and steps and all(is_late):
                    found[bit] = weight.last_fed
        return found

    def _may_be_meant(
        self, context: DiagnosisContext, line: CutLine, starved: int, reach: Reach
    ) -> bool:
        """Whether correct code commonly cuts in this way."""
        flow, leaves = self.flow, context.live.leaves.values()
        named = flow.bits_of(leaves)
        is_replaced = named & flow.fed and not named & starved  # only the optimizer still has it
        is_probe = line.by is CutBy.DETACH and line.marks & reach.restarted and not self._held
        stepped = flow.bits_of(self._stepped_earlier(leaves))
        is_second_stage = not starved & ~(self._trained_before | stepped)
        return bool(_is_usual(line) or is_replaced or is_probe or is_second_stage)

    def _stepped_earlier(self, leaves: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        for leaf in leaves:
            history = self.tracker.log.known(leaf)
            earlier = (w for w in (history.writes if history else ()) if w.step < self._started)
            if any(write.operation.endswith(".step") for write in earlier):
                yield leaf

    def _is_given(self, leaf: torch.Tensor) -> bool:
        if (gradient := leaf.grad) is None:
            return False
        history = self.tracker.log.known(gradient)
        recent = (w for w in (history.writes[-3:] if history else ()) if w.step > self._started)
        return self.weights.of(leaf).was_given or any(
            plain_name(write.operation) in _FILLING for write in recent
        )

    def _is_updated(self, leaf: torch.Tensor) -> bool:
        """A weight that the code updates itself, such as a moving average, is not starved."""
        history, start = self.tracker.log.known(leaf), self._first_backward
        for write in history.writes if history and start else ():
            callers = {code.co_name for code, _ in write.stack.instructions}
            is_in_training = write.step > (start or 0) or "forward" in callers
            if is_in_training and not ("__init__" in callers or write.operation.endswith(".step")):
                return True
        return False


def _is_copy(line: CutLine) -> bool:
    """A deep copy is a new model, rather than a cut in the old one."""
    return any((frame.function or "").endswith("__deepcopy__") for frame in line.first.stack)


def _is_usual(line: CutLine) -> bool:
    """Whether it is one of the usual ways to hold a part of a model fixed."""
    return line.by is CutBy.NO_GRAD or line.is_target or line.is_in_library
