"""The reference for code that writes to a shared gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.observer import Observer
from ipy_inplace.torch_api.tensors import unobserved


class OwnGradients(Observer[None]):
    """Each branch gets a copy of its gradient, so that a write to it reaches no other."""

    def before_backward(self, backward: Backward) -> None:
        for node in backward.nodes:
            if len(node.next_functions) > 1:
                backward.at_end.callback(node.register_hook(_copies).remove)


def _copies(outgoing: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
    with unobserved():
        return tuple(None if gradient is None else gradient.clone() for gradient in outgoing)
