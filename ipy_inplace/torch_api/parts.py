"""The private names inside modules, optimizers, TorchScript, DataLoader and `torch.ops`."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ipy_inplace.torch_api.state import C, flattened

# By dotted name, as the rules for copying take them.
OPERATORS = ("torch._ops", "torch._library")
COMPILER = ("torch._dynamo", "torch._inductor", "torch._TorchCompileWrapper")
TENSOR_METHODS = "torch._tensor."
COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"
WORKER_ITERATOR = "torch.utils.data.dataloader._MultiProcessingDataLoaderIter"

FILE_WRITERS = {
    "torch._C": (
        *("ScriptModule.save", "ScriptModule._save_for_mobile", "ScriptFunction.save"),
        "_autograd._ProfilerResult.save",
    )
}
"""Native methods that take a path to write to."""
_OWN_OR_PYTHON = re.compile(r"\.py$|^<|/dev/null|/aten/src/|/torch/csrc/|ipython-input")
GROUP_HELPERS = ("_new_process_group_helper",)
NATIVE_COLLECTIVES = ("_broadcast_coalesced", "_verify_params_across_processes")
_operators: weakref.WeakKeyDictionary[Any, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def operator_classes() -> tuple[type, ...]:
    return torch._ops.OpOverloadPacket, torch._ops.OpOverload


def without_workers(loader: Any) -> None:
    vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, _iterator=None)


def exchange_fetcher(iterator: Any, fetcher: Any) -> tuple[Any, int]:
    """Returns the loader's own fetcher, and the seed that its workers count from."""
    own, iterator._dataset_fetcher = iterator._dataset_fetcher, fetcher
    return own, iterator._base_seed


def numpy_seed_of_worker(base_seed: int, worker: int) -> Any:
    return torch.utils.data._utils.worker._generate_state(base_seed, worker)


def script_members(module: Any) -> list[str]:
    """Return the names of the attributes and submodules that TorchScript keeps in C++."""
    attributes = C.ConcreteModuleType.from_jit_type(module._type()).get_attributes()
    return [*attributes, *(name for name, _ in C.ModuleDict(module).items())]


def native_module_of(wrapper: Any) -> Any:
    return wrapper._c


def wrapped_script_module(module: Any) -> Any:
    recursive: Any = torch.jit._recursive
    return recursive.wrap_cpp_module(module)


def script_tensors(script: Any) -> list[torch.Tensor]:
    """Return the tensors of a TorchScript method's module, and of its submodules."""
    found = [script.owner] if hasattr(script, "owner") else []
    for each in found:
        if isinstance(each, torch.ScriptModule):
            module: Any = each
            found += flattened([module.getattr(name) for name in script_members(module)])
    return [value for value in found if isinstance(value, torch.Tensor)]


def may_write(script: Any) -> bool:
    """Whether a TorchScript function or method has an in-place or `out=` operation."""
    return any("!" in schema for _, schema in _operators_in(script))


def _operators_in(script: Any) -> set[tuple[str, str]]:
    if script not in _operators:
        _operators[script] = {(node.kind(), node.schema()) for node in _nodes(script.inlined_graph)}
    return _operators[script]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def is_within_step(scaler: object) -> bool:
    """Whether a `GradScaler` has unscaled or stepped since its last `update`."""
    return bool(vars(scaler).get("_per_optimizer_states"))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def first_step_post_hook(
    optimizer: torch.optim.Optimizer, hook: Callable[..., None]
) -> RemovableHandle:
    """Register it ahead of the hooks that the optimizer has already."""
    handle = optimizer.register_step_post_hook(hook)
    hooks: Any = optimizer._optimizer_step_post_hooks  # an OrderedDict, though not typed as one
    hooks.move_to_end(handle.id, last=False)
    return handle


def module_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield its own buffers, without calling any method that a subclass may have changed."""
    buffers = vars(module).get("_buffers", {})
    return ((name, buffer) for name, buffer in buffers.items() if buffer is not None)


def module_members(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    state = vars(module)
    for group in ("_parameters", "_buffers", "_modules"):
        yield from state.get(group, {}).items()


def native_namespaces(function: Any) -> set[str]:
    """Return the namespaces of the foreign native code in an operator or a TorchScript graph."""
    if isinstance(function, operator_classes()):
        names = ["::".join(str(function).split(".")[:2])]
    else:
        names = [kind for kind, _ in _operators_in(function)]
    return {name.partition("::")[0] for name in names if _is_foreign(name)}


@functools.cache
def _is_foreign(operator: str) -> bool:
    """Whether a kernel was registered in a file that is neither torch's own nor Python."""
    if operator.startswith(("aten::", "prim::")):
        return operator == "aten::save"
    overloads = (schema.overload_name for schema in C._jit_get_schemas_for_operator(operator))
    told = "".join(C._dispatch_dump(f"{operator}.{each}".rstrip(".")) for each in overloads)
    files = re.findall(r"registered at (.+?):\d+", told.replace("\\", "/"))
    return not all(map(_OWN_OR_PYTHON.search, files))


def call_without_reducer(wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Call the module in a `DistributedDataParallel`, with the inputs on its device."""
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        move = sys.modules["torch.distributed.utils"]._to_kwargs
        if args or kwargs:
            (args,), (kwargs,) = move(args, kwargs, device, False)
    return wrapper.module(*args, **kwargs)
