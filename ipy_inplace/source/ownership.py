"""Tell the user's own files from installed libraries."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

_PACKAGE = Path(__file__).resolve().parent.parent
_STANDARD = sysconfig.get_path("stdlib")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def working_folder() -> str | None:
    """Return None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def full_path(path: str) -> str:
    """Return `os.path.abspath`, which raises without a working folder."""
    return os.path.abspath(os.path.join(working_folder() or os.sep, path))


@functools.cache
def is_ours(filename: str) -> bool:
    return Path(full_path(filename)).resolve().is_relative_to(_PACKAGE)


@functools.cache
def is_library(filename: str) -> bool:
    """Whether code with this `co_filename` was installed. Cells and scripts are not."""
    if filename.startswith("<"):
        return filename.startswith(("<frozen", "<eval_with_key"))
    # Resolving thousands of paths takes a while.
    if f"{os.sep}site-packages{os.sep}" in filename or filename.startswith(_STANDARD + os.sep):
        return True
    path = Path(full_path(filename)).resolve()
    return (
        is_ours(filename)
        or not _INSTALL_FOLDERS.isdisjoint(path.parts)
        or path.is_relative_to(os.path.realpath(_STANDARD))
    )


def is_extension(filename: object) -> bool:
    """Whether a module's file holds native code."""
    return isinstance(filename, str) and filename.endswith(tuple(EXTENSION_SUFFIXES))


def module_globals(module: ModuleType) -> dict[str, Any]:
    """Return `vars(module)`, without waking a lazy module."""
    return object.__getattribute__(module, "__dict__")


def is_users_globals(scope: dict[str, object]) -> bool:
    file, name = scope.get("__file__"), scope.get("__name__")
    if name == "__main__":
        return True
    if isinstance(file, str):
        # torch.ops and torch.classes give a file name that is not a path.
        return file.endswith(".py") and not is_library(file) and not str(name).startswith("torch.")
    spec = scope.get("__spec__")
    folders = getattr(spec, "submodule_search_locations", None)
    if folders:  # a package without __init__.py
        return not any(map(is_library, folders))
    return spec is None and name not in sys.modules


def is_users_module(module: object) -> bool:
    return issubclass(type(module), ModuleType) and is_users_globals(module_globals(module))  # type: ignore[arg-type]


def users_file(module: object) -> str | None:
    """Return the source file of one of the user's modules."""
    return getattr(module, "__file__", None) if is_users_module(module) else None


def is_users_function(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and not is_library(value.__code__.co_filename)


def imported_files() -> list[str]:
    """Return the files of the user's modules."""
    return list(filter(None, map(users_file, list(sys.modules.values()))))


def telling_folders(path: str, others: Iterable[str]) -> int:
    """Return how many folders it takes to tell a file from the others."""
    parts = Path(path).parts
    ends = [os.sep + os.path.join(*parts[-1 - count :]) for count in range(len(parts))]
    alike = {full_path(file) for file in others if file.endswith(ends[0])} - {path}
    return next(n for n, end in enumerate(ends) if not any(o.endswith(end) for o in alike))


def module_of(path: str | None) -> ModuleType | None:
    """Return the user's module that was imported from a file."""
    files = ((users_file(module), module) for module in list(sys.modules.values()) if path)
    return next((module for file, module in files if file and full_path(file) == path), None)


def module_name(path: str | None) -> str | None:
    """Return the name under which a file can be imported again."""
    name = module_globals(module).get("__name__") if (module := module_of(path)) else None
    return None if name == "__main__" else name
