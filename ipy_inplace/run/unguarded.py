"""Tell at once of a loop that the guard cannot protect, as with fastai or an update by hand."""

from __future__ import annotations

import sys
import weakref
from typing import TypeGuard

import torch

from ipy_inplace.torch_api import gradients

_MOST_WEIGHTS = 16
_MOST_ELEMENTS = 1024
_NOTICE = (
    "ipy_inplace: the guard cannot stop a NaN in this loop. The weights change, but not in an "
    "uncompiled step of a `torch.optim.Optimizer`. `%%gradcheck` or `--gradients` can trace one."
)


class UnseenUpdates:
    """Compares a few weights between backward calls, until an optimizer's step is seen."""

    def __init__(self) -> None:
        self.is_settled = False
        self._calls = 0
        self._samples: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []

    def count_call(self) -> bool:
        """Return whether to compare now: only at powers of two, since a device has to wait."""
        self._calls += 1
        return not (self.is_settled or self._calls & (self._calls - 1))

    def compare(self, leaves: list[torch.Tensor]) -> None:
        pairs = ((reference(), old) for reference, old in self._samples)
        changes = [_has_changed(weight, old) for weight, old in pairs if _is_readable(weight)]
        # A forward pass may change a single one, as an embedding with `max_norm` does.
        if sum(changes) * 2 > len(changes):
            self.is_settled = True
            print(_NOTICE, file=sys.stderr)
            return
        leaves = [*filter(_is_readable, leaves)]
        # Beside parameters, a plain leaf is an input, which an attack may update by hand.
        weights = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)] or leaves
        chosen = weights[:: len(weights) // _MOST_WEIGHTS + 1]
        self._samples = [(weakref.ref(weight), _sample(weight).clone()) for weight in chosen]


def _is_readable(weight: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return weight is not None and gradients.can_read_now(weight)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return gradients.sample(weight, _MOST_ELEMENTS)


def _has_changed(weight: torch.Tensor, old: torch.Tensor) -> bool:
    new = _sample(weight)
    is_alike = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
    return is_alike and not torch.allclose(new, old, rtol=0, atol=0, equal_nan=True)
