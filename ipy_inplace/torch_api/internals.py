"""The private names of torch that tracking and diagnosis use."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

Node = Any
"""A node of the autograd graph."""

READ_ONLY = "_ipy_inplace_read_only"
"""Marks a storage that a re-run shares with the user's, and so cannot write to."""

STACK_MODULE = "torch.fx.traceback"
CHECKPOINT_MODULE = "torch.utils.checkpoint"

_RAW = "_raw_saved_"

_COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._functorch._aot_autograd.graph")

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


class MissingInternal(Exception):
    """This release of torch lacks a private name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"torch {torch.__version__} has no {name}")


def private_function(name: str) -> tuple[Any, str]:
    """The owner and attribute of one of `PRIVATE_FUNCTIONS`."""
    module, *paths = PRIVATE_FUNCTIONS[name]
    for path in paths:
        *owners, attribute = path.split(".")
        with contextlib.suppress(ImportError, AttributeError):
            owner = functools.reduce(getattr, owners, importlib.import_module(module))
            getattr(owner, attribute)
            return owner, attribute
    raise MissingInternal(f"{module}.{paths[0]}")


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Within it, looking at a tensor calls no mode and no subclass."""
    return torch._C.DisableTorchFunction()


def version(tensor: torch.Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # inference tensors have no counter
        return None


def set_version(tensor: torch.Tensor, number: int) -> None:
    arguments: Any = ((tensor,), (number,)) if torch.__version__ >= "2.7" else (tensor, number)
    torch._C._autograd._unsafe_set_version_counter(*arguments)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """One and the same object for all tensors that share memory, as long as that lives."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        inner = unwrapped(tensor)
        if inner is not tensor:
            return storage_of(inner)
        return storage_of(tensor._values()) if tensor.is_sparse else None


def may_be_numpys(storage: Any) -> bool:
    """Memory that torch shares with NumPy cannot be resized."""
    if storage.resizable():
        return False
    return storage.device.type == "cpu" and not getattr(storage, READ_ONLY, False)


def grad_fn_of(tensor: torch.Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd has rejected
        return None


def written_parameters(operator: Any) -> set[tuple[int, str]]:
    """The position and name of each parameter that an entry of `torch.ops` declares it writes."""
    schemas = operator._schemas.values() if hasattr(operator, "overloads") else [operator._schema]
    return {
        (position, parameter.name)
        for schema in schemas
        for position, parameter in enumerate(schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    }


def sequence_number(node: Node) -> int:
    """Nodes are numbered as they are made, per thread; those of leaves come last."""
    return node._sequence_nr()


def next_sequence_number() -> int | None:
    read = getattr(torch.autograd, "_get_sequence_nr", None)
    return read() if read else None


def is_tracing_graph() -> bool:
    """Whether `torch.fx` wants its own stack traces on new nodes."""
    return torch.fx.traceback.should_preserve_node_meta


def is_tracing_backward() -> bool:
    """Whether the compiler, rather than the user, is calling backward."""
    return torch._guards.TracingContext.try_get() is not None


is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def is_within_step(scaler: object) -> bool:
    """Whether a `GradScaler` has unscaled or stepped since its last `update`."""
    return bool(vars(scaler).get("_per_optimizer_states"))


def is_compiler(frame: FrameType) -> bool:
    """Whether `torch.compile` is translating code in this frame."""
    return frame.f_globals.get("__name__", "").startswith(_COMPILER_MODULES)


def has_compiler() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled_call(frame: FrameType) -> bool:
    """Whether this is the wrapper that `torch.compile` puts around a function."""
    return frame.f_code.co_qualname.startswith("_TorchDynamoContext.__call__")


def is_compiled(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def forget_parent(node: Node) -> None:
    """Anomaly mode ties a node that was made in backward to the node that was running.

    Where that one leads back to it, the circle is in C++, and the graph would never be freed.
    """
    node.metadata.pop("parent_", None)


def anomaly_record(node: Node) -> Any:
    """What the stack formatter returned when anomaly mode made this node."""
    return node.metadata.get("traceback_")


class Slot(NamedTuple):
    """One tensor that a node has saved."""

    name: str
    position: int
    content: Any
    """The tensor, unchecked; what a pack hook made of it; or None once freed."""
    hooked: bool


@functools.cache
def slot_names(node_type: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(_RAW) for name in dir(node_type) if name.startswith(_RAW))


SHOWS_SAVES = hasattr(torch._C._autograd.SavedTensor, "data")
"""From torch 2.10 on, a saved tensor can be had without a check of its version, or its hook."""


def slots(node: Node) -> list[Slot]:
    if not SHOWS_SAVES:
        return _checked_slots(node)
    found = []
    for name in slot_names(type(node)):  # type: ignore[arg-type]
        try:
            raw = getattr(node, _RAW + name)
        except RuntimeError:  # a freed list of tensors
            found.append(Slot(name, 0, None, False))
            continue
        for position, saved in enumerate(raw if isinstance(raw, tuple) else (raw,)):
            if saved is not None:
                found.append(Slot(name, position, saved.data, saved.unpack_hook is not None))
    return found


def _checked_slots(node: Node) -> list[Slot]:
    """Reading a hooked slot would run the hook, so only nodes known to have none are read."""
    is_plain = getattr(anomaly_record(node), "is_plain", False)
    found = []
    for name in slot_names(type(node)):  # type: ignore[arg-type]
        try:
            saved = _unpacked(node, name) if is_plain else None
        except RuntimeError:  # stale or freed
            saved = None
        tensors = saved if isinstance(saved, tuple) else (saved,)
        found += [Slot(name, place, tensor, not is_plain) for place, tensor in enumerate(tensors)]
    return found


def has_saved_tensors_hooks() -> bool:
    """Older torch tells only by refusing to disable them while some are on."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        autograd._saved_tensors_hooks_enable()
    return False


def _unpacked(node: Node, name: str) -> Any:
    return getattr(node, "saved_tensors" if is_custom(node) else f"_saved_{name}")


def unpack_error(node: Node, name: str) -> str | None:
    """What backward would raise on reading a slot. Not for hooked slots: it would run the hook."""
    try:
        _unpacked(node, name)
    except RuntimeError as error:
        return str(error)
    return None


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def has_outputs(node: Node) -> bool:
    """Whether the `forward` of a custom Function has returned."""
    return bool(node._input_metadata)


def ignores_statistics(node: Node) -> bool:
    """Batch norm in training saves its running statistics, and never reads them."""
    return getattr(node, "_saved_training", False)


class BackwardCall(NamedTuple):
    roots: tuple[Any, ...]
    keeps_graph: bool
    inputs: tuple[Any, ...]
    seeds: tuple[Any, ...]
    """The gradients that it starts from."""
    results: list[Any]
    """What `autograd.grad` returns, once it has."""


def backward_call(outputs: Any, arguments: tuple[Any, ...]) -> BackwardCall:
    """Read the arguments of the private `backward` function."""
    seeds, keeps_graph, _, inputs = arguments[:4]
    return BackwardCall(tuple(outputs), bool(keeps_graph), tuple(inputs or ()), tuple(seeds), [])


def backward_call_in(frame: FrameType) -> BackwardCall | None:
    if frame.f_code.co_name != PRIVATE_FUNCTIONS["backward"][1]:
        return None
    variables = frame.f_locals
    if "t_outputs" not in variables:
        return None
    return backward_call(variables["t_outputs"], variables["args"])


def checkpoint_input_in(frame: FrameType) -> Slot | None:
    """The input that a checkpoint was reading back in this frame. No node holds it."""
    if frame.f_globals.get("__name__") != CHECKPOINT_MODULE:
        return None
    saved = frame.f_locals.get("arg")
    return Slot("input", 0, saved.data, False) if type(saved).__name__ == "SavedTensor" else None  # type: ignore[union-attr]


def push_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def remove_mode(mode: Any) -> bool:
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
def without_mode(mode: Any) -> Iterator[None]:
    removed = remove_mode(mode)
    try:
        yield
    finally:
        if removed:
            push_mode(mode)


@contextlib.contextmanager
def scripted_as(wrapper: object, builtin: object) -> Iterator[None]:
    """TorchScript knows its builtins by identity, and would try to compile a wrapper of one."""
    owner, name = private_function("builtins")
    table = getattr(owner, name)()
    table[id(wrapper)] = table.get(id(builtin))
    try:
        yield
    finally:
        del table[id(wrapper)]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def module_members(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    state = vars(module)
    for group in ("_parameters", "_buffers", "_modules"):
        yield from state.get(group, {}).items()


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


def require() -> None:
    """Raise `MissingInternal` now, rather than in the middle of the user's code."""
    for name, read in _REQUIRED.items():
        try:
            read(torch)
        except AttributeError:
            raise MissingInternal(f"torch.{name}") from None
