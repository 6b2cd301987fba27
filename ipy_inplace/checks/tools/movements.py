"""Measure each parameter's gradient and its change, step by step.

The numbers stay on their device until the run has ended, so no step waits for them. A long run is
thinned, and the change of a large tensor is estimated from a sample of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from ipy_inplace.checks.tools.weights import Optimizer, Weight, Weights
from ipy_inplace.core.records import GradientHistory, ParameterState, ParameterStep
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.observe.events import Backward, Listener, Step
from ipy_inplace.torch_api import gradients

_MOST_STEPS = 200
_SAMPLE = 4096
_IDLE = {True: ParameterStep("frozen"), False: ParameterStep("no gradient")}


class _Norms(NamedTuple):
    """One norm for each of some weights, which has not been read yet."""

    what: str
    weights: list[Weight]
    values: torch.Tensor


@dataclass
class _Column:
    """What was measured in one step."""

    norms: list[_Norms] = field(default_factory=list)
    stepped: dict[Weight, bool] = field(default_factory=dict)
    """Each with whether it was frozen."""


class Movements(Listener):
    """Until the first update, each backward call stands for a step."""

    def __init__(self, weights: Weights) -> None:
        self.has_unreadable = False
        self._weights = weights
        self._columns: dict[int, _Column] = {}
        self._stride, self._latest = 1, 0
        self._has_updates = False
        self._before: dict[int, list[tuple[list[torch.Tensor], list[torch.Tensor]]]] = {}

    def after_backward(self, backward: Backward) -> None:
        if self._has_updates or backward.is_nested or not backward.call.accumulates:
            return
        if column := self._column(self._latest + 1):
            self._note_gradients(column, self._unclaimed())

    def before_step(self, step: Step) -> None:
        if not self._has_updates:
            self._has_updates, self._columns, self._stride = True, {}, 1
        is_new = self._weights.step not in self._columns
        if (column := self._column(self._weights.step)) is None:
            return
        own = {id(parameter) for parameter in step.parameters}
        if is_new and step.optimizer:
            self._note_gradients(column, (t for t in self._unclaimed() if id(t) not in own))
        if not step.has_closure:
            self._note_gradients(column, step.parameters)
        groups = self._groups(p for p in step.parameters if p.requires_grad)
        self._before[_key(step)] = [(g, gradients.copies(_samples(g))) for g in groups]

    def after_step(self, step: Step) -> None:
        vars(self).pop("measured", None)
        before, column = self._before.pop(_key(step), None), self._columns.get(self._weights.step)
        if before is None or column is None:
            return
        if step.has_closure:
            self._note_gradients(column, step.parameters)
        column.stepped.update((self._weights.of(p), not p.requires_grad) for p in step.parameters)
        for group, old in before:
            weights, new = [*map(self._weights.of, group)], _samples(group)
            if [*map(_form, old)] == [*map(_form, new)]:
                column.norms.append(_Norms("size", weights, gradients.norms(old)))
                column.norms.append(_Norms("change", weights, gradients.distances(old, new)))

    @cached_property
    def measured(self) -> dict[int, dict[Weight, ParameterStep]]:
        """By step. Reading this waits for the device, so it is only for a report."""
        return {number: dict(_read(column)) for number, column in self._columns.items()}

    def release(self) -> None:
        """Let go of what is on the device."""
        self._before, self._columns = {}, {}

    def steps_of(self, weights: Sequence[Weight]) -> list[ParameterStep]:
        return [column[w] for column in self.measured.values() for w in weights if w in column]

    def history(self, context: DiagnosisContext) -> GradientHistory:
        columns = self.measured
        rows: dict[str, list[ParameterStep | None]] = {}
        labels: dict[Weight, str] = {}
        optimizers = self._weights.optimizers.values()
        measured = {weight for column in columns.values() for weight in column}
        for weight in self._weights.in_order if columns else ():
            is_idle = weight not in measured and not weight.last_fed
            if weight.name and (is_idle or weight in measured):
                rows[weight.name] = [_IDLE[weight.is_frozen] if is_idle else None] * len(columns)
        for position, column in enumerate(columns.values()):
            for weight, entry in column.items():
                label = labels[weight] = labels.get(weight) or _label(context, weight, optimizers)
                # Weights that share a label in one step are different ones.
                while (row := rows.setdefault(label, [None] * len(columns)))[position]:
                    label = labels[weight] = f"{label}'"
                row[position] = entry
        parameters = {name: tuple(row) for name, row in rows.items()}
        return GradientHistory(tuple(columns), self._latest, parameters)

    def _column(self, number: int) -> _Column | None:
        """Return the column of a step, or None if that step is not kept."""
        self._latest = number
        vars(self).pop("measured", None)
        if number not in self._columns and not (number - 1) % self._stride:
            if len(self._columns) == _MOST_STEPS:
                self._stride *= 2
                self._columns = {
                    n: c for n, c in self._columns.items() if not (n - 1) % self._stride
                }
            self._columns[number] = _Column()
        return self._columns.get(number)

    def _unclaimed(self) -> Iterator[torch.Tensor]:
        """Yield the parameters with a gradient that no update has used."""
        pending = (w for w in self._weights if w.is_pending and w.is_parameter and w.feeds)
        tensors = (weight.live() for weight in pending if not weight.is_held)
        return (tensor for tensor in tensors if tensor is not None)

    def _note_gradients(self, column: _Column, leaves: Iterable[torch.Tensor]) -> None:
        for group in self._groups(leaf for leaf in leaves if leaf.grad is not None):
            whole = [gradients.dense_part(leaf.grad) for leaf in group]  # type: ignore[arg-type]
            weights = [*map(self._weights.of, group)]
            column.norms.append(_Norms("gradient", weights, gradients.norms(whole)))
            large = {w: g for w, g in zip(weights, whole, strict=True) if _is_sampled(w)}
            if large := {w: g for w, g in large.items() if g.shape == w.shape}:
                sampled = gradients.norms(_samples([*large.values()]))
                column.norms.append(_Norms("sampled gradient", [*large], sampled))

    def _groups(self, tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Return those that can be read, by device and type."""
        groups = defaultdict(list)
        for tensor in tensors:
            if gradients.can_read_now(tensor):
                groups[tensor.device, tensor.dtype].append(tensor)
            else:
                self.has_unreadable = True
        return list(groups.values())


def _key(step: Step) -> int:
    return id(step.optimizer or step.parameters[0])


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _is_sampled(weight: Weight) -> bool:
    return math.prod(weight.shape) > _SAMPLE


def _samples(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [gradients.sample(tensor, _SAMPLE) for tensor in tensors]


def _read(column: _Column) -> Iterator[tuple[Weight, ParameterStep]]:
    found: dict[Weight, dict[str, float]] = {weight: {} for weight in column.stepped}
    for what, weights, values in column.norms:
        for weight, value in zip(weights, values.tolist(), strict=True):
            found.setdefault(weight, {})[what] = value
    for weight, norms in found.items():
        gradient, size, change = map(norms.get, ("gradient", "size", "change"))
        is_frozen = column.stepped.get(weight)
        state = _state(is_frozen, gradient, change)
        if state == "not moving" and _is_sampled(weight) and not norms.get("sampled gradient"):
            state, change = "trains", None  # as in an embedding, the gradient lay elsewhere
        if norms or is_frozen:
            ratio = change / size if change is not None and size else None
            yield weight, ParameterStep(state, gradient, ratio)


def _state(is_frozen: bool | None, gradient: float | None, change: float | None) -> ParameterState:
    """`is_frozen` is None for a weight that was not stepped."""
    if not all(math.isfinite(norm) for norm in (gradient, change) if norm is not None):
        return "non-finite"
    if is_frozen:
        return "frozen"
    if gradient == 0 or (gradient is None and not change):
        return "no gradient"
    if is_frozen is None:
        return "not stepped"
    return "trains" if change else "not moving"


def _label(context: DiagnosisContext, weight: Weight, optimizers: Iterable[Optimizer]) -> str:
    if weight.name:
        return weight.name
    site, shape = context.site(weight.made), "×".join(map(str, weight.shape)) or "scalar"
    origin = f" from {site.label}" if site else ""
    holders = (each.name for each in optimizers if each.name and weight in each.weights)
    return f"{next(holders, '')}[{shape}{origin}]"
