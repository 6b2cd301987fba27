"""Keep native code out of reach, unless its package is listed.

No hook sees a call of native code, so it is the references to it that are replaced.
"""

from __future__ import annotations

import builtins
import functools
import sys
import types
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy.layouts import native_base
from ipy_inplace.sandbox.copy.placeholders import Placeholder
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.owners import is_users_class
from ipy_inplace.sandbox.packages import Packages, Trust, package_of
from ipy_inplace.source.ownership import is_extension, module_globals

_NAMELESS = "a package without a name"
_CONSTANTS = (type(None), bool, int, float, str, bytes)
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")


def is_function_type(cls: type) -> bool:
    """Cython makes a type for its functions in each of its releases."""
    return cls is BuiltinFunctionType or cls.__name__.endswith(_CYTHON_FUNCTIONS)


def is_native_module(scope: dict[str, Any]) -> bool:
    return is_extension(scope.get("__file__")) or scope.get("__name__") in ("ctypes", "_ctypes")


def is_native_class(cls: type) -> bool:
    """Whether the class itself was written in native code, with or without state of its own."""
    module = sys.modules.get(cls.__module__)
    in_extension = issubclass(type(module), ModuleType) and is_native_module(module_globals(module))  # type: ignore[arg-type]
    return in_extension or (native_base(cls) is cls and cls is not object)


def is_closed(packages: Packages, value: Any) -> bool:
    """Whether a module, a class or a function is native, and of a package that is not listed."""
    home = _home(value)
    return home is not None and packages.trust(home) is Trust.OTHER


def _home(value: Any) -> str | None:
    """The name of the native module that a value comes from."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        scope = module_globals(value)
        return scope.get("__name__") if is_native_module(scope) else None
    if issubclass(kind, type):
        if issubclass(value, BaseException) or is_users_class(value):
            return None
        base = value if is_native_class(value) else native_base(value)
        if base.__name__ == "pybind11_object":
            base = value.__mro__[value.__mro__.index(base) - 1]
        is_named = base.__module__ not in ("builtins", "pybind11_builtins")
        return base.__module__ if is_named else _holder_of(base)
    owner = getattr(value, "__self__", None)
    if issubclass(type(owner), ModuleType):
        return module_globals(owner).get("__name__")  # type: ignore[arg-type]
    if module := getattr(value, "__module__", None):
        return module
    if owner is not None:
        return _home(owner if issubclass(type(owner), type) else type(owner))
    return None if "." in value.__qualname__ else _NAMELESS  # as `str.maketrans` has


@functools.lru_cache(maxsize=4096)
def _holder_of(value: Any) -> str | None:
    """For what does not say where it comes from, as OpenCV's functions and many classes do not."""
    if any(value is each for module in (builtins, types) for each in vars(module).values()):
        return None
    holders = [
        name
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
        if module_globals(module).get(value.__name__) is value
        if not isinstance(value, type) or is_native_module(module_globals(module))
    ]
    return next((name for name in holders if name != "__main__"), None)


def guarded(control: Control, value: Any) -> Any:
    """A module, class or function, or a stand-in for it if it is closed."""
    if not is_closed(control.packages, value):
        return value
    return _Closed(control, value, package_of(_home(value)).lstrip("_"))


class _Closed(Placeholder):
    """May be looked into and asked about types. Any other use stops the re-run."""

    __slots__ = ("_control", "_package", "_target")

    def __init__(self, control: Control, target: Any, package: str) -> None:
        def use() -> Any:
            if current() is control:
                name = (
                    package_of(_holder_of(target) or package) if package == _NAMELESS else package
                )
                if not control.is_vouched_for(name):
                    control.refuse(Reason(Refusal.NATIVE_CODE, name), name)
            return target

        super().__init__(use)
        for name, value in (("_control", control), ("_package", package), ("_target", target)):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if is_error or isinstance(value, _CONSTANTS) or current() is not self._control:
            return value
        if self._control.is_vouched_for(self._package):
            return value
        return _Closed(self._control, value, self._package)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._target)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self._target)
