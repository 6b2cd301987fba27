"""Copy tensors and NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ipy_inplace.sandbox.copy.copier import Copier
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.tensors import base_of, set_version, storage_of, version_of

STUB_NODE = "EarlierGraphBackward"


class EarlierGraph(torch.autograd.Function):
    """Stands for the graph behind a copied tensor, and absorbs its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        # An input that is returned would become a view, which may not be written in place.
        ctx.set_materialize_grads(False)
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


def copy_tensor(copier: Copier, original: torch.Tensor) -> torch.Tensor:
    gradient = torch_state.gradient(original)
    with copier.training(original.requires_grad or gradient is not None):
        copy = _bare_copy(copier, original)
        if id(original) in copier.memo:  # reached again through an attribute of its base
            return copier.memo[id(original)]
        copier.remember(original, copy)
        if gradient is not None:
            if torch_state.is_dense(gradient):  # backward adds to it, unseen
                copier.memory.storage(gradient.untyped_storage(), True, is_written=True)
            copy.grad = copier.copy(gradient)
    if original.retains_grad:
        copy.retain_grad()
    torch_state.copy_hooks(original, copy, copier.copy)
    # A subclass that wraps other tensors has set its own, and torch caches its sizes in capsules.
    for name, value in list(vars(original).items()):
        if name not in vars(copy) and "_capsule" not in name:
            vars(copy)[name] = copier.copy(value)
    return copy


def _bare_copy(copier: Copier, original: torch.Tensor) -> torch.Tensor:
    if _is_plain_view(original):
        return _view_of_copied_base(copier, original)
    if original.is_inference():
        with torch.inference_mode():
            return torch_state.with_class_of(original, _values(copier, original))
    values = _values(copier, original)
    copy = torch_state.with_class_of(original, _on_shared_counter(copier, original, values))
    if not original.requires_grad:
        return copy
    if torch_state.is_leaf(original) and torch_state.is_leaf(base_of(original)):
        return copy.requires_grad_()
    return EarlierGraph.apply(torch.empty(0, device="cpu", requires_grad=True), [copy])


def _is_plain_view(tensor: torch.Tensor) -> bool:
    """A view without a graph stays a view, since writing to it gives its base a graph."""
    base = base_of(tensor)
    return (
        base is not tensor
        and type(tensor) is torch.Tensor
        and torch_state.is_leaf(tensor)
        and base.is_leaf
        and base.dtype == tensor.dtype
        and torch_state.is_dense(base)
        and not (tensor.is_conj() or tensor.is_neg() or base.is_conj())
        and storage_of(base) is storage_of(tensor)
    )


def _view_of_copied_base(copier: Copier, original: torch.Tensor) -> torch.Tensor:
    base = copier.copy(base_of(original))
    with torch.set_grad_enabled(not base.requires_grad):
        view = base.as_strided(original.shape, original.stride(), original.storage_offset())
    return view.requires_grad_() if original.requires_grad and not view.requires_grad else view


def _values(copier: Copier, original: Any) -> torch.Tensor:
    if hasattr(original, "__tensor_flatten__"):  # a subclass that wraps other tensors
        names, context = original.__tensor_flatten__()
        inner = {name: copier.copy(getattr(original, name)) for name in names}
        return original.__tensor_unflatten__(inner, context, original.shape, original.stride())
    if not torch_state.is_dense(original):
        return original.detach().clone()
    storage = copier.memory.storage(original.untyped_storage(), copier.is_training)
    values = torch.empty(0, dtype=original.dtype, device=original.device)
    shape = torch.Tensor.size(original)  # a lazy parameter refuses to tell its `shape`
    values.set_(storage, original.storage_offset(), shape, original.stride())
    torch_state.copy_lazy_signs(original, values)
    return values


def _on_shared_counter(copier: Copier, original: torch.Tensor, values: Any) -> torch.Tensor:
    """`values` at the original's version, counted together with the copies of its aliases."""
    if torch_state.is_dense(original):
        first = copier.counters.setdefault(torch_state.version_counter(original), values)
        if first is not values:
            alias = first.detach()
            alias.data = values
            return alias
    set_version(values, version_of(original) or 0)
    return values


def copy_array(copier: Copier, original: np.ndarray) -> np.ndarray:
    plain = np.ndarray.view(original, np.ndarray)
    is_raw = plain.size and plain.itemsize and not plain.dtype.hasobject
    values = copier.memory.array(plain, copier.is_training) if is_raw else plain.copy(order="K")
    copy = values if type(original) is np.ndarray else values.view(type(original))
    copier.remember(original, copy)
    if plain.dtype == object and not copier.are_atoms(plain.flat):
        for index, item in np.ndenumerate(plain):
            values[index] = copier.copy(item)
    if not isinstance(original, np.memmap):  # its copy is memory, with no file behind it
        copier.copy_attributes(original, copy)
    return copy
