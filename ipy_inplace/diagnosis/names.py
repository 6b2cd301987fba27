"""The user's own name for a tensor, from the variables that hold it."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ipy_inplace.torch_api.parts import module_members
from ipy_inplace.torch_api.state import version_counter
from ipy_inplace.torch_api.tensors import base_of, grad_fn_of, storage_of

_MOST_OBJECTS = 30_000
_MOST_ITEMS = 200
_DEEPEST = 12
_HIDDEN = re.compile(r"In|Out|exit|quit|_+|__\w+|_i*\d*|_[iod]h")  # IPython's own


class HeldTensors(NamedTuple):
    optimizer: torch.optim.Optimizer
    leaves: list[torch.Tensor]


class LiveNames:
    """Searches breadth first, and runs none of the user's code: no property, no `__iter__`."""

    def __init__(self, scopes: Iterable[Mapping[str, object]]) -> None:
        self.scopes = list(scopes)

    @cached_property
    def values(self) -> list[tuple[str, Any]]:
        return list(reachable(self.scopes))

    @cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """Shortest paths first."""
        found: dict[int, tuple[str, Any]] = {}
        for path, value in self.values:
            if issubclass(type(value), torch.Tensor):
                found.setdefault(id(value), (path, value))
        return list(found.values())

    @cached_property
    def leaves(self) -> dict[str, torch.Tensor]:
        """The parameters, and the other leaves that require grad, model by model.

        `model.fc.weight` says more than `params[0]`, so a path of attributes goes first.
        """
        found: dict[int, tuple[str, torch.Tensor]] = {}
        tensors = [pair for pair in self.values if issubclass(type(pair[1]), torch.Tensor)]
        for path, tensor in sorted(tensors, key=lambda pair: "[" in pair[0] or "." not in pair[0]):
            is_trainable = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
            if is_trainable and grad_fn_of(tensor) is None:
                found.setdefault(id(tensor), (path, tensor))
        met = {path: position for position, (path, _) in enumerate(self.values)}

        def order(pair: tuple[str, torch.Tensor]) -> list[int]:
            ends = [step.start() for step in re.finditer(r"[.\[]|$", pair[0])]
            return [met.get(pair[0][:end], 0) for end in ends]

        return dict(sorted(found.values(), key=order))

    @cached_property
    def optimizers(self) -> dict[str, HeldTensors]:
        found: dict[int, tuple[str, HeldTensors]] = {}
        for path, value in self.values:
            if issubclass(type(value), torch.optim.Optimizer):
                groups = vars(value).get("param_groups", ())
                held = HeldTensors(value, [p for each in groups for p in each["params"]])
                found.setdefault(id(value), (path, held))
        return dict(found.values())

    @cached_property
    def _by_storage(self) -> dict[int, list[tuple[str, torch.Tensor]]]:
        def preference(item: tuple[str, torch.Tensor]) -> tuple[bool, bool, bool]:
            path, tensor = item
            # `model.0.weight` says more than the loop variable `p` or `params[0]`.
            is_vague = isinstance(tensor, torch.nn.Parameter) and ("." not in path or "[" in path)
            return base_of(tensor) is not tensor, is_vague, path.startswith("self.")

        found = defaultdict(list)
        for path, tensor in sorted(self.tensors, key=preference):
            found[id(storage_of(tensor))].append((path, tensor))
        return found

    def find(
        self, storage: torch.UntypedStorage | None, part: torch.Tensor | None = None
    ) -> tuple[str, torch.Tensor] | None:
        """`part` chooses among tensors that merely lie in one storage, as cuDNN's weights do."""
        holders = [] if storage is None else self._by_storage.get(id(storage), [])
        if part is not None and len(holders) > 1:
            counter = version_counter(part)
            holders = [each for each in holders if version_counter(each[1]) == counter] or holders
        return next(iter(holders), None)

    def name(self, tensor: torch.Tensor) -> str | None:
        found = self.find(storage_of(tensor), tensor)
        return found and found[0]


def reachable(
    scopes: Iterable[Mapping[str, object]], with_private: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield each value with its path, shortest first. A tensor comes once for each holder."""
    queue = deque(
        (name, value, 0)
        for scope in scopes
        for name, value in list(scope.items())
        if isinstance(name, str) and not _HIDDEN.fullmatch(name)
        if with_private or not name.startswith("_")
    )
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, depth = queue.popleft()
        yield path, value
        if id(value) not in seen and depth < _DEEPEST and not issubclass(type(value), torch.Tensor):
            parts = _parts(value, with_private)
            queue.extend((path + step, part, depth + 1) for step, part in parts)
        seen.add(id(value))


def _parts(value: Any, with_private: bool) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _MOST_ITEMS)
        yield from [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    elif kind in (list, deque) or issubclass(kind, tuple):
        parts = itertools.islice(
            value if kind in (list, deque) else tuple.__iter__(value), _MOST_ITEMS
        )
        yield from [(f"[{i}]", part) for i, part in enumerate(parts)]
    elif str(kind.__module__).startswith(("IPython.", "ipykernel.")):
        return  # a thread or a progress bar leads there, and from there to every variable
    elif not issubclass(kind, (type, ModuleType, FunctionType, torch.optim.Optimizer)):
        try:
            members = list(object.__getattribute__(value, "__dict__").items())
        except AttributeError:
            return
        if issubclass(kind, torch.nn.Module):
            members += module_members(value)
        hidden = ("__", "_parameters", "_buffers", "_modules") if with_private else "_"
        yield from [(f".{n}", part) for n, part in members if not str(n).startswith(hidden)]
