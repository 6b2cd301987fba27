"""Tell the user's own files from installed libraries."""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).resolve().parent.parent
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@functools.cache
def is_ours(filename: str) -> bool:
    return Path(os.path.realpath(filename)).is_relative_to(_PACKAGE)


@functools.cache
def is_library(filename: str) -> bool:
    """Whether code with this `co_filename` was installed. Cells and scripts are not."""
    if filename.startswith("<"):
        return filename.startswith(("<frozen", "<eval_with_key"))
    path = Path(os.path.realpath(filename))
    return (
        is_ours(filename)
        or not _INSTALL_FOLDERS.isdisjoint(path.parts)
        or path.is_relative_to(os.path.realpath(sysconfig.get_path("stdlib")))
    )


def is_users_module(module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and not is_library(file)
