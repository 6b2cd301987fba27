"""Compare a custom Function's backward with finite differences of its forward.

An element counts only where the slopes to the left and to the right agree at several distances.
That leaves out kinks, jumps and rounding noise, whatever precision the Function works in.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ipy_inplace.run.cell_snapshot import RandomStates
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.operations import tensors_in

_ELEMENTS, _FEWER_ELEMENTS, _LARGE = 10, 3, 1 << 18
_STEPS = (1e-6, 1e-3, 1e-2, 1e-1)
"""Relative to the input. The larger ones serve a Function that computes in single precision."""
_SHARES = (1, -1, 0.73, -0.59, 0.41, -0.31)
"""Of a step. They are no multiples of each other, so that rounding cannot make them agree."""
_TOLERANCE = 0.02
_FLOOR = 1e-4
"""Relative to the input's largest gradient."""


class Mismatch(NamedTuple):
    position: int
    """Of the argument."""
    element: tuple[int, ...]
    value: float
    returned: float
    expected: float


@dataclass(frozen=True)
class DerivativeCheck:
    """Plain data. Without mismatches, the backward is right or is a surrogate by design."""

    mismatches: tuple[Mismatch, ...] = ()
    is_surrogate: bool = False
    """The forward rounds or is the identity, so the backward is not meant to be its derivative."""
    ignores_incoming: bool = False
    is_swapped: bool = False
    is_doubtful: bool = False


def compare(
    function: Any, arguments: Sequence[Any], wanted: Sequence[int]
) -> DerivativeCheck | None:
    """None if no element could be compared. It runs the user's code, so only on a copy."""
    for dtype in (torch.float64, torch.float32, None):
        try:
            return _Check(function, arguments, wanted, dtype).run()
        except (RuntimeError, TypeError, AssertionError):  # it insists on its own precision
            continue
    return None


class _Check:
    """Of one call, along one random incoming gradient."""

    def __init__(
        self, function: Any, arguments: Sequence[Any], wanted: Sequence[int], dtype: Any
    ) -> None:
        self._function, self._wanted = function, wanted
        self._arguments = [_cast(value, dtype) for value in arguments]
        self._random = RandomStates.now()
        self._generator = torch.Generator().manual_seed(0)
        _, outputs = self._forward(with_grad=True)
        self._kept = [i for i, output in enumerate(outputs) if output.requires_grad]
        self._outputs = [outputs[i].detach() for i in self._kept]
        self._incoming = [self._noise(output) for output in self._outputs]

    def run(self) -> DerivativeCheck | None:
        if not self._outputs or not all(map(gradients.is_readable, self._outputs)):
            return None
        if self._is_identity():
            return DerivativeCheck(is_surrogate=True)
        if self._change(self._wanted[0], None) != 0:  # it has a state, or its own random numbers
            return None
        returned = self._backward(1)
        slopes = {position: self._slopes(position, returned[position]) for position in self._wanted}
        if not any(slopes.values()):
            return None
        if any(
            returned[position].any() and self._is_stepwise(position) for position in self._wanted
        ):
            return DerivativeCheck(is_surrogate=True)
        found = [m for p in self._wanted if (m := self._mismatch(p, slopes[p], returned[p]))]
        if not found:
            # A forgotten mask looks just like a gradient that is passed through on purpose.
            leaks = (
                self._mismatch(p, slopes[p], returned[p], where_flat=True) for p in self._wanted
            )
            return DerivativeCheck(tuple(filter(None, leaks)), is_doubtful=True)
        position = found[0].position
        ours, opposite, larger = (g[position] for g in (returned, *map(self._backward, (-1, 8))))
        ignores = bool(ours.any()) and _are_close(opposite, ours)
        is_linear = _are_close(opposite, -ours) and _are_close(larger, 8 * ours)
        passes_through = len(self._wanted) == 1 and _are_close(ours, self._incoming[0])
        is_swapped = any(
            other.shape == ours.shape and not self._mismatch(position, slopes[position], other)
            for other in (returned[m.position] for m in found[1:])
        )
        has_steps = any(map(self._is_stepwise, range(len(self._arguments))))
        is_doubtful = passes_through or has_steps or not (is_linear or ignores)
        return DerivativeCheck(tuple(found), False, ignores, is_swapped, is_doubtful)

    def _is_identity(self) -> bool:
        """`x * gain` looks like it while `gain` is one, so it has to hold for other inputs too."""

        def holds(changed: dict[int, torch.Tensor]) -> bool:
            inputs = [changed.get(position, self._arguments[position]) for position in self._wanted]
            outputs = self._forward(True, changed)[1]
            return all(any(_are_equal(outputs[i].detach(), x) for x in inputs) for i in self._kept)

        wanted = {position: self._arguments[position] for position in self._wanted}
        return holds({}) and holds({p: x + self._noise(x) / 4 for p, x in wanted.items()})

    def _forward(
        self, with_grad: bool, changed: dict[int, torch.Tensor] | None = None
    ) -> tuple[list[Any], list[torch.Tensor]]:
        arguments = [
            _cast(v, None) for v in (dict(enumerate(self._arguments)) | (changed or {})).values()
        ]
        leaves = [arguments[position].requires_grad_(with_grad) for position in self._wanted]
        self._random.restore()
        with torch.enable_grad():
            for position in self._wanted:  # a Function may write to its input, but not to a leaf
                arguments[position] = arguments[position].clone()
            return leaves, tensors_in([self._function.apply(*arguments)])

    def _backward(self, factor: int) -> dict[int, torch.Tensor]:
        leaves, outputs = self._forward(with_grad=True)
        incoming = [factor * each for each in self._incoming]
        kept = [outputs[i] for i in self._kept]
        found = torch.autograd.grad(kept, leaves, incoming, materialize_grads=True)
        return {p: gradient.to_dense() for p, gradient in zip(self._wanted, found, strict=True)}

    def _change(self, position: int, moved: torch.Tensor | None) -> float:
        """Of the outputs, weighted by the incoming gradient."""
        _, outputs = self._forward(True, None if moved is None else {position: moved})
        total = 0.0
        for i, before, weights in zip(self._kept, self._outputs, self._incoming, strict=True):
            after = outputs[i].detach()
            if after.shape != before.shape:
                return math.nan
            total += float((torch.where(after == before, 0, after - before) * weights).sum())
        return total

    def _is_stepwise(self, position: int) -> bool:
        """Whether the forward rounds or thresholds an input: it answers only a large change."""
        x = self._arguments[position]
        if not isinstance(x, torch.Tensor) or not gradients.is_readable(x):
            return False
        direction = self._noise(x) * (float(x.abs().nan_to_num(0, 0).mean()) or 1.0)
        small, large = (self._changed(position, x + size * direction) for size in (1e-4, 1))
        return small < large / 5

    def _changed(self, position: int, moved: torch.Tensor) -> int:
        """How many elements of the outputs change."""
        try:
            _, outputs = self._forward(True, {position: moved})
        except (RuntimeError, ValueError, AssertionError):  # it is no valid input any more
            return 0
        pairs = ((outputs[i], before) for i, before in zip(self._kept, self._outputs, strict=True))
        return sum(int((a != b).sum()) for a, b in pairs if a.shape == b.shape)

    def _slopes(self, position: int, returned: torch.Tensor) -> dict[tuple[int, ...], float]:
        """Half of them where the backward says the most, and half anywhere."""
        x = self._arguments[position]
        half = min(x.numel(), _FEWER_ELEMENTS if x.numel() > _LARGE else _ELEMENTS)
        largest = returned.abs().flatten().nan_to_num(0).topk(half).indices.cpu()
        anywhere = torch.randint(x.numel(), (half,), generator=self._generator, device="cpu")
        indices = torch.unravel_index(torch.cat([largest, anywhere]).unique(), x.shape)
        elements = zip(*(each.tolist() for each in indices), strict=True) if x.dim() else [()]
        typical = float(x[x.isfinite()].abs().mean().nan_to_num(0)) or 1.0
        found = {e: self._slope(position, e, typical, _claim(x, returned, e)) for e in elements}
        return {element: slope for element, slope in found.items() if slope is not None}

    def _slope(
        self, position: int, element: tuple[int, ...], typical: float, claim: float
    ) -> float | None:
        """One that bears the `claim` out, at any step size; else the first that is steady."""
        x = self._arguments[position]
        is_precise = x.dtype is torch.float64 and self._outputs[0].dtype is torch.float64
        size, steady = max(abs(float(x[element])), typical / 10), None
        for relative in _STEPS if is_precise else _STEPS[1:]:
            steps = [share * relative * size for share in _SHARES]
            estimates = [self._quotient(position, element, step) for step in steps[:2]]
            mean = sum(estimates) / 2
            if math.isclose(mean, claim, rel_tol=_TOLERANCE):
                return mean
            if steady is None and math.isclose(*estimates, rel_tol=_TOLERANCE / 2):
                estimates += [self._quotient(position, element, step) for step in steps[2:]]
                if all(math.isclose(e, mean, rel_tol=_TOLERANCE / 4) for e in estimates):
                    steady = mean if math.isfinite(mean) else None
        return steady

    def _quotient(self, position: int, element: tuple[int, ...], step: float) -> float:
        x = self._arguments[position]
        moved = x.clone()
        moved[element] += step
        if _is_symmetric(x):  # a Function of such a matrix may read only one triangle
            moved[_mirrored(element)] = moved[element].clone()
        distance = float(moved[element] - x[element])
        return self._change(position, moved) / distance if distance else math.nan

    def _mismatch(
        self,
        position: int,
        slopes: dict[tuple[int, ...], float],
        returned: torch.Tensor,
        where_flat: bool = False,
    ) -> Mismatch | None:
        """Return the worst one, among the elements where the forward is flat, or the others."""
        x, found = self._arguments[position], []
        floor = _FLOOR * max(map(abs, slopes.values()), default=0)
        for element, slope in slopes.items():
            ours = _claim(x, returned, element)
            allowed = _TOLERANCE * max(abs(ours), abs(slope)) + (
                100 * floor if where_flat else floor
            )
            if (slope == 0) == where_flat and abs(ours - slope) > allowed:
                found.append(Mismatch(position, element, float(x[element]), ours, slope))
        return max(found, key=lambda m: abs(m.returned - m.expected), default=None)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        values = torch.randn(like.shape, generator=self._generator, device="cpu")
        return (values + values.sign() / 2).to(like)


def _cast(value: Any, dtype: Any) -> Any:
    """A copy, since the Function may write to it."""
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(
        dtype if dtype and value.is_floating_point() else value.dtype, copy=True
    )


def _claim(x: torch.Tensor, returned: torch.Tensor, element: tuple[int, ...]) -> float:
    """Return the slope that the backward gives for a change of one element."""
    moved = {element, _mirrored(element)} if _is_symmetric(x) else {element}
    return sum(float(returned[each]) for each in moved)


def _is_symmetric(x: torch.Tensor) -> bool:
    return x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1 and torch.allclose(x, x.mT)


def _mirrored(element: tuple[int, ...]) -> tuple[int, ...]:
    return (*element[:-2], element[-1], element[-2])


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = first.numel() == second.numel()
    return is_alike and torch.equal(first.flatten(), second.flatten().to(first))


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second.to(first), 1e-3, 1e-5 * float(first.abs().max()))
