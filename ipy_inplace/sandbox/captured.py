"""Divert the references to a function that libraries took when they were imported.

`tarfile` and `numpy.savetxt` keep an `open` of their own, and `tempfile` an `unlink`. Finding
these means searching the heap, so it is done only for a cell that has been seen to use one.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from ipy_inplace.sandbox.control import Control


def divert_captured(control: Control, functions: Collection[object]) -> None:
    diverted = {id(function): control.replacements[id(function)] for function in functions}
    holders = gc.get_referrers(*functions)
    for holder in holders:
        if type(holder) is dict and _is_open_to_change(holder):
            for key, value in list(holder.items()):
                if id(value) in diverted and key != "__wrapped__":
                    control.journal.on_undo(holder.__setitem__, key, value)
                    holder[key] = diverted[id(value)]
    for function in gc.get_referrers(*(holder for holder in holders if type(holder) is tuple)):
        if type(function) is FunctionType and function.__defaults__:
            defaults = tuple(diverted.get(id(value), value) for value in function.__defaults__)
            control.journal.set(function, "__defaults__", defaults)


def _is_open_to_change(holder: dict[Any, Any]) -> bool:
    is_class = "__module__" in holder and "__doc__" in holder  # a function would become a method
    return not is_class and holder.get("__name__") not in sys.builtin_module_names
