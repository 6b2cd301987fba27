"""Which of its arguments a torch function writes to, known before it runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

Targets = Callable[[Sequence[Any], Mapping[str, Any]], list[torch.Tensor]]

_OPERATORS = "(add|sub|mul|matmul|(?:true|floor)?div|mod|pow|and|x?or|[lr]shift)"
_AUGMENTED = re.compile(f"__i{_OPERATORS}__")
_OPERATOR = re.compile(f"__[ir]?{_OPERATORS}__")
_SYNONYMS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_KEEP_VALUES = {"requires_grad_", "share_memory_", "detach_", "rename_"}
_FUNCTIONAL_MODULES = {"torch.nn.functional", "torch.functional", "torch._tensor"}

_READ_NO_VALUES = frozenset(
    """size dim ndimension numel nelement __len__ stride storage_offset element_size get_device
    is_contiguous is_floating_point is_complex is_inference is_set_to requires_grad_ retain_grad
    register_hook __hash__ _set_grad_enabled""".split()  # noqa: SIM905
)
_TAKES_ONLY_FORM = re.compile(r"new_\w+|\w+_like")

BUFFER_BROADCAST = "broadcast_buffers"
"""The name under which DistributedDataParallel's write to its buffers is logged."""

REFILLS = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"})
"""These write to a tensor without reading it."""

EXPORTS = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr"})
"""These hand the memory to code that torch does not see."""

UNVERSIONED = re.compile(r"data =|_fused_\w+_|(\w+_)?(batch|instance)_norm")
"""These write without counting the version up."""


def name_of(func: Any) -> str:
    """Return `add_` for a method, `T` for reading an attribute and `data =` for setting one."""
    name = str(getattr(func, "__name__", func))
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        return f"{attribute} =" if name == "__set__" else attribute
    return name


def reads_values(func: Any) -> bool:
    """Whether a function may read elements, or hands out a gradient. `size`, for one, does not."""
    if getattr(func, "__name__", None) in ("__get__", "__set__"):
        return name_of(func) in ("data =", "grad")
    return name_of(func) not in _READ_NO_VALUES


def tensors_read(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the tensors whose values may go into the result of an operation."""
    if name in REFILLS or name == "__setitem__" or _TAKES_ONLY_FORM.fullmatch(name):
        args = args[1:]
    if kwargs:
        args = [*args, *(value for key, value in kwargs.items() if key != "out")]
    return tensors_in(args)


def plain_name(name: str) -> str:
    """Return `add` for `add`, `add_`, `__add__`, `__iadd__` and `__radd__`."""
    operator = _OPERATOR.fullmatch(name)
    return _SYNONYMS.get(operator[1], operator[1]) if operator else name.strip("_")


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among `values` and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def targets_rule(func: Any) -> Targets | None:
    """Return how to find what `func` may write to; None if only `out=` or `inplace=` can."""
    name = name_of(func)
    if name in _KEEP_VALUES:
        return None
    if name.startswith(("_fused_", "_amp_")):
        return _every_tensor
    if name in ("__setitem__", "data =") or _AUGMENTED.fullmatch(name):
        return _first
    if name.endswith("_") and not name.endswith("__"):
        return _first
    if name in ("embedding", "embedding_bag"):
        return _renormed_table
    if UNVERSIONED.fullmatch(name):
        return _running_statistics
    module = getattr(func, "__module__", None) or ""
    if module.startswith("torch._ops"):
        return _by_schema(func)
    is_foreign = hasattr(func, "__code__") and module not in _FUNCTIONAL_MODULES
    return _every_tensor if is_foreign and not module.startswith("torch.autograd") else None


def write_targets(
    rule: Targets | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """Return the tensors that a call may write to, given the `targets_rule` of its function."""
    if kwargs.get("out") is not None:
        return tensors_in([kwargs["out"]])
    if kwargs.get("inplace"):
        return _first(args, kwargs)
    return rule(args, kwargs) if rule else []


def _first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in(args[:1]) if args else tensors_in(kwargs.values())[:1]


def _every_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in([*args, *kwargs.values()])


def _renormed_table(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in(args[1:2]) if kwargs.get("max_norm") is not None else []


def _running_statistics(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if len(args) > 5:  # torch.batch_norm(input, weight, bias, mean, var, training, ...)
        return tensors_in(args[3:5]) if args[5] is True else []
    if kwargs.get("training") or kwargs.get("use_input_stats"):
        return tensors_in([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")])
    return []


def _by_schema(operator: Any) -> Targets | None:
    written = _written_parameters(operator)

    def targets(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        return tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in written)

    return targets if written else None


def _written_parameters(operator: Any) -> set[tuple[int, str]]:
    """Return the position and name of each parameter that an entry of `torch.ops` declares it
    writes.
    """
    schemas = operator._schemas.values() if hasattr(operator, "overloads") else [operator._schema]
    return {
        (position, parameter.name)
        for schema in schemas
        for position, parameter in enumerate(schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    }
