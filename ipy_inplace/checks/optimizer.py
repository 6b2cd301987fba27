"""Parameters that nothing steps, steps that move nothing, and layers that are made anew."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ipy_inplace.checks.check import Check, Seen, Tools, fault_at
from ipy_inplace.checks.tools.bindings import latest_binding, site_beside
from ipy_inplace.checks.tools.weights import Optimizer, Weight, model_of, names_of
from ipy_inplace.core.coverage import Coverage, Gap, Limit, Moved
from ipy_inplace.core.places import Site
from ipy_inplace.core.training import (
    IdleSteps,
    MadeAnew,
    NotStepped,
    Omission,
    OptimizerFault,
    Stall,
)
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Operation, Step
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.torch_api import gradients

_MAKERS = ("Parameter", "requires_grad_")


@dataclass
class _Steps:
    """Those of one optimizer."""

    first: Stack
    has_closure: bool
    count: int = 0
    has_rate: bool = False


class Optimizers(Check):
    """Watches the steps, and goes by the measured change of each parameter."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._steps: dict[Optimizer, _Steps] = {}
        self._has_scaler = False
        self._rounds = self._latest_round = 0
        """The training steps in which an optimizer took part, and the number of the last."""

    def watches(self, name: str, reads_values: bool) -> bool:
        return name == gradients.UNSCALE

    def after_operation(self, operation: Operation) -> None:
        self._has_scaler = True  # it skips steps on purpose

    def after_step(self, step: Step) -> None:
        if step.optimizer and (
            optimizer := self.weights.optimizer(step.optimizer, step.parameters)
        ):
            steps = self._steps.setdefault(optimizer, _Steps(step.stack, step.has_closure))
            steps.count += 1
            self._rounds += self._latest_round != self.weights.step
            self._latest_round = self.weights.step
            rates = (group.get("lr") for group in step.optimizer.param_groups)
            steps.has_rate = steps.has_rate or any(torch.is_tensor(r) or r != 0 for r in rates)

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        everything = [*self.weights.gone, *self.weights]
        yield from self._model_made_anew(context, everything)
        neglected = [*filter(self._is_neglected, everything)]
        renewed = _renewed(neglected)
        for stack, weights in renewed.items():
            cause = MadeAnew(names_of(weights), times=len({w.fed_in[0] for w in weights}))
            yield self._seen(context, cause, context.site_of_stack(stack), weights, True)
        neglected = [w for w in neglected if not (w.made and w.made.stack in renewed)]
        resting = [each for each in self.weights.optimizers.values() if each not in self._steps]
        waiting = {weight for each in resting for weight in each.weights}
        unheld = [weight for weight in neglected if weight not in waiting]
        working = list(self._steps)
        stalls = {each: stall for each in working if (stall := self._stall(each))}
        for optimizer, stall in stalls.items():
            is_alone = len(stalls) == len(working)
            yield from self._idle(context, optimizer, stall, unheld, is_alone)
        for optimizer in resting:
            yield from self._never_stepping(context, optimizer, neglected)
        if unheld and working and not {Stall.FROZEN, Stall.UNREACHED} & {*stalls.values()}:
            yield from self._left_out(context, working, unheld)

    def coverage(self) -> Iterator[Coverage]:
        columns = self.movements.measured.values() if self.weights.step else ()
        states = [(weight, entry.state) for column in columns for weight, entry in column.items()]
        # Beside an optimizer, a plain tensor that is updated by hand is an input, as in an attack.
        states = [
            (w, state) for w, state in states if w.is_parameter or w.is_held or not self._steps
        ]
        steps = self._rounds or self.weights.step
        trainable = {weight for weight, state in states if state != "frozen"}
        moved = {weight for weight, state in states if state == "trains"}
        trainable.update(w for w in self.weights.in_order if w.is_parameter and not w.is_frozen)
        fed = (weight for weight in self.weights if weight.is_parameter and weight.feeds)
        if not self.weights.step and any(map(self.weights.has_changed, fed)):
            yield Gap(Limit.UNSEEN_UPDATE)
        elif self.movements.has_unreadable:
            yield Gap(Limit.UNREADABLE)
        elif not self.tracker.missing:
            yield Moved(len(moved), len(trainable), steps, self.weights.backward_calls)

    def _model_made_anew(
        self, context: DiagnosisContext, everything: list[Weight]
    ) -> Iterator[Seen]:
        """A model that is built inside the loop gets one step, and is thrown away."""
        renewed = _renewed([*filter(_is_fresh_and_stepped_once, everything)])
        made_at, weights = next(iter(renewed.items()), (None, []))
        times = len({weight.fed_in for weight in weights})
        if made_at and times > 2:
            site = site_beside(context, made_at, next(iter(self._steps.values())).first)
            yield self._seen(context, MadeAnew((), None, times, True), site, weights, False)

    def _is_neglected(self, weight: Weight) -> bool:
        if not weight.feeds or weight.is_held or weight.is_updated_by_hand:
            return False
        # Data may require grad too, so a plain tensor counts only beside others of its kind.
        held = (w for each in self._steps for w in each.weights)
        is_weight = weight.is_parameter or (
            weight.feeds > 1
            and not weight.is_differentiated
            and (weight.is_unregistered or any(not w.is_parameter for w in held))
        )
        return is_weight and not self.weights.has_changed(weight)

    def _stall(self, optimizer: Optimizer) -> Stall | None:
        entries = self.movements.steps_of(optimizer.weights)
        states = {entry.state for entry in entries}
        if not entries or states & {"trains", "non-finite"} or self._has_scaler:
            return None
        if states == {"frozen"}:
            return Stall.FROZEN
        if "not moving" in states:
            return Stall.UNEXPLAINED if self._steps[optimizer].has_rate else Stall.NO_RATE
        if not self.weights.backward_calls:
            return Stall.NO_BACKWARD
        is_fed = any(weight.feeds for weight in optimizer.weights)
        return Stall.ZERO_GRADIENTS if is_fed else Stall.UNREACHED

    def _idle(
        self,
        context: DiagnosisContext,
        optimizer: Optimizer,
        stall: Stall,
        unheld: list[Weight],
        is_alone: bool,
    ) -> Iterator[Seen]:
        """`is_alone` says that no other optimizer has moved anything either."""
        steps = self._steps[optimizer]
        site = context.site_of_stack(steps.first)
        unheld = unheld if stall in (Stall.FROZEN, Stall.UNREACHED) else []
        if steps.count == 1 and not (is_alone or unheld):
            return  # its weights may have just been swapped, as in pruning
        if stall in (Stall.FROZEN, Stall.UNREACHED):
            later = self._made_later(context, optimizer, unheld)
            site = later or self._built_at(context, optimizer)
        # A warm-up begins at a rate of zero, and L-BFGS stands still at a minimum.
        is_lasting = steps.count > 1 and not (steps.has_closure and steps.has_rate)
        is_sure = bool(unheld) or (is_alone and is_lasting)
        cause = IdleSteps(names_of(unheld), optimizer.name, stall, steps.count)
        seen = self._seen(context, cause, site, unheld or optimizer.weights, is_sure)
        is_own_cause = unheld and not self._is_behind_cut(optimizer)
        yield seen._replace(is_symptom=not (is_own_cause or stall is Stall.NO_RATE))

    def _is_behind_cut(self, optimizer: Optimizer) -> bool:
        flow, leaves = self.flow, (weight.live() for weight in optimizer.weights)
        held = flow.bits_of(leaf for leaf in leaves if leaf is not None and leaf.requires_grad)
        return any(
            m.leaves & held for r in flow.reaches.values() for m, _ in flow.marks_in(r.marks)
        )

    def _never_stepping(
        self, context: DiagnosisContext, optimizer: Optimizer, neglected: list[Weight]
    ) -> Iterator[Seen]:
        # Gradients that the code reads may be all that it is after.
        own = set(optimizer.weights)
        weights = [w for w in neglected if w in own and w.feeds > 1 and not w.read_at]
        updated = [w for w in self.weights if w.is_held or w.is_updated_by_hand]
        if updated and not any(weight.is_parameter for weight in updated):
            return  # an input is optimized through the model
        if weights and not self._has_scaler and not any(w.is_held for w in own):
            cause = NotStepped(names_of(weights), optimizer.name, Omission.NEVER_STEPS, True)
            yield self._seen(context, cause, self._built_at(context, optimizer), weights, False)

    def _left_out(
        self, context: DiagnosisContext, working: list[Optimizer], unheld: list[Weight]
    ) -> Iterator[Seen]:
        models = set(map(model_of, names_of(unheld)))
        optimizer = max(working, key=lambda o: len(models & {*map(model_of, names_of(o.weights))}))
        # An image or a perturbation is optimized through a model that is not meant to train.
        if not any(w.is_parameter for w in optimizer.weights):
            unheld = [weight for weight in unheld if not weight.is_parameter]
        if not unheld:
            return
        names, later = names_of(unheld), self._made_later(context, optimizer, unheld)
        since = min(weight.first_fed for weight in unheld)
        lapsed = (weight for weight in optimizer.weights if weight.last_fed < since)
        named = set(map(id, context.live.leaves.values()))
        orphans = [weight for weight in lapsed if id(weight.live()) not in named]
        is_replaced = bool(later and orphans and names)
        if is_replaced or (later and models & {*map(model_of, names_of(optimizer.weights))}):
            omission, site = Omission.MADE_LATER, later
        else:
            is_unregistered = any(weight.is_unregistered for weight in unheld)
            omission = Omission.UNREGISTERED if is_unregistered else Omission.LEFT_OUT
            site = self._built_at(context, optimizer)
        cause = NotStepped(names, optimizer.name, omission, not is_replaced)
        yield self._seen(context, cause, site, unheld, is_replaced)

    def _built_at(self, context: DiagnosisContext, optimizer: Optimizer) -> Site | None:
        """Where that is not known, the step has to do."""
        if optimizer.built:
            return context.site(optimizer.built)
        binding = latest_binding(context, optimizer.name)
        steps = self._steps.get(optimizer)
        return binding.site if binding else context.site_of_stack(steps.first if steps else None)

    def _made_later(
        self, context: DiagnosisContext, optimizer: Optimizer, weights: list[Weight]
    ) -> Site | None:
        """Return the line that made one of the weights after the optimizer was built."""
        built = optimizer.built
        binding = None if built else latest_binding(context, optimizer.name)
        for weight in weights[:50]:
            made = weight.made if weight.made and weight.made.operation in _MAKERS else None
            if made and built and made.step > built.step:
                return site_beside(context, made.stack, built.stack)
            other = latest_binding(context, weight.name) if binding else None
            if binding and other and other.position > binding.position:
                return other.site
        return None

    def _seen(
        self,
        context: DiagnosisContext,
        cause: OptimizerFault,
        site: Site | None,
        weights: list[Weight],
        is_sure: bool,
    ) -> Seen:
        name = next(iter(names_of(weights)), None) or (site and context.assigned_name(site))
        backward = next((weight.backward for weight in weights if weight.backward), None)
        return Seen(fault_at(context, cause, site, name or "a parameter", backward), is_sure)


def _is_fresh_and_stepped_once(weight: Weight) -> bool:
    """A copy of other weights, as a client's in federated learning is, is not fresh."""
    if weight.feeds != 1 or not weight.is_held or not (weight.made and weight.history):
        return False
    is_copy = any(code.co_name == "__deepcopy__" for code, _ in weight.made.stack.instructions)
    is_loaded = any(write.operation == "copy_" for write in weight.history.writes)
    was_initialised = len(weight.history.writes) > 1  # beside its step
    return was_initialised and not (is_copy or is_loaded)


def _renewed(neglected: list[Weight]) -> dict[Stack, list[Weight]]:
    """Return the places that made, in several steps, a parameter that served only that step."""
    by_place = defaultdict(list)
    for weight in neglected:
        is_read = weight.read_at and not weight.is_held
        if weight.made and weight.fed_in[0] == weight.fed_in[1] and not is_read:
            by_place[weight.made.stack].append(weight)
    return {s: found for s, found in by_place.items() if len({w.fed_in for w in found}) > 1}
