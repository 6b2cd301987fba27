"""Tell when `torch.compile`, `torch.fx` or TorchScript is at work."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import torch

from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.private import private_function

_COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._functorch._aot_autograd.graph")
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def is_tracing_graph() -> bool:
    """Whether `torch.fx` wants its own stack traces on new nodes."""
    return torch.fx.traceback.should_preserve_node_meta


def is_tracing_backward() -> bool:
    """Whether the compiler, rather than the user, is calling backward."""
    return torch._guards.TracingContext.try_get() is not None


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


def is_opaque(node: Node) -> bool:
    """Whether a node stands for compiled code, TorchScript or a Function written in C++."""
    return is_compiled(node) or "CppNode" in node.name() or "DifferentiableGraph" in node.name()


@contextlib.contextmanager
def scripted_as(wrapper: object, builtin: object) -> Iterator[None]:
    """Let TorchScript take a wrapper for the builtin that it wraps, and so not compile it."""
    owner, name = private_function("builtins")
    table = getattr(owner, name)()
    table[id(wrapper)] = table.get(id(builtin))
    try:
        yield
    finally:
        del table[id(wrapper)]


def without_compiling() -> contextlib.AbstractContextManager[object]:
    """Turn `torch.compile` off: compiled code writes unseen, and may be compiled only so often."""
    if has_compiler():
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
