"""The user's own name for a tensor: from live variables, or from the line that touched it."""

from __future__ import annotations

import ast
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import torch

from ipy_inplace.torch_api import internals
from ipy_inplace.torch_api.operations import VIEWS

_MOST_OBJECTS = 30_000
_MOST_ITEMS = 200
_DEEPEST = 12
_HIDDEN = ("In", "Out", "exit", "quit")


class LiveNames:
    """Searches breadth first, and runs none of the user's code: no property, no `__iter__`."""

    def __init__(self, scopes: Iterable[Mapping[str, object]]) -> None:
        self._scopes = list(scopes)

    @cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """Shortest paths first."""
        queue = deque(
            (name, value, 0)
            for scope in self._scopes
            for name, value in list(scope.items())
            if isinstance(name, str) and not name.startswith("_") and name not in _HIDDEN
        )
        found: list[tuple[str, Any]] = []
        seen: set[int] = set()
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), torch.Tensor):
                found.append((path, value))
            elif depth < _DEEPEST:
                queue.extend((path + step, part, depth + 1) for step, part in _parts(value))
        return found

    @cached_property
    def _by_storage(self) -> dict[int, tuple[str, torch.Tensor]]:
        def preference(item: tuple[str, torch.Tensor]) -> tuple[bool, bool, bool]:
            path, tensor = item
            # `model.0.weight` says more than the loop variable `p` or `params[0]`.
            is_vague = isinstance(tensor, torch.nn.Parameter) and ("." not in path or "[" in path)
            return internals.base_of(tensor) is not tensor, is_vague, path.startswith("self.")

        ranked = sorted(self.tensors, key=preference)
        return {id(internals.storage_of(t)): (path, t) for path, t in ranked[::-1]}

    def find(self, storage: torch.UntypedStorage | None) -> tuple[str, torch.Tensor] | None:
        return None if storage is None else self._by_storage.get(id(storage))

    def name(self, tensor: torch.Tensor) -> str | None:
        found = self.find(internals.storage_of(tensor))
        return found and found[0]


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _MOST_ITEMS)
        yield from [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    elif kind in (list, tuple, deque):
        yield from [(f"[{i}]", part) for i, part in enumerate(itertools.islice(value, _MOST_ITEMS))]
    elif not issubclass(kind, (type, ModuleType, FunctionType, torch.optim.Optimizer)):
        try:
            members = list(object.__getattribute__(value, "__dict__").items())
        except AttributeError:
            return
        if issubclass(kind, torch.nn.Module):
            members += internals.module_members(value)
        yield from [(f".{name}", part) for name, part in members if str(name)[:1] != "_"]


def is_in_place_call(node: Any) -> bool:
    name = node.func.attr if is_method_call(node) else ""
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def is_method_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)


def is_torch_function(node: Any) -> bool:
    """Whether a call is like `torch.relu_(x)` or `nn.init.zeros_(x)`, rather than `x.relu_()`."""
    owner = node.func
    while isinstance(owner, ast.Attribute):
        owner = owner.value
    return isinstance(owner, ast.Name) and owner.id in ("torch", "nn", "F", "init", "np")


def underlying(node: Any) -> Any:
    """The variable beneath indexing, views and in-place calls: `x` in `x[0].t().mul_(2)`."""
    while True:
        is_index = isinstance(node, ast.Subscript) and not _is_key(node.slice)
        if is_index or (isinstance(node, ast.Attribute) and node.attr in VIEWS):
            node = node.value
        elif is_method_call(node) and (node.func.attr in VIEWS or is_in_place_call(node)):
            if is_torch_function(node) and not node.args:
                return node
            node = node.args[0] if is_torch_function(node) else node.func.value
        else:
            return node


def _is_key(index: ast.AST) -> bool:
    return isinstance(index, ast.Constant) and isinstance(index.value, str)


def written_expression(node: Any) -> Any:
    """What an in-place statement or call writes to, as it is spelt there; None if it is hidden."""
    if isinstance(node, ast.Expr):
        node = node.value
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign):
        stores = [n for n in node.targets if isinstance(n, (ast.Subscript, ast.Attribute))]
        return stores[0] if stores else written_expression(node.value)
    if not isinstance(node, ast.Call):
        return None
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    if "out" in keywords:
        return keywords["out"]
    if is_in_place_call(node) and not is_torch_function(node):
        return node.func.value  # type: ignore[attr-defined]
    writes_argument = is_in_place_call(node) or "inplace" in keywords
    return node.args[0] if writes_argument and node.args else None


def is_variable(node: Any) -> bool:
    """A name, or a path of attributes and keys from one."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return isinstance(node, ast.Name)


def variable_text(node: Any) -> str | None:
    node = underlying(node)
    return ast.unparse(node) if is_variable(node) else None


def assigned_text(statement: Any) -> str | None:
    if isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
        return ast.unparse(statement.targets[0]).strip("()")
    return None
