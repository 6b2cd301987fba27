"""The reference for code that writes to a shared gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.backward import BackwardCall, around_backward
from ipy_inplace.torch_api.tensors import unobserved


class OwnGradients(Observer[None]):
    """Each branch gets a copy of its gradient, so that a write to it reaches no other."""

    def watch(self, live: LiveRun) -> contextlib.AbstractContextManager[object]:
        return around_backward(_copying)


@contextlib.contextmanager
def _copying(call: BackwardCall) -> Iterator[None]:
    with contextlib.ExitStack() as unhook:
        for node in graph.nodes_run_by(call):
            if len(node.next_functions) > 1:
                unhook.callback(node.register_hook(_copies).remove)
        yield


def _copies(outgoing: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
    with unobserved():
        return tuple(None if gradient is None else gradient.clone() for gradient in outgoing)
