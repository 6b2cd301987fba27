"""Which modules, classes and functions are the user's own."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ipy_inplace.source.ownership import (
    is_users_function,
    is_users_globals,
    is_users_module,
)

HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_GLOBAL_ACCESS = frozenset(
    {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
)


def is_users_class(cls: type) -> bool:
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & HEAP_TYPE:
        return False
    name = vars(cls).get("__module__")
    if name == "__main__" or (isinstance(name, str) and is_users_module(sys.modules.get(name))):
        return True
    # Code run by `exec` names no module. A library's generated methods name no file.
    return (name == "builtins" or name not in sys.modules) and any(
        is_users_function(value) and is_users_globals(value.__globals__)
        for value in vars(cls).values()
    )


def is_users(value: Any) -> bool:
    """Whether calling or using `value` runs the user's own code."""
    kind = type(value)
    if kind is MethodType:
        return is_users(value.__func__) or is_users(value.__self__)
    if kind is functools.partial:
        return is_users(value.func)
    if kind is FunctionType:
        return is_users_function(value) or is_users(vars(value).get("__wrapped__"))
    if issubclass(kind, ModuleType):
        return is_users_module(value)
    return is_users_class(value if issubclass(kind, type) else kind)


def mentioned_globals(code: CodeType) -> frozenset[str]:
    """The global names and the imports in `code`."""
    return names_in(code, _GLOBAL_ACCESS)


def names_in(code: CodeType, operations: frozenset[str]) -> frozenset[str]:
    return frozenset(name for operation, name in _named_steps(code) if operation in operations)


@functools.lru_cache(maxsize=2048)
def _named_steps(code: CodeType) -> frozenset[tuple[str, str]]:
    """Each instruction that takes a name, here and in nested code."""
    steps = {(s.opname, s.argval) for s in dis.get_instructions(code) if s.opcode in dis.hasname}
    nested = (_named_steps(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(steps.union(*nested))
