"""Every private name of torch that this package uses."""

from __future__ import annotations

from typing import Any

import torch


def version(tensor: torch.Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # inference tensors have no counter
        return None


def set_version(tensor: torch.Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def written_parameters(operator: Any) -> set[tuple[int, str]]:
    """The position and name of each parameter that an entry of `torch.ops` declares it writes."""
    schemas = operator._schemas.values() if hasattr(operator, "overloads") else [operator._schema]
    return {
        (position, parameter.name)
        for schema in schemas
        for position, parameter in enumerate(schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    }
