"""What the user's variables hold: weights to keep, a graph to build again, gradients left over."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.names import LiveNames, reachable
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import sequence_number
from ipy_inplace.torch_api.parts import is_within_step
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, unobserved, version_of


class Holdings:
    """Looks into each variable once. It holds the namespace, so it must not be kept."""

    def __init__(self, namespace: Mapping[str, object]) -> None:
        self.namespace = namespace
        self._contents: dict[str, list[Any]] = {}

    @property
    def names(self) -> list[str]:
        """IPython's own, which hold earlier outputs, start with an underscore."""
        return [name for name in self.namespace if not name.startswith("_") and name != "Out"]

    def instances(self, class_name: str) -> set[str]:
        """Return the variables that hold an instance.

        The class goes by its name, since running its cell again makes a second one.
        """
        return self.holding(self.names, lambda value: is_a(value, class_name))

    def contents(self, name: str) -> list[object]:
        if name not in self._contents:
            scope = {"it": self.namespace.get(name)}
            self._contents[name] = [value for _, value in reachable([scope], with_private=True)]
        return self._contents[name]

    def holding(self, names: Iterable[str], fits: Callable[[object], bool]) -> set[str]:
        with unobserved():
            return {name for name in names if any(map(fits, self.contents(name)))}

    def models(self, names: Iterable[str]) -> set[str]:
        """Return the variables that hold weights or an optimizer."""
        return self.holding(names, _is_trained)

    def weights(self, names: Iterable[str]) -> set[int]:
        """Return the ids of the trained tensors that the variables hold."""
        held = (value for name in names for value in self.contents(name))
        with unobserved():
            return {id(v) for v in held if issubclass(type(v), torch.Tensor) and _is_trained(v)}

    def graphs(self, names: Iterable[str]) -> set[str]:
        """Return the variables that hold results of a forward pass, and are no model."""
        found = self.holding(names, _is_result)
        return found - self.models(found)

    def clean_up(self, names: Iterable[str], new_code: str) -> list[str]:
        """Return lines of code that keep the failed step from carrying over into the next one.

        A result that a model keeps is cut off its graph only if it was written into, or if the fix
        detaches it as well. Any other may be the only way to some weight.
        """
        lines: dict[int, str] = {}
        scope = {name: self.namespace[name] for name in sorted(names) if name in self.namespace}
        with unobserved():
            for path, value in reachable([scope]):
                path, attribute = re.sub(r"\.(\d+)\b", r"[\1]", path), path.rpartition(".")[2]
                if is_a(value, "GradScaler") and is_within_step(value):
                    lines.setdefault(id(value), f"{path}.update()")
                if "." not in path or not attribute.isidentifier():
                    continue
                is_carried = re.search(rf"\.{attribute} = .*detach", new_code)
                if _is_result(value) and (is_carried or _is_buffer(value)):
                    lines.setdefault(id(value), f"{path} = {path}.detach()")
                elif is_carried and type(value) is tuple and value and all(map(_is_result, value)):
                    lines.setdefault(id(value), f"{path} = tuple(t.detach() for t in {path})")
        return list(lines.values())


def _is_buffer(result: torch.Tensor) -> bool:
    return base_of(result) is result and bool(version_of(result))


def is_a(value: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _is_trained(value: Any) -> bool:
    if issubclass(type(value), (torch.optim.Optimizer, torch.nn.Parameter)):
        return True
    return issubclass(type(value), torch.Tensor) and value.requires_grad and not _is_result(value)


def _is_result(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and grad_fn_of(value) is not None


def partial_gradients(failure: Failure, namespace: Mapping[str, object]) -> tuple[str, ...]:
    """Return the names of the leaves that backward reached before it failed."""
    with unobserved():
        leaves = [leaf for leaf in graph.leaves(failure.nodes) if leaf.grad is not None]
        if leaves and not failure.is_large and (raised := failure.raising_save.node):
            # Later nodes run first, and a leaf gets its gradient once all its users have run.
            start = sequence_number(raised)
            waiting = (n for n in failure.nodes if sequence_number(n) <= start)
            missed = {*map(id, graph.leaves(c for n in waiting for c in graph.children(n)))}
            leaves = [leaf for leaf in leaves if id(leaf) not in missed]
        names = LiveNames([namespace, *failure.own_locals])
        return tuple(filter(None, map(names.name, leaves)))
