"""Which modules, classes and functions are the user's own."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ipy_inplace.source.bytecode import nested_code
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


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType, operations: frozenset[str] = _GLOBAL_ACCESS) -> frozenset[str]:
    """Return the names that these instructions take, by default the globals and the imports."""
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname in operations)
