"""Find torch's private functions, and say so when this release lacks one."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch

STACK_MODULE = "torch.fx.traceback"
CHECKPOINT_MODULE = "torch.utils.checkpoint"
_CHECKPOINT = "_checkpoint_without_reentrant_generator"
PRIVATE_FUNCTIONS: dict[str, tuple[str, ...]] = {
    "stack": (STACK_MODULE, "format_stack"),
    "backward": ("torch.autograd", "_engine_run_backward"),
    "function": ("torch.autograd.function", "BackwardCFunction._input_metadata"),
    "broadcast": ("torch.nn.parallel", "DistributedDataParallel._sync_buffers"),
    "recomputation": (CHECKPOINT_MODULE, "_recomputation_hook"),
    "compiled call": ("torch._dynamo.eval_frame", "_maybe_set_eval_frame"),
    "builtins": ("torch.jit._builtins", "_get_builtin_table"),
    "checkpoint": (CHECKPOINT_MODULE, f"{_CHECKPOINT}_impl", _CHECKPOINT),
}
"""The private functions that tracking wraps or calls, as a module and the paths within it.

Of several paths, newest release first, the first that exists is used.
"""
_REQUIRED: dict[str, Callable[[Any], Any]] = {
    name: operator.attrgetter(name)
    for name in (
        "_C.DisableTorchFunction",
        "_C._functorch.get_unwrapped",
        "_C._functorch.is_functorch_wrapped_tensor",
        "_C._len_torch_function_stack",
        "_C._pop_torch_function_stack",
        "_C._push_on_torch_function_stack",
        "_guards.TracingContext.try_get",
    )
}


class MissingInternal(Exception):
    """This release of torch lacks a private name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"torch {torch.__version__} has no {name}")


def private_function(name: str) -> tuple[Any, str]:
    """Return the owner and attribute of one of `PRIVATE_FUNCTIONS`."""
    module, *paths = PRIVATE_FUNCTIONS[name]
    for path in paths:
        *owners, attribute = path.split(".")
        with contextlib.suppress(ImportError, AttributeError):
            owner = functools.reduce(getattr, owners, importlib.import_module(module))
            getattr(owner, attribute)
            return owner, attribute
    raise MissingInternal(f"{module}.{paths[0]}")


def require_internals() -> None:
    """Raise `MissingInternal` now, rather than in the middle of the user's code."""
    for name, read in _REQUIRED.items():
        try:
            read(torch)
        except AttributeError:
            raise MissingInternal(f"torch.{name}") from None
