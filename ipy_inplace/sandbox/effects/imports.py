"""Imports: what they hand to a re-run, and where a library's first import happens."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ipy_inplace.core.journal import Journal
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.effects.switches import refuse_native_switches
from ipy_inplace.sandbox.membership import excused, is_outsider
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.sandbox.packages import Trust, package_of
from ipy_inplace.source.ownership import is_extension, is_library
from ipy_inplace.torch_api.private import STACK_MODULE


def guard_imports(
    control: Control, journal: Journal, take: Callable[[Any], Any], broken: set[str]
) -> None:
    """`take` gives what a re-run may have of a module. `broken` are those that failed to load."""

    def find(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == STACK_MODULE:  # torch imports it anew for every node
            return original(name, *args, **kwargs)
        module, importer = original(name, *args, **kwargs), sys._getframe(2)
        is_own = not is_library(importer.f_code.co_filename)
        if is_own or control.packages.trust(importer.f_globals.get("__name__")) is Trust.OTHER:
            take(sys.modules.get(name))
            return take(module)
        return module

    def load(original: Any, spec: ModuleSpec) -> Any:
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if os.path.isabs(place) and not is_library(place) and not is_extension(place):
            return original(spec)
        if control.packages.trust(spec.name) is Trust.BASE:
            with excused():
                module = original(spec)
            refuse_native_switches(control, spec.name)
            return module
        if spec.name in broken:
            raise ImportError(f"{spec.name} cannot be imported", name=spec.name)
        if (package := package_of(spec.name)) not in sys.modules:
            control.refuse(Reason(Refusal.IMPORT, package), package)
        # A module registers itself with others, which must be their real selves for that.
        return control.end(Restart(lambda: _import_for_real(spec.name, broken)))

    def wait(original: Any, lock: Any) -> Any:
        if is_outsider(lock.owner):  # it may be held at the gate until the run is over
            control.refuse(Reason(Refusal.OLD_THREAD))
        return original(lock)

    machinery = sys.modules["importlib._bootstrap"]
    control.divert(machinery._ModuleLock, "acquire", wait, journal)
    control.divert(builtins, "__import__", find, journal)
    control.divert(importlib, "import_module", find, journal)
    control.divert(machinery, "_load_unlocked", load, journal)


def _import_for_real(name: str, broken: set[str]) -> None:
    broken.add(name)  # also if it loads and then removes itself
    with contextlib.suppress(Exception):
        importlib.import_module(name)
