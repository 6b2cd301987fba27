"""The private names of torch that the gradient checks use."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from ipy_inplace.torch_api.nodes import Node

C: Any = torch._C

GRAD_SWITCH = "_set_grad_enabled"
"""What a function mode sees of `no_grad`, `enable_grad` and `set_grad_enabled`."""
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""What it sees of a loss scaler."""
REENTRANT_FORWARD = "CheckpointFunction.forward"

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_is_wrapped = C._functorch.is_functorch_wrapped_tensor
_is_batched = C._functorch.is_legacy_batchedtensor
is_transformed = C._are_functorch_transforms_active
"""Whether the code runs under `torch.func`."""
has_dispatch_mode = C._len_torch_dispatch_stack
current_node = C._current_autograd_node


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it holds real floating-point numbers that a plain reduction can read."""
    return (
        tensor.dtype.is_floating_point
        and tensor.dtype.itemsize > 1
        and tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and not (tensor.is_nested or tensor.is_meta or _is_wrapped(tensor) or _is_batched(tensor))
        and tensor.numel() > 0
    )


def dense_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor


def is_capturing(tensor: torch.Tensor) -> bool:
    """A CUDA graph that is being captured allows no waiting."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks)


def function_of(node: Node) -> Any:
    """Return the custom Function that a node belongs to."""
    return node._forward_cls


def applied_in(frame: FrameType | None) -> tuple[Any, ...] | None:
    """Return the arguments, if this is the frame of `Function.apply`."""
    if frame is None or frame.f_code.co_qualname != "Function.apply":
        return None
    variables = frame.f_locals
    return None if variables.get("kwargs") else tuple(variables.get("args", ()))
