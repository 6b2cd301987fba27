"""The one hook around backward."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from ipy_inplace.core.journal import replaced
from ipy_inplace.torch_api.compiler import is_tracing_backward
from ipy_inplace.torch_api.private import PRIVATE_FUNCTIONS, private_function


class BackwardCall(NamedTuple):
    roots: tuple[Any, ...]
    keeps_graph: bool
    inputs: tuple[Any, ...]
    seeds: tuple[Any, ...]
    """The gradients that it starts from."""
    results: list[Any]
    """What `autograd.grad` returns, once it has."""
    creates_graph: bool = False
    accumulates: bool = True
    """It adds to `.grad`, which `autograd.grad` does not."""


def backward_call(
    outputs: Any, arguments: tuple[Any, ...], accumulates: bool = True
) -> BackwardCall:
    """Read the arguments of the private `backward` function."""
    seeds, keeps_graph, creates_graph, inputs = arguments[:4]
    given = tuple(outputs), bool(keeps_graph), tuple(inputs or ()), tuple(seeds)
    return BackwardCall(*given, [], bool(creates_graph), accumulates)


def backward_call_in(frame: FrameType) -> BackwardCall | None:
    if frame.f_code.co_name != PRIVATE_FUNCTIONS["backward"][1]:
        return None
    variables = frame.f_locals
    if "t_outputs" not in variables:
        return None
    return backward_call(variables["t_outputs"], variables["args"])


Listener = Callable[[BackwardCall], AbstractContextManager[object]]


def around_backward(listener: Listener) -> AbstractContextManager[None]:
    """Run each `backward` and `autograd.grad`, except the compiler's own, in `listener(call)`."""
    owner, name = private_function("backward")
    original = getattr(owner, name)

    def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling() or is_tracing_backward():
            return original(outputs, *args, **kwargs)
        call = backward_call(outputs, args, kwargs.get("accumulate_grad", True))
        with listener(call):
            result = original(outputs, *args, **kwargs)
            call.results.extend(result or ())
        return result

    return replaced(owner, name, backward)


def keeping_graphs() -> AbstractContextManager[None]:
    """Every backward acts as with `retain_graph=True`."""
    owner, name = private_function("backward")
    original = getattr(owner, name)

    def backward(outputs: Any, seeds: Any, keeps_graph: bool, *args: Any, **kwargs: Any) -> Any:
        return original(outputs, seeds, True, *args, **kwargs)

    return replaced(owner, name, backward)
