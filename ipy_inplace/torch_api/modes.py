"""This thread's stack of torch function modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def push_mode(mode: TorchFunctionMode) -> None:
    torch._C._push_on_torch_function_stack(mode)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, also from beneath ones that the user left there."""
    above = []
    found = False
    while not found and torch._C._len_torch_function_stack():
        above.append(torch._C._pop_torch_function_stack())
        found = above[-1] is mode
    for other in reversed(above):
        if other is not mode:
            push_mode(other)
    return found


@contextlib.contextmanager
def without_mode(mode: TorchFunctionMode) -> Iterator[None]:
    removed = remove_mode(mode)
    try:
        yield
    finally:
        if removed:
            push_mode(mode)


def mode_stack() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()


def restore_modes(stack: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in stack:
        torch._C._push_on_torch_function_stack(mode)
