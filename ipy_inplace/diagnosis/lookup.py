"""Look a variable's value up without running any of the user's code."""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import sys
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, cast

import torch

from ipy_inplace.core.journal import ABSENT
from ipy_inplace.source.ownership import is_users_function, is_users_module
from ipy_inplace.torch_api.parts import module_members

_MOST_OBJECTS = 3_000
_SEQUENCES: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})


def variables_of(frame: FrameType) -> Mapping[str, object]:
    """Return the locals, globals and builtins that a frame sees."""
    return ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)


def attribute_of(owner: object, name: str) -> object:
    """Return an attribute as it is stored, or `ABSENT`. A property comes back as itself."""
    if issubclass(type(owner), torch.nn.Module):
        for member, value in module_members(cast(torch.nn.Module, owner)):
            if member == name:
                return value
    value = inspect.getattr_static(owner, name, ABSENT)
    if type(value) is MemberDescriptorType and not isinstance(owner, type):  # a slot
        with contextlib.suppress(AttributeError):
            return value.__get__(owner)
    return value


def items_of(container: object) -> list[object]:
    """Return what a list, tuple, set, dict or container of modules holds."""
    kind = type(container)
    if issubclass(kind, dict):
        return list(dict.values(cast(dict[object, object], container)))
    for base in _SEQUENCES:
        if issubclass(kind, base):
            return list(base.__iter__(container))
    if issubclass(kind, torch.nn.Module):
        return [value for _, value in module_members(cast(torch.nn.Module, container))]
    return []


def values_of(node: ast.AST, variables: Mapping[str, object]) -> list[object]:
    """Return what a name, or a path of attributes and indices, may stand for.

    An index may be any, and whatever is taken from a tensor stands for that tensor.
    """
    if isinstance(node, ast.Name):
        return [variables[node.id]] if node.id in variables else []
    if not isinstance(node, (ast.Attribute, ast.Subscript)):
        return []
    found: list[object] = []
    for owner in values_of(node.value, variables):
        if issubclass(type(owner), torch.Tensor):
            found.append(owner)
        elif isinstance(node, ast.Subscript):
            found += items_of(owner)
        elif (value := attribute_of(owner, node.attr)) is not ABSENT:
            found.append(value)
    return found


def tensors_within(values: Iterable[object]) -> list[torch.Tensor] | None:
    """Return every tensor that can be reached from the values; None if it may be any.

    This follows the garbage collector's references, so no kind of holder hides a tensor. Code of
    the user's can reach every global, and a search that is cut short has not seen everything.
    """
    pending, seen, tensors = list(values), set(), []
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if len(seen) > _MOST_OBJECTS or _is_users_code(value):
            return None
        if issubclass(kind, torch.Tensor):
            tensors.append(cast(torch.Tensor, value))
        elif not issubclass(kind, (type, ModuleType, FunctionType)):
            pending += (part for part in gc.get_referents(value) if part is not kind)
    return tensors


def _is_users_code(value: object) -> bool:
    if issubclass(type(value), type):
        return is_users_module(sys.modules.get(str(vars(value).get("__module__"))))
    return is_users_function(value) or is_users_module(value)
