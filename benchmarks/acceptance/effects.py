"""What a notebook leaves behind besides its gradients: variables, files and printed lines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fingerprint import MAX_DEPTH, parts_of, users_names
from IPython.core.interactiveshell import InteractiveShell

Effects = dict[str, np.ndarray | str]
_SWITCHES = ("inplace", "broadcast_buffers")
"""Settings of layers. To change one is the fix itself, and no effect of it."""
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(?: [nµμm]?s\b)?")  # and `%time`'s unit


def effects_of(shell: InteractiveShell) -> Effects:
    code = {path.read_text() for path in Path().glob("*.py")}  # which a fix does edit
    named = ((name, shell.user_ns[name]) for name in users_names(shell))
    values = {name: v for name, v in named if not (isinstance(v, str) and v in code)}
    for path in Path().rglob("*"):
        if path.suffix == ".pt":
            values[f"file {path}"] = torch.load(path, weights_only=False)
        elif path.suffix in (".txt", ".csv", ".json"):
            values[f"file {path}"] = path.read_text()
    return dict(item for name, value in values.items() for item in _flat(name, value, MAX_DEPTH))


def effects_of_text(name: str, text: str) -> Effects:
    """The numbers apart from the words, so that rounding may differ."""
    numbers = np.array([float(number) for number in _NUMBER.findall(text)])
    return {name: _NUMBER.sub("#", text), f"the numbers in {name}": numbers}


def differing(first: Effects, second: Effects) -> set[str]:
    """The paths that both have, with other values. A fix may add a variable, or drop one."""
    return {path for path in first.keys() & second.keys() if not same(first[path], second[path])}


def same(first: np.ndarray | str, second: np.ndarray | str) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return type(first) is type(second) and first == second
    return first.shape == second.shape and np.allclose(first, second, 1e-4, 1e-6, equal_nan=True)


def _flat(path: str, value: Any, depth: int) -> Iterator[tuple[str, np.ndarray | str]]:
    if isinstance(value, torch.Tensor):  # the probe has the gradients
        if not torch.nn.parameter.is_lazy(value) and not value.is_meta:
            yield path, np.array(value.detach().to_dense().as_subclass(torch.Tensor).tolist())
    elif isinstance(value, (int, float, np.ndarray)):
        if np.asarray(value).dtype.kind in "biufc":
            yield path, np.array(value)
    elif isinstance(value, str):
        yield from effects_of_text(path, value).items()
    elif depth:
        for step, part in parts_of(value):
            if step not in _SWITCHES:
                yield from _flat(f"{path}.{step}", part, depth - 1)
