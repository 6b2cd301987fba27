"""The user's own name for a tensor: from live variables, or from the line that touched it."""

from __future__ import annotations

import ast
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import torch

from ipy_inplace.source.text import names_a_module
from ipy_inplace.torch_api import internals
from ipy_inplace.torch_api.operations import VIEWS

_MOST_OBJECTS = 30_000
_MOST_ITEMS = 200
_DEEPEST = 12
_HIDDEN = re.compile(r"In|Out|exit|quit|_+|__\w+|_i*\d*|_[iod]h")  # IPython's own


class LiveNames:
    """Searches breadth first, and runs none of the user's code: no property, no `__iter__`."""

    def __init__(self, scopes: Iterable[Mapping[str, object]]) -> None:
        self.scopes = list(scopes)

    @cached_property
    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """Shortest paths first."""
        found: dict[int, tuple[str, Any]] = {}
        for path, value in reachable(self.scopes):
            if issubclass(type(value), torch.Tensor):
                found.setdefault(id(value), (path, value))
        return list(found.values())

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


def reachable(
    scopes: Iterable[Mapping[str, object]], with_private: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value with its path, shortest first. A tensor comes once for each of its holders."""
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
    elif kind in (list, tuple, deque):
        yield from [(f"[{i}]", part) for i, part in enumerate(itertools.islice(value, _MOST_ITEMS))]
    elif not issubclass(kind, (type, ModuleType, FunctionType, torch.optim.Optimizer)):
        try:
            members = list(object.__getattribute__(value, "__dict__").items())
        except AttributeError:
            return
        if issubclass(kind, torch.nn.Module):
            members += internals.module_members(value)
        hidden = ("__", "_parameters", "_buffers", "_modules") if with_private else "_"
        yield from [(f".{n}", part) for n, part in members if not str(n).startswith(hidden)]


def is_in_place_call(node: Any) -> bool:
    name = node.func.attr if is_method_call(node) else ""
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def is_method_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)


def is_module_function(node: Any) -> bool:
    """Whether a call is like `th.relu_(x)` or `nn.init.zeros_(x)`, rather than `x.relu_()`."""
    owner = node.func
    while isinstance(owner, ast.Attribute):
        owner = owner.value
    return names_a_module(owner)


def operator_symbol(update: ast.AugAssign) -> str:
    """`+` for `x += y`."""
    return ast.unparse(ast.AugAssign(ast.Name("x"), update.op, ast.Name("y"))).split()[1][:-1]


def underlying(node: Any) -> Any:
    """The variable beneath indexing, views and in-place calls: `x` in `x[0].t().mul_(2)`."""
    while True:
        is_index = isinstance(node, ast.Subscript) and not _is_key(node.slice)
        if is_index or (isinstance(node, ast.Attribute) and node.attr in VIEWS):
            node = node.value
        elif is_method_call(node) and (node.func.attr in VIEWS or is_in_place_call(node)):
            if is_module_function(node) and not node.args:
                return node
            node = node.args[0] if is_module_function(node) else node.func.value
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
    if is_in_place_call(node) and not is_module_function(node):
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
