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
    """Return what puts back its weights, its state and its attributes, such as averaged weights."""
    tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
    containers: list[tuple[Any, Any]] = []
    # L-BFGS never writes to the many vectors in its history.
    is_history_constant = isinstance(optimizer, torch.optim.LBFGS)
    seen: set[int] = set()
    todo: list[Any] = [*parameters_of([optimizer]), vars(optimizer)]
    with unobserved(), torch.no_grad():
        while todo:
            if id(value := todo.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                tensors.append((value, value.clone()))
            elif isinstance(value, torch.nn.Module):
                todo += [*value.parameters(), *value.buffers()]
            elif isinstance(value, dict):
                containers.append((value, dict(value)))
                todo += value.values()
            elif isinstance(value, list):
                containers.append((value, list(value)))
                todo += [v for v in value if not (is_history_constant and torch.is_tensor(v))]

    def restore() -> None:
        with unobserved(), torch.no_grad():
            for container, contents in containers:
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)
            for tensor, values in tensors:
                tensor.copy_(values)

    return restore
