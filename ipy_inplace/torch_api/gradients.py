"""The private names of torch that the gradient checks use."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.tensors import storage_of

C: Any = torch._C

GRAD_SWITCH = "_set_grad_enabled"
"""What a function mode sees of `no_grad`, `enable_grad` and `set_grad_enabled`."""
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""What it sees of a loss scaler."""
SCALER_MODULE = "torch.amp.grad_scaler"
RECOMPUTING = ("CheckpointFunctionBackward",)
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


def can_read_now(tensor: torch.Tensor) -> bool:
    """Whether we may compute with it. A dispatch mode may count on seeing the same operations."""
    if not is_readable(tensor) or has_dispatch_mode() or is_capturing(tensor):
        return False
    storage = storage_of(tensor)  # FSDP frees a parameter's memory, and leaves its shape
    return storage is None or storage.nbytes() > 0


def size_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the shape, or nothing for a tensor that has none yet or has several."""
    return () if tensor.is_nested or is_lazy(tensor) else tuple(tensor.shape)


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Return a view of about `most` elements that are spread over the tensor, or of all."""
    values = tensor.detach()
    if values.numel() <= most:
        return values
    if not values.is_contiguous():  # as with `channels_last`
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    stride = values.numel() // most
    while math.gcd(stride, values.shape[-1]) > 1:  # or it would stay in a few columns
        stride += 1
    return values.reshape(-1)[::stride]


def copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return their norms, without waiting for the device. The tensors are of one kind."""
    wider = {"dtype": torch.float32} if tensors[0].dtype.itemsize < 4 else {}
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors, 2, **wider))


def distances(spare: list[torch.Tensor], others: list[torch.Tensor]) -> torch.Tensor:
    """Return the norms of the differences. It overwrites the `spare` tensors."""
    torch._foreach_sub_(spare, others)
    return norms(spare)


def output_shape(node: Node) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def has_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks)


def function_of(node: Node) -> Any:
    """Return the custom Function that a node belongs to."""
    return node._forward_cls


def rounds_quotient(node: Node) -> bool:
    """Whether a node is a division with a `rounding_mode`."""
    return type(node).__name__ in ("DivBackward2", "DivBackward3") and bool(
        node._saved_rounding_mode
    )


def are_finite(tensors: list[torch.Tensor]) -> bool:
    """Whether no element is NaN or infinite. While that is so, it mostly waits only once."""
    # A norm is quickest, but it may overflow, and it refuses a mix of devices or layouts.
    if tensors and type(tensors[0]) is torch.Tensor and can_read_now(tensors[0]):
        try:
            each = torch._foreach_norm(tensors)
            totals = each if tensors[0].is_cpu else [torch.stack(each).sum()]
            if math.isfinite(sum(map(torch.Tensor.item, totals))):
                return True
        except RuntimeError:
            pass
    verdicts = defaultdict(list)
    for values in (dense_part(_local_part(tensor)) for tensor in tensors):
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        if can_read_now(values):
            verdicts[values.device].append(values.isfinite().all())
    return all(torch.stack(found).all().item() for found in verdicts.values())


def largest(tensors: list[torch.Tensor]) -> float:
    """Return the greatest magnitude among the elements that can be read."""
    bounds = (torch.aminmax(tensor.detach()) for tensor in tensors if can_read_now(tensor))
    return max((abs(bound.item()) for pair in bounds for bound in pair), default=0)


def _local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a distributed tensor, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )
