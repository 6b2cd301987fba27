"""Swap copies into classes and functions, which have to keep their identity."""

from __future__ import annotations

import enum
import functools
import sys
from types import CellType, FunctionType
from typing import Any

from ipy_inplace.core.journal import ABSENT, rebind
from ipy_inplace.sandbox.copy import native
from ipy_inplace.sandbox.copy.copier import Copier
from ipy_inplace.sandbox.owners import HEAP_TYPE, is_users_class
from ipy_inplace.source.ownership import is_users_module, module_globals

# torch.compile keeps its code among the globals of the function.
_COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "__import_", "__builtins_dict", "___")
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def is_machinery(name: object) -> bool:
    if not isinstance(name, str) or not name.strip("_"):
        return False
    return name.startswith(_COMPILER_GLOBALS) or (name.startswith("__") and name.endswith("__"))


def swap_class(copier: Copier, cls: type) -> Any:
    is_users, is_enum = is_users_class(cls), isinstance(cls, enum.EnumMeta)
    if not is_users and copier.control.packages.is_base(cls.__module__):
        # A class that was made for one instance, as `parametrize` does, is part of its state.
        module = sys.modules.get(str(cls.__module__))
        if module and cls.__qualname__.partition(".")[0] in module_globals(module):
            copier.monkeypatches.named.append(cls)
        elif cls.__flags__ & HEAP_TYPE and not copier.is_keeping:
            copier.journal.on_undo(_restore_class, cls, dict(vars(cls)))
        return cls

    def swap_attributes() -> None:
        for related in (type(cls), *cls.__bases__):
            copier.copy(related)
        copier.journal.on_undo(_restore_class, cls, dict(vars(cls)))
        for name, value in list(vars(cls).items()):
            is_code = callable(value) or hasattr(type(value), "__get__")
            is_free = is_code or not (is_enum or is_machinery(name))
            if is_free and (copy := copier.copy(value)) is not value:
                rebind(cls, name, copy)
        for member in vars(cls)["_member_map_"].values() if is_enum and is_users else ():
            copier.swap_parts(vars(member))  # a member keeps its identity

    if is_users or not native.is_native_class(cls):
        with copier.keeping(not is_users):
            copier.later(swap_attributes)
    return native.guarded(copier.control, cls)


def _restore_class(cls: type, attributes: dict[str, Any]) -> None:
    for name in vars(cls).keys() | attributes.keys():
        if vars(cls).get(name, ABSENT) is not attributes.get(name, ABSENT):
            rebind(cls, name, attributes.get(name, ABSENT))


def library_function(copier: Copier, function: FunctionType) -> Any:
    wrapped = vars(function).get("__wrapped__")
    if id(wrapped) in copier.control.replacements:
        return copier.copy(wrapped)
    if function.__closure__ and not copier.is_keeping and not is_defined_by_library(function):
        return _rebuilt_closure(copier, function)
    has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    is_base = copier.control.packages.is_base(function.__module__)
    if (has_state or vars(function)) and not (is_base and is_defined_by_library(function)):
        with copier.keeping():
            copier.later(functools.partial(swap_function_state, copier, function))
    return function


def is_defined_by_library(function: FunctionType) -> bool:
    found: Any = sys.modules.get(function.__module__)
    if found is None or is_users_module(found):
        return False
    if "<locals>" in function.__qualname__:
        return any(value is function for value in function.__globals__.values())
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is function


def swap_function_state(copier: Copier, function: FunctionType) -> None:
    for attribute in _DEFAULTS:
        value = getattr(function, attribute)
        if (copy := copier.copy(value)) is not value:
            copier.journal.set(function, attribute, copy)
    if vars(function) or not copier.is_keeping:
        copier.swap_parts(vars(function))
    for cell in function.__closure__ or ():
        if id(cell) not in copier.memo:
            copier.remember(cell, cell)
            value = _cell_value(cell)
            copier.journal.on_undo(rebind, cell, "cell_contents", value)
            if not isinstance(value, type) or is_users_class(value):  # `super()` needs its own
                rebind(cell, "cell_contents", copier.copy(value))


def _rebuilt_closure(copier: Copier, function: FunctionType) -> FunctionType:
    """A library's closure may hold the user's objects, so it is rebuilt around their copies."""
    closure = function.__closure__ or ()
    fresh = [cell for cell in closure if id(cell) not in copier.memo]
    for cell in fresh:
        copier.remember(cell, CellType())
    cells = tuple(copier.memo[id(cell)] for cell in closure)
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    copier.remember(function, copy)
    for cell in fresh:
        rebind(copier.memo[id(cell)], "cell_contents", copier.copy(_cell_value(cell)))
    for attribute in ("__qualname__", "__module__", "__doc__", "__dict__", *_DEFAULTS):
        setattr(copy, attribute, copier.copy(getattr(function, attribute)))
    return copy


def _cell_value(cell: CellType) -> object:
    return ABSENT if cell == CellType() else cell.cell_contents
