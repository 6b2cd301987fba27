"""What the guard needs to know of an optimizer, and how it takes a step back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import unobserved


def parameters_of(optimizers: Iterable[Optimizer]) -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def may_cope(optimizer: Optimizer) -> bool:
    """Whether it puts a step of its own around one of torch's, and so may clean or skip there.

    Any other optimizer may have state that `backup` does not know of.
    """
    modules = [kind.__module__ for kind in type(optimizer).__mro__[:-2] if _defines_step(kind)]
    is_torchs = [module.startswith("torch.optim") for module in modules]
    return any(is_torchs) and not is_torchs[0] and not isinstance(optimizer, torch.optim.LBFGS)


def _defines_step(kind: type) -> bool:
    """Torch also puts a wrapper around the step that a class inherits."""
    step = vars(kind).get("step")
    return getattr(step, "__qualname__", "") == f"{kind.__qualname__}.step"


def is_finite(optimizer: Optimizer) -> bool:
    """Whether its weights and its state are."""
    state = tensors_in(value for own in optimizer.state.values() for value in own.values())
    with unobserved(), torch.no_grad():
        return gradients.are_finite([*parameters_of([optimizer]), *state])


def backup(optimizer: Optimizer) -> Callable[[], None]:
    """Return what puts its weights and its state back as they are now."""

    def copied(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.clone() if is_tensor else list(value) if isinstance(value, list) else value

    with unobserved(), torch.no_grad():
        weights = [(p, p.clone()) for p in parameters_of([optimizer])]
        state = {p: {k: copied(v) for k, v in own.items()} for p, own in optimizer.state.items()}

    def restore() -> None:
        with torch.no_grad():
            for parameter, values in weights:
                parameter.copy_(values)
        optimizer.state.clear()
        optimizer.state.update(state)

    return restore
