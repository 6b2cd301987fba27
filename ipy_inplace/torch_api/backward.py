"""The one hook around backward."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.compiler import is_compiling

from ipy_inplace.torch_api import internals
from ipy_inplace.torch_api.internals import BackwardCall
from ipy_inplace.torch_api.patching import replaced

Listener = Callable[[BackwardCall], AbstractContextManager[Any]]


def around_backward(listener: Listener) -> AbstractContextManager[None]:
    """Run each `backward` and `autograd.grad`, except the compiler's own, in `listener(call)`."""
    owner, name = internals.private_function("backward")
    original = getattr(owner, name)

    def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling() or internals.is_tracing_backward():
            return original(outputs, *args, **kwargs)
        call = internals.backward_call(outputs, args)
        with listener(call):
            result = original(outputs, *args, **kwargs)
            call.results.extend(result or ())
        return result

    return replaced(owner, name, backward)


def keeping_graphs() -> AbstractContextManager[None]:
    """Every backward acts as with `retain_graph=True`."""
    owner, name = internals.private_function("backward")
    original = getattr(owner, name)

    def backward(outputs: Any, seeds: Any, keeps_graph: bool, *args: Any, **kwargs: Any) -> Any:
        return original(outputs, seeds, True, *args, **kwargs)

    return replaced(owner, name, backward)
